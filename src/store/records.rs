//! The records that a store writes and reads.

use std::fmt;
use std::sync::Arc;

use uuid::Uuid;

use super::Subject;
use crate::proto::TaskState;
use crate::task::{Ancestry, AwaitedChildren, Position, WebhookConfig};

/// Identifies one run of one server process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Replica(pub(super) i64);

impl Replica {
    /// An owner that is never alive, so that anyone may claim its work.
    pub(crate) const NOBODY: Self = Self(0);

    pub(super) fn random() -> Self {
        Self(Version::random().0)
    }
}

impl fmt::Display for Replica {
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

    /// A version for a task that is seized in order to cancel it. It is negative, so that the old
    /// owner can tell its agent why it stops even before the cancel is committed.
    pub(crate) fn for_cancel() -> Self {
        Self(-Self::random().0)
    }
}

/// The tenant and caller that a task belongs to. Nothing is visible across scopes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub(crate) tenant: Arc<str>,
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
    /// How often the current turn has been started; 0 while it is queued.
    pub(crate) attempt: i32,
    /// The replica that runs the turn. It is set exactly while a turn is queued or running.
    pub(crate) owner: Option<Replica>,
    pub(crate) version: Version,
}

impl Head {
    /// Whether this is a task, and not only a message that has not become one.
    pub(crate) fn is_task(&self) -> bool {
        self.at.state != TaskState::Unspecified
    }

    /// Whether the task is terminal, or the message has been answered without one.
    pub(crate) fn has_ended(&self) -> bool {
        if self.is_task() { self.at.state.is_terminal() } else { self.owner.is_none() }
    }

    /// Whether nothing more will happen to the task unless a client acts.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.owner.is_none() && self.at.state.is_settled()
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
    pub(crate) rows: Vec<Row>,
    /// Replaces [`Note::TurnRequest`]. A write without one deletes that note if the task has no owner.
    pub(crate) request: Option<Vec<u8>>,
    pub(crate) checkpoint: Option<Vec<u8>>,
    /// Replaces the memory of the task's scope and context.
    pub(crate) memory: Option<Vec<u8>>,
    pub(crate) dedupe_key: Option<DedupeKey>,
    /// A dedupe key that is removed, if it names this task.
    pub(crate) freed_key: Option<Vec<u8>>,
    pub(crate) webhook: Option<Webhook>,
    /// Parks the task.
    pub(crate) wait: Option<StoredWait>,
    /// New tasks that are stored only if this write wins.
    pub(crate) children: Vec<(ChildLink, Write)>,
}

#[derive(Clone, Copy)]
pub(crate) struct StoredWait {
    pub(crate) children: AwaitedChildren,
    /// The time in microseconds at which the wait ends, whatever the children do.
    pub(crate) until: Option<i64>,
}

/// Ties a child to its parent until the parent ends.
#[derive(Clone)]
pub(crate) struct ChildLink {
    pub(crate) key: String,
    pub(crate) detached: bool,
    /// The task at the top of the tree, which counts its descendants.
    pub(crate) root: Uuid,
    /// This is stored as a note, and so lasts as long as the child.
    pub(crate) ancestry: Ancestry,
}

/// What is known of an unfinished task that has parked or has children.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct WaitSummary {
    pub(crate) was_woken_by_children: bool,
    /// How many children the tree below it has had, if it is a root.
    pub(crate) descendants: i64,
}

/// Which waits a replica wants to end.
#[derive(Clone)]
pub(crate) struct DueQuery {
    /// The time in microseconds.
    pub(crate) now: i64,
    /// The agents that have room for woken turns.
    pub(crate) ready: Vec<String>,
    /// The callers that have many turns waiting at an agent already. Their tasks stay parked, so that
    /// other callers' tasks get their turn.
    pub(crate) busy: Vec<Scope>,
    /// The agents whose orphans the replica can cancel. There are none while it is canceling others.
    pub(crate) served: Vec<String>,
    /// When the orphans are handed out again, if they have not ended by then.
    pub(crate) retry_at: i64,
}

impl DueQuery {
    /// Each busy scope as `tenant/caller`.
    pub(super) fn busy_names(&self) -> Vec<String> {
        self.busy.iter().map(|it| format!("{}/{}", it.tenant, it.caller)).collect()
    }
}

#[derive(Default)]
pub(crate) struct DueWork {
    /// Tasks that were parked. This replica now owns them, and each has a turn with no attempt used.
    pub(crate) woken: Vec<Head>,
    /// Unfinished children whose parent has ended.
    pub(crate) orphans: Vec<Head>,
}

impl Write {
    /// A write that changes the head and stores nothing else.
    pub(crate) fn of_head(head: Head, base: Option<Base>) -> Self {
        let request = None;
        let checkpoint = None;
        let memory = None;
        Self {
            head,
            base,
            rows: Vec::new(),
            request,
            checkpoint,
            memory,
            dedupe_key: None,
            freed_key: None,
            webhook: None,
            wait: None,
            children: Vec::new(),
        }
    }

    /// This write, and then those of its children.
    pub(crate) fn with_children(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.children.iter().map(|(_, child)| child))
    }

    /// Each child's id with the body of its [`Note::Ancestry`].
    pub(super) fn ancestry_notes(&self) -> impl Iterator<Item = (Uuid, Vec<u8>)> {
        self.children.iter().map(|(link, Write { head, .. })| {
            let content = prost::Message::encode_to_vec(&link.ancestry);
            (head.id, Subject::Note(head.id, Note::Ancestry).with_checksum(&content))
        })
    }

    /// The state that the task had, if this write ends it, or starts or ends its wait for a client.
    /// Its parent and its children are affected by no other change.
    pub(crate) fn settled_change_from(&self) -> Option<TaskState> {
        let before = self.base?.state;
        let after = self.head.at.state;
        (before != after && (before.is_settled() || after.is_settled())).then_some(before)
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
}

/// An encoded run of events.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Row {
    /// The sequence number of the last event.
    pub(crate) seq: i64,
    /// Whether the row holds only artifact updates, so that a reader that wants none can skip it.
    /// It is stored in the column `bulk`.
    pub(crate) only_artifacts: bool,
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
    /// The id of the task that an operator's retry of this one made.
    RetriedAs = 4,
    /// The contexts of a child's ancestors.
    Ancestry = 8,
}

impl Note {
    pub(super) fn numbered(number: i32) -> Option<Self> {
        let all = [
            Self::TurnRequest,
            Self::Checkpoint,
            Self::StatusIndex,
            Self::ArtifactIndex,
            Self::RetriedAs,
            Self::Ancestry,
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
    pub(crate) owner: Option<Replica>,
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
}

impl Filter {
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

#[derive(Default)]
pub(crate) struct OwnedWork {
    pub(crate) tasks: Vec<Head>,
    pub(crate) webhooks: Vec<WebhookKey>,
}

pub(crate) struct Changed {
    pub(crate) task: Uuid,
    pub(crate) seq: i64,
    pub(crate) owner: Option<Replica>,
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
}

impl Sweep {
    pub(super) fn states(self) -> Vec<i32> {
        match self {
            Self::FinishedTasks => states(TaskState::is_terminal),
            Self::DirectReplies => vec![TaskState::Unspecified.into()],
            Self::DedupeKeys | Self::Memories => Vec::new(),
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
