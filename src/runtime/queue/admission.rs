//! Whether a new turn starts at once, is queued or is refused.

use std::sync::Arc;

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::capacity::{Place, Slot};
use crate::basics::budget::{Reservation, SMALL};
use crate::error::{Error, Kind, Result};
use crate::runtime::{QuotaPermit, Replica, ServedAgent, TaskWriter};

pub(in crate::runtime) enum Admission {
    Start(Permit),
    /// The turn waits in the store. Only a client's message takes a place under the queue's limit.
    Queue(Option<Place>),
}

/// All that a turn holds while it runs.
pub(in crate::runtime) struct Permit {
    pub(in crate::runtime) slot: Slot,
    pub(in crate::runtime) quota: QuotaPermit,
    /// The memory of the turn's request, if that is in memory already.
    pub(in crate::runtime) reserved: Option<Arc<Reservation>>,
    /// Makes a drain wait for the turn.
    pub(in crate::runtime) tracked: TaskTrackerToken,
    /// The client waits for the turn's end, so output is held back until the agent first has to wait.
    /// All that a quick agent does then takes one commit.
    pub(in crate::runtime) batches_output: bool,
}

impl Permit {
    /// A permit for work that was accepted before, whatever its caller's limit says.
    pub(super) fn accepted(replica: &Replica, caller: &Arc<str>, slot: Slot) -> Self {
        let quota = replica.turn_quota.force(caller);
        let tracked = replica.shutdown.tracker.token();
        Self { slot, quota, reserved: None, tracked, batches_output: false }
    }
}

/// Admits a turn for a client's message. One that `replaces` a turn of the same task adds no
/// load, so the limits on the caller and on the queue do not apply to it.
pub(in crate::runtime) fn admit(
    agent: &ServedAgent,
    task: &TaskWriter,
    replaces: bool,
    reserved: &Arc<Reservation>,
) -> Result<Admission> {
    let caller = &task.scope.caller;
    let (tracked, quota) = check_limits(task, replaces, reserved)?;
    if let Some(slot) = agent.capacity.slot_for_new_turn(caller, false) {
        let reserved = Some(reserved.clone());
        return Ok(Admission::Start(Permit {
            slot,
            quota,
            reserved,
            tracked,
            batches_output: false,
        }));
    }
    let limit = if replaces { usize::MAX } else { agent.rules.queue };
    let place = agent.capacity.join_queue(task.id, caller, quota, limit);
    place.map(|place| Admission::Queue(Some(place))).ok_or_else(|| queue_is_full(agent))
}

/// Admits a client's message that is to wait for its conversation. It takes no slot, even a free one.
pub(in crate::runtime) fn admit_to_line(
    agent: &ServedAgent,
    task: &TaskWriter,
    replaces: bool,
    reserved: &Reservation,
) -> Result<Admission> {
    let (_, quota) = check_limits(task, replaces, reserved)?;
    let limit = if replaces { usize::MAX } else { agent.rules.queue };
    let place = agent.capacity.join_line(task.id, &task.scope.caller, quota, limit);
    place.map(|place| Admission::Queue(Some(place))).ok_or_else(|| {
        Kind::TooMany.because(format!(
            "the conversation is busy, and the agent's queue limit of {limit} is reached; try again"
        ))
    })
}

/// Counts a message again that was acquired, but has to go on waiting for its conversation.
pub(in crate::runtime) fn place_in_line(agent: &ServedAgent, task: &TaskWriter) -> Option<Place> {
    let caller = &task.scope.caller;
    agent.capacity.join_line(task.id, caller, task.replica.turn_quota.force(caller), usize::MAX)
}

fn check_limits(
    task: &TaskWriter,
    replaces: bool,
    reserved: &Reservation,
) -> Result<(TaskTrackerToken, QuotaPermit)> {
    let replica = &task.replica;
    let caller = &task.scope.caller;
    // The token is taken before the check, so that a drain cannot miss this turn.
    let tracked = replica.shutdown.tracker.token();
    if replica.shutdown.draining.is_cancelled() {
        return Err(Error::draining());
    }
    replica.health().check_writable()?;
    replica.writer.check_room(reserved.bytes() <= SMALL)?;
    let quotas = &replica.turn_quota;
    let quota = if replaces { quotas.force(caller) } else { quotas.take(caller)? };
    Ok((tracked, quota))
}

/// Admits a turn that cannot be refused: a child's, or one that has been taken over.
pub(in crate::runtime) fn admit_accepted(
    agent: &ServedAgent,
    task: &TaskWriter,
    is_child: bool,
) -> Admission {
    let caller = &task.scope.caller;
    match agent.capacity.slot_for_new_turn(caller, is_child) {
        Some(slot) => Admission::Start(Permit::accepted(&task.replica, caller, slot)),
        None => Admission::Queue(None),
    }
}

fn queue_is_full(agent: &ServedAgent) -> Error {
    let queue = agent.rules.queue;
    Kind::TooMany.because(match agent.capacity.size() {
        0 => format!(
            "the agent is paused or has no worker, and its queue limit of {queue} is reached; try again"
        ),
        concurrency => format!(
            "the agent's concurrency limit of {concurrency} and queue limit of {queue} are reached; try again"
        ),
    })
}
