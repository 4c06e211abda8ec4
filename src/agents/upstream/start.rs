//! The start of a turn against the upstream: sending the message, or rejoining the remote task.

use futures_util::{FutureExt, StreamExt};
use http::HeaderMap;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::binding::{Events, UpstreamError};
use super::follow::{self, REPLY_IDLE_LIMIT, RemoteFollower};
use super::remote::{self, OUTAGE_LIMIT, Remote};
use super::{Upstream, translate};
use crate::agents::stop::unless_stopped;
use crate::proto::stream_response::Payload;
use crate::proto::{Message, Role, SendMessageRequest, Task, TaskState};
use crate::{AgentResult, StopReason, Stopped, Turn};

/// How the upstream answered a message.
enum Opening {
    Reply(Message),
    /// The first event of a task, any messages that came before it, and the events after it.
    Task(Box<Payload>, Option<Message>, Events),
    /// The stream broke off before it named a task or finished its reply.
    CutOff(UpstreamError),
}

pub(super) async fn run(upstream: &Upstream, turn: Turn) -> AgentResult {
    let saved: Remote =
        turn.checkpoint().cloned().map(serde_json::from_value).transpose()?.unwrap_or_default();
    let mut remote = saved.clone();
    let headers = translate::headers(&turn, upstream.settings.headers.clone());
    let is_continued = !remote.task_id.is_empty();
    let is_rerun = turn.attempt() > 1;
    if is_continued && is_rerun {
        let last_message = turn.task().and_then(|task| task.history.last());
        if last_message.is_some_and(|message| message.role() == Role::Agent) {
            // An earlier attempt forwarded the question, so this turn's message is not its answer.
            remote.set_question(None);
        }
        match unless_stopped(&turn, upstream.read_through_outage(&headers, &remote, OUTAGE_LIMIT))
            .await?
        {
            // The crash came before the answer to this question was passed on.
            Ok(task) if remote.still_asks(task.status.as_ref()) => {}
            read => return rejoin(upstream, headers, remote, turn, read).await,
        }
    }

    let known_context = translate::known_context(&turn, &remote).await?;
    let proposes_context = known_context.is_none() && !is_continued;
    let mut request = translate::request(&turn, &remote, known_context).await?;
    let mut opening = send_through_outage(upstream, &turn, &headers, &request).await?;
    // Some upstreams take only the context ids that they issued. Any other refusal may have come from
    // an agent that had already acted, so its message is not sent again.
    let refuses_context = match &opening {
        Err(UpstreamError::Refused(reason)) => reason.to_lowercase().contains("context"),
        Err(UpstreamError::NotFound) => true,
        _ => false,
    };
    if proposes_context && refuses_context {
        request.message.get_or_insert_default().context_id.clear();
        opening = send_through_outage(upstream, &turn, &headers, &request).await?;
    }
    let (first, said, rest) = match opening {
        Ok(Opening::Task(first, said, rest)) => (*first, said, rest),
        Ok(Opening::Reply(reply)) => {
            translate::remember_context(&turn, &reply.context_id);
            return Ok(turn.reply(Message { reference_task_ids: Vec::new(), ..reply }));
        }
        Err(UpstreamError::Refused(reason)) => {
            // The remote task may have stopped waiting, as when credentials reach it another way.
            if is_continued
                && let Ok(task) = upstream.read(&headers, &remote).await
                && !task.state().is_interrupted()
            {
                return rejoin(upstream, headers, remote, turn, Ok(task)).await;
            }
            let state = if is_continued { TaskState::Failed } else { TaskState::Rejected };
            let reason = format!("The upstream agent refused the message: {reason}");
            return Ok(turn.accept().end(state, Some(reason.into())));
        }
        Err(error @ UpstreamError::Down(_)) if can_be_sent_again(&turn) => {
            tracing::warn!(%error, "cannot pass the message on");
            return Ok(turn.unavailable(follow::UNAVAILABLE));
        }
        // The agent may have done the work, so only the operator's `max-attempts` can repeat it.
        Ok(Opening::CutOff(error)) | Err(error @ UpstreamError::Interrupted(_)) => {
            tracing::warn!(%error, "the upstream's answer was cut off");
            if is_continued {
                let read = upstream.read_through_outage(&headers, &remote, OUTAGE_LIMIT);
                let read = unless_stopped(&turn, read).await?;
                return rejoin(upstream, headers, remote, turn, read).await;
            }
            return Ok(turn.accept().cut_short("The upstream agent's answer was cut off."));
        }
        Err(error @ UpstreamError::Broken(_)) => return Err(error.into()),
        Err(error) => return follow::give_up(turn.accept(), &remote, error),
    };

    if is_rerun && !is_continued && turn.message().task_id.is_empty() {
        // The task starts over, so whatever an earlier attempt wrote is to be replaced.
        let left = turn.task().into_iter().flat_map(|task| &task.artifacts);
        remote.stale_artifacts = left.map(|artifact| artifact.artifact_id.clone()).collect();
    }
    // Some upstreams begin a new task for every message, an answer included.
    remote.adopt(&first, &translate::message_id(&turn));
    let checkpoint = serde_json::to_value(&remote)?;
    turn.checkpoint_next(checkpoint.clone());
    let task = turn.accept();
    if remote.task_id != saved.task_id
        && let Err(stopped) = task.save_checkpoint(checkpoint.clone()).await
    {
        // If the remote task's id was not stored, nothing else would ever cancel or rejoin it.
        if task.checkpoint_of(task.task_id()).await.ok().flatten() != Some(checkpoint) {
            cancel_detached(upstream, std::future::ready(Some(remote))).await;
        }
        return Err(stopped.into());
    }
    let events = tokio_stream::iter(said.map(Payload::Message).into_iter().chain([first]).map(Ok));
    RemoteFollower::new(upstream, headers, remote, task).follow(events.chain(rest).boxed()).await
}

