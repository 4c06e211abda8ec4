//! How turns get their slots.
//!
//! The queue itself is the store's table of turns. A message that finds a free slot starts at once, and
//! any other is stored as queued. The [`Dispatcher`] of whichever replica next has room acquires it.

mod admission;
mod capacity;
mod dispatcher;
mod places;

pub(super) use admission::{
    Admission, Permit, admit, admit_accepted, admit_to_line, place_in_line,
};
pub(crate) use capacity::Capacity;
pub(super) use capacity::{Loan, Place};
pub(crate) use dispatcher::Dispatcher;

use uuid::Uuid;

use super::{Replica, ServedAgent};
use crate::store::{Changed, StoreResult, StoredTurn, Write};
use crate::task::Phase;

/// Counts the messages that are queued already against the limits of an agent that this replica begins
/// to serve. Otherwise each restart would let a full queue grow by its limit. It also reads what is known
/// of the agent, which decides whether its messages queue.
pub(crate) async fn count_stored_messages(
    replica: &Replica,
    agent: &ServedAgent,
) -> StoreResult<()> {
    // Fair shares let a queue pass its limit, so more than that may have to be counted.
    let most = i64::try_from(agent.rules.queue.saturating_mul(2)).unwrap_or(i64::MAX);
    for (task, caller) in replica.store.status().queued_messages(&agent.name, most).await? {
        let caller = caller.into();
        let quota = replica.turn_quota.force(&caller);
        if let Some(place) = agent.capacity.join_queue(task, &caller, quota, usize::MAX) {
            place.keep();
        }
    }
    for (task, caller) in replica.store.conversations().waiting_messages(&agent.name, most).await? {
        let caller = caller.into();
        let quota = replica.turn_quota.force(&caller);
        if let Some(place) = agent.capacity.join_line(task, &caller, quota, usize::MAX) {
            place.keep();
        }
    }
    agent.share_habits(&*replica.store).await
}

/// Takes note of what a write that has won does to the queue.
pub(super) fn after_commit(replica: &Replica, write: &Write, place: Option<Place>) {
    if let Some(place) = place {
        place.keep();
    }
    if write.base.and_then(|base| base.turn).is_some_and(|turn| turn.owner.is_none())
        && !is_queued(write.head.turn)
        && let Some(agent) = replica.agents.get(&write.head.scope.agent)
    {
        agent.capacity.leave_queue(write.head.id);
    }
    let waits_in_store = write.head.turn.is_some_and(|turn| turn.owner.is_none());
    // An ending or a question may wake a parent, and an ending may leave orphans.
    if waits_in_store
        || write.leaves_line()
        || (write.change_for_parent().is_some() && replica.agents.has_callees())
    {
        replica.look_for_work.notify_one();
    }
}

/// Takes note of what other replicas have done to the queue.
pub(super) fn after_changes(replica: &Replica, changes: &[Changed]) {
    if changes.iter().any(|change| is_queued(change.turn)) {
        replica.look_for_work.notify_one();
    }
    for agent in replica.agents.all() {
        agent.capacity.with_places(|places| {
            for Changed { task, turn, waits_in_line, .. } in
                changes.iter().filter(|it| !is_queued(it.turn))
            {
                match turn.and_then(|turn| turn.owner) {
                    Some(owner) if owner != replica.store.replica() => places.move_elsewhere(*task),
                    None if *waits_in_line && places.is_in_line(*task) => {}
                    _ => places.remove(*task),
                }
            }
        });
    }
}

/// The tasks that this replica counts against their callers' limits while another runs them, or may end them.
pub(super) fn counted_elsewhere(replica: &Replica) -> Vec<Uuid> {
    let agents = replica.agents.all().into_iter();
    agents.flat_map(|agent| agent.capacity.with_places(|places| places.elsewhere())).collect()
}

fn is_queued(turn: Option<StoredTurn>) -> bool {
    turn.is_some_and(|turn| turn.phase == Phase::Queued && turn.owner.is_none())
}
