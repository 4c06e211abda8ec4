//! Which steps a retry of their task runs again.

use std::collections::HashSet;

use super::{StepHeader, StepStatus};
use crate::error::{Error, Kind, Result};

/// One of a task's steps.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PlacedStep {
    pub(crate) number: u32,
    /// How many events the task had before the step's message.
    pub(crate) position: i64,
    pub(crate) header: StepHeader,
}

/// The turn in which a task ended.
#[derive(Clone, Copy)]
pub(crate) struct LastTurn {
    pub(crate) position: i64,
    pub(crate) wakes: u32,
}

impl PlacedStep {
    /// Whether this is a call that has been made, as opposed to a record of usage or a dropped outcome.
    pub(crate) fn has_run(&self) -> bool {
        !self.header.is_only_usage && self.header.status() != StepStatus::Reopened
    }

    fn is_in(&self, turn: LastTurn) -> bool {
        self.position == turn.position && self.header.wakes == turn.wakes
    }

    pub(crate) fn reopen(&mut self) {
        self.header.set_status(StepStatus::Reopened);
        self.header.ended = 0;
        self.header.due = 0;
    }
}

/// Reopens the errors that ended after the failed step began, and the steps around it that failed with
/// it. That step is the `blamed` one, which 0 says that there is not, or else the turn's last. Another
/// error stays if a step has begun since, which may have been its fallback.
///
/// Returns the first step that began after the failed one had ended. It may have undone earlier steps.
pub(crate) fn reopen_failure(
    steps: &mut [PlacedStep],
    turn: LastTurn,
    blamed: Option<u32>,
) -> Option<PlacedStep> {
    let failed = match blamed {
        Some(number) => steps.iter().find(|it| it.number == number),
        None => steps.iter().rfind(|it| it.has_run() && it.is_in(turn)),
    };
    let since = failed.map_or(i64::MAX, |it| it.header.started);
    let enclosing = with_enclosing(steps, failed.map_or(0, |it| it.number));
    let made = || steps.iter().filter(|it| it.position == turn.position && it.has_run());
    let last_began = made().map(|it| it.header.started).max().unwrap_or_default();
    let failed = failed.filter(|it| it.header.status() == StepStatus::Failed);
    let later = failed.and_then(|failed| made().find(|it| it.header.started > failed.header.ended));
    let later = later.cloned();
    for step in steps.iter_mut().filter(|it| it.position == turn.position) {
        let is_cause =
            step.header.ended >= since.max(last_began) || enclosing.contains(&step.number);
        match step.header.status() {
            StepStatus::Failed if is_cause => step.reopen(),
            StepStatus::Pausing => {
                step.header.forgiven_errors = step.header.errors;
                step.header.due = 0;
            }
            _ => {}
        }
    }
    later
}

/// Reopens step `first`, all later ones, and those around them, without which they would not be reached.
/// Returns the mark of the checkpoint that the earliest of them began with.
pub(crate) fn reopen_from(
    steps: &mut [PlacedStep],
    turn: LastTurn,
    first: u32,
) -> Result<Option<u64>> {
    let mut numbers = HashSet::new();
    for step in steps.iter().filter(|it| it.number >= first) {
        numbers.extend(with_enclosing(steps, step.number));
    }
    let made = || steps.iter().filter(|it| numbers.contains(&it.number) && it.has_run());
    if let Some(PlacedStep { number, .. }) = made().find(|it| !it.is_in(turn)) {
        return Err(Kind::UnsupportedOperation.because(format!(
            "step {number} belongs to an earlier message or wake, whose state is gone; use --from-start"
        )));
    }
    let mark = made().min_by_key(|it| it.header.started).map(|it| it.header.checkpoint_mark);
    reopen_failure(steps, turn, Some(0));
    for step in steps.iter_mut().filter(|it| numbers.contains(&it.number)) {
        step.reopen();
    }
    Ok(mark)
}

/// Finds the step that an operator means by a number or a name.
pub(crate) fn step_named(steps: &[PlacedStep], name: &str) -> Result<u32> {
    let number = name.parse::<u32>().ok();
    let mut found = steps.iter().filter(|it| !it.header.is_only_usage).filter(|it| match number {
        Some(number) => it.number == number,
        None => it.header.name == name,
    });
    match (found.next(), found.next()) {
        (Some(step), None) => Ok(step.number),
        (None, _) => Err(Error::invalid("fromStep", "names none of the task's steps")),
        _ => Err(Error::invalid("fromStep", "names several steps; give a number")),
    }
}

/// Tells one checkpoint from another. It is 0 only for none.
pub(crate) fn checkpoint_mark(checkpoint: Option<&[u8]>) -> u64 {
    checkpoint.map_or(0, |json| ((json.len() as u64) << 32) | u64::from(crc32fast::hash(json)))
}

fn with_enclosing(steps: &[PlacedStep], mut number: u32) -> HashSet<u32> {
    let mut numbers = HashSet::new();
    while let Ok(index) = steps.binary_search_by_key(&number, |it| it.number)
        && numbers.insert(number)
    {
        number = steps[index].header.parent;
    }
    numbers
}
