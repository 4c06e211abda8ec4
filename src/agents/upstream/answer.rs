//! Reading an upstream's HTTP answers, in the shapes of either version and either binding.

use std::num::NonZeroUsize;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use http::{StatusCode, header};
use serde_json::Value as Json;
use sse_core::{SseDecoder, SseEvent};
use tokio_stream::Stream;

use super::answer_memory::AnswerMemory;
use super::binding::{Events, UpstreamError, only};
use super::surrogates::Surrogates;
use crate::basics::offload::HEAVY_BYTES;
use crate::proto::stream_response::Payload;
use crate::proto::v0_3::{take, upgrade};
use crate::proto::{StreamResponse, Task, json};
use crate::task::Weight;

pub(super) async fn result(
    response: reqwest::Response,
    answer_memory: &AnswerMemory,
) -> Result<Json, UpstreamError> {
    read(response, answer_memory, Ok).await
}

/// Reads a whole answer, and gives its result to `decode`.
async fn read<T>(
    mut response: reqwest::Response,
    answer_memory: &AnswerMemory,
    decode: impl FnOnce(Json) -> Result<T, UpstreamError>,
) -> Result<T, UpstreamError> {
    answer_memory.begin().await?;
    let mut body = Vec::new();
    while let Some(chunk) = answer_memory.wait(response.chunk()).await?? {
        answer_memory.add(chunk.len()).await?;
        body.extend_from_slice(&chunk);
    }
    let parse = || unwrap(response.status(), Surrogates::default().parse(&body)).and_then(decode);
    answer_memory.decode(&body, Weight::of_json, parse).await
}

pub(super) async fn task(
    response: reqwest::Response,
    answer_memory: &AnswerMemory,
) -> Result<Task, UpstreamError> {
    match read(response, answer_memory, |result| event(result, answer_memory)).await? {
        Some(Payload::Task(task)) => Ok(task),
        _ => Err(UpstreamError::Broken("its answer is not a task".into())),
    }
}

/// The events of a stream, or the one of a plain answer.
pub(super) async fn events(
    response: reqwest::Response,
    answer_memory: &AnswerMemory,
) -> Result<Events, UpstreamError> {
    let media_type =
        response.headers().get(header::CONTENT_TYPE).map(|it| it.as_bytes().to_ascii_lowercase());
    if response.status().is_success()
        && media_type.is_some_and(|it| it.starts_with(b"text/event-stream"))
    {
        return Ok(decode_stream(response.bytes_stream().err_into(), answer_memory.clone()));
    }
    read(response, answer_memory, |result| event(result, answer_memory)).await.map(only)
}

fn decode_stream(
    body: impl Stream<Item = Result<Bytes, UpstreamError>> + Send + 'static,
    answer_memory: AnswerMemory,
) -> Events {
    // The memory budget limits an event's size.
    let new_decoder = || SseDecoder::with_limit(NonZeroUsize::MAX);
    let mut decoder = new_decoder();
    let mut surrogates = Surrogates::default();
    let mut body = Box::pin(body);
    Box::pin(async_stream::try_stream! {
        answer_memory.begin().await?;
        while let Some(chunk) = answer_memory.wait(body.next()).await? {
            let mut chunk = chunk?;
            answer_memory.add(chunk.len()).await?;
            while let Some(frame) = decoder.next(&mut chunk) {
                let frame = frame.map_err(|cause| UpstreamError::TooLarge(cause.to_string()))?;
                let SseEvent::Message(frame) = frame else { continue };
                if frame.data.len() > HEAVY_BYTES {
                    // A decoder keeps a buffer as large as its largest event.
                    decoder = new_decoder();
                }
                let data = frame.data.trim();
                let decode = || decode_frame(&frame.event, data, &mut surrogates, &answer_memory);
                let decoded = answer_memory.decode(data.as_bytes(), Weight::of_json, decode).await?;
                drop(frame);
                if let Some(payload) = decoded {
                    yield payload;
                }
                answer_memory.begin().await?;
            }
        }
    })
}

fn decode_frame(
    name: &str,
    data: &str,
    surrogates: &mut Surrogates,
    answer_memory: &AnswerMemory,
) -> Result<Option<Payload>, UpstreamError> {
    let parsed = surrogates.parse(data.as_bytes());
    match (name, data.starts_with('{')) {
        ("error", _) => {
            unwrap(StatusCode::OK, parsed).and(Err(UpstreamError::Broken(format!("{data:.200}"))))
        }
        // Servers also send pings and end markers as events.
        (_, false) => Ok(None),
        (_, true) => unwrap(StatusCode::OK, parsed).and_then(|result| event(result, answer_memory)),
    }
}

/// Returns `None` for an event of a kind that a2ad does not know.
fn event(result: Json, answer_memory: &AnswerMemory) -> Result<Option<Payload>, UpstreamError> {
    let read = json::read::<StreamResponse>(upgrade::event(result));
    let payload = read.map_err(|mismatch| UpstreamError::Broken(mismatch.to_string()))?.payload;
    if let Some(payload) = &payload {
        answer_memory.keep(payload);
    }
    Ok(payload)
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
            let events: Vec<_> = decode_stream(stream::iter(pieces), AnswerMemory::default())
                .try_collect()
                .await
                .unwrap();
            assert_eq!(
                events,
                ["가", "b"].map(|text| Payload::Message(text.into())),
                "in pieces of {size}"
            );
        }
    }
}
