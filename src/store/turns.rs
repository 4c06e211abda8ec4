//! The table of unfinished turns, which is the one queue, and what a replica acquires from it.

use std::sync::Arc;

use super::{Head, ReplicaId, WebhookKey};
use crate::task::{Losses, Phase};

/// The most turns of one agent that one [`Store::acquire`](super::Store::acquire) takes. It takes
/// as many lost turns, orphans and webhooks, and queues as many parked turns.
pub(crate) const ACQUIRE_LIMIT: i64 = 500;

/// An agent's queue is counted only this far, so that a long one costs no more than a short one.
pub(crate) const COUNTED_TURNS: i64 = 100;

/// A turn that has not ended. One without an owner waits in the store, and any replica may take it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StoredTurn {
    pub(crate) phase: Phase,
    /// A time in microseconds. A parked turn is queued then, and a caller's queued turns start in
    /// this order. Only a turn that is parked with no time limit has none.
    pub(crate) due: Option<i64>,
    pub(crate) owner: Option<ReplicaId>,
    pub(crate) losses: Losses,
}

#[cfg(test)]
impl StoredTurn {
    /// A turn that has lost no attempt.
    pub(crate) fn new(phase: Phase, due: Option<i64>, owner: Option<ReplicaId>) -> Self {
        Self { phase, due, owner, losses: Losses::default() }
    }
}

/// The work that a replica asks for.
#[derive(Clone, Default)]
pub(crate) struct Demand {
    /// The time in microseconds.
    pub(crate) now: i64,
    /// The agents that the replica serves. It is given no task of any other.
    pub(crate) agents: Vec<AgentDemand>,
    /// Whether to take over the turns and webhooks whose owner is gone.
    pub(crate) takes_over: bool,
    /// Whether to list again all the turns and webhooks that the replica already owns.
    pub(crate) lists_own: bool,
    /// If orphans are wanted, the time at which they are handed out again unless they have ended.
    pub(crate) orphans_retry_at: Option<i64>,
}

/// How many of one agent's queued turns a replica can start.
#[derive(Clone, Default)]
pub(crate) struct AgentDemand {
    pub(crate) agent: Arc<str>,
    /// At most [`ACQUIRE_LIMIT`]. With none, the queue is only counted.
    pub(crate) slots: i64,
    /// The caller who was served last. Callers take turns in the order of their names, beginning
    /// after this one and coming round to it.
    pub(crate) last_caller: Arc<str>,
    /// Of these callers' turns, only those of children may be taken.
    pub(crate) only_children_of: Vec<Arc<str>>,
}

/// What a replica has acquired. It now owns the turns and the webhooks, each under a new version.
#[derive(Default)]
pub(crate) struct Work {
    /// One for each of [`Demand::agents`], in the same order.
    pub(crate) agents: Vec<AgentWork>,
    /// Turns whose owner was gone, in the phase that they had. After [`Demand::lists_own`] these
    /// include the turns that the replica owned before the call, under the version that they had.
    pub(crate) lost: Vec<Head>,
    /// Unfinished children whose parent has ended, and interrupted turns. They have not changed their owner.
    pub(crate) orphans: Vec<Head>,
    pub(crate) webhooks: Vec<WebhookKey>,
    /// Whether a limit was reached, so that more parked turns may be due, or more work be lost.
    pub(crate) has_more: bool,
}

#[derive(Default)]
pub(crate) struct AgentWork {
    /// Turns that are still in the phase [`Phase::Queued`], in the order in which they are to start:
    /// each caller's first, then each caller's second, and so on. There may be fewer than were asked
    /// for although more are queued, but there is one whenever one can be taken.
    pub(crate) turns: Vec<Head>,
    /// How many queued turns are left without an owner, up to [`COUNTED_TURNS`].
    pub(crate) waiting: i64,
}
