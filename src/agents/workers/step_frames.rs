//! Translates the messages of `proto/worker.proto` that concern steps.

use crate::JsonText;
use crate::agents::reports::{Action, StepEnd, StepReply, check_retries, check_seconds};
use crate::proto::worker::end_step::Outcome;
use crate::proto::worker::step_reply::Reply;
use crate::proto::worker::{self, BeginStep, EndStep};
use crate::task::{StepCall, StepFailure, StepKind, TryOutcome, Usage};

pub(super) fn decode_begin(begin: BeginStep) -> Result<Action, String> {
    let kind = match begin.kind() {
        worker::StepKind::Unspecified => StepKind::Other,
        worker::StepKind::Model => StepKind::Model,
        worker::StepKind::Tool => StepKind::Tool,
    };
    let arguments = if begin.fingerprint.is_empty() { &begin.input } else { &begin.fingerprint };
    let mut call = StepCall::new(begin.name, begin.key, arguments, &begin.input);
    call.hints = StepCall::hash_hints(&begin.hints);
    call.firm_hints = begin.firm_hints;
    call.is_alone = begin.is_alone;
    call.parent = begin.parent;
    call.retries = check_retries(begin.attempts, begin.backoff_seconds, begin.max_backoff_seconds)?;
    call.limit = begin.limit;
    call.kind = kind;
    Ok(Action::BeginStep(begin.call, call.into()))
}

pub(super) fn decode_end(end: EndStep) -> Result<Action, String> {
    let outcome = match end.outcome.ok_or("it needs an output, an error or `abandoned`")? {
        Outcome::Abandoned(_) => return Ok(Action::EndStep(end.call, StepEnd::Abandoned)),
        Outcome::Left(_) => return Ok(Action::EndStep(end.call, StepEnd::Left)),
        Outcome::Stopped(_) => return Ok(Action::EndStep(end.call, StepEnd::Stopped)),
        Outcome::Output(json) => {
            TryOutcome::Output(JsonText::new(json).map_err(|it| format!("output: {it}"))?.into())
        }
        Outcome::Error(worker::StepError { r#type, message, details }) => {
            let pause = check_seconds("retry_after_seconds", end.retry_after_seconds)?;
            let error = StepFailure { error_type: r#type, message, details };
            TryOutcome::Error { error, retry_after: end.is_retryable.then_some(pause) }
        }
    };
    let hints = StepCall::hash_hints(&end.hints);
    let EndStep { call, is_still_running, keeps_turn, .. } = end;
    Ok(Action::EndStep(call, StepEnd::Tried { outcome, hints, is_still_running, keeps_turn }))
}

pub(super) fn decode_usage(usage: worker::Usage) -> Action {
    let worker::Usage { model, input_tokens, output_tokens, step } = usage;
    Action::Usage(Usage { model, input_tokens, output_tokens }, step)
}

pub(super) fn encode_reply(
    turn: u64,
    call: u64,
    number: u32,
    reply: StepReply,
) -> worker::StepReply {
    let reply = match reply {
        StepReply::Run { idempotency_key, try_number, trace } => Reply::Run(worker::StepTry {
            idempotency_key,
            number: try_number,
            trace: trace.headers().map(|(name, value)| (name.into(), value.into())).collect(),
        }),
        StepReply::Recorded => Reply::Recorded(true),
        StepReply::Replayed(Ok(output)) => Reply::Output(output),
        StepReply::Replayed(Err(StepFailure { error_type, message, details })) => {
            Reply::Error(worker::StepError { r#type: error_type, message, details })
        }
    };
    worker::StepReply { turn, call, number, reply: Some(reply) }
}
