//! The records that a store writes and reads.

use std::fmt;
use std::sync::Arc;

use uuid::Uuid;

use super::{AdoptedChild, ChildLink, LineEntry, StepRow, StoredTurn, Subject, UsageRow};
use crate::proto::TaskState;
use crate::task::{ChildCounts, Position, Tick, WaitChange, WebhookConfig};

/// Identifies one run of one server process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReplicaId(pub(super) i64);

impl ReplicaId {
    /// The owner of a webhook that has deliveries due and no sender. It is never alive, so any replica takes it over.
    #[cfg(feature = "admin")]
    pub(crate) const NOBODY: Self = Self(0);

    pub(super) fn random() -> Self {
        Self(Version::random().0)
    }
}

impl fmt::Display for ReplicaId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

/// A fencing token. It changes with every write and takeover, so a write based on an older one
/// loses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Version(pub(super) i64);

impl Version {
    /// A positive number that no other replica will pick.
    pub(crate) fn random() -> Self {
        Self((Uuid::new_v4().as_u64_pair().1 >> 1) as i64)
    }
}

/// The agent and caller that a task belongs to. Nothing is visible across scopes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub(crate) agent: Arc<str>,
    pub(crate) caller: Arc<str>,
}

/// A task's row in the index. In the unspecified state it stands for a message that has not become
/// a task but left a deduplication record or a memory. No client sees it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Head {
    pub(crate) id: Uuid,
    pub(crate) scope: Scope,
    pub(crate) context_id: String,
    pub(crate) at: Position,
    /// How often the current or the last turn has been started.
    pub(crate) attempts: u32,
    /// The turn that is queued, running or parked, if there is one.
    pub(crate) turn: Option<StoredTurn>,
    pub(crate) version: Version,
}

impl Head {
    /// Whether this is a task, and not only a message that has not become one.
    pub(crate) fn is_task(&self) -> bool {
        self.at.state != TaskState::Unspecified
    }

    /// The replica that has the task's turn.
    pub(crate) fn owner(&self) -> Option<ReplicaId> {
        self.turn?.owner
    }

    /// Whether the task is terminal, or the message has been answered without one.
    pub(crate) fn has_ended(&self) -> bool {
        if self.is_task() { self.at.state.is_terminal() } else { self.turn.is_none() }
    }

    /// Whether the task has failed, or was canceled or rejected.
    pub(crate) fn has_ended_badly(&self) -> bool {
        self.at.state.is_terminal() && self.at.state != TaskState::Completed
    }

    /// Whether nothing more will happen to the task unless a client acts, or its question times out.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.at.state == TaskState::InputRequired
            || (self.turn.is_none() && self.at.state.is_settled())
    }

    /// The same head, for a read that counts against another's share of memory.
    pub(crate) fn charged_to(&self, reader: &Arc<str>) -> Self {
        Self { scope: Scope { caller: reader.clone(), ..self.scope.clone() }, ..self.clone() }
    }
}

/// Makes the id of a new context whose first task is `task`. It is a UUIDv7 that differs from the
/// task's id only in its random half, so that a store can find the task from it.
pub(crate) fn new_context_id(task: Uuid) -> String {
    Uuid::from_u64_pair(task.as_u64_pair().0, Uuid::new_v4().as_u64_pair().1).to_string()
}

/// Whether [`new_context_id`] made this context's id for this task.
pub(crate) fn is_named_after(context_id: &str, task: Uuid) -> bool {
    Uuid::try_parse(context_id).is_ok_and(|id| id.as_u64_pair().0 == task.as_u64_pair().0)
}

#[derive(Default)]
pub(crate) struct Batch {
    /// A batch holds at most one write for each task.
    pub(crate) writes: Vec<Write>,
    pub(crate) cursors: Vec<Cursor>,
}

/// Everything that one commit does to one task.
pub(crate) struct Write {
    pub(crate) head: Head,
    /// The head that this replaces; `None` for a new task.
    pub(crate) base: Option<Base>,
    pub(crate) line_entry: Option<LineEntry>,
    /// This is false if the turn is known to be in no line, which saves looking for it there.
    pub(crate) may_be_in_line: bool,
    pub(crate) rows: Vec<Row>,
    /// Replaces [`Note::TurnRequest`]. A write without one deletes that note if the task has no turn,
    /// unless a retry may need it: the task has steps, or has ended without success.
    pub(crate) request: Option<Vec<u8>>,
    pub(crate) checkpoint: Option<Vec<u8>>,
    pub(crate) memory: Option<super::MemoryWrite>,
    pub(crate) dedupe_key: Option<DedupeKey>,
    /// A dedupe key that is removed, if it names this task.
    pub(crate) freed_key: Option<Vec<u8>>,
    /// Moves a schedule on. The write loses if the schedule has another version.
    pub(crate) tick: Option<Box<Tick>>,
    pub(crate) webhook: Option<Webhook>,
    pub(crate) wait: Option<WaitChange>,
    /// Who may answer the question that this write asks. They are listed until the task's state changes.
    pub(crate) approvers: Vec<String>,
    /// Each adds or replaces the step of its number, which no other has.
    pub(crate) steps: Vec<StepRow>,
    pub(crate) usage: Vec<UsageRow>,
    /// New tasks that are stored only if this write wins.
    pub(crate) children: Vec<(ChildLink, Write)>,
    pub(crate) adopted: Vec<AdoptedChild>,
}

