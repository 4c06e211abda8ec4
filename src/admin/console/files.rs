//! Downloads: artifacts, the parts of messages, and events as JSON.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::TryStreamExt;
use http::{HeaderValue, header};
use prost::Message as _;
use serde_json::json;

use super::reply::{self, Response};
use super::{Visit, links};
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Kind, Result};
use crate::proto::admin::{ReadEventsRequest, TaskEvent};
use crate::proto::part::Content;
use crate::proto::stream_response::Payload;
use crate::proto::{Message, Part, TaskStatus};

const IMAGE_TYPES: [&str; 6] =
    ["image/png", "image/jpeg", "image/gif", "image/webp", "image/avif", "image/svg+xml"];

/// Every other type is served as this, so that no content can be loaded as a script or a style
/// sheet of the console's origin.
const OPAQUE: &str = "application/octet-stream";

pub(super) fn image_type(stated: &str) -> Option<&'static str> {
    let essence = stated.split(';').next().unwrap_or_default().trim();
    IMAGE_TYPES.into_iter().find(|known| known.eq_ignore_ascii_case(essence))
}

/// The whole artifact. `version` only makes a browser load an image again when it has grown.
pub(super) fn artifact_link(task_id: &str, artifact_id: &str, version: i64) -> String {
    links::to(
        "artifact",
        &[("id", task_id), ("artifact", artifact_id), ("v", &version.to_string())],
    )
}

pub(super) fn chunk_link(task_id: &str, artifact_id: &str, event: i64, part: usize) -> String {
    let artifact = links::to("artifact", &[("id", task_id), ("artifact", artifact_id)]);
    format!("{artifact}&event={event}&part={part}")
}

/// `message` counts as [`messages`] does.
pub(super) fn part_link(task_id: &str, event: i64, message: usize, part: usize) -> String {
    format!("{}&event={event}&message={message}&part={part}", links::to("part", &[("id", task_id)]))
}

pub(super) fn event_link(task_id: &str, event: i64) -> String {
    format!("{}&event={event}", links::to("event", &[("id", task_id)]))
}

pub(super) fn status(event: &TaskEvent) -> Option<&TaskStatus> {
    match event.update.as_ref()?.payload.as_ref()? {
        Payload::Task(task) => task.status.as_ref(),
        Payload::StatusUpdate(update) => update.status.as_ref(),
        _ => None,
    }
}

/// The messages in an event. That of its status comes last.
pub(super) fn messages(event: &TaskEvent) -> impl Iterator<Item = &Message> {
    let within = match event.update.as_ref().and_then(|update| update.payload.as_ref()) {
        Some(Payload::Task(task)) => &task.history[..],
        Some(Payload::Message(reply)) => std::slice::from_ref(reply),
        _ => &[],
    };
    event.answer.iter().chain(within).chain(status(event).and_then(|it| it.message.as_ref()))
}

pub(super) async fn artifact(visit: &Visit<'_>) -> Result<Response> {
    let Visit { admin, operator, head, query, .. } = visit;
    let mut response =
        admin.download(operator, head, query.text("id"), query.text("artifact")).await?;
    if let Some(stated) = response.headers_mut().get_mut(header::CONTENT_TYPE) {
        *stated =
            HeaderValue::from_static(stated.to_str().ok().and_then(image_type).unwrap_or(OPAQUE));
    }
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(admin.handler.send_while_allowed(&operator.access, response))
}

fn content(part: &Part) -> Bytes {
    match &part.content {
        Some(Content::Raw(bytes)) => bytes.clone(),
        Some(Content::Text(text) | Content::Url(text)) => text.clone().into(),
        Some(Content::Data(data)) => data.to_json().to_string().into(),
        None => Bytes::new(),
    }
}

/// A link that holds the content itself, for a part that belongs to no task.
pub(super) fn data_link(part: &Part) -> String {
    let media_type = image_type(&part.media_type).unwrap_or(OPAQUE);
    format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(content(part)))
}

pub(super) async fn message_part(visit: &Visit<'_>) -> Result<Response> {
    let event = read_event(visit).await?;
    let message = visit.query.number("message")?;
    let index = visit.query.number::<usize>("part")?;
    let part = messages(&event).nth(message).and_then(|message| message.parts.get(index));
    let part = part.ok_or_else(|| Kind::TaskNotFound.because("the event has no such part"))?;
    let content = compute_if(part.encoded_len() > HEAVY_BYTES, || content(part));
    let response = reply::bytes(image_type(&part.media_type).unwrap_or(OPAQUE), content.await);
    // The link's `download` attribute names the file.
    let response = reply::with_header(response, header::CONTENT_DISPOSITION, "attachment");
    Ok(reply::with_header(response, header::CONTENT_SECURITY_POLICY, "default-src 'none'; sandbox"))
}

pub(super) async fn event(visit: &Visit<'_>) -> Result<Response> {
    let event = read_event(visit).await?;
    let printed = compute_if(event.encoded_len() > HEAVY_BYTES, || {
        let TaskEvent { sequence, update, answer, attempt, cause, answered_by } = &event;
        let update = serde_json::to_value(update).unwrap_or_default();
        let answer = serde_json::to_value(answer).unwrap_or_default();
        let json = json!({
            "sequence": sequence, "attempt": attempt, "update": update, "answer": answer, "cause": cause,
            "answeredBy": answered_by,
        });
        format!("{json:#}\n")
    });
    Ok(reply::bytes("application/json", printed.await))
}

async fn read_event(visit: &Visit<'_>) -> Result<TaskEvent> {
    let sequence: i64 = visit.query.number("event")?;
    let id = visit.query.text("id").into();
    let after_sequence = sequence.max(1) - 1;
    let request = ReadEventsRequest { id, after_sequence, follow: false };
    let event = visit.admin.read_events(&visit.operator, request).await?.try_next().await?;
    let event = event.filter(|event| event.sequence == sequence);
    event.ok_or_else(|| Kind::TaskNotFound.because("the task has no such event"))
}
