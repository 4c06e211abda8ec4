//! Following a remote task to the end of the turn, by its stream and by reading it.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::{StreamExt, TryFutureExt};
use http::HeaderMap;
use tokio::time::{Instant, sleep, timeout};

use super::binding::{Events, UpstreamError};
use super::remote::{OUTAGE_LIMIT, Remote};
use super::task_copy::TaskCopy;
use super::{Upstream, reconcile, translate};
use crate::agents::diff;
use crate::agents::forwarder::EventForwarder;
use crate::proto::stream_response::Payload;
use crate::proto::{Message, Part, Task, TaskState, TaskStatus, TaskStatusUpdateEvent};
use crate::{AgentResult, BoxError, ProtocolError, Stopped, TaskHandle, Turn};

/// The pause between reads grows from the first of these to the second while nothing changes.
const POLL_PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];
/// How long the question that we answered may go on showing before it counts as asked again.
const STALE_QUESTION_LIMIT: Duration = Duration::from_secs(10);
/// How long a remote task may stand still after an error in its stream, before ours fails.
const STALL_LIMIT: Duration = Duration::from_secs(15);
/// How long the stored task is asked for at the end, once its stream has brought some output.
const LAST_READ_LIMIT: Duration = Duration::from_secs(30);
/// How long the stored task may lag behind the end of a stream that brought no artifact.
const STORE_LAG_LIMIT: Duration = Duration::from_secs(15);
/// How long a stored task may stand still after its stream has ended on a message, before that
/// message counts as its answer. Some servers leave such a task working for ever.
const REPLY_STALL_LIMIT: Duration = Duration::from_secs(5);
/// How long a stream may stay open and silent after a message, before that counts as the whole reply.
pub(super) const REPLY_IDLE_LIMIT: Duration = Duration::from_secs(30);

/// What a client is told when it should send its message again.
pub(super) const UNAVAILABLE: &str = "the upstream agent is unavailable; try again";

pub(super) struct RemoteFollower<'a> {
    upstream: &'a Upstream,
    headers: HeaderMap,
    remote: Remote,
    /// The checkpoint as it was last saved.
    saved: Remote,
    /// What our task has been given so far.
    ours: TaskCopy,
    /// The ids of the artifacts that have come in this turn's stream.
    streamed: HashSet<String>,
    forwarder: EventForwarder,
    began: Instant,
    last_update: Instant,
    /// The messages that have come in a row, which are the reply if nothing else follows.
    reply: Option<Message>,
    /// When the upstream last reported an error in its stream, unless it has gone on since.
    error_at: Option<Instant>,
    /// The error with which the last stream ended, until the remote task has been read.
    stream_error: Option<UpstreamError>,
    /// The checkpoint as the turn found it, which names the question that its message answers.
    answered: Remote,
}

impl<'a> RemoteFollower<'a> {
    pub(super) fn new(
        upstream: &'a Upstream,
        headers: HeaderMap,
        remote: Remote,
        task: TaskHandle,
    ) -> Self {
        translate::remember_context(&task, &remote.context_id);
        let ours = TaskCopy::from(task.task().cloned().unwrap_or_default());
        let now = Instant::now();
        // Whatever a first turn finds in its task, an earlier attempt of the same turn put there.
        let earlier = ours.task().artifacts.iter().filter(|_| task.message().task_id.is_empty());
        let streamed = earlier.map(|artifact| artifact.artifact_id.clone()).collect();
        let saved = remote.clone();
        let forwarder = EventForwarder::new(task);
        Self {
            upstream,
            headers,
            answered: remote.clone(),
            remote,
            saved,
            ours,
            streamed,
            forwarder,
            began: now,
            last_update: now,
            reply: None,
            error_at: None,
            stream_error: None,
        }
    }

    /// Goes on from a task that has just been read.
    pub(super) async fn rejoin(mut self, task: Task) -> AgentResult {
        let events = self.subscription(&task);
        match self.forward_task(task).await? {
            Some(status) => Ok(self.forwarder.end(status)),
            None => self.follow(events).await,
        }
    }

