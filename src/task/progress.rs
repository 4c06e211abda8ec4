//! Which change may follow, and the event that it becomes.

use std::collections::BTreeSet;
use std::sync::Arc;

use prost::Message as _;

use super::event::drop_closing_part;
use super::{CHILD_KEY_PREFIX, Event, Refusal, Terms, TurnRequest, check};
use crate::error::{Error, Kind, Result};
use crate::proto::stream_response::Payload;
use crate::proto::{
    Artifact, Message, Role, Struct, Task, TaskArtifactUpdateEvent, TaskState, TaskStatus,
    TaskStatusUpdateEvent, Timestamp, new_id,
};

/// How much of a failure's cause is stored.
const CAUSE_BYTES: usize = 16 << 10;

/// Something that is to happen to a task. Its content has passed [`super::check`].
/// What is large is boxed, since a change is moved many times on its way to the log.
#[derive(Clone)]
pub(crate) enum Change {
    /// The message of this first request becomes a submitted task.
    Create(Arc<TurnRequest>),
    /// The agent answers the first message directly, and no task ever exists.
    Reply(Box<Message>),
    /// The agent is unavailable for the first message, and no task ever exists.
    Decline(String),
    /// The agent answers the first message with an error, and no task ever exists.
    Refuse(Box<Refusal>),
    /// The client's next message moves an interrupted task to this state.
    Answer(Arc<TurnRequest>, TaskState),
    Status(Status),
    Artifact(Box<TaskArtifactUpdateEvent>),
    /// The artifact with this id is removed. A2A has no event for that, so subscribers see it emptied.
    RemoveArtifact(String),
}

#[derive(Clone, Default)]
pub(crate) struct Status {
    pub(crate) state: TaskState,
    pub(crate) message: Option<Box<Message>>,
    pub(crate) metadata: Option<Struct>,
    /// The agent waits for credentials without ending its turn.
    pub(crate) keeps_running: bool,
    /// The message is a question that the history already has.
    pub(crate) asks_again: bool,
    /// The agent was unavailable for this reason, so the task goes back to waiting.
    pub(crate) declined: Option<Box<str>>,
    /// The agent has answered the turn's message with this error.
    pub(crate) refusal: Option<Box<Refusal>>,
    pub(crate) terms: Option<Box<Terms>>,
}

impl Change {
    /// The encoded size of the content that an agent gave, after checking that it is valid.
    pub(crate) fn checked_size(&self) -> Result<usize> {
        match self {
            Self::Status(Status { message, metadata, .. }) => {
                let checked = message.as_deref().map_or(Ok(()), check::message);
                checked.map_err(|error| error.within("message"))?;
                check::metadata(metadata)?;
                Ok(message.as_ref().map_or(0, |it| it.encoded_len())
                    + metadata.as_ref().map_or(0, |it| it.encoded_len()))
            }
            Self::Artifact(update) => {
                let artifact = update.artifact.as_ref();
                let artifact = artifact.ok_or_else(|| Error::invalid("artifact", "is required"))?;
                check::artifact(artifact).map_err(|error| error.within("artifact"))?;
                check::metadata(&update.metadata).map(|()| update.encoded_len())
            }
            Self::Create(..)
            | Self::Reply(_)
            | Self::Decline(_)
            | Self::Refuse(_)
            | Self::Answer(..)
            | Self::RemoveArtifact(_) => Ok(0),
        }
    }
}

impl Status {
    pub(crate) fn new(state: TaskState, message: Option<Message>) -> Self {
        Self { state, message: message.map(Box::new), ..Self::default() }
    }

    /// The status of a task that goes back to its question, since the answer was not taken.
    pub(crate) fn asking_again(state: TaskState, question: Option<Box<Message>>) -> Self {
        Self { state, message: question, asks_again: true, ..Self::default() }
    }

    pub(crate) fn ends_turn(&self) -> bool {
        self.state.is_terminal() || (self.state.is_interrupted() && !self.keeps_running)
    }
}

/// How far a task's log has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    /// Unspecified while no task exists.
    pub(crate) state: TaskState,
    /// The status time in microseconds. Clients see milliseconds; the rest orders the list.
    pub(crate) stamp: i64,
    /// The number of events.
    pub(crate) seq: i64,
    /// The encoded size of all events.
    pub(crate) size: i64,
}

