//! The W3C trace context that a call hands on to its agent, upstream and webhooks.

use http::HeaderMap;
use tracing::Span;

#[cfg(feature = "otel")]
pub(crate) use self::otel::record_failure;

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";

/// How much of `tracestate` the standard asks to be passed on.
const STATE_BYTES: usize = 512;

/// The two trace headers; both empty outside a trace. Stored with turns and webhooks.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Trace {
    #[prost(string, tag = "1")]
    pub(crate) parent: String,
    #[prost(string, tag = "2")]
    pub(crate) state: String,
}

impl Trace {
    /// A malformed context is dropped, as the standard asks.
    pub(crate) fn from_headers(headers: &HeaderMap) -> Self {
        let mut parents = headers.get_all(PARENT).iter().map(|value| value.to_str());
        match (parents.next(), parents.next()) {
            (Some(Ok(parent)), None) if is_well_formed(parent) => {
                Self { parent: parent.into(), state: joined_state(headers) }
            }
            _ => Self::default(),
        }
    }

    pub(crate) fn headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        [(PARENT, &*self.parent), (STATE, &*self.state)].into_iter().filter(|(_, v)| !v.is_empty())
    }

    /// Makes `span` a child of this context, and returns the context for work under it.
    /// When spans are not exported, the caller's context passes through unchanged.
    pub(crate) fn through(&self, span: &Span) -> Self {
        #[cfg(feature = "otel")]
        if let Some(child) = otel::link(self, span) {
            return child;
        }
        let _ = span;
        self.clone()
    }
}

/// The entries of all `tracestate` headers as one list, without those that no longer fit.
fn joined_state(headers: &HeaderMap) -> String {
    let lists = headers.get_all(STATE).iter().filter_map(|value| value.to_str().ok());
    let mut state = String::new();
    for entry in lists.flat_map(|list| list.split(',')).map(str::trim) {
        let separator = if state.is_empty() { "" } else { "," };
        if !entry.is_empty() && state.len() + separator.len() + entry.len() <= STATE_BYTES {
            state.extend([separator, entry]);
        }
    }
    state
}

fn is_well_formed(parent: &str) -> bool {
    let is_set = |id: &str| id.bytes().any(|digit| digit != b'0');
    parent.split('-').map(str::len).eq([2, 32, 16, 2])
        && !parent.starts_with("ff")
        && parent.split('-').skip(1).take(2).all(is_set)
        && parent.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f' | b'-'))
}

#[cfg(feature = "otel")]
mod otel {
    use std::collections::HashMap;

    use opentelemetry::global::get_text_map_propagator;
    use opentelemetry::trace::Status;
    use tonic::Code;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use super::{PARENT, STATE, Span, Trace};

    /// Puts a failed call's code on its span. By the OpenTelemetry conventions for gRPC, a server's
    /// span is an error only for these codes, since the others are the client's mistakes.
    pub(crate) fn record_failure(span: &Span, code: Code, name: &'static str) {
        use Code::{DataLoss, DeadlineExceeded, Internal, Unavailable, Unimplemented, Unknown};
        span.set_attribute("rpc.response.status_code", name);
        if matches!(
            code,
            Unknown | DeadlineExceeded | Unimplemented | Internal | Unavailable | DataLoss
        ) {
            span.set_attribute("error.type", name);
            span.set_status(Status::error(""));
        }
    }

    pub(super) fn link(trace: &Trace, span: &Span) -> Option<Trace> {
        let mut headers: HashMap<_, _> =
            trace.headers().map(|(k, v)| (k.into(), v.into())).collect();
        span.set_parent(get_text_map_propagator(|codec| codec.extract(&headers))).ok()?;
        get_text_map_propagator(|codec| codec.inject_context(&span.context(), &mut headers));
        Some(Trace {
            parent: headers.remove(PARENT)?,
            state: headers.remove(STATE).unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_context_with_an_id_of_zeros_or_the_forbidden_version_is_malformed() {
        let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
        let span = "00f067aa0ba902b7";
        for (parent, is_kept) in [
            (format!("00-{trace}-{span}-00"), true),
            (format!("ff-{trace}-{span}-01"), false),
            (format!("00-{:032}-{span}-01", 0), false),
            (format!("00-{trace}-{:016}-01", 0), false),
        ] {
            assert_eq!(super::is_well_formed(&parent), is_kept, "{parent}");
        }
    }
}