    pub(super) async fn follow(mut self, mut events: Events) -> AgentResult {
        let mut pause = POLL_PAUSES[0];
        loop {
            let before = self.last_update;
            if let Some(ending) = self.forward_stream(events).await? {
                return self.finish(ending).await;
            }
            if let Some(status) = self.forwarder.pending_auth() {
                return Ok(self.forwarder.end(status));
            }
            if self.error_at.is_some_and(|time| time.elapsed() > STALL_LIMIT) {
                let _ = timeout(POLL_PAUSES[1], self.upstream.cancel(&self.remote)).await;
                return Ok(self
                    .forwarder
                    .task
                    .fail("The upstream agent reported an error, and did not go on."));
            }
            let read = async {
                sleep(pause).await;
                self.upstream.read_through_outage(&self.headers, &self.remote, OUTAGE_LIMIT).await
            };
            let asked = Instant::now() + pause;
            let task = match self.forwarder.wait_for(read).await? {
                Ok(task) => task,
                Err(error) => return give_up(self.forwarder.task, &self.remote, error),
            };
            match self
                .stream_error
                .take()
                .filter(|_| self.answered.still_asks(task.status.as_ref()))
            {
                Some(UpstreamError::Refused(reason)) => {
                    return Ok(self
                        .back_to_question()
                        .await?
                        .refuse(ProtocolError::InvalidParams, reason));
                }
                Some(error) if error.may_be_unavailable() => {
                    return Ok(self.back_to_question().await?.unavailable(UNAVAILABLE));
                }
                _ => {}
            }
            // An outage does not count as standing still.
            self.error_at = self.error_at.map(|time| time + asked.elapsed());
            events = self.subscription(&task);
            if let Some(status) = self.forward_task(task).await? {
                return Ok(self.forwarder.end(status));
            }
            pause = if self.last_update == before {
                POLL_PAUSES[1].min(pause * 5 / 4)
            } else {
                POLL_PAUSES[0]
            };
        }
    }

    /// Records that the remote question is still open, since the upstream has not taken the answer.
    async fn back_to_question(self) -> Result<Turn, BoxError> {
        let task = self.forwarder.task;
        if self.saved != self.answered {
            task.save_checkpoint(serde_json::to_value(&self.answered)?).await?;
        }
        Ok(task.into_turn())
    }

    /// The further events of a running task, if the upstream can give them. Otherwise it is polled.
    fn subscription(&self, task: &Task) -> Events {
        let is_running = matches!(task.state(), TaskState::Submitted | TaskState::Working);
        let connection = self.upstream.connection.lock().clone();
        let Some(connection) =
            connection.filter(|it| is_running && it.can_subscribe() && self.error_at.is_none())
        else {
            return Box::pin(tokio_stream::empty());
        };
        let headers = self.headers.clone();
        let id = self.remote.task_id.clone();
        let answer_memory = self.upstream.answer_memory.clone();
        async move { connection.binding.subscribe(headers, &answer_memory, &id).await }
            .try_flatten_stream()
            .boxed()
    }

    /// Forwards events until the stream is over, or until one ends the turn. That one is returned as a
    /// task, which may have only a status.
    async fn forward_stream(&mut self, mut events: Events) -> Result<Option<Task>, Stopped> {
        let ends_turn = |status: &Option<TaskStatus>| {
            status.as_ref().is_some_and(|it| {
                it.state().is_terminal() || it.state() == TaskState::InputRequired
            })
        };
        let mut is_open = false;
        loop {
            let limit = if self.reply.is_some() { REPLY_IDLE_LIMIT } else { Duration::MAX };
            let next = match self.forwarder.wait_for(timeout(limit, events.next())).await? {
                Err(_) if self.is_still_working().await? => continue,
                next => next.unwrap_or(None),
            };
            match next {
                // A reply with no status after it completes the task.
                None => return Ok(self.reply.is_some().then(Task::default)),
                // A subscription is refused if the task has just ended, which the next read shows.
                Some(Err(error)) if !is_open => {
                    tracing::debug!(%error, "cannot subscribe");
                    return Ok(None);
                }
                Some(Err(error)) => {
                    tracing::warn!(%error, "the upstream's stream broke; reading its task instead");
                    self.forward_reply().await?;
                    self.error_at = (!error.is_outage()).then(Instant::now);
                    self.stream_error = Some(error);
                    return Ok(None);
                }
                Some(Ok(Payload::Message(more))) => {
                    self.reply = Some(join_reply(self.reply.take(), more))
                }
                Some(Ok(Payload::StatusUpdate(update))) if ends_turn(&update.status) => {
                    return Ok(Some(Task {
                        status: update.status,
                        metadata: update.metadata,
                        ..Default::default()
                    }));
                }
                Some(Ok(Payload::Task(task)))
                    if ends_turn(&task.status) && !self.is_stale(&task) =>
                {
                    return Ok(Some(task));
                }
                Some(Ok(event)) => {
                    self.forward_reply().await?;
                    // None of these ends the turn.
                    match event {
                        Payload::Task(task) => self.forward_task(task).await?,
                        update => self.forward_streamed(update).await?,
                    };
                }
            }
            is_open = true;
        }
    }

