//! Prints a packed task as JSON piece by piece, so that neither it nor its text is ever held twice.

use std::mem::take;

use async_stream::try_stream;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost::Message as _;
use serde::Serialize;
use serde_json::{Value as Json, json};
use tokio_stream::Stream;
use uuid::Uuid;

use super::packed::{PackedTask, recode};
use super::parts::{LongPart, PIECE_BYTES, Piece};
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Error, Result};
use crate::proto::json_writer::JsonWriter;
use crate::proto::v0_3::downgrade::Downgrade;
use crate::proto::{Artifact, Message, Part, Task};

/// The version of the protocol to print in: 1.0, or else 0.3.
type Form = Option<Downgrade>;

impl PackedTask {
    /// The memory that the task takes while it is printed. A large message or data part is printed
    /// whole, and each control character in it becomes six bytes.
    pub(crate) fn printing_size(&self) -> usize {
        let escapes = |bytes: &[u8]| 5 * bytes.iter().filter(|byte| **byte < b' ').count();
        let large = self.encoded_pieces().filter(|(_, piece)| piece.len() > HEAVY_BYTES);
        let most = large.map(|(_, piece)| escapes(piece)).max().unwrap_or_default();
        self.reserved.bytes() + most.max(escapes(&self.header.encode_to_vec()))
    }

    /// The task's JSON, as the generated types or their downgrade would print it.
    pub(crate) fn into_json(self, form: Form) -> impl Stream<Item = Result<Vec<u8>>> + Send {
        let Self { header, artifacts, history, reserved } = self;
        try_stream! {
            let _reserved = reserved;
            let mut json = JsonWriter::default();
            let is_heavy = header.encoded_len() > HEAVY_BYTES;
            compute_if(is_heavy, || begin_task(&mut json, &recode(&header)?, form)).await?;
            drop(header);
            if !artifacts.is_empty() {
                json.begin_array("artifacts").map_err(Error::damaged)?;
                for artifact in artifacts {
                    let header = &artifact.header;
                    let is_heavy = header.encoded_len() > HEAVY_BYTES;
                    compute_if(is_heavy, || begin_artifact(&mut json, &recode(header)?)).await?;
                    for piece in artifact.parts.pieces {
                        match piece {
                            Piece::Fields(fields) => {
                                let add = || add_parts(&mut json, &Artifact::decode(&*fields)?.parts, form);
                                compute_if(fields.len() > HEAVY_BYTES, add).await?;
                            }
                            Piece::Long(part) => {
                                json.begin_item();
                                yield take(&mut json.out);
                                for await text in long_part(*part, form) {
                                    yield text?;
                                }
                            }
                        }
                        if json.out.len() >= PIECE_BYTES {
                            yield take(&mut json.out);
                        }
                    }
                    json.end_array();
                    json.end_object();
                }
                json.end_array();
            }
            if !history.is_empty() {
                json.begin_array("history").map_err(Error::damaged)?;
                for encoded in history {
                    let add = || add_message(&mut json, &Message::decode(&*encoded)?, form);
                    compute_if(encoded.len() > HEAVY_BYTES, add).await?;
                    if json.out.len() >= PIECE_BYTES {
                        yield take(&mut json.out);
                    }
                }
                json.end_array();
            }
            json.end_object();
            yield json.out;
        }
    }
}

fn to_json(value: &impl Serialize) -> Result<Json> {
    serde_json::to_value(value).map_err(Error::damaged)
}

/// Prints a task that has no artifacts or history, and leaves its object open.
fn begin_task(json: &mut JsonWriter, task: &Task, form: Form) -> Result<()> {
    require_id(&task.id)?;
    json.begin_object();
    let Some(old) = form else { return json.extend(task).map_err(Error::damaged) };
    let mut task = to_json(task)?;
    old.task(&mut task);
    json.extend(&task).map_err(Error::damaged)
}

/// Prints an artifact that has no parts, and opens the array for them.
fn begin_artifact(json: &mut JsonWriter, artifact: &Artifact) -> Result<()> {
    require_id(&artifact.artifact_id)?;
    json.begin_object();
    json.extend(artifact).map_err(Error::damaged)?;
    json.begin_array("parts").map_err(Error::damaged)
}

/// Only a damaged log leaves an id out.
fn require_id(id: &str) -> Result<()> {
    if id.is_empty() { Err(Error::damaged("a task or an artifact has no id")) } else { Ok(()) }
}