impl Position {
    pub(crate) fn status(self, message: Option<Message>) -> TaskStatus {
        status(self.state, message, self.stamp)
    }
}

/// All that must be known of a task to append to it.
#[derive(Clone)]
pub(crate) struct Progress {
    pub(crate) task_id: String,
    pub(crate) context_id: String,
    pub(crate) at: Position,
    pub(crate) artifact_ids: BTreeSet<String>,
    pub(crate) size_limit: usize,
    pub(crate) joins_text: bool,
    /// The artifacts that file streams write. Their chunks are joined even if `joins_text` is off.
    pub(crate) file_ids: BTreeSet<String>,
    /// The number of the attempt that writes the next event.
    pub(crate) attempt: u32,
    /// The end of what the turn has said about its own errors. It is stored only if the task fails.
    pub(crate) diagnostics: Vec<u8>,
    /// The step that the turn has named as the cause of its error. It too is stored only if the task fails.
    pub(crate) failed_step: Option<u32>,
}

impl Progress {
    pub(crate) fn new(
        task_id: String,
        context_id: String,
        at: Position,
        size_limit: usize,
    ) -> Self {
        Self {
            task_id,
            context_id,
            at,
            artifact_ids: BTreeSet::new(),
            size_limit,
            joins_text: false,
            file_ids: BTreeSet::new(),
            attempt: 1,
            diagnostics: Vec::new(),
            failed_step: None,
        }
    }

    pub(crate) fn add_diagnostics(&mut self, bytes: &[u8]) {
        // The old bytes are dropped in large steps, so that each byte is moved only once or twice.
        if self.diagnostics.len() > 2 * CAUSE_BYTES {
            self.diagnostics = last(&self.diagnostics).into();
        }
        self.diagnostics.extend(last(bytes));
    }

    /// Whether the first message has become a task.
    pub(crate) fn has_task(&self) -> bool {
        self.at.state != TaskState::Unspecified
    }

    /// Turns `change` into the next event, or refuses it and stays as it was.
    pub(crate) fn advance(&mut self, mut change: Change, now: i64) -> Result<Event> {
        self.admit(&change)?;
        let stamp = now.max(self.at.stamp + 1);
        let mut at = self.at;
        let mut new_artifact = None;
        match &mut change {
            Change::Create(..) => (at.state, at.stamp) = (TaskState::Submitted, stamp),
            Change::Reply(_) | Change::Decline(_) | Change::Refuse(_) => at.stamp = stamp,
            Change::Answer(_, state) | Change::Status(Status { state, .. }) => {
                at.state = *state;
                at.stamp = stamp;
            }
            Change::Artifact(update) => {
                let id = update.artifact.as_ref().map(|artifact| &artifact.artifact_id);
                new_artifact = id.filter(|id| !self.artifact_ids.contains(*id)).cloned();
                update.append &= new_artifact.is_none();
            }
            Change::RemoveArtifact(id) => {
                self.artifact_ids.remove(id);
            }
        }
        let mut event = self.event(change, stamp);
        event.earlier_attempts = self.attempt.saturating_sub(1);
        if at.state == TaskState::Failed {
            event.cause = String::from_utf8_lossy(last(&self.diagnostics)).trim_end().into();
            event.failed_step = self.failed_step;
        }
        let size = self.at.size + event.encoded_len() as i64;
        // A full task must still be able to end.
        if size as u64 > self.size_limit as u64 && !at.state.is_terminal() {
            return Err(Error::too_large("task", self.size_limit));
        }
        self.artifact_ids.extend(new_artifact);
        self.at = Position { seq: at.seq + 1, size, ..at };
        Ok(event)
    }

    fn admit(&self, change: &Change) -> Result<()> {
        let state = self.at.state;
        let open = state != TaskState::Unspecified && !state.is_terminal();
        let allowed = match change {
            Change::Create(..) | Change::Reply(_) | Change::Decline(_) | Change::Refuse(_) => {
                self.at.seq == 0
            }
            Change::Answer(..) => state.is_interrupted(),
            Change::Status(status) => open && status.state != TaskState::Unspecified,
            Change::Artifact(_) | Change::RemoveArtifact(_) => open,
        };
        let refusal = || format!("that cannot happen to a task in {}", state.as_str_name());
        if allowed { Ok(()) } else { Err(Kind::UnsupportedOperation.because(refusal())) }
    }

