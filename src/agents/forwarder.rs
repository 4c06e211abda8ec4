//! Applies A2A events from a source, which is a program, a worker or an upstream server, to a task.

use std::pin::pin;
use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::timeout;

use super::diff;
use crate::basics::offload::HEAVY_BYTES;
use crate::proto::stream_response::Payload;
use crate::proto::{JsonText, Message, Task, TaskState, TaskStatus, TaskStatusUpdateEvent, new_id};
use crate::task::{Weight, check};
use crate::{Call, Outcome, Stopped, TaskHandle, Wait};

/// A source that has not ended this long after asking for credentials is taken to be waiting for
/// them.
const AUTH_PAUSE: Duration = Duration::from_millis(250);

/// What a source does about its task's children, or its own waiting.
pub(super) enum Command {
    Call(Box<Call>),
    Answer(String, Box<Message>),
    Wait(Wait),
}

pub(super) struct EventForwarder {
    pub(super) task: TaskHandle,
    /// The request for credentials that the source made last, and whether clients have seen it.
    auth: Option<(Message, bool)>,
    /// The checkpoint that came with a request for credentials that clients have not yet seen.
    auth_checkpoint: Option<JsonText>,
}

impl EventForwarder {
    pub(super) fn new(task: TaskHandle) -> Self {
        Self { task, auth: None, auth_checkpoint: None }
    }

    /// Waits for the source's next output, unless the turn is stopped first.
    pub(super) async fn wait_for<T>(
        &mut self,
        next: impl Future<Output = T>,
    ) -> Result<T, Stopped> {
        let mut next = pin!(next);
        if let Some((_, false)) = self.auth {
            if let Ok(output) = timeout(AUTH_PAUSE, &mut next).await {
                return Ok(output);
            }
            self.announce_auth().await?;
        }
        tokio::select! {
            biased;
            stopped = self.task.stopped() => Err(stopped),
            output = next => Ok(output),
        }
    }

    /// As [`forward`](Self::forward), for an event that may also be a whole task.
    pub(super) async fn forward_event(
        &mut self,
        event: Option<Payload>,
        checkpoint: Option<impl Into<JsonText>>,
    ) -> Result<Option<TaskStatus>, Stopped> {
        let Some(Payload::Task(task)) = event else { return self.forward(event, checkpoint).await };
        let mut updates = diff::missing(&Task::default(), task, usize::MAX);
        let last = updates.pop();
        for update in updates {
            self.forward(Some(update), None::<JsonText>).await?;
        }
        self.forward(last, checkpoint).await
    }

    /// Applies one update. If it is a status that ends the turn, it is returned instead. A task
    /// snapshot must have been turned into updates first.
    pub(super) async fn forward(
        &mut self,
        update: Option<Payload>,
        checkpoint: Option<impl Into<JsonText>>,
    ) -> Result<Option<TaskStatus>, Stopped> {
        let mut checkpoint: Option<JsonText> = checkpoint.map(Into::into);
        self.announce_auth().await?;
        let (status, metadata) = match update {
            Some(Payload::ArtifactUpdate(update)) => {
                self.stage(checkpoint);
                return self.task.update_artifact(update).await.map(|()| None);
            }
            Some(Payload::StatusUpdate(TaskStatusUpdateEvent { status, metadata, .. })) => {
                (status.unwrap_or_default(), metadata)
            }
            Some(Payload::Message(message)) => (
                TaskStatus {
                    state: TaskState::Completed.into(),
                    message: Some(message),
                    timestamp: None,
                },
                None,
            ),
            Some(Payload::Task(_)) | None => Default::default(),
        };
        let state = status.state();
        let stops = state.is_settled();
        // A working status without a message matters only when it ends a wait for credentials.
        let resumes =
            state == TaskState::Working && self.auth.is_some() && status.message.is_none();
        if let Some(metadata) = metadata.or_else(|| resumes.then(Default::default)) {
            self.stage(checkpoint.take_if(|_| !stops && status.message.is_none()));
            self.auth = None;
            self.task.set_metadata(metadata).await?;
        }
        if state == TaskState::AuthRequired {
            let mut request =
                status.message.unwrap_or_else(|| "The agent needs credentials.".into());
            // A fixed id makes the request enter the history once, however often it is shown.
            if request.message_id.is_empty() {
                request.message_id = new_id();
            }
            self.auth = Some((request, false));
            self.auth_checkpoint = checkpoint;
        } else if stops {
            self.stage(checkpoint);
            return Ok(Some(status));
        } else if let Some(message) = status.message {
            self.stage(checkpoint);
            self.auth = None;
            self.task.progress(message).await?;
        } else if let Some(checkpoint) = checkpoint {
            self.task.save_checkpoint_text(checkpoint).await?;
        }
        Ok(None)
    }