fn add_parts(json: &mut JsonWriter, parts: &[Part], form: Form) -> Result<()> {
    let Some(old) = form else { return json.extend(parts).map_err(Error::damaged) };
    let mut content = json!({"parts": to_json(&parts)?});
    old.parts(&mut content);
    json.extend(&content["parts"]).map_err(Error::damaged)
}

fn add_message(json: &mut JsonWriter, message: &Message, form: Form) -> Result<()> {
    let Some(old) = form else { return json.item(message).map_err(Error::damaged) };
    let mut message = to_json(message)?;
    old.message(&mut message);
    json.item(&message).map_err(Error::damaged)
}

/// The JSON of a long part. Each piece of its content is freed once its last copy has been printed.
fn long_part(mut part: LongPart, form: Form) -> impl Stream<Item = Result<Vec<u8>>> + Send {
    try_stream! {
        let mut around = around_content(&part, form)?.into_iter();
        yield around.next().unwrap_or_default().into_bytes();
        while let Some(after) = around.next() {
            for piece in &mut part.content {
                let printed = content(piece, part.header.is_text())?;
                if around.len() == 0 {
                    *piece = Vec::new();
                }
                yield printed;
            }
            yield after.into_bytes();
        }
    }
}

/// The JSON of a part before, between and after the copies of its content, which are found by printing
/// a random stand-in. A file has two copies in the form that mixes both versions.
fn around_content(part: &LongPart, form: Form) -> Result<Vec<String>> {
    let stand_in = Uuid::new_v4().to_string().into_bytes();
    let printed = content(&stand_in, part.header.is_text())?;
    let mut whole = JsonWriter::default();
    add_parts(&mut whole, &[part.header.clone().with_text_or_file(stand_in).into_part()?], form)?;
    let whole = String::from_utf8_lossy(&whole.out);
    let printed = String::from_utf8_lossy(&printed);
    let around = Vec::from_iter(whole.split(&*printed).map(String::from));
    if around.len() > 1 { Ok(around) } else { Err(Error::internal("a part has no content")) }
}

/// Prints some of a text or a file as it stands inside a JSON string.
fn content(piece: &[u8], is_text: bool) -> Result<Vec<u8>> {
    if !is_text {
        return Ok(BASE64_STANDARD.encode(piece).into_bytes());
    }
    let mut json = JsonWriter::default();
    json.out.reserve(piece.len());
    json.extend(str::from_utf8(piece).map_err(Error::damaged)?).map_err(Error::damaged)?;
    Ok(json.out)
}

#[cfg(test)]
mod tests {
    use futures_util::TryStreamExt;

    use super::*;
    use crate::basics::budget::Budget;
    use crate::proto::TaskArtifactUpdateEvent;
    use crate::proto::stream_response::Payload;
    use crate::task::{Event, TaskFold, View};

    fn packed(id: &str, artifact: Artifact) -> PackedTask {
        let mut fold = TaskFold::default();
        let task = Task { id: id.into(), ..Task::default() };
        let update = TaskArtifactUpdateEvent { artifact: Some(artifact), ..Default::default() };
        fold.apply(Event::showing(Payload::Task(task))).unwrap();
        fold.apply(Event::for_artifact(&update)).unwrap();
        fold.finish(&View::default(), Budget::new(0).open(&"".into()))
    }

    #[tokio::test]
    async fn long_parts_are_printed_whole_in_every_form() {
        let file = Part::raw(Vec::from_iter((0..2 * PIECE_BYTES + 1).map(|at| (at % 251) as u8)));
        let parts = vec![file, Part::text("é\"".repeat(PIECE_BYTES))];
        let artifact = Artifact { artifact_id: "a".into(), parts, ..Artifact::default() };
        let old = |keeps_new_fields| Some(Downgrade { keeps_new_fields });
        for (index, form) in [None, old(false), old(true)].into_iter().enumerate() {
            let mut expected = json!({"id": "t", "artifacts": [artifact]});
            if let Some(old) = form {
                old.task(&mut expected);
            }
            let text = packed("t", artifact.clone()).into_json(form).try_concat().await.unwrap();
            assert!(serde_json::from_slice::<Json>(&text).unwrap() == expected, "form {index}");
        }
    }

    #[tokio::test]
    async fn a_missing_id_is_damage_rather_than_broken_json() {
        for (task_id, artifact_id) in [("", "a"), ("t", "")] {
            let artifact = Artifact { artifact_id: artifact_id.into(), ..Artifact::new("", "x") };
            let printed = packed(task_id, artifact).into_json(None).try_concat().await;
            assert!(printed.unwrap_err().kind == crate::error::Kind::Damaged);
        }
    }
}
