//! One try of a step, and what its ending does to the step.

use std::sync::Arc;

use prost::Message as _;
use tokio::sync::oneshot;

use super::StepChange;
use super::span::TrySpan;
use crate::basics::backoff::Backoff;
use crate::basics::trace::Trace;
use crate::error::Error;
use crate::runtime::attempt::Attempt;
use crate::runtime::clock::clock_after;
use crate::runtime::limits::LimitPermit;
use crate::runtime::{Stopped, clock};
use crate::task::{Input, StepBody, StepCall, StepFailure, StepStatus, TryOutcome};

/// A try that the agent may make. Its beginning is on disk, and it holds its place under the step's limit.
pub(crate) struct RunningTry {
    attempt: Arc<Attempt>,
    call: Arc<StepCall>,
    pub(crate) step: u32,
    /// Counts the step's tries from 1.
    pub(crate) number: u32,
    pub(crate) idempotency_key: String,
    /// The context for work under the try's span.
    pub(crate) trace: Trace,
    span: TrySpan,
    ended: oneshot::Sender<TryEnd>,
    permit: Option<Arc<LimitPermit>>,
    /// The turn is not to be parked during a pause after this try.
    pub(crate) keeps_turn: bool,
}

/// Keeps a try's place under its limit.
pub(crate) struct TryPlace {
    _permit: Option<Arc<LimitPermit>>,
}

#[derive(PartialEq)]
pub(super) enum TryEnd {
    /// The try's outcome is the step's.
    Last,
    Retry,
}

impl RunningTry {
    pub(super) fn new(
        attempt: &Arc<Attempt>,
        call: &Arc<StepCall>,
        step: u32,
        permit: Option<Arc<LimitPermit>>,
    ) -> (Self, oneshot::Receiver<TryEnd>) {
        let header = attempt.step_state().ledger.get(step).cloned().unwrap_or_default();
        let (span, trace) = TrySpan::open(attempt, step, &header);
        let (ended, try_end) = oneshot::channel();
        let running = Self {
            attempt: attempt.clone(),
            call: call.clone(),
            step,
            number: header.tries,
            idempotency_key: header.idempotency_key,
            trace,
            span,
            ended,
            permit,
            keeps_turn: false,
        };
        (running, try_end)
    }

    pub(crate) fn span(&self) -> tracing::Span {
        self.span.span.clone()
    }

    pub(crate) fn place(&self) -> TryPlace {
        TryPlace { _permit: self.permit.clone() }
    }

    /// Lets the next equal call have this try's outcome, since the agent no longer waits for it.
    pub(crate) fn leave(&self) {
        self.attempt.step_state().ledger.offer_to_equals(self.step);
    }

    /// Queues the try's outcome. `hints` are the call's hints as they are now.
    pub(crate) fn end(self, outcome: TryOutcome, hints: &[u64]) -> Result<(), Stopped> {
        let Self { attempt, call, step: number, .. } = &self;
        let limit = attempt.turn.replica().reader.event_size_limit;
        let is_too_large = match &outcome {
            TryOutcome::Output(output) => output.len() > limit,
            TryOutcome::Error { error, .. } => error.encoded_len() > limit,
        };
        // The call has been made, so an outcome that cannot be stored must still finish the step.
        let outcome = if is_too_large { too_large(limit) } else { outcome };

        let mut state = attempt.step_state();
        let mut header = state.ledger.get(*number).cloned().unwrap_or_default();
        let mut body = StepBody { input: call.input.clone(), ..StepBody::default() };
        header.ended = clock();
        header.forget_changed_hints(hints);
        match outcome {
            TryOutcome::Output(output) => {
                header.set_status(StepStatus::Done);
                body.output = output;
            }
            TryOutcome::Error { error, retry_after } => {
                header.errors = header.errors.saturating_add(1);
                header.set_status(StepStatus::Failed);
                let errors = header.errors.saturating_sub(header.forgiven_errors);
                let policy = call.retries;
                if let Some(least) = retry_after.filter(|_| errors < policy.attempts) {
                    let pause = Backoff::nth(policy.first_pause, policy.longest_pause, errors);
                    header.set_status(StepStatus::Pausing);
                    header.keeps_turn = self.keeps_turn;
                    header.due = clock_after(pause.max(least));
                }
                body.error = Some(error);
            }
        }
        self.span.close(attempt, &header, body.error.as_ref());
        let (end, input) = match header.status() {
            StepStatus::Pausing => (TryEnd::Retry, Input::Record),
            _ => (TryEnd::Last, Input::FinishStep),
        };
        state.working.remove(number);
        let change = StepChange { number: *number, header, body: Some(&body), usage: None };
        attempt.write_step(&mut state.ledger, input, change)?;
        drop(state);
        if is_too_large {
            attempt.turn.writer.blame_step(*number);
            return Err(attempt.refuse_step(call, Error::too_large("request", limit)));
        }
        // Nobody listens if the call has been abandoned.
        let _ = self.ended.send(end);
        Ok(())
    }
}

fn too_large(limit: usize) -> TryOutcome {
    let message = format!("the step's outcome is larger than the limit of {limit} bytes");
    let error = StepFailure { error_type: "TooLarge".into(), message, details: String::new() };
    TryOutcome::Error { error, retry_after: None }
}
