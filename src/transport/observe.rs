//! The spans and metrics of calls.

use std::pin::Pin;
use std::time::Instant;

use metrics::{counter, histogram};
use tracing::Instrument;

use crate::error::{Error, Result};
use crate::tasks::Caller;

/// Makes the span of one call, and makes it the parent in the caller's trace context.
pub(crate) fn span(
    operation: &'static str,
    binding: &'static str,
    caller: &mut Caller,
) -> tracing::Span {
    let span = tracing::debug_span!(
        "call",
        otel.name = operation,
        otel.kind = "server",
        binding,
        caller = &*caller.name
    );
    if !span.is_disabled() {
        caller.trace = caller.trace.through(&span);
    }
    span
}

/// Counts and times a call, up to its answer or the first item of its stream.
pub(crate) async fn observe<T>(
    operation: &'static str,
    binding: &'static str,
    span: tracing::Span,
    work: Pin<&mut impl Future<Output = Result<T>>>,
) -> Result<T> {
    let started = Instant::now();
    let result = work.instrument(span.clone()).await;
    if let Err(error) = &result {
        let code = error.kind.mapping().grpc;
        tracing::debug!(parent: &span, code = code_name(code), "a call was refused");
        #[cfg(feature = "otel")]
        crate::basics::trace::record_failure(&span, code, code_name(code));
    }
    count(operation, binding, result.as_ref().err());
    histogram!("a2ad_call_seconds", "operation" => operation, "binding" => binding)
        .record(started.elapsed());
    result
}

/// Counts a request that was refused before its operation was known.
pub(super) fn count_refusal(error: &Error) {
    count("none", "none", Some(error));
}

fn count(operation: &'static str, binding: &'static str, error: Option<&Error>) {
    let code = error.map_or("OK", |error| code_name(error.kind.mapping().grpc));
    counter!("a2ad_calls_total", "operation" => operation, "binding" => binding, "code" => code)
        .increment(1);
}

/// The `google.rpc.Code` name of each code that the error table uses.
pub(super) fn code_name(code: tonic::Code) -> &'static str {
    use tonic::Code::*;
    match code {
        InvalidArgument => "INVALID_ARGUMENT",
        DeadlineExceeded => "DEADLINE_EXCEEDED",
        NotFound => "NOT_FOUND",
        PermissionDenied => "PERMISSION_DENIED",
        ResourceExhausted => "RESOURCE_EXHAUSTED",
        FailedPrecondition => "FAILED_PRECONDITION",
        Unimplemented => "UNIMPLEMENTED",
        Unavailable => "UNAVAILABLE",
        DataLoss => "DATA_LOSS",
        Unauthenticated => "UNAUTHENTICATED",
        _ => "INTERNAL",
    }
}
