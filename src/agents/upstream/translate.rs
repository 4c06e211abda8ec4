//! A turn's request in the upstream's ids.

use http::{HeaderMap, HeaderName, HeaderValue};
use prost::Message as _;
use serde_json::Map;
use sha2::{Digest, Sha256};

use super::remote::Remote;
use crate::proto::{SendMessageConfiguration, SendMessageRequest};
use crate::runtime::SEQUENCE_EXTENSION;
use crate::{BoxError, Incoming};

/// The key in a conversation's memory under which the upstream's id for it is kept.
const REMOTE_CONTEXT: &str = "contextId";

/// The request that continues `remote`, or that begins a task if it names none. Without a
/// `known_context`, it proposes an id for the conversation.
pub(super) async fn request(
    turn: &Incoming,
    remote: &Remote,
    known_context: Option<String>,
) -> Result<SendMessageRequest, BoxError> {
    let mut message = turn.message().clone();
    message.message_id = message_id(turn);
    message.task_id.clone_from(&remote.task_id);
    message.context_id = known_context.unwrap_or_else(|| scoped(turn, &[]));
    // An id that is not the caller's must not reach the upstream, which sees only one caller.
    for ours in std::mem::take(&mut message.reference_task_ids) {
        message.reference_task_ids.extend(remote_id(turn, &ours).await?);
    }
    for metadata in message.parts.iter_mut().filter_map(|part| part.metadata.as_mut()) {
        if let Some(ours) =
            metadata.get_str("taskId").filter(|_| metadata.get_str("artifactId").is_some())
        {
            metadata.insert("taskId", remote_id(turn, ours).await?.unwrap_or_default());
        }
    }
    let configuration = SendMessageConfiguration {
        accepted_output_modes: turn.accepted_output_modes().into(),
        return_immediately: true,
        ..Default::default()
    };
    Ok(SendMessageRequest {
        configuration: Some(configuration),
        metadata: turn.metadata().cloned(),
        ..message.into()
    })
}

pub(super) fn headers(turn: &Incoming, mut headers: HeaderMap) -> HeaderMap {
    let extensions: Vec<_> = turn
        .extensions()
        .iter()
        .map(String::as_str)
        .filter(|uri| *uri != SEQUENCE_EXTENSION)
        .collect();
    let extensions = extensions.join(", ");
    let more = turn
        .trace_headers()
        .chain([("a2a-extensions", &*extensions)])
        .filter(|(_, value)| !value.is_empty());
    headers.extend(more.filter_map(|(name, value)| {
        Some((HeaderName::from_static(name), HeaderValue::try_from(value).ok()?))
    }));
    headers
}

async fn remote_id(turn: &Incoming, ours: &str) -> Result<Option<String>, BoxError> {
    Ok(remote_of(turn, ours).await?.map(|remote| remote.task_id).filter(|id| !id.is_empty()))
}

async fn remote_of(turn: &Incoming, task_id: &str) -> Result<Option<Remote>, BoxError> {
    Ok(turn.checkpoint_of(task_id).await?.and_then(|it| serde_json::from_value(it).ok()))
}

/// The id that the upstream has used for the conversation, if it has named one.
pub(super) async fn known_context(
    turn: &Incoming,
    remote: &Remote,
) -> Result<Option<String>, BoxError> {
    if !remote.context_id.is_empty() {
        return Ok(Some(remote.context_id.clone()));
    }
    if let Some(id) = turn.memory().await?.get(REMOTE_CONTEXT).and_then(|id| id.as_str()) {
        return Ok(Some(id.into()));
    }
    // A turn that is still running, or that was canceled, has saved no memory.
    let earlier = match turn.context_tasks(1).await?.first() {
        Some(task) => remote_of(turn, &task.id).await?.map(|remote| remote.context_id),
        None => None,
    };
    Ok(earlier.filter(|id| !id.is_empty()))
}

pub(super) fn remember_context(turn: &Incoming, remote_context_id: &str) {
    if !remote_context_id.is_empty() {
        turn.remember_unless_changed(Map::from_iter([(
            REMOTE_CONTEXT.into(),
            remote_context_id.into(),
        )]));
    }
}

/// The id under which the turn's message is sent. An upstream that deduplicates by it must never
/// take one caller's message for another's, but may recognise a retry.
pub(super) fn message_id(turn: &Incoming) -> String {
    scoped(turn, &[&fingerprint(&turn.message().encode_to_vec())])
}

/// An id that is the same on every replica, and different for each caller and conversation.
fn scoped(turn: &Incoming, more: &[&str]) -> String {
    // None of the pieces holds a NUL.
    fingerprint(
        [&[turn.tenant(), turn.caller(), turn.context_id()], more].concat().join("\0").as_bytes(),
    )
}

pub(super) fn is_fingerprint(id: &str) -> bool {
    uuid::Uuid::try_parse(id).is_ok_and(|id| id.get_version() == Some(uuid::Version::Custom))
}

pub(super) fn fingerprint(bytes: &[u8]) -> String {
    let hash: [u8; 32] = Sha256::digest(bytes).into();
    uuid::Builder::from_custom_bytes(std::array::from_fn(|index| hash[index]))
        .into_uuid()
        .to_string()
}
