//! What an agent can do to the task that it has accepted.

use std::ops::Deref;

use serde_json::Value as Json;

use super::{Ending, Incoming, Outcome, Stopped};
use crate::proto::{Artifact, Message, Part, Struct, TaskArtifactUpdateEvent, TaskState, new_id};
use crate::runtime::Staged;
use crate::task::{Change, Input, Interruption, Status, is_servers_key};

/// A working task.
///
/// A call returns once its event is queued, and clients see the event once it is on disk. Output
/// that breaks a rule or a limit fails the task with that reason, and the call gives [`Stopped`].
#[derive(Debug)]
pub struct TaskHandle(pub(super) Incoming);

impl TaskHandle {
    /// Says how the work is going.
    pub async fn progress(&self, message: impl Into<Message>) -> Result<(), Stopped> {
        self.emit(Change::Status(Status::new(TaskState::Working, Some(message.into())))).await
    }

    /// Merges `metadata` into the task's, with a working status that has no message. The keys
    /// `a2ad/parent` and `a2ad/child/KEY` are the server's own, and are left as they are.
    pub async fn set_metadata(&self, mut metadata: Struct) -> Result<(), Stopped> {
        metadata.0.fields.retain(|key, _| !is_servers_key(key));
        let status = Status { metadata: Some(metadata), ..Status::new(TaskState::Working, None) };
        self.emit(Change::Status(status)).await
    }

    /// Makes the task auth-required while the turn runs on, for credentials that arrive some other
    /// way. The next status ends the wait. A client's message stops this turn and starts another.
    pub async fn await_auth(&self, message: impl Into<Message>) -> Result<(), Stopped> {
        let status = Status::new(TaskState::AuthRequired, Some(message.into()));
        self.emit(Change::Status(Status { keeps_running: true, ..status })).await
    }

    /// Adds a whole artifact, or replaces the one with its id. Returns the id, which is made up
    /// if the artifact has none.
    pub async fn add_artifact(&self, mut artifact: Artifact) -> Result<String, Stopped> {
        if artifact.artifact_id.is_empty() {
            artifact.artifact_id = new_id();
        }
        let id = artifact.artifact_id.clone();
        let update = TaskArtifactUpdateEvent {
            artifact: Some(artifact),
            last_chunk: true,
            ..Default::default()
        };
        self.update_artifact(update).await.map(|()| id)
    }

