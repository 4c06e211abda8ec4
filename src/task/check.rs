//! The rules for content, whoever sends it: what passes can be read back through every binding.

use prost_types::value::Kind;

use crate::error::{Error, Result};
use crate::proto::part::Content;
use crate::proto::{Artifact, Message, Part, Struct, Value, integers};

pub(crate) const MAX_ID_BYTES: usize = 256;

/// Protobuf decoders stop at 100 levels, and one JSON object takes three of them.
pub(crate) const MAX_DEPTH: usize = 28;

/// Each reference may make the server read a whole task for the agent.
pub(crate) const MAX_REFERENCES: usize = 100;

/// Checks an id that may be empty.
pub(crate) fn id(field: &str, id: &str) -> Result<()> {
    if id.len() > MAX_ID_BYTES {
        return Err(Error::invalid(field, format!("is over the id limit of {MAX_ID_BYTES} bytes")));
    }
    // Looking at every byte without stopping early is several times quicker than decoding them.
    let is_printable_ascii = id.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~'));
    if !is_printable_ascii && id.contains(char::is_control) {
        return Err(Error::invalid(field, "must not contain control characters"));
    }
    Ok(())
}

pub(crate) fn required_id(field: &str, value: &str) -> Result<()> {
    if value.is_empty() { Err(Error::invalid(field, "is required")) } else { id(field, value) }
}

pub(crate) fn message(message: &Message) -> Result<()> {
    id("messageId", &message.message_id)?;
    id("contextId", &message.context_id)?;
    id("taskId", &message.task_id)?;
    if message.reference_task_ids.len() > MAX_REFERENCES {
        let problem = format!("is over the limit of {MAX_REFERENCES} references");
        return Err(Error::invalid("referenceTaskIds", problem));
    }
    for reference in &message.reference_task_ids {
        id("referenceTaskIds", reference)?;
    }
    parts(&message.parts)?;
    metadata(&message.metadata)
}

pub(crate) fn artifact(artifact: &Artifact) -> Result<()> {
    required_id("artifactId", &artifact.artifact_id)?;
    parts(&artifact.parts)?;
    metadata(&artifact.metadata)
}

pub(crate) fn metadata(metadata: &Option<Struct>) -> Result<()> {
    let Some(Struct(object)) = metadata else { return Ok(()) };
    integers::check_object(object).map_err(|problem| Error::invalid("metadata", problem))?;
    object.fields.values().try_for_each(|value| free_form("metadata", value, 1))
}

fn data(Value(value): &Value) -> Result<()> {
    integers::check_value(value).map_err(|problem| Error::invalid("data", problem))?;
    free_form("data", value, 0)
}

fn parts(parts: &[Part]) -> Result<()> {
    if parts.is_empty() {
        return Err(Error::invalid("parts", "needs at least one part"));
    }
    for (index, part) in parts.iter().enumerate() {
        let place = || format!("parts[{index}]");
        match &part.content {
            None => return Err(Error::invalid(place(), "needs one of text, raw, url or data")),
            Some(Content::Data(value)) => data(value),
            Some(_) => Ok(()),
        }
        .and_then(|()| metadata(&part.metadata))
        .map_err(|error| error.within(place()))?;
    }
    Ok(())
}

/// Checks a value that lies inside `depth` objects and arrays.
fn free_form(field: &str, value: &prost_types::Value, depth: usize) -> Result<()> {
    let inner = |value| free_form(field, value, depth + 1);
    match &value.kind {
        None => Err(Error::invalid(field, "holds a value of no kind")),
        Some(Kind::NullValue(number)) if *number != 0 => {
            Err(Error::invalid(field, "holds an unknown kind of null"))
        }
        Some(Kind::NumberValue(number)) if !number.is_finite() => {
            Err(Error::invalid(field, "holds NaN or infinity, which JSON cannot express"))
        }
        Some(Kind::StructValue(_) | Kind::ListValue(_)) if depth == MAX_DEPTH => {
            Err(too_deep(field))
        }
        Some(Kind::StructValue(object)) => object.fields.values().try_for_each(inner),
        Some(Kind::ListValue(list)) => list.values.iter().try_for_each(inner),
        Some(_) => Ok(()),
    }
}

pub(crate) fn too_deep(field: &str) -> Error {
    Error::invalid(field, format!("is nested beyond the depth limit of {MAX_DEPTH} levels"))
}
