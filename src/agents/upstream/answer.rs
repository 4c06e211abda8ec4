//! Reading an upstream's HTTP answers, in the shapes of either version and either binding.

use std::num::NonZeroUsize;

use futures_util::TryStreamExt;
use http::{StatusCode, header};
use serde_json::Value as Json;
use sse_core::{SseDecoder, SseEvent, SseStream, SseStreamError};
use tokio_stream::Stream;

use super::binding::{Events, LARGEST_ANSWER, UpstreamError, only};
use super::surrogates::Surrogates;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::proto::stream_response::Payload;
use crate::proto::v0_3::{take, upgrade};
use crate::proto::{StreamResponse, Task, json};

pub(super) async fn result(response: reqwest::Response) -> Result<Json, UpstreamError> {
    read(response, Ok).await
}

/// Reads a whole answer, and gives its result to `decode`.
async fn read<T>(
    mut response: reqwest::Response,
    decode: fn(Json) -> Result<T, UpstreamError>,
) -> Result<T, UpstreamError> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        if body.len() > LARGEST_ANSWER {
            return Err(UpstreamError::Broken("its answer is too large".into()));
        }
    }
    let parse = || unwrap(response.status(), Surrogates::default().parse(&body)).and_then(decode);
    compute_if(body.len() > HEAVY_BYTES, parse).await
}

pub(super) async fn task(response: reqwest::Response) -> Result<Task, UpstreamError> {
    match read(response, event).await? {
        Some(Payload::Task(task)) => Ok(task),
        _ => Err(UpstreamError::Broken("its answer is not a task".into())),
    }
}

/// The events of a stream, or the one of a plain answer.
pub(super) async fn events(response: reqwest::Response) -> Result<Events, UpstreamError> {
    let media_type =
        response.headers().get(header::CONTENT_TYPE).map(|it| it.as_bytes().to_ascii_lowercase());
    if response.status().is_success()
        && media_type.is_some_and(|it| it.starts_with(b"text/event-stream"))
    {
        return Ok(decode_stream(response.bytes_stream().err_into()));
    }
    read(response, event).await.map(only)
}

fn decode_stream(
    body: impl Stream<Item = Result<bytes::Bytes, UpstreamError>> + Send + 'static,
) -> Events {
    let limit = NonZeroUsize::new(LARGEST_ANSWER).expect("the limit is not zero");
    let mut frames = SseStream::with_decoder(SseDecoder::with_limit(limit));
    frames.attach(body);
    let frames = frames.map_err(|error| match error {
        SseStreamError::Inner(error) => error,
        SseStreamError::PayloadTooLarge(cause) => UpstreamError::Broken(cause.to_string()),
    });
    let mut surrogates = Surrogates::default();
    Box::pin(async_stream::stream! {
        for await frame in frames {
            let decoded = match frame {
                Ok(SseEvent::Message(frame)) => {
                    let decode = || decode_frame(&frame.event, frame.data.trim(), &mut surrogates);
                    compute_if(frame.data.len() > HEAVY_BYTES, decode).await
                }
                other => other.map(|_| None),
            };
            if let Some(item) = decoded.transpose() {
                yield item;
            }
        }
    })
}

fn decode_frame(
    name: &str,
    data: &str,
    surrogates: &mut Surrogates,
) -> Result<Option<Payload>, UpstreamError> {
    let parsed = surrogates.parse(data.as_bytes());
    match (name, data.starts_with('{')) {
        ("error", _) => {
            unwrap(StatusCode::OK, parsed).and(Err(UpstreamError::Broken(format!("{data:.200}"))))
        }
        // Servers also send pings and end markers as events.
        (_, false) => Ok(None),
        (_, true) => unwrap(StatusCode::OK, parsed).and_then(event),
    }
}

/// Returns `None` for an event of a kind that a2ad does not know.
fn event(result: Json) -> Result<Option<Payload>, UpstreamError> {
    let read = json::read::<StreamResponse>(upgrade::event(result));
    read.map(|event| event.payload).map_err(|mismatch| UpstreamError::Broken(mismatch.to_string()))
}

/// Takes a result out of its JSON-RPC envelope, if it has one, or turns it into an error.
fn unwrap(status: StatusCode, parsed: serde_json::Result<Json>) -> Result<Json, UpstreamError> {
    let mut answer = match parsed {
        Ok(answer) => answer,
        Err(_) if !status.is_success() => Json::Null,
        // The answer is JSON, but a value in it would be lost.
        Err(cause) if cause.is_data() => return Err(UpstreamError::Broken(cause.to_string())),
        // It may be a gateway's page, or another server's, in place of the agent's answer.
        Err(cause) => {
            return Err(UpstreamError::Interrupted(format!("its answer is not JSON: {cause}")));
        }
    };
    match take(&mut answer, "error") {
        None if status.is_success() => Ok(take(&mut answer, "result").unwrap_or(answer)),
        error => Err(classify(status, &error.unwrap_or_default())),
    }
}

fn classify(status: StatusCode, error: &Json) -> UpstreamError {
    let message = error["message"].as_str().or(error.as_str()).unwrap_or_default();
    let details = error["details"].as_array().into_iter().flatten();
    // A 404 without this reason may be a gateway's, whatever its body looks like.
    if { details }.any(|detail| detail["reason"] == "TASK_NOT_FOUND") {
        return UpstreamError::NotFound;
    }
    // An error inside a stream has no HTTP status of its own, and A2A's codes say more than one.
    let stated = error["code"].as_i64().filter(|code| status.is_success() || *code < -32000);
    let code = stated.unwrap_or(status.as_u16().into());
    let cause = format!("{code} {message:.400}").trim_end().to_owned();
    match code {
        -32001 => UpstreamError::NotFound,
        -32009..=-32007 | -32005..=-32002 | -32602..=-32601 | 400 | 409 | 413 | 415
            if !message.is_empty() =>
        {
            UpstreamError::Refused(message.into())
        }
        401 | 403 => UpstreamError::Down(format!("{cause}; check the upstream's token")),
        300..=399 | 404 | 405 | 429 | 502 | 503 => UpstreamError::Down(cause),
        // Another a2ad says so when it ends a stream in order to shut down.
        -32000 if message.ends_with("try again") => UpstreamError::Down(cause),
        408 | 504 => UpstreamError::Interrupted(cause),
        _ => UpstreamError::Broken(cause),
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use futures_util::stream;

    use super::*;

    #[tokio::test]
    async fn every_framing_that_the_standard_allows_gives_the_same_events_however_it_is_cut() {
        let body = concat!(
            "\u{feff}data: {\"parts\":[{\"text\":\"가\"}]}\r\n\r\n: ping\n\nretry: 5\nunknown\n\n",
            "id: 2\revent: message\rdata:{\"parts\":\rdata\rdata: [{\"text\":\"b\"}]}\r\r",
            "event: ping\ndata: 12:00\n\ndata:\n\ndata: [DONE]\n\ndata: {\"parts\":[{\"text\":\"cut short\"}]}\n",
        );
        for size in 1..body.len() {
            let pieces = body.as_bytes().chunks(size).map(|piece| Ok(Bytes::from(piece)));
            let events: Vec<_> = decode_stream(stream::iter(pieces)).try_collect().await.unwrap();
            assert_eq!(
                events,
                ["가", "b"].map(|text| Payload::Message(text.into())),
                "in pieces of {size}"
            );
        }
    }
}
