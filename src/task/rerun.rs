//! What decides whether, and how, a turn that was cut short runs again.

use std::time::Duration;

use super::turn::{Transition, append_status, fail};
use super::{Effect, StopReason, TurnState};
use crate::proto::TaskState;

/// How long a turn that no worker has confirmed stays out of the queue. The agent's slots are
/// corrected meanwhile, so that the turn does not go round without pause.
const UNCONFIRMED_PAUSE: Duration = Duration::from_millis(100);

/// Once a turn has run this many times its limit, no lost worker is put down to another turn. A turn
/// that kills its worker while it awaits a child would otherwise be excused for ever.
const EXCUSED_RUNS_PER_ATTEMPT: u32 = 5;

/// The limit on a resumable turn's attempts, unless its agent's settings give one.
const RESUMABLE_ATTEMPTS: u32 = 5;

/// What a turn's attempts have left on its record. A new turn, and each wake, starts with no loss.
///
/// This is apart from the attempt's number, which rises with every rerun.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Losses {
    /// How many lost attempts are held against the agent's limit.
    pub(crate) counted: u32,
    /// The turn was on a worker that was lost, and may have been the cause.
    pub(crate) is_suspect: bool,
    /// The agent has said where the turn's side effects are, so a loss need not be its end.
    pub(crate) is_resumable: bool,
}

/// Why an attempt was cut short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interruption {
    /// Its server was told to stop.
    Drain,
    /// Its server has died, or its agent has given the attempt up.
    Crash,
    /// Its worker was lost. It `is_excused` if that is put down to another turn.
    WorkerLost { is_excused: bool },
}

/// The terms on which a turn's agent runs it again.
#[derive(Clone, Copy)]
pub(crate) struct Rerun {
    /// Without this, only a resumable turn runs again.
    pub(crate) max_attempts: Option<u32>,
    /// The agent carries on with work that went on elsewhere, and so needs no attempt left.
    pub(crate) rejoins: bool,
    /// The turn will have to wait for a worker, and clients are to see that.
    pub(crate) awaits_worker: bool,
}

impl Losses {
    /// How many attempts the turn may lose, under its agent's setting.
    pub(crate) fn limit(self, max_attempts: Option<u32>) -> u32 {
        max_attempts.unwrap_or(if self.is_resumable { RESUMABLE_ATTEMPTS } else { 1 })
    }

    /// The record after one more attempt was cut short.
    pub(super) fn after(self, cause: Interruption) -> Self {
        let is_counted =
            matches!(cause, Interruption::Crash | Interruption::WorkerLost { is_excused: false });
        Self {
            counted: self.counted.saturating_add(is_counted.into()),
            is_suspect: self.is_suspect || matches!(cause, Interruption::WorkerLost { .. }),
            ..self
        }
    }
}

/// The one rule for a turn whose attempt was cut short. Returns `None` if it may not run again.
pub(super) fn run_again(
    task: TaskState,
    attempts: u32,
    losses: Losses,
    cause: Interruption,
    Rerun { max_attempts, rejoins, awaits_worker }: Rerun,
) -> Option<Transition> {
    if rejoins {
        return Some(enqueue(task, attempts, None, awaits_worker));
    }
    let max_attempts = losses.limit(max_attempts);
    // A limit of one says that the turn is not safe to repeat, whatever has cut it short.
    if max_attempts <= 1 {
        return None;
    }
    if cause == Interruption::Drain {
        return Some(enqueue(task, attempts, None, awaits_worker));
    }
    let is_past_excuses = attempts >= max_attempts.saturating_mul(EXCUSED_RUNS_PER_ATTEMPT);
    let losses = losses.after(match cause {
        Interruption::WorkerLost { .. } if is_past_excuses => {
            Interruption::WorkerLost { is_excused: false }
        }
        cause => cause,
    });
    if losses.counted >= max_attempts {
        return None;
    }
    let pause = Effect::BackOff(losses.counted);
    let (parked, mut effects) = enqueue(task, attempts, Some(pause), awaits_worker);
    effects.push(Effect::SetLosses(losses));
    Some((parked, effects))
}

/// Ends a turn that was taken over with no attempts left.
pub(super) fn give_up(
    task: TaskState,
    losses: Losses,
    Rerun { max_attempts, .. }: Rerun,
) -> Transition {
    if task.is_interrupted() {
        // The turn was waiting for credentials, and the client's next message carries it on.
        return (TurnState::AwaitingClient, vec![Effect::Stop(StopReason::Ended)]);
    }
    let max_attempts = losses.limit(max_attempts);
    let used = losses.after(Interruption::Crash).counted;
    let text = format!(
        "The server stopped while the task was running, and no attempts are left ({used} of {max_attempts} used)."
    );
    fail(StopReason::Failed, text)
}

/// Gives back an attempt that never began.
pub(super) fn requeue(task: TaskState, attempt: u32, awaits_worker: bool) -> Transition {
    let pause = Effect::Delay(UNCONFIRMED_PAUSE);
    let (parked, mut effects) =
        enqueue(task, attempt.saturating_sub(1), Some(pause), awaits_worker);
    // The worker that gets the turn in the end says whether it is resumable.
    if attempt == 1 {
        effects.push(Effect::SetLosses(Losses::default()));
    }
    (parked, effects)
}

/// Gives a turn back to the store. Without a `pause` it keeps its place in the queue, and with one it
/// is parked until the time that this sets.
pub(super) fn enqueue(
    task: TaskState,
    attempts: u32,
    pause: Option<Effect>,
    awaits_worker: bool,
) -> Transition {
    let mut effects = Vec::new();
    if awaits_worker && task == TaskState::Working {
        effects.push(append_status(TaskState::Submitted, None));
    }
    effects.push(Effect::Stop(StopReason::Superseded));
    let Some(pause) = pause else { return (TurnState::Queued { attempts }, effects) };
    effects.push(pause);
    (TurnState::Parked { attempts }, effects)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_that_is_always_excused_runs_out_of_attempts_in_the_end() {
        let rerun = Rerun { max_attempts: Some(2), rejoins: false, awaits_worker: false };
        let excused = Interruption::WorkerLost { is_excused: true };
        let mut losses = Losses::default();
        let mut attempt = 1;
        while let Some((_, effects)) =
            run_again(TaskState::Working, attempt, losses, excused, rerun)
        {
            for effect in effects {
                if let Effect::SetLosses(after) = effect {
                    losses = after;
                }
            }
            attempt += 1;
            assert!(attempt < 100);
        }
        assert_eq!(attempt, 11);
    }
}
