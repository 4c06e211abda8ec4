//! How a turn gets its position in its conversation's line, which the store keeps.
//!
//! A client's message claims the conversation, and is stored again as waiting if that loses. A child and
//! a retry enter the line with their first write. A wake enters it when it is acquired.

use std::time::Duration;

use uuid::Uuid;

use super::clock::{clock, clock_after};
use super::driver::TurnDriver;
use super::{Intake, Overlap, ServedAgent, Staged, parse_task_id, queue};
use crate::error::{Error, Kind, Result};
use crate::proto::TaskState;
use crate::store::{EntryKind, LineEntry, Scope};
use crate::task::{Input, Phase, TurnRequest};

/// How long a turn waits for another while it is unknown whether their agent uses memory.
const PATIENCE: Duration = Duration::from_millis(1500);

/// The same, if the other turn shows its use of the memory only at its end.
const LONG_PATIENCE: Duration = Duration::from_secs(300);

/// A turn that is acquired later than this after its due time has had to wait for a slot.
const PROMPT_START: Duration = Duration::from_millis(300);

/// After this many lost claims a message stops trying for a direct reply.
const CLAIMS: usize = 3;

/// What is known of a conversation when a new turn comes to it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arrival {
    /// The turn has begun the conversation.
    Entitled,
    /// A client's message, whose conversation may be free, or be held by the turn that it replaces.
    Hopeful,
    /// A client's message, whose conversation was found busy.
    Late,
    /// A child, a wake or a retry, which is never refused and interrupts nothing.
    Accepted,
}

impl ServedAgent {
    /// How a turn enters its conversation's line. This is `None` if the agent's turns run in parallel.
    pub(super) fn line_entry(&self, arrival: Arrival) -> Option<LineEntry> {
        let overlap = self.overlap();
        let kind = match (arrival, overlap) {
            (_, Some(Overlap::Parallel)) => return None,
            (Arrival::Entitled, _) => EntryKind::Hold,
            (Arrival::Hopeful, _) | (Arrival::Late, Some(Overlap::Reject)) => EntryKind::Claim,
            (Arrival::Late, Some(Overlap::Interrupt)) => EntryKind::Interrupt,
            (Arrival::Late | Arrival::Accepted, _) => EntryKind::Wait,
        };
        let until = overlap.is_none().then(|| clock_after(PATIENCE));
        Some(LineEntry { until, ..LineEntry::new(kind) })
    }
}

impl Intake<'_> {
    /// Finds out whether a message that is no repeat has lost to its conversation, on its last of `tries`.
    pub(super) async fn arrival_after_loss(
        &self,
        scope: &Scope,
        request: &TurnRequest,
        tries: usize,
    ) -> Result<Arrival> {
        let overlap = self.agent.overlap();
        if overlap == Some(Overlap::Parallel) {
            return Ok(Arrival::Hopeful);
        }
        let task = match &*request.message.task_id {
            "" => Uuid::nil(),
            id => parse_task_id(id)?,
        };
        let lines = self.replica.store.conversations();
        let line = lines.line(scope, &request.message.context_id, task).await?;
        match line.first.filter(|_| line.is_waiting != Some(false)) {
            Some(running) if overlap == Some(Overlap::Reject) => Err(busy(running)),
            None if tries < CLAIMS => Ok(Arrival::Hopeful),
            _ => Ok(Arrival::Late),
        }
    }
}

fn busy(running: Uuid) -> Error {
    Kind::UnsupportedOperation.because(format!(
        "the conversation is busy with the task {running}; wait for that task or cancel it, and send the message again"
    ))
}

impl TurnDriver {
    /// Lets an acquired turn start, with the entry that its start must carry. Returns `None` if the turn is
    /// over, or has gone back to the store to wait in its line.
    pub(super) async fn pass_line(&self) -> Option<Option<LineEntry>> {
        if self.agent.overlap() == Some(Overlap::Parallel) {
            return Some(None);
        }
        let store = &self.replica().store;
        let context_id = self.writer.read(|it| it.progress.context_id.clone());
        let look = || async {
            let line =
                store.conversations().line(&self.writer.scope, &context_id, self.writer.id).await?;
            if line.is_waiting == Some(true) {
                // The turn ahead may have used the memory on another replica.
                self.agent.share_habits(&**store).await?;
            }
            let is_too_soon = match line.waits_for().filter(|_| self.agent.overlap().is_none()) {
                Some(ahead) => self.is_too_soon_to_pass(ahead).await?,
                None => false,
            };
            Ok((line.is_waiting, is_too_soon))
        };
        let draining = &self.replica().shutdown.draining;
        let Some(looked) = draining.run_until_cancelled(self.retry_or_fail(look)).await else {
            self.apply(Input::PutBack);
            return None;
        };
        let (is_waiting, is_too_soon) = looked?;
        let line_entry = self.agent.line_entry(Arrival::Accepted);
        match (is_waiting, line_entry) {
            (Some(false), _) | (None, None) => return Some(None),
            // The turn has waited for as long as it does when no use of memory is known.
            (Some(true), Some(LineEntry { until: Some(_), .. })) if !is_too_soon => {
                return Some(Some(LineEntry::new(EntryKind::Hold)));
            }
            (Some(true), None) => return Some(Some(LineEntry::new(EntryKind::Hold))),
            (Some(true) | None, Some(_)) => {}
        }
        let is_message = is_waiting.is_some()
            && self.writer.read(|it| it.progress.at.state == TaskState::Submitted);
        let place = match is_message {
            true => queue::place_in_line(&self.agent, &self.writer),
            false => None,
        };
        self.apply_with(Input::PutBack, Staged { line_entry, place, ..Staged::default() });
        None
    }

    /// Whether the turn ahead has had no time to show that it uses the memory, since both had to wait
    /// for a slot or a worker, or since only its end can show that.
    async fn is_too_soon_to_pass(&self, ahead: Uuid) -> Result<bool> {
        let store = &self.replica().store;
        let Some(ahead) = store.head(ahead).await? else { return Ok(false) };
        let own_due = store.head(self.writer.id).await?.and_then(|head| head.turn?.due);
        let ago = |time: Duration| clock() - time.as_micros() as i64;
        let had_no_slot = own_due.is_some_and(|due| due < ago(PROMPT_START));
        let has_not_started = ahead.turn.is_some_and(|turn| turn.phase == Phase::Queued);
        let began = ahead.turn.and_then(|turn| turn.due).unwrap_or_default();
        let may_yet_show = self.agent.code.hides_memory_reads() && began > ago(LONG_PATIENCE);
        Ok(has_not_started || may_yet_show || (had_no_slot && ahead.at.stamp > ago(PATIENCE)))
    }
}
