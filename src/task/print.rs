//! Prints a packed task as JSON piece by piece, so that neither it nor its text is ever held twice.

use async_stream::try_stream;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost::Message as _;
use serde_json::{Value as Json, json};
use tokio_stream::Stream;
use uuid::Uuid;

use super::packed::{PackedTask, recode};
use super::parts::{LongPart, PIECE_BYTES, Piece};
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Error, Result};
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
            let mut out = Vec::new();
            add(&mut out, header.encoded_len(), || open_task(recode(&header)?, form)).await?;
            drop(header);
            let has_artifacts = !artifacts.is_empty();
            for (index, artifact) in artifacts.into_iter().enumerate() {
                out.extend(if index == 0 { r#","artifacts":["# } else { "," }.bytes());
                let header = &artifact.header;
                add(&mut out, header.encoded_len(), || open_artifact(&recode(header)?)).await?;
                for (index, piece) in artifact.parts.pieces.into_iter().enumerate() {
                    out.extend((index > 0).then_some(b','));
                    match piece {
                        Piece::Fields(fields) => {
                            add(&mut out, fields.len(), || parts(&Artifact::decode(&*fields)?.parts, form)).await?;
                        }
                        Piece::Long(part) => {
                            let mut around = around_content(&part, form)?;
                            let is_text = part.header.is_text();
                            let mut pieces = part.content;
                            out.extend(around.remove(0).bytes());
                            for (copy, after) in around.iter().enumerate() {
                                for piece in &mut pieces {
                                    content(&mut out, piece, is_text)?;
                                    if copy + 1 == around.len() {
                                        *piece = Vec::new();
                                    }
                                    yield std::mem::take(&mut out);
                                }
                                out.extend(after.bytes());
                            }
                        }
                    }
                    if out.len() >= PIECE_BYTES {
                        yield std::mem::take(&mut out);
                    }
                }
                out.extend(b"]}");
            }
            out.extend(has_artifacts.then_some(b']'));
            let has_history = !history.is_empty();
            for (index, encoded) in history.into_iter().enumerate() {
                out.extend(if index == 0 { r#","history":["# } else { "," }.bytes());
                add(&mut out, encoded.len(), || message(&Message::decode(&*encoded)?, form)).await?;
                if out.len() >= PIECE_BYTES {
                    yield std::mem::take(&mut out);
                }
            }
            out.extend(if has_history { "]}" } else { "}" }.bytes());
            yield std::mem::take(&mut out);
        }
    }
}

/// Adds what `print` makes of `size` encoded bytes.
async fn add(
    out: &mut Vec<u8>,
    size: usize,
    print: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<()> {
    compute_if(size > HEAVY_BYTES, print).await.map(|text| out.extend_from_slice(&text))
}

fn print(value: &impl serde::Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::damaged)
}

fn to_json(value: &impl serde::Serialize) -> Result<Json> {
    serde_json::to_value(value).map_err(Error::damaged)
}

/// Prints a task that has no artifacts or history, and leaves its object open.
fn open_task(task: Task, form: Form) -> Result<Vec<u8>> {
    require_id(&task.id)?;
    let mut text = match form {
        None => print(&task)?,
        Some(old) => {
            let mut task = to_json(&task)?;
            old.task(&mut task);
            print(&task)?
        }
    };
    text.pop();
    Ok(text)
}

/// Prints an artifact that has no parts, up to where they begin.
fn open_artifact(artifact: &Artifact) -> Result<Vec<u8>> {
    require_id(&artifact.artifact_id)?;
    let mut text = print(artifact)?;
    text.pop();
    text.extend(br#","parts":["#);
    Ok(text)
}

/// An open object needs a field, since a comma follows it. Only a damaged log leaves the id out.
fn require_id(id: &str) -> Result<()> {
    if id.is_empty() { Err(Error::damaged("a task or an artifact has no id")) } else { Ok(()) }
}

/// Prints parts with commas between them, and no brackets.
fn parts(parts: &[Part], form: Form) -> Result<Vec<u8>> {
    let mut text = match form {
        None => print(&parts)?,
        Some(old) => {
            let mut content = json!({"parts": to_json(&parts)?});
            old.parts(&mut content);
            print(&content["parts"])?
        }
    };
    text.pop();
    text.remove(0);
    Ok(text)
}

fn message(message: &Message, form: Form) -> Result<Vec<u8>> {
    let Some(old) = form else { return print(message) };
    let mut message = to_json(message)?;
    old.message(&mut message);
    print(&message)
}

/// The JSON of a part before, between and after the copies of its content, which are found by printing
/// a random stand-in. A file has two copies in the form that mixes both versions.
fn around_content(part: &LongPart, form: Form) -> Result<Vec<String>> {
    let stand_in = Uuid::new_v4().to_string().into_bytes();
    let mut printed = Vec::new();
    content(&mut printed, &stand_in, part.header.is_text())?;
    let whole = parts(&[part.header.clone().with_text_or_file(stand_in).into_part()?], form)?;
    let whole = String::from_utf8_lossy(&whole);
    let printed = String::from_utf8_lossy(&printed);
    let around = Vec::from_iter(whole.split(&*printed).map(String::from));
    if around.len() > 1 { Ok(around) } else { Err(Error::internal("a part has no content")) }
}

/// Prints some of a text or a file as it stands inside a JSON string.
fn content(out: &mut Vec<u8>, piece: &[u8], is_text: bool) -> Result<()> {
    if is_text {
        let quoted = print(&str::from_utf8(piece).map_err(Error::damaged)?)?;
        out.extend_from_slice(&quoted[1..quoted.len() - 1]);
    } else {
        out.extend_from_slice(BASE64_STANDARD.encode(piece).as_bytes());
    }
    Ok(())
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