/// Goes on following a remote task that has just been read, or gives up if it could not be.
async fn rejoin(
    upstream: &Upstream,
    headers: HeaderMap,
    remote: Remote,
    turn: Turn,
    read: Result<Task, UpstreamError>,
) -> AgentResult {
    match read {
        Ok(task) => {
            RemoteFollower::new(upstream, headers, remote, turn.accept()).rejoin(task).await
        }
        Err(error) => follow::give_up(turn.accept(), &remote, error),
    }
}

/// Whether the client can be told to try again: it has no task yet, or one that goes back to waiting.
fn can_be_sent_again(turn: &Turn) -> bool {
    !turn.has_task() || (!turn.message().task_id.is_empty() && turn.attempt() == 1)
}

/// Sends the message. If its client cannot be asked to try again, this does so while the upstream is down.
async fn send_through_outage(
    upstream: &Upstream,
    turn: &Turn,
    headers: &HeaderMap,
    request: &SendMessageRequest,
) -> Result<Result<Opening, UpstreamError>, Stopped> {
    let began = Instant::now();
    let mut backoff = remote::backoff();
    loop {
        match send(upstream, turn, headers.clone(), request.clone()).await {
            Ok(opening) => return opening.map(Ok),
            Err(UpstreamError::Down(cause))
                if !can_be_sent_again(turn) && began.elapsed() < OUTAGE_LIMIT =>
            {
                tracing::debug!(cause, "the upstream is unavailable; trying again");
                unless_stopped(turn, backoff.wait()).await?;
            }
            Err(error) => return Ok(Err(error)),
        }
    }
}

/// Returns `Stopped` inside the result if the turn is stopped before the upstream has answered.
async fn send(
    upstream: &Upstream,
    turn: &Turn,
    headers: HeaderMap,
    request: SendMessageRequest,
) -> Result<Result<Opening, Stopped>, UpstreamError> {
    let sent = upstream.with_connection(async |connection| {
        if let Some(stopped) = turn.stopped().now_or_never() {
            return Ok(Err(stopped));
        }
        let answer_memory = upstream.answer_memory.clone();
        let mut opening = Box::pin(async move {
            let sent =
                connection.binding.send(headers, &answer_memory, request, connection.streams());
            read_opening(sent.await?).await
        });
        let stopped = match unless_stopped(turn, &mut opening).await {
            Ok(opening) => return opening.map(Ok),
            Err(stopped) => stopped,
        };
        // A recovered turn rejoins the task that its checkpoint names. Nothing knows of any other.
        let goes_on = matches!(stopped.reason(), StopReason::Superseded | StopReason::Draining);
        if !(goes_on && turn.checkpoint().is_some()) {
            let named = opening.map(|opening| {
                let Ok(Opening::Task(first, ..)) = opening else { return None };
                let mut remote = Remote::default();
                remote.adopt(&first, "");
                Some(remote)
            });
            cancel_detached(upstream, named).await;
        }
        Ok(Err(stopped))
    });
    sent.await
}

/// Reads up to the first event of a task, or else a whole reply, which may come as several messages.
async fn read_opening(mut events: Events) -> Result<Opening, UpstreamError> {
    let mut reply = None;
    loop {
        let next = match reply {
            None => events.next().await,
            Some(_) => timeout(REPLY_IDLE_LIMIT, events.next()).await.unwrap_or(None),
        };
        match (next, reply.take()) {
            (Some(Ok(Payload::Message(more))), so_far) => {
                reply = Some(follow::join_reply(so_far, more))
            }
            (Some(Ok(first)), said) => return Ok(Opening::Task(first.into(), said, events)),
            (Some(Err(error @ UpstreamError::TooLarge(_))), _) => return Err(error),
            (Some(Err(error @ UpstreamError::Interrupted(_))), _) | (Some(Err(error)), Some(_)) => {
                return Ok(Opening::CutOff(error));
            }
            (Some(Err(error)), None) => return Err(error),
            (None, Some(reply)) => return Ok(Opening::Reply(reply)),
            (None, None) => {
                return Ok(Opening::CutOff(UpstreamError::Broken(
                    "its stream ended at once".into(),
                )));
            }
        }
    }
}

/// Cancels a remote task once it is known. The upstream may take longer to name it than a stopped
/// turn is kept, so the work goes on in a task of its own.
async fn cancel_detached(
    upstream: &Upstream,
    remote: impl Future<Output = Option<Remote>> + Send + 'static,
) {
    let upstream = upstream.with_answer_memory(upstream.answer_memory.clone());
    let cancel = async move { upstream.cancel(&remote.await.unwrap_or_default()).await };
    let logged = async move {
        if let Err(cause) =
            timeout(OUTAGE_LIMIT, cancel).await.map_err(UpstreamError::down).flatten()
        {
            tracing::warn!(%cause, "cannot cancel the remote task of a stopped turn");
        }
    };
    let _ = tokio::spawn(logged.in_current_span()).await;
}
