//! Whether a turn may go ahead.

use std::sync::Arc;

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::capacity::Slot;
use super::{AgentRunner, QuotaPermit};
use crate::basics::budget::{Reservation, SMALL};
use crate::error::{Error, Kind, Result};

/// Permission to start a turn: its concurrency slot and its share of the caller's quota.
pub(super) struct Admission {
    pub(super) slot: Slot,
    pub(super) quota: QuotaPermit,
    /// The memory of the turn's request, if that is in memory already.
    pub(super) reserved: Option<Arc<Reservation>>,
    /// Makes a drain wait for the turn.
    pub(super) tracked: TaskTrackerToken,
    /// The client waits for the turn's end, so output is held back until the agent first has to wait.
    /// All that a quick agent does then takes one commit.
    pub(super) batches_output: bool,
}

impl AgentRunner {
    /// Admits a turn for a client's message. One that `replaces` a turn of the same task adds no
    /// load, so the limits on the caller and on the queue do not apply to it.
    pub(super) fn admit(
        &self,
        caller: &Arc<str>,
        replaces: bool,
        reserved: Arc<Reservation>,
    ) -> Result<Admission> {
        // The token is taken before the check, so that a drain cannot miss this turn.
        let tracked = self.turns.tracker.token();
        if self.turns.draining.is_cancelled() {
            return Err(Error::draining());
        }
        self.writer.check_room(reserved.bytes() <= SMALL)?;
        let reserved = Some(reserved);
        if replaces {
            return Ok(Admission { reserved, ..self.readmit(caller, None) });
        }
        let quota = self.turns.per_caller.take(caller)?;
        let queue = self.rules.queue;
        let slot = self.capacity.take_within(caller, queue).ok_or_else(|| {
            Kind::TooMany.because(match self.capacity.size() {
                0 => format!(
                    "the agent is paused or has no worker, and its queue limit of {queue} is reached; try again"
                ),
                concurrency => format!(
                    "the agent's concurrency limit of {concurrency} and queue limit of {queue} are reached; try again"
                ),
            })
        })?;
        Ok(Admission { slot, quota, reserved, tracked, batches_output: false })
    }

    /// Admits a turn of work that was accepted before, whatever the limits say.
    pub(super) fn readmit(&self, caller: &Arc<str>, slot: Option<Slot>) -> Admission {
        let quota = self.turns.per_caller.force(caller);
        let slot = slot.unwrap_or_else(|| self.capacity.take(caller));
        let tracked = self.turns.tracker.token();
        Admission { slot, quota, reserved: None, tracked, batches_output: false }
    }
}
