//! The line in which a conversation's turns run, and what is known of how an agent treats them.
//!
//! A line belongs to an agent, a caller, a context and a depth in a tree of tasks. A turn awaits only
//! deeper ones, so lines cannot deadlock. A turn that waits in a line is parked, and the commit that
//! makes it the first queues it. Neither changes its task's version.

use tonic::async_trait;
use uuid::Uuid;

use super::{Scope, StoreResult, Write};
use crate::task::{Phase, WaitChange};

/// How a turn enters its conversation's line. One that is in the line already keeps its position.
/// PostgreSQL's functions know these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EntryKind {
    /// The write loses if the turn would have to wait.
    Claim = 1,
    /// The turn does not wait, whatever is ahead of it.
    Hold = 2,
    /// The turn, which must be queued, waits for those ahead of it.
    Wait = 3,
    /// As `Wait`, and the turns ahead are handed out to be canceled, as orphans are.
    Interrupt = 4,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LineEntry {
    pub(crate) kind: EntryKind,
    /// The task has at least this many ancestors. The store also counts those that are linked to it.
    pub(crate) depth: u32,
    /// A waiting turn is queued at this time even if it is not the first.
    pub(crate) until: Option<i64>,
}

impl LineEntry {
    pub(crate) fn new(kind: EntryKind) -> Self {
        Self { kind, depth: 0, until: None }
    }

    pub(crate) fn may_wait(&self) -> bool {
        matches!(self.kind, EntryKind::Wait | EntryKind::Interrupt)
    }
}

impl Write {
    /// Whether the turn ends or begins a wait, so that it gives up any position that it has. One that is
    /// parked for a rerun stores no request, and keeps its position.
    fn frees_conversation(&self) -> bool {
        let Some(turn) = self.head.turn else { return true };
        matches!(self.wait, Some(WaitChange::Begin { .. }))
            || (turn.phase == Phase::Parked && self.request.is_some())
    }

    pub(crate) fn leaves_line(&self) -> bool {
        self.may_be_in_line
            && self.base.is_some_and(|base| base.turn.is_some())
            && self.frees_conversation()
    }

    pub(super) fn enters_line(&self) -> Option<LineEntry> {
        self.line_entry.filter(|_| !self.frees_conversation())
    }
}

/// A conversation's line, as one task sees it.
pub(crate) struct LineView {
    pub(crate) first: Option<Uuid>,
    /// This is `None` if the task is not in the line.
    pub(crate) is_waiting: Option<bool>,
}

impl LineView {
    /// The turn that keeps the task from running, if the task is in the line.
    pub(crate) fn waits_for(&self) -> Option<Uuid> {
        self.first.filter(|_| self.is_waiting == Some(true))
    }
}

/// What replicas have learned of an agent, as the numbers of `runtime/agents/habits.rs`.
#[derive(Clone, Copy, Default)]
pub(crate) struct StoredHabits {
    pub(crate) memory_use: i32,
    pub(crate) overlap: i32,
}

#[async_trait]
pub(crate) trait ConversationStore: Send + Sync {
    /// Looks at the line that `task` is in, or would enter. The task need not exist.
    async fn line(&self, scope: &Scope, context_id: &str, task: Uuid) -> StoreResult<LineView>;

    /// Up to `limit` of an agent's submitted tasks that wait in a line and are no children, with their callers.
    async fn waiting_messages(&self, agent: &str, limit: i64) -> StoreResult<Vec<(Uuid, String)>>;

    async fn habits(&self, agent: &str) -> StoreResult<StoredHabits>;

    /// Raises the stored use of memory to `memory_use`, and replaces the overlap if one is given.
    async fn put_habits(
        &self,
        agent: &str,
        memory_use: i32,
        overlap: Option<i32>,
    ) -> StoreResult<()>;
}
