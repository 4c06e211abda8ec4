//! A stream of events as server-sent events.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderName, HeaderValue, header};
use http_body::Frame;
use http_body_util::Full;
use serde_json::Value as Json;
use tokio::time::timeout;
use tokio_stream::StreamExt;

use super::print::Printer;
use crate::basics::budget::Reservation;
use crate::error::Error;
use crate::tasks::{EventStream, StreamItem};
use crate::transport::Response;
use crate::transport::outgoing::{Outgoing, WRITE_BYTES};

/// How long a stream may be silent. The Python SDK's client gives up after five seconds by default.
pub(super) const KEEP_ALIVE: Duration = Duration::from_secs(3);

/// No blank line follows the comment, since older Python SDKs would make an empty event of that.
const COMMENT: &[u8] = b": keep-alive\n";

/// JSON allows these characters in a string, but some clients end a line at each of them.
const LINE_BREAKS: [(&str, &str); 3] =
    [("\u{85}", r"\u0085"), ("\u{2028}", r"\u2028"), ("\u{2029}", r"\u2029")];

/// Streams `events` as the response. `failure` gives the JSON of an error.
pub(super) fn respond(
    outgoing: &Outgoing,
    reserved: Reservation,
    mut events: EventStream,
    printer: Printer,
    failure: impl Fn(&Error) -> Json + Send + Sync + 'static,
) -> Response {
    let frames = async_stream::try_stream! {
        let mut escaper = Escaper::default();
        let mut open = true;
        while open {
            let mut next = timeout(KEEP_ALIVE, events.next()).await.ok();
            let mut out = if next.is_none() { COMMENT.to_vec() } else { Vec::new() };
            while let Some(item) = next.take() {
                let start = out.len();
                let printed = match item {
                    Some(Ok(StreamItem { seq, output, ends_turn })) => {
                        out.extend(format!("id: {seq}\ndata: ").bytes());
                        printer.reply(&mut out, output.into(), ends_turn).await.map_err(Some)
                    }
                    ending => Err(ending.and_then(Result::err)),
                };
                match printed {
                    Ok(rest) => {
                        if let Some(rest) = rest {
                            yield Frame::data(escaper.escape(std::mem::take(&mut out)));
                            for await piece in rest {
                                yield Frame::data(escaper.escape(piece?));
                            }
                        }
                        out.extend(b"\n\n");
                        if out.len() < WRITE_BYTES {
                            next = events.next().now_or_never();
                        }
                    }
                    Err(error) => {
                        out.truncate(start);
                        out.extend(error.map(|it| event_of(&failure(&it))).unwrap_or_default().bytes());
                        open = false;
                    }
                }
            }
            yield Frame::data(escaper.escape(out));
        }
    };
    with_headers(Response::new(outgoing.events(frames, reserved)))
}

/// A stream that holds only an error.
pub(super) fn refuse(failure: &Json) -> Response {
    let event = Escaper::default().escape(event_of(failure).into());
    with_headers(Response::new(tonic::body::Body::new(Full::new(event))))
}

/// Escapes the [`LINE_BREAKS`] in text that comes in pieces.
#[derive(Default)]
struct Escaper {
    /// The end of the last piece, if that may be the start of such a character.
    held: Vec<u8>,
}

impl Escaper {
    fn escape(&mut self, mut piece: Vec<u8>) -> Bytes {
        if self.held.is_empty() && piece.is_ascii() {
            return piece.into();
        }
        piece.splice(..0, self.held.drain(..));
        let mut out = Vec::with_capacity(piece.len());
        let mut rest = &piece[..];
        // Each of the characters starts with one of these two bytes.
        while let Some(at) = rest.iter().position(|byte| matches!(byte, 0xC2 | 0xE2)) {
            out.extend_from_slice(&rest[..at]);
            rest = &rest[at..];
            if let Some((raw, escaped)) =
                LINE_BREAKS.iter().find(|(raw, _)| rest.starts_with(raw.as_bytes()))
            {
                out.extend_from_slice(escaped.as_bytes());
                rest = &rest[raw.len()..];
            } else if LINE_BREAKS.iter().any(|(raw, _)| raw.as_bytes().starts_with(rest)) {
                self.held = std::mem::take(&mut rest).to_vec();
            } else {
                out.push(rest[0]);
                rest = &rest[1..];
            }
        }
        out.extend_from_slice(rest);
        out.into()
    }
}

fn event_of(failure: &Json) -> String {
    format!("event: error\ndata: {failure}\n\n")
}

fn with_headers(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-cache, no-transform"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    #[test]
    fn line_breaks_are_escaped_wherever_the_pieces_are_cut() {
        let text = "a\u{85}£…\u{2028}\u{2029}€\n".as_bytes();
        for size in 1..=text.len() {
            let mut escaper = Escaper::default();
            let out: Vec<u8> = text.chunks(size).flat_map(|it| escaper.escape(it.into())).collect();
            assert_eq!(String::from_utf8(out).unwrap(), "a\\u0085£…\\u2028\\u2029€\n");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_quiet_stream_sends_comments() {
        let budget = crate::basics::budget::Budget::new(1 << 20);
        let reserved = budget.open(&"".into());
        let outgoing = Outgoing::new(budget, KEEP_ALIVE);
        let events = Box::pin(tokio_stream::pending());
        let mut body =
            respond(&outgoing, reserved, events, Printer::default(), |_| Json::Null).into_body();
        let started = tokio::time::Instant::now();
        for beat in 1..=2 {
            assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), ": keep-alive\n");
            assert_eq!(started.elapsed(), KEEP_ALIVE * beat);
        }
    }
}
