//! What the clients asked and saw, cut down to what the checker compares.

use std::time::Duration;

use a2ad::proto::stream_response::Payload;
use a2ad::proto::{Role, Task, TaskState, TaskStatus};

use crate::deadlines::Deadline;
use crate::steps::Entry;
use crate::support::{output, said};

/// The answer after which a worker asks a second question.
pub const AGAIN: &str = "again";

/// All that came of one opening message.
#[derive(Clone, Debug, Default)]
pub struct Story {
    /// The state that the agent ends in if nobody cancels; unspecified for a direct reply.
    pub ending: TaskState,
    /// The output that it has by then; `None` if it echoes the answer to its question.
    pub output: Option<String>,
    /// Whether the server may run any turn again, and so never fails one for a fault.
    pub reruns: bool,
    /// The context that it shares with others, if its agent is the one that uses memory.
    pub context: Option<String>,
    /// What workers saw of its question's deadline, if that had one.
    pub deadline: Option<Deadline>,
    /// The opening message, and then the answers.
    pub messages: Vec<Sent>,
    pub calls: Vec<Call>,
    pub webhook: Owed,
    pub deliveries: Vec<(i64, Event)>,
    /// The task and its whole log, read after the last fault.
    pub stored: Option<View>,
    pub log: Vec<Event>,
}

/// One message, however often it was sent.
#[derive(Clone, Debug, Default)]
pub struct Sent {
    pub id: String,
    /// Whether some call was answered with its task.
    pub was_acknowledged: bool,
    /// How often it is in the histories of all stored tasks.
    pub copies: usize,
    /// How often a worker was given it. This is unknown for the demo agent.
    pub runs: Option<usize>,
    /// What workers saw of its steps.
    pub steps: Vec<Entry>,
    /// How many attempts its turn had used, if a fault then failed the task.
    pub failed_after: Option<u32>,
}

/// The events that a story's webhook must get.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Owed {
    #[default]
    Nothing,
    All,
    /// It was registered while the task was under way.
    TheRest,
}

/// One try of one operation.
#[derive(Clone, Debug, Default)]
pub struct Call {
    pub op: Op,
    /// Since the start of the run.
    pub began: Duration,
    pub ended: Duration,
    pub task: Option<View>,
    /// A direct reply's id and text.
    pub reply: Option<String>,
    /// The sequence number of `task`, if it opened a stream.
    pub seq: Option<i64>,
    pub events: Vec<(i64, Event)>,
    pub end: End,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Op {
    Send,
    Answer(String),
    Cancel,
    #[default]
    Get,
    Subscribe,
    Resume(i64),
    Register,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum End {
    #[default]
    Done,
    /// The client dropped the stream.
    Left,
    Refused(String),
    /// UNAVAILABLE or a broken connection: it may or may not have taken effect.
    Unknown,
    /// The client ran out of patience.
    Hung,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub id: String,
    pub status: Status,
    /// The text of the status message.
    pub said: String,
    pub output: String,
    /// The client's messages in the history, after the first.
    pub answers: Vec<String>,
    /// The task failed because its server or its worker stopped.
    pub was_cut_short: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub state: TaskState,
    /// A hash of the time and the message, which tells two writes of one state apart.
    pub mark: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Status(Status),
    Output { append: bool, text: String },
}

impl Call {
    /// The last state that this call showed.
    pub fn state(&self) -> TaskState {
        let latest = self.events.iter().rev().find_map(|(_, event)| event.state());
        latest.or(self.task.as_ref().map(|task| task.status.state)).unwrap_or_default()
    }

    /// Where a stream would be resumed.
    pub fn cursor(&self) -> Option<i64> {
        self.events.last().map(|(seq, _)| *seq).or(self.seq)
    }
}

impl Event {
    pub fn state(&self) -> Option<TaskState> {
        match self {
            Self::Status(status) => Some(status.state),
            Self::Output { .. } => None,
        }
    }
}

impl From<Option<TaskStatus>> for Status {
    fn from(status: Option<TaskStatus>) -> Self {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        let status = status.unwrap();
        let message = status.message.as_ref().map(|message| (&message.message_id, message.text()));
        let mark = BuildHasherDefault::<DefaultHasher>::new().hash_one((status.timestamp, message));
        Self { state: status.state(), mark }
    }
}

impl From<Task> for View {
    fn from(task: Task) -> Self {
        let asked = task.history.iter().filter(|message| message.role() == Role::User);
        let answers = asked.skip(1).map(|message| message.text()).collect();
        let was_cut_short = task.state() == TaskState::Failed
            && said(&task).contains("stopped while the task was running");
        Self {
            said: said(&task),
            output: output(&task),
            answers,
            was_cut_short,
            id: task.id,
            status: task.status.into(),
        }
    }
}

impl From<Payload> for Event {
    fn from(payload: Payload) -> Self {
        match payload {
            Payload::Task(task) => Self::Status(task.status.into()),
            Payload::StatusUpdate(update) => Self::Status(update.status.into()),
            Payload::ArtifactUpdate(update) => {
                Self::Output { append: update.append, text: update.artifact.unwrap().text() }
            }
            Payload::Message(message) => panic!("a message among a task's events: {message:?}"),
            other => panic!("unknown: {other:?}"),
        }
    }
}