    async fn is_still_working(&mut self) -> Result<bool, Stopped> {
        let read = self.forwarder.wait_for(self.upstream.read(&self.headers, &self.remote)).await?;
        Ok(read.map_or_else(|error| error.is_outage(), |task| !task.state().is_settled()))
    }

    /// Ends the turn, with whatever the stored task holds that its stream left out.
    async fn finish(mut self, mut ending: Task) -> AgentResult {
        let has_output = self.reply.is_some()
            || !self.streamed.is_empty()
            || ending.status.as_ref().is_some_and(|it| it.state() != TaskState::Completed);
        if ending.artifacts.is_empty() {
            let limits = match (&ending.status, has_output) {
                (None, _) => (LAST_READ_LIMIT, REPLY_STALL_LIMIT),
                (_, true) => (LAST_READ_LIMIT, POLL_PAUSES[1]),
                (_, false) => (OUTAGE_LIMIT, STORE_LAG_LIMIT),
            };
            let read = self.upstream.read_settled(&self.headers, &self.remote, limits);
            match self.forwarder.wait_for(read).await? {
                Ok(mut stored) => {
                    let stored_status = stored.status.take().filter(|it| it.state().is_settled());
                    let same_state = |it: &TaskStatus| {
                        ending.status.as_ref().is_none_or(|ours| ours.state == it.state)
                    };
                    let stored_status = stored_status.filter(same_state);
                    let status = ending.status.take_if(|it| it.message.is_some());
                    stored.status = status.or(stored_status).or(ending.status);
                    if let Some(metadata) = ending.metadata {
                        stored.metadata.get_or_insert_default().0.fields.extend(metadata.0.fields);
                    }
                    ending = stored;
                }
                // An upstream that stores no tasks has nothing more to give.
                Err(UpstreamError::NotFound | UpstreamError::Refused(_)) => {}
                Err(error) if has_output => {
                    tracing::warn!(%error, "ending the task with what was streamed")
                }
                Err(error) => return give_up(self.forwarder.task, &self.remote, error),
            }
        }
        let status = ending
            .status
            .get_or_insert(TaskStatus { state: TaskState::Completed.into(), ..Default::default() });
        // A server may have stored only the last piece of the reply as the status's message.
        let is_piece = |said: &Message| self.reply.iter().any(|it| it.parts.ends_with(&said.parts));
        if self.reply.is_some() && status.message.as_ref().is_none_or(is_piece) {
            // The history would only repeat the reply's pieces.
            status.message = self.reply.take();
            ending.history = Vec::new();
        }
        self.forward_reply().await?;
        let status =
            self.forward_current_task(ending).await?.or_else(|| self.forwarder.pending_auth());
        Ok(self.forwarder.end(status.ok_or("the upstream's last status did not end the turn")?))
    }

    /// Some servers open a follow-up with the task as it was before the message.
    fn is_stale(&self, task: &Task) -> bool {
        self.remote.still_asks(task.status.as_ref()) && self.began.elapsed() < STALE_QUESTION_LIMIT
    }

    /// Forwards what our task lacks of `task`. Returns the status that ends the turn, if there is one.
    async fn forward_task(&mut self, mut task: Task) -> Result<Option<TaskStatus>, Stopped> {
        if self.is_stale(&task) {
            task.status = None;
            task.history = Vec::new();
        }
        self.forward_current_task(task).await
    }