impl Write {
    /// The highest number among the written steps, or 0. The task's row keeps the highest that it has
    /// had, so that the loss of its last steps shows.
    pub(super) fn last_step(&self) -> u32 {
        self.steps.iter().map(|step| step.number).max().unwrap_or_default()
    }

    /// A write that changes the head and stores nothing else.
    pub(crate) fn of_head(head: Head, base: Option<Base>) -> Self {
        Self {
            head,
            base,
            line_entry: None,
            may_be_in_line: true,
            rows: Vec::new(),
            request: None,
            checkpoint: None,
            memory: None,
            dedupe_key: None,
            freed_key: None,
            tick: None,
            webhook: None,
            wait: None,
            approvers: Vec::new(),
            steps: Vec::new(),
            usage: Vec::new(),
            children: Vec::new(),
            adopted: Vec::new(),
        }
    }

    /// This write, and then those of its children.
    pub(crate) fn with_children(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.children.iter().map(|(_, child)| child))
    }

    /// What this write adds to the counts of its task's parent, if the task has one.
    pub(crate) fn change_for_parent(&self) -> Option<ChildCounts> {
        ChildCounts::change(self.base?.state, self.head.at.state)
    }

    pub(super) fn closes_question(&self) -> bool {
        let is_asking = |state| state == TaskState::InputRequired;
        self.base.is_some_and(|base| is_asking(base.state)) && !is_asking(self.head.at.state)
    }

    /// Whether the task's row in the table of turns has to be stored or removed.
    pub(super) fn changes_turn(&self) -> bool {
        self.head.turn != self.base.and_then(|base| base.turn)
    }
}

impl From<Write> for Batch {
    fn from(write: Write) -> Self {
        Self { writes: vec![write], cursors: Vec::new() }
    }
}

/// What a write expects the stored head to be. It loses if the version differs.
#[derive(Clone, Copy)]
pub(crate) struct Base {
    pub(crate) version: Version,
    pub(crate) state: TaskState,
    pub(crate) has_events: bool,
    /// A parked turn may have been queued since, which does not change the version.
    pub(crate) turn: Option<StoredTurn>,
}

impl Base {
    pub(crate) fn of(head: &Head) -> Self {
        Self {
            version: head.version,
            state: head.at.state,
            has_events: head.at.seq > 0,
            turn: head.turn,
        }
    }
}

/// An encoded run of events.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Row {
    /// The sequence number of the last event.
    pub(crate) seq: i64,
    /// Whether the row holds only chunks of artifacts, so that a reader that wants none can skip it.
    pub(crate) only_chunks: bool,
    pub(crate) body: Vec<u8>,
}

/// The rows of a task that end after `after` and no later than `until`.
#[derive(Clone, Copy)]
pub(crate) struct LogRange {
    pub(crate) task: Uuid,
    pub(crate) after: i64,
    pub(crate) until: i64,
    pub(crate) with_artifacts: bool,
    /// The whole log is known to be only a few pages long.
    pub(crate) short: bool,
}

impl LogRange {
    pub(crate) fn between(task: Uuid, after: i64, until: i64) -> Self {
        Self { task, after, until, with_artifacts: true, short: false }
    }

    pub(crate) fn whole(head: &Head, with_artifacts: bool) -> Self {
        let short = head.at.size <= super::READ_AHEAD_BYTES;
        Self { task: head.id, after: 0, until: head.at.seq, with_artifacts, short }
    }
}

#[derive(Default)]
pub(crate) struct Rows {
    pub(crate) bodies: Vec<Vec<u8>>,
    /// Whether the read stopped at a limit, so that the range may hold more rows.
    pub(crate) cut: bool,
}

/// A page of a list.
pub(crate) struct Listing {
    pub(crate) heads: Vec<Head>,
    /// How many tasks match, on all pages.
    pub(crate) total: i64,
    /// The whole logs of those tasks for which that took no further read.
    pub(crate) logs: std::collections::HashMap<Uuid, Rows>,
}