    /// Carries out a command. If it is a wait, which ends the turn, it is returned instead.
    pub(super) async fn command(
        &mut self,
        command: Command,
        checkpoint: Option<impl Into<JsonText>>,
    ) -> Result<Option<Wait>, Stopped> {
        let checkpoint: Option<JsonText> = checkpoint.map(Into::into);
        self.announce_auth().await?;
        match command {
            Command::Call(call) => {
                self.stage(checkpoint);
                self.auth = None;
                self.task.call(*call).await.map(|_| None)
            }
            // The answer is another task's commit, so the checkpoint follows it.
            Command::Answer(key, message) => {
                self.task.answer_child(&key, *message).await?;
                self.forward(None, checkpoint).await.map(|_| None)
            }
            Command::Wait(wait) => {
                self.stage(checkpoint);
                Ok(Some(wait))
            }
        }
    }

    /// Returns the status that ends the turn if the source ended after asking for credentials.
    pub(super) fn pending_auth(&mut self) -> Option<TaskStatus> {
        let (request, _) = self.auth.take()?;
        let checkpoint = self.auth_checkpoint.take();
        self.stage(checkpoint);
        Some(TaskStatus {
            state: TaskState::AuthRequired.into(),
            message: Some(request),
            timestamp: None,
        })
    }

    /// Ends the turn of a source that has ended well, without a final state.
    pub(super) fn finish(mut self) -> Outcome {
        match self.pending_auth() {
            Some(status) => self.end(status),
            None => self.task.complete(),
        }
    }

    pub(super) fn end(self, status: TaskStatus) -> Outcome {
        self.task.end(status.state(), status.message)
    }

    async fn announce_auth(&mut self) -> Result<(), Stopped> {
        let Some((request, seen @ false)) = &mut self.auth else { return Ok(()) };
        *seen = true;
        let request = request.clone();
        let checkpoint = self.auth_checkpoint.take();
        self.stage(checkpoint);
        self.task.await_auth(request).await
    }

    fn stage(&self, checkpoint: Option<JsonText>) {
        if let Some(checkpoint) = checkpoint {
            self.task.checkpoint_text_next(checkpoint);
        }
    }
}

/// Checks an event from a program or a worker, and gives ids to whole artifacts that have none.
pub(super) fn check_event(event: &mut Payload) -> Result<(), String> {
    let checked = match event {
        Payload::Message(message) => check::message(message).map_err(|it| it.within("message")),
        Payload::StatusUpdate(update) => {
            let status = update.status.as_ref().filter(|it| it.state() != TaskState::Unspecified);
            let said = &status.ok_or("statusUpdate.status.state: is required")?.message;
            said.iter()
                .try_for_each(check::message)
                .map_err(|it| it.within("statusUpdate.status.message"))
        }
        Payload::ArtifactUpdate(update) => {
            let artifact =
                update.artifact.as_mut().ok_or("artifactUpdate.artifact: is required")?;
            if artifact.artifact_id.is_empty() && !update.append {
                artifact.artifact_id = new_id();
            }
            check::artifact(artifact).map_err(|it| it.within("artifactUpdate.artifact"))
        }
        Payload::Task(Task { artifacts, .. }) => {
            let unnamed = artifacts.iter_mut().filter(|it| it.artifact_id.is_empty());
            unnamed.for_each(|it| it.artifact_id = new_id());
            artifacts.iter().try_for_each(check::artifact).map_err(|it| it.within("task.artifacts"))
        }
    };
    checked.map_err(|error| error.message)
}

/// Refuses an event of `size` bytes that would take too much memory once it is decoded.
pub(super) fn check_weight(size: usize, weigh: impl FnOnce() -> Weight) -> Result<(), String> {
    const LIMIT: ByteSize = ByteSize::mib(256);
    match size > HEAVY_BYTES && weigh().bytes() as u64 > LIMIT.as_u64() {
        true => Err(format!("it has so many values that they would take over {LIMIT} of memory")),
        false => Ok(()),
    }
}
