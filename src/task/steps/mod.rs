//! Steps as pure functions: what is stored of one, and how a call finds the one that it made before.

mod call;
mod ledger;
mod record;
mod reopen;
#[cfg(test)]
mod tests;

pub(crate) use record::StepKind;

pub(crate) use call::{RetryPolicy, StepCall, TryOutcome, check_name};
pub(crate) use ledger::{Ledger, Match};
pub(crate) use record::{StepBody, StepFailure, StepHeader, StepStatus, Usage};
pub(crate) use reopen::{
    LastTurn, PlacedStep, checkpoint_mark, reopen_failure, reopen_from, step_named,
};