/// Data that is stored beside a task's log, and that clients never see.
#[derive(Clone, Copy)]
pub(crate) enum Note {
    /// The request that the current turn works on.
    TurnRequest = 0,
    Checkpoint = 1,
    /// A summary of the statuses in a long log. Readers keep it, and can rebuild it from the log.
    StatusIndex = 2,
    /// A summary of the artifacts in a long log. Readers keep it, and can rebuild it from the log.
    ArtifactIndex = 3,
    /// The id of the task that a retry of this one made.
    RetriedAs = 4,
    /// The children with steps that the task had before a retry started it over.
    EarlierChildren = 5,
}

impl Note {
    pub(super) fn numbered(number: i32) -> Option<Self> {
        let all = [
            Self::TurnRequest,
            Self::Checkpoint,
            Self::StatusIndex,
            Self::ArtifactIndex,
            Self::RetriedAs,
            Self::EarlierChildren,
        ];
        all.into_iter().find(|note| *note as i32 == number)
    }
}

/// Records that a message was accepted and where its turn starts, so that a repeat is recognised.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DedupeKey {
    pub(crate) key: Vec<u8>,
    pub(crate) task: Uuid,
    /// The number of events before the turn's first.
    pub(crate) after: i64,
    pub(crate) stamp: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WebhookKey {
    pub(crate) task: Uuid,
    pub(crate) id: String,
    pub(crate) version: Version,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Webhook {
    pub(crate) key: WebhookKey,
    pub(crate) body: Vec<u8>,
    /// The last event that was delivered.
    pub(crate) cursor: i64,
    /// Set until the task's last event is delivered, or delivery is given up.
    pub(crate) owner: Option<ReplicaId>,
}

impl Webhook {
    pub(crate) fn config(&self) -> crate::error::Result<WebhookConfig> {
        Ok(prost::Message::decode(Subject::Webhook(self.key.task).checked(&self.body)?)?)
    }
}

/// A webhook's delivery progress. It is ignored unless the stored webhook has the key's version.
pub(crate) struct Cursor {
    pub(crate) key: WebhookKey,
    pub(crate) seq: i64,
    pub(crate) finished: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Filter {
    pub(crate) scope: Scope,
    pub(crate) context_id: Option<String>,
    pub(crate) state: Option<TaskState>,
    /// The earliest stamp that matches.
    pub(crate) since: Option<i64>,
    /// A list also has the tasks of the agent's other callers whose question has one of these approvers.
    pub(crate) approves_as: Vec<String>,
}

impl Filter {
    /// The approvers to look for, which are none if the filter rules out a task that asks.
    pub(super) fn approvers(&self) -> &[String] {
        match self.state {
            None | Some(TaskState::InputRequired) => &self.approves_as,
            Some(_) => &[],
        }
    }

    pub(super) fn states(&self) -> Vec<i32> {
        states(|state| self.state.map_or(state != TaskState::Unspecified, |it| it == state))
    }
}

/// A position in a list of tasks, from which the next page continues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ListPosition {
    pub(crate) stamp: i64,
    pub(crate) id: Uuid,
}

impl ListPosition {
    pub(crate) const START: Self = Self { stamp: i64::MAX, id: Uuid::max() };

    pub(crate) fn of(head: &Head) -> Self {
        Self { stamp: head.at.stamp, id: head.id }
    }
}

pub(crate) struct Changed {
    pub(crate) task: Uuid,
    pub(crate) seq: i64,
    pub(crate) turn: Option<StoredTurn>,
    /// The turn waits for another of its conversation.
    pub(crate) waits_in_line: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Sweep {
    /// Terminal tasks whose webhooks have all finished, and that are detached or have no unfinished parent.
    FinishedTasks,
    /// The stored answers to messages that never became tasks.
    DirectReplies,
    DedupeKeys,
    /// The memories of contexts that have no task left.
    Memories,
    /// The counts of tasks that are zero, of which each caller would otherwise leave some for good.
    EmptyCounts,
}

impl Sweep {
    pub(super) fn states(self) -> Vec<i32> {
        match self {
            Self::FinishedTasks => states(TaskState::is_terminal),
            Self::DirectReplies => vec![TaskState::Unspecified.into()],
            Self::DedupeKeys | Self::Memories | Self::EmptyCounts => Vec::new(),
        }
    }
}

/// Every state, beginning with the unspecified one.
pub(crate) fn all_states() -> impl Iterator<Item = TaskState> {
    (0..).map_while(|number| TaskState::try_from(number).ok())
}

pub(super) fn states(wanted: impl Fn(TaskState) -> bool) -> Vec<i32> {
    all_states().filter(|state| wanted(*state)).map(i32::from).collect()
}
