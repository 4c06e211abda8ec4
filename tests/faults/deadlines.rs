//! Questions whose deadline races with an answer.

use std::collections::BTreeSet;

use a2ad::proto::TaskState;

use crate::history::{Op, Story};

/// A deadline that no run reaches, so that some answers win on the slowest machine too.
pub const DISTANT_MILLIS: u64 = 86_400_000;

/// What the workers saw of one task's question. All times are those of [`crate::trees::now`].
#[derive(Clone, Debug, Default)]
pub struct Deadline {
    /// The earliest time at which it may pass.
    pub due: u64,
    pub timeouts: Vec<TimeoutTurn>,
}

/// One attempt at a turn that was woken by a timeout.
#[derive(Clone, Debug, Default)]
pub struct TimeoutTurn {
    pub began: u64,
    pub wakes: u32,
}

/// Returns each way in which the race was not won by exactly one side.
pub fn check(story: &Story) -> BTreeSet<&'static str> {
    let (Some(Deadline { due, timeouts }), Some(task)) = (&story.deadline, &story.stored) else {
        return BTreeSet::new();
    };
    let has_timed_out = !timeouts.is_empty();
    let is_answered = !task.answers.is_empty();
    let was_acknowledged =
        story.calls.iter().any(|call| matches!(call.op, Op::Answer(_)) && call.task.is_some());
    let is_completed = task.status.state == TaskState::Completed;
    let flaws = [
        (is_answered && has_timed_out, "an answer and the deadline both won"),
        (was_acknowledged && has_timed_out, "a timeout turn followed an acknowledged answer"),
        (is_completed && !is_answered && !has_timed_out, "neither an answer nor the deadline won"),
        (timeouts.iter().any(|it| it.wakes != 1), "a deadline did not count as one wake"),
        (timeouts.iter().any(|it| it.began < *due), "a deadline passed early"),
    ];
    flaws.into_iter().filter(|(is_found, _)| *is_found).map(|(_, how)| how).collect()
}
