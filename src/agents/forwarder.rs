//! Applies A2A events from a source, which is a program, a worker or an upstream server, to a task.

use std::pin::pin;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::diff;
use super::stop::unless_stopped;
use crate::proto::stream_response::Payload;
use crate::proto::{Message, Task, TaskState, TaskStatus, TaskStatusUpdateEvent, new_id};
use crate::{Call, JsonText, Outcome, Stopped, TaskHandle};

/// A source that has not ended this long after asking for credentials is taken to be waiting for
/// them.
const AUTH_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct EventForwarder {
    pub(super) task: TaskHandle,
    /// The request for credentials that the source made last, unless it has gone on since.
    auth: Mutex<Option<AuthRequest>>,
}

struct AuthRequest {
    message: Message,
    /// Whether clients have seen the request.
    is_shown: bool,
    /// The checkpoint that came with the request. It is saved when the request is shown.
    checkpoint: Option<JsonText>,
}

impl EventForwarder {
    pub(super) fn new(task: TaskHandle) -> Self {
        Self { task, auth: Mutex::default() }
    }

    /// Waits for the source's next output, unless the turn is stopped first.
    pub(super) async fn wait_for<T>(&self, next: impl Future<Output = T>) -> Result<T, Stopped> {
        let mut next = pin!(next);
        if self.auth.lock().as_ref().is_some_and(|it| !it.is_shown) {
            if let Ok(output) = timeout(AUTH_PAUSE, &mut next).await {
                return Ok(output);
            }
            self.show_auth().await?;
        }
        unless_stopped(&self.task, next).await
    }

    /// Applies an event. If it has a status that ends the turn, that is returned instead.
    pub(super) async fn forward(
        &self,
        event: Payload,
        checkpoint: Option<JsonText>,
    ) -> Result<Option<TaskStatus>, Stopped> {
        let Payload::Task(task) = event else { return self.update(Some(event), checkpoint).await };
        let mut updates = diff::missing(&Task::default(), task, usize::MAX);
        let last = updates.pop();
        for update in updates {
            self.update(Some(update), None).await?;
        }
        self.update(last, checkpoint).await
    }

    /// Saves a checkpoint that has no event, and waits until it is on disk.
    pub(super) async fn save(&self, checkpoint: Option<JsonText>) -> Result<(), Stopped> {
        let Some(checkpoint) = checkpoint else { return Ok(()) };
        self.show_auth().await?;
        self.task.checkpoint_text_next(checkpoint);
        self.task.flush().await
    }

    /// Makes a child. Its status event ends any wait for credentials.
    pub(super) async fn call(
        &self,
        call: Call,
        checkpoint: Option<JsonText>,
    ) -> Result<(), Stopped> {
        self.show_auth().await?;
        self.stage(checkpoint);
        self.forget_auth();
        self.task.call(call).await.map(drop)
    }

    /// Answers a child. That is another task's commit, so the checkpoint follows it.
    pub(super) async fn answer_child(
        &self,
        key: &str,
        answer: Message,
        checkpoint: Option<JsonText>,
    ) -> Result<(), Stopped> {
        self.show_auth().await?;
        self.task.answer_child(key, answer).await?;
        self.save(checkpoint).await
    }

    pub(super) async fn retry_child(
        &self,
        key: &str,
        new_key: &str,
        checkpoint: Option<JsonText>,
    ) -> Result<(), Stopped> {
        self.show_auth().await?;
        self.task.retry_child(key, new_key).await?;
        self.save(checkpoint).await
    }

    /// Returns the status that ends the turn if the source ended after asking for credentials.
    pub(super) fn pending_auth(&self) -> Option<TaskStatus> {
        let request = self.auth.lock().take()?;
        self.stage(request.checkpoint);
        Some(status(TaskState::AuthRequired, request.message))
    }

    pub(super) fn end(self, status: TaskStatus) -> Outcome {
        self.task.end(status.state(), status.message)
    }

    /// Shows clients the last request for credentials, since the source has not ended with it.
    pub(super) async fn show_auth(&self) -> Result<(), Stopped> {
        let message = match &mut *self.auth.lock() {
            Some(request) if !request.is_shown => {
                request.is_shown = true;
                self.stage(request.checkpoint.take());
                request.message.clone()
            }
            _ => return Ok(()),
        };
        self.task.await_auth(message).await
    }

    /// Makes a checkpoint commit with whatever happens to the task next.
    pub(super) fn stage(&self, checkpoint: Option<JsonText>) {
        if let Some(checkpoint) = checkpoint {
            self.task.checkpoint_text_next(checkpoint);
        }
    }

    /// As [`forward`](Self::forward), for anything but a whole task.
    async fn update(
        &self,
        update: Option<Payload>,
        mut checkpoint: Option<JsonText>,
    ) -> Result<Option<TaskStatus>, Stopped> {
        self.show_auth().await?;
        let (status, metadata) = match update {
            Some(Payload::ArtifactUpdate(update)) => {
                self.stage(checkpoint);
                return self.task.update_artifact(update).await.map(|()| None);
            }
            Some(Payload::StatusUpdate(TaskStatusUpdateEvent { status, metadata, .. })) => {
                (status.unwrap_or_default(), metadata)
            }
            Some(Payload::Message(message)) => (status(TaskState::Completed, message), None),
            Some(Payload::Task(_)) | None => Default::default(),
        };
        let state = status.state();
        let stops = state.is_settled();
        // A working status without a message matters only when it ends a wait for credentials.
        let resumes =
            state == TaskState::Working && status.message.is_none() && self.auth.lock().is_some();
        if metadata.is_some() || resumes {
            self.stage(checkpoint.take_if(|_| !stops && status.message.is_none()));
            self.forget_auth();
            self.task.set_metadata(metadata.unwrap_or_default()).await?;
        }
        if state == TaskState::AuthRequired {
            let mut message =
                status.message.unwrap_or_else(|| "The agent needs credentials.".into());
            // A fixed id makes the request enter the history once, however often it is shown.
            if message.message_id.is_empty() {
                message.message_id = new_id();
            }
            *self.auth.lock() = Some(AuthRequest { message, is_shown: false, checkpoint });
        } else if stops {
            self.stage(checkpoint);
            return Ok(Some(status));
        } else if let Some(message) = status.message {
            self.stage(checkpoint);
            self.forget_auth();
            self.task.progress(message).await?;
        } else {
            self.save(checkpoint).await?;
        }
        Ok(None)
    }

    fn forget_auth(&self) {
        *self.auth.lock() = None;
    }
}

fn status(state: TaskState, message: Message) -> TaskStatus {
    TaskStatus { state: state.into(), message: Some(message), timestamp: None }
}