    async fn forward_current_task(
        &mut self,
        mut task: Task,
    ) -> Result<Option<TaskStatus>, Stopped> {
        self.remote.name_artifacts(&mut task.artifacts);
        reconcile::drop_streamed_artifacts(self.ours.task(), &self.streamed, &mut task.artifacts);
        let ours = self.ours.task();
        let handle = &self.forwarder.task;
        let mut unseen = reconcile::unseen_messages(ours, &task, &translate::message_id(handle));
        // Some agents leave their answer or their question only in the history.
        let has_artifacts = !(task.artifacts.is_empty() && ours.artifacts.is_empty());
        let lacks_words = |it: &&mut TaskStatus| {
            it.message.is_none()
                && (it.state().is_interrupted() || it.state().is_terminal() && !has_artifacts)
        };
        if let Some(status) = task.status.as_mut().filter(lacks_words) {
            status.message = unseen.pop();
        }
        let updates = diff::missing(ours, task, handle.size_limit() / 2);
        for update in unseen.into_iter().map(progress).chain(updates) {
            if let Some(status) = self.forward(update).await? {
                return Ok(Some(status));
            }
        }
        Ok(None)
    }

    /// Forwards as progress the messages that have turned out not to be the reply.
    async fn forward_reply(&mut self) -> Result<(), Stopped> {
        let Some(message) = self.reply.take() else { return Ok(()) };
        self.forward(progress(message)).await.map(drop)
    }

    async fn forward_streamed(
        &mut self,
        mut update: Payload,
    ) -> Result<Option<TaskStatus>, Stopped> {
        if let Payload::ArtifactUpdate(chunk) = &mut update {
            let artifact = chunk.artifact.get_or_insert_default();
            reconcile::name_artifact(artifact);
            if artifact.parts.is_empty() {
                // Some agents close an artifact with a chunk that has no parts.
                let id = self
                    .remote
                    .artifact_ids
                    .get(&artifact.artifact_id)
                    .unwrap_or(&artifact.artifact_id);
                if !(chunk.last_chunk && self.ours.has_artifact(id)) {
                    return Ok(None);
                }
                artifact.parts = vec![Part::text("")];
                chunk.append = true;
            }
            chunk.append &= !self.remote.take_stale_id(artifact);
            self.streamed.insert(artifact.artifact_id.clone());
        }
        self.forward(update).await
    }

    async fn forward(&mut self, mut update: Payload) -> Result<Option<TaskStatus>, Stopped> {
        if let Payload::StatusUpdate(TaskStatusUpdateEvent { status: Some(status), .. }) =
            &mut update
        {
            self.remote.set_question(Some(status));
            status.message.take_if(|message| message.parts.is_empty());
            if let Some(message) = &mut status.message {
                message.reference_task_ids.clear();
            }
        }
        self.ours.apply(update.clone());
        self.last_update = Instant::now();
        self.error_at = None;
        let mut checkpoint = None;
        if self.remote != self.saved {
            self.saved.clone_from(&self.remote);
            checkpoint = serde_json::to_value(&self.remote).ok().map(Into::into);
        }
        self.forwarder.forward(update, checkpoint).await
    }
}

/// Ends a turn whose remote task is gone, or has stayed out of reach.
pub(super) fn give_up(task: TaskHandle, remote: &Remote, error: UpstreamError) -> AgentResult {
    tracing::warn!(%error, "giving the remote task up");
    if let UpstreamError::TooLarge(cause) = &error {
        return Ok(task.fail(format!("The upstream agent's answer is too large: {cause}.")));
    }
    if !matches!(error, UpstreamError::NotFound) {
        return Ok(task.fail("The upstream agent stayed unavailable."));
    }
    let mut forgotten = Remote::default();
    forgotten.context_id.clone_from(&remote.context_id);
    task.checkpoint_next(serde_json::to_value(forgotten)?);
    Ok(task.cut_short("The upstream agent no longer knows this task."))
}

/// Joins the pieces of a reply that comes as several messages.
pub(super) fn join_reply(so_far: Option<Message>, more: Message) -> Message {
    let Some(mut reply) = so_far else { return more };
    reply.parts.extend(more.parts);
    reply
}

fn progress(message: Message) -> Payload {
    let status =
        TaskStatus { state: TaskState::Working.into(), message: Some(message), timestamp: None };
    Payload::StatusUpdate(TaskStatusUpdateEvent { status: Some(status), ..Default::default() })
}