    /// Begins a new artifact that arrives in chunks.
    pub fn stream_artifact(&self, name: impl Into<String>) -> ArtifactStream<'_> {
        ArtifactStream { task: self, id: new_id(), name: Some(name.into()) }
    }

    /// Sends an artifact update as given, apart from its task and context ids. Use it to carry on
    /// with an artifact after a rerun, or to relay another agent's updates.
    pub async fn update_artifact(&self, update: TaskArtifactUpdateEvent) -> Result<(), Stopped> {
        // The agent may itself close or replace a file that it began as a stream.
        if let Some(artifact) = &update.artifact
            && (update.last_chunk || !update.append)
        {
            self.unfinished_files.lock().remove(&artifact.artifact_id);
        }
        self.emit(Change::Artifact(update.into())).await
    }

    /// Saves a checkpoint and waits until it, and all before it, is on disk.
    /// [`checkpoint_next`](Incoming::checkpoint_next) does not wait.
    pub async fn save_checkpoint(&self, checkpoint: impl Into<Json>) -> Result<(), Stopped> {
        self.checkpoint_next(checkpoint);
        self.flush().await
    }

    /// Waits until all that the agent has done is on disk, with any checkpoint that was to be saved
    /// [next](Incoming::checkpoint_next).
    pub async fn flush(&self) -> Result<(), Stopped> {
        self.0.write(Input::Accept)?;
        self.0.attempt.flush().await
    }

    /// Completes the task.
    pub fn complete(self) -> Outcome {
        self.end(TaskState::Completed, None)
    }

    /// Completes the task with a last word.
    pub fn complete_with(self, message: impl Into<Message>) -> Outcome {
        self.end(TaskState::Completed, Some(message.into()))
    }

    /// Fails the task with a reason that the client will see.
    pub fn fail(self, reason: impl Into<Message>) -> Outcome {
        self.end(TaskState::Failed, Some(reason.into()))
    }

    /// Ends the task as one that the agent will not do.
    pub fn reject(self, reason: impl Into<Message>) -> Outcome {
        self.end(TaskState::Rejected, Some(reason.into()))
    }

    /// Asks a question. The client's answer starts the next turn.
    pub fn input_required(self, question: impl Into<Message>) -> Outcome {
        self.end(TaskState::InputRequired, Some(question.into()))
    }

    /// Asks for credentials. The client's next message starts the next turn.
    pub fn auth_required(self, request: impl Into<Message>) -> Outcome {
        self.end(TaskState::AuthRequired, Some(request.into()))
    }

    /// Gives up this attempt, because work that it relied on was lost. The turn runs again if it has
    /// [attempts left](crate::AgentConfig::max_attempts), after a pause, and otherwise fails with this
    /// reason. Once the [server is stopping](Incoming::server_stopping), a rerun uses up no attempt.
    pub fn cut_short(self, reason: impl Into<String>) -> Outcome {
        self.interrupt(reason.into(), Interruption::Crash)
    }

    pub(crate) fn interrupt(self, reason: String, cause: Interruption) -> Outcome {
        let attempt = &self.0.attempt;
        let cause = if attempt.is_drained() { Interruption::Drain } else { cause };
        // A staged checkpoint makes the turn resumable, so it is saved first.
        let _ = self.0.write(Input::Record);
        let rerun = attempt.turn.announce_rerun(true);
        let _ = self.0.write(Input::CutShort { reason, cause, rerun });
        Outcome(Ending::Written)
    }

    /// Ends the turn in a state known only at run time, which must be terminal or interrupted.
    pub fn end(self, state: TaskState, message: Option<Message>) -> Outcome {
        if state == TaskState::Completed {
            self.replace_unfinished_files();
        }
        self.0.end(Input::Output(Change::Status(Status::new(state, message))))
    }

    async fn emit(&self, change: Change) -> Result<(), Stopped> {
        self.0.write(Input::Output(change))?;
        self.pace().await;
        Ok(())
    }

    /// Waits while too much is uncommitted, and now and then lets other work run.
    pub(crate) async fn pace(&self) {
        self.0.attempt.turn.writer.wait_for_room().await;
        tokio::task::coop::consume_budget().await;
    }
}

impl Deref for TaskHandle {
    type Target = Incoming;

    fn deref(&self) -> &Incoming {
        &self.0
    }
}

impl Incoming {
    pub(super) fn write(&self, input: Input) -> Result<(), Stopped> {
        let checkpoint = self.staged.lock().checkpoint.take();
        self.attempt.write(input, Staged { checkpoint, ..Staged::default() })
    }

    pub(super) fn end(self, input: Input) -> Outcome {
        self.attempt.end(input, self.staged.into_inner());
        Outcome(Ending::Written)
    }
}

/// An artifact being sent chunk by chunk.
#[derive(Debug)]
pub struct ArtifactStream<'a> {
    task: &'a TaskHandle,
    id: String,
    /// The name is sent with the first chunk only.
    name: Option<String>,
}

impl ArtifactStream<'_> {
    /// The artifact's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Appends a chunk.
    pub async fn write(&mut self, chunk: impl Into<Part>) -> Result<(), Stopped> {
        self.send(chunk.into(), false).await
    }

    /// Appends a chunk, and marks it as the last. An empty text only closes the artifact.
    pub async fn finish(mut self, chunk: impl Into<Part>) -> Result<(), Stopped> {
        self.send(chunk.into(), true).await
    }

    async fn send(&mut self, part: Part, last_chunk: bool) -> Result<(), Stopped> {
        let chunk = Artifact::new(self.name.take().unwrap_or_default(), part);
        let artifact = Some(Artifact { artifact_id: self.id.clone(), ..chunk });
        let update =
            TaskArtifactUpdateEvent { artifact, append: true, last_chunk, ..Default::default() };
        self.task.update_artifact(update).await
    }
}
