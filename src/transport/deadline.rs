//! The `grpc-timeout` header. A call that passes its deadline is dropped, just as when its client
//! leaves, so a task that it started goes on.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body as _, Frame};
use tokio::time::{Sleep, sleep};
use tonic::Status;
use tonic::body::Body;

use super::Response;

/// When a call must have ended, if its client has said so.
pub(crate) struct Deadline(Option<Pin<Box<Sleep>>>);

impl Deadline {
    /// A header that is not valid is ignored.
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        let timeout = headers.get("grpc-timeout").and_then(|value| parse(value.to_str().ok()?));
        Self(timeout.map(|timeout| Box::pin(sleep(timeout))))
    }

    /// Ends the call with DEADLINE_EXCEEDED at the deadline, whether or not its answer has begun.
    pub(crate) async fn limit(self, call: Pin<&mut impl Future<Output = Response>>) -> Response {
        let Some(mut timer) = self.0 else { return call.await };
        let response = tokio::select! {
            biased;
            response = call => response,
            () = &mut timer => return exceeded().into_http(),
        };
        // An answer without a body has its status in its headers.
        if response.body().is_end_stream() {
            return response;
        }
        response.map(|body| Body::new(LimitedBody { body: Some(body), timer }))
    }
}

fn parse(timeout: &str) -> Option<Duration> {
    let (digits, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    if digits.len() > 8 || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

fn exceeded() -> Status {
    Status::deadline_exceeded("the call's deadline has passed; a task that it started goes on")
}

struct LimitedBody {
    /// This is `None` once the status has been sent.
    body: Option<Body>,
    timer: Pin<Box<Sleep>>,
}

impl http_body::Body for LimitedBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { body, timer } = self.get_mut();
        let Some(open) = body else { return Poll::Ready(None) };
        // The timer comes first, so that a stream which always has more to send ends too.
        let frame = if timer.as_mut().poll(context).is_ready() {
            let mut trailers = HeaderMap::new();
            exceeded().add_header(&mut trailers)?;
            Poll::Ready(Some(Ok(Frame::trailers(trailers))))
        } else {
            Pin::new(open).poll_frame(context)
        };
        if matches!(&frame, Poll::Ready(Some(Ok(frame))) if frame.is_trailers()) {
            *body = None;
        }
        frame
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_up_to_eight_digits_and_a_unit() {
        for text in ["1H", "60M", "3600S", "03600000m"] {
            assert_eq!(parse(text), Some(Duration::from_secs(3600)), "{text}");
        }
        for text in ["2000u", "2000000n"] {
            assert_eq!(parse(text), Some(Duration::from_millis(2)), "{text}");
        }
        assert_eq!(parse("99999999H"), Some(Duration::from_secs(99_999_999 * 3600)));
        for text in ["", "S", "1", "1s", "+1S", "-1S", "1.5S", "1 S", "100000000n", "1é"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
