//! How turns get their slots.
//!
//! The queue itself is the store's table of turns. A message that finds a free slot starts at once, and
//! any other is stored as queued. The [`Dispatcher`] of whichever replica next has room acquires it.

mod admission;
mod capacity;
mod dispatcher;
mod places;

pub(super) use admission::{Admission, Permit, admit, admit_accepted};
pub(crate) use capacity::Capacity;
pub(super) use capacity::{Loan, Place};
pub(crate) use dispatcher::Dispatcher;

use super::Replica;
use crate::store::{Changed, StoredTurn, Write};
use crate::task::Phase;

/// Takes note of what a write that has won does to the queue.
pub(super) fn after_commit(replica: &Replica, write: &Write, place: Option<Place>) {
    if let Some(place) = place {
        place.keep();
    }
    if is_queued(write.base.and_then(|base| base.turn))
        && !is_queued(write.head.turn)
        && let Some(agent) = replica.agents.get(&write.head.scope.agent)
    {
        agent.capacity.leave_queue([write.head.id]);
    }
    let waits_in_store = write.head.turn.is_some_and(|turn| turn.owner.is_none());
    // An ending or a question may wake a parent, and an ending may leave orphans.
    if waits_in_store || (write.change_for_parent().is_some() && replica.agents.has_callees()) {
        replica.look_for_work.notify_one();
    }
}

/// Takes note of what other replicas have done to the queue.
pub(super) fn after_changes(replica: &Replica, changes: &[Changed]) {
    if changes.iter().any(|change| is_queued(change.turn)) {
        replica.look_for_work.notify_one();
    }
    for agent in replica.agents.all() {
        let gone = changes.iter().filter(|change| !is_queued(change.turn));
        agent.capacity.leave_queue(gone.map(|change| change.task));
    }
}

fn is_queued(turn: Option<StoredTurn>) -> bool {
    turn.is_some_and(|turn| turn.phase == Phase::Queued && turn.owner.is_none())
}
