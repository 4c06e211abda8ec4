//! The span and the metrics of a try. The span's attributes follow OpenTelemetry's conventions for GenAI.

use metrics::{counter, histogram};
use tokio::time::Instant;
use tracing::Span;
use tracing::field::Empty;

use crate::basics::trace::Trace;
use crate::runtime::attempt::Attempt;
use crate::task::{StepFailure, StepHeader, StepKind, StepStatus};

pub(super) struct TrySpan {
    pub(super) span: Span,
    began: Instant,
    /// The input and output tokens of the step's earlier tries.
    earlier_tokens: [u64; 2],
}

impl TrySpan {
    /// Also returns the context for work under the span.
    pub(super) fn open(attempt: &Attempt, number: u32, step: &StepHeader) -> (Self, Trace) {
        let operation = match step.kind() {
            StepKind::Model => Some("chat"),
            StepKind::Tool => Some("execute_tool"),
            StepKind::Other => None,
        };
        let span = tracing::info_span!(
            parent: None,
            "step",
            otel.name = format!("{} {}", operation.unwrap_or("step"), step.name),
            otel.status_code = Empty,
            task = attempt.task_id,
            a2ad.step.name = step.name,
            a2ad.step.number = i64::from(number),
            a2ad.step.tries = i64::from(step.tries),
            gen_ai.operation.name = operation,
            gen_ai.conversation.id = operation.map(|_| &*attempt.request.message.context_id),
            gen_ai.tool.name = (step.kind() == StepKind::Tool).then_some(&*step.name),
            gen_ai.request.model = Empty,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            "error.type" = Empty,
        );
        let trace = attempt.trace.through(&span);
        (Self { span, began: Instant::now(), earlier_tokens: tokens(step) }, trace)
    }

    pub(super) fn close(&self, attempt: &Attempt, step: &StepHeader, error: Option<&StepFailure>) {
        if let Some(last) = step.usage.last() {
            let [input, output] = tokens(step);
            let [earlier_input, earlier_output] = self.earlier_tokens;
            let span = &self.span;
            span.record("gen_ai.request.model", &*last.model);
            span.record("gen_ai.usage.input_tokens", input.saturating_sub(earlier_input) as i64);
            span.record("gen_ai.usage.output_tokens", output.saturating_sub(earlier_output) as i64);
        }
        if let Some(error) = error {
            self.span.record("error.type", format!("{:.256}", error.error_type));
            self.span.record("otel.status_code", "ERROR");
        }
        let outcome = match step.status() {
            StepStatus::Done => "done",
            StepStatus::Pausing => "retried",
            _ => "failed",
        };
        let agent = attempt.turn.writer.scope.agent.to_string();
        counter!("a2ad_step_tries_total", "tenant" => agent.clone(), "outcome" => outcome)
            .increment(1);
        histogram!("a2ad_step_seconds", "tenant" => agent).record(self.began.elapsed());
    }
}

fn tokens(step: &StepHeader) -> [u64; 2] {
    step.usage.iter().fold([0, 0], |[input, output]: [u64; 2], it| {
        [input.saturating_add(it.input_tokens), output.saturating_add(it.output_tokens)]
    })
}