    fn event(&self, change: Change, stamp: i64) -> Event {
        match change {
            Change::Create(request) => {
                let message = Some(&request.message).filter(|it| !it.parts.is_empty());
                let task = Task {
                    metadata: request.parent.as_ref().map(|parent| parent.metadata_of_child()),
                    id: self.task_id.clone(),
                    context_id: self.context_id.clone(),
                    status: Some(status(TaskState::Submitted, None, stamp)),
                    history: Vec::from_iter(message.map(|it| self.addressed(it.clone()))),
                    ..Task::default()
                };
                Event { request: request.options(), ..Event::showing(Payload::Task(task)) }
            }
            Change::Reply(message) => {
                let message = Message { task_id: String::new(), ..self.said(*message) };
                Event { ends_turn: true, ..Event::showing(Payload::Message(message)) }
            }
            Change::Decline(reason) => {
                Event { ends_turn: true, declined: Some(reason), ..Event::default() }
            }
            Change::Refuse(refusal) => {
                Event { ends_turn: true, refusal: Some(refusal), ..Event::default() }
            }
            Change::RemoveArtifact(artifact_id) => {
                let update = TaskArtifactUpdateEvent {
                    artifact: Some(Artifact { artifact_id, ..Artifact::default() }),
                    last_chunk: true,
                    ..Default::default()
                };
                Event { has_no_parts: true, ..Event::for_artifact(&update) }
            }
            Change::Answer(request, state) => Event {
                answer: Some(Box::new(self.addressed(request.message.clone()))),
                answered_by: request.answered_by.clone(),
                ..self.status_event(Status::new(state, None), stamp)
            },
            Change::Status(status) => self.status_event(status, stamp),
            Change::Artifact(mut update) => {
                update.task_id.clear();
                update.context_id.clear();
                let is_file = |it: &Artifact| self.file_ids.contains(&it.artifact_id);
                let is_file = update.artifact.as_ref().is_some_and(is_file);
                let joins_text = update.append && (self.joins_text || is_file);
                let needs_last_chunk = is_file && !update.last_chunk;
                // An empty last chunk is stored without its part, so that it adds nothing to the artifact.
                let has_no_parts = drop_closing_part(&mut update);
                Event { joins_text, has_no_parts, needs_last_chunk, ..Event::for_artifact(&update) }
            }
        }
    }

    fn status_event(&self, new: Status, stamp: i64) -> Event {
        let ends_turn = new.ends_turn();
        let message = new.message.map(|message| self.said(*message));
        let mut keys = new.metadata.iter().flat_map(|it| it.0.fields.keys());
        let names_child = keys.any(|key| key.starts_with(CHILD_KEY_PREFIX));
        Event {
            ends_turn,
            called: if names_child { stamp } else { 0 },
            declined: new.declined.map(Into::into),
            refusal: new.refusal,
            asks_again: new.asks_again,
            terms: new.terms,
            ..Event::showing(Payload::StatusUpdate(TaskStatusUpdateEvent {
                status: Some(status(new.state, message, stamp)),
                metadata: new.metadata,
                ..Default::default()
            }))
        }
    }

    fn addressed(&self, message: Message) -> Message {
        Message { task_id: self.task_id.clone(), context_id: self.context_id.clone(), ..message }
    }

    fn said(&self, mut message: Message) -> Message {
        if message.message_id.is_empty() {
            message.message_id = new_id();
        }
        Message { role: Role::Agent.into(), ..self.addressed(message) }
    }
}

fn last(diagnostics: &[u8]) -> &[u8] {
    &diagnostics[diagnostics.len().saturating_sub(CAUSE_BYTES)..]
}

fn status(state: TaskState, message: Option<Message>, stamp: i64) -> TaskStatus {
    let millis = stamp / 1000;
    let time = prost_types::Timestamp {
        seconds: millis / 1000,
        nanos: (millis % 1000) as i32 * 1_000_000,
    };
    TaskStatus { state: state.into(), message, timestamp: Some(Timestamp(time)) }
}
