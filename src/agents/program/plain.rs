//! Runs a program that knows nothing of A2A. It reads the message's content and writes one
//! artifact.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use prost::Message as _;
use tokio::time::timeout;

use super::process::{COPIES, Failure, Process};
use crate::proto::part::Content;
use crate::proto::{Artifact, Message, Part, TaskArtifactUpdateEvent, new_id};
use crate::{AgentResult, BoxError, Stopped, TaskHandle};

/// How long text is held in case the output ends, so that a quick program makes a single part.
const LOOKAHEAD: Duration = Duration::from_millis(5);

/// How long the end of the text is held for the exit status, which says whether the text is whole.
const EXIT_WAIT: Duration = Duration::from_secs(1);

/// The name of the artifact.
const NAME: &str = "output";

const NOT_TEXT: &str = "The program printed bytes that are not UTF-8 text. \
                        To serve its output as a file, set --output-type.";

/// Text is sent in chunks of at most this, and of at most a quarter of the size limit.
const CHUNK_BYTES: usize = 64 << 10;

const FILE_CHUNK_BYTES: usize = 512 << 10;

/// This is more than an event adds to the size of its artifact.
const EVENT_OVERHEAD: usize = 32;

pub(super) async fn run(command: &str, file_type: Option<&str>, task: TaskHandle) -> AgentResult {
    let mut output = Output::new(&task).await?;
    let (mut process, _) = Process::spawn(command, &task, content(task.message()), false).await?;
    let work = async {
        match file_type {
            Some(media_type) => output.stream_file(&mut process, media_type).await,
            None => output.stream_text(&mut process).await,
        }
    };
    let failure = tokio::select! {
        failure = work => failure,
        stopped = task.stopped() => Err(stopped.into()),
    };
    let outcome = failure.map(|failure| match failure {
        Some(failure) => failure.end(task),
        None => task.complete(),
    });
    process.stop().await;
    outcome
}

/// Joins the contents of the message's parts with line breaks.
fn content(message: &Message) -> Vec<u8> {
    let parts =
        message.parts.iter().filter_map(|part| part.content.as_ref()).map(
            |content| match content {
                Content::Text(text) | Content::Url(text) => text.as_bytes().to_vec(),
                Content::Raw(bytes) => bytes.to_vec(),
                Content::Data(data) => data.to_json().to_string().into_bytes(),
            },
        );
    parts.collect::<Vec<_>>().join(&b'\n')
}

struct Output<'a> {
    task: &'a TaskHandle,
    id: String,
    /// Whether this attempt has sent a chunk.
    begun: bool,
    /// Whether an earlier attempt left an artifact, which this attempt's first chunk replaces.
    stale: bool,
}

impl<'a> Output<'a> {
    async fn new(task: &'a TaskHandle) -> Result<Self, BoxError> {
        let earlier = match task.task() {
            Some(_) => task.written_artifact_ids().await?.into_iter().next(),
            None => None,
        };
        let stale = earlier.is_some();
        Ok(Self { task, id: earlier.unwrap_or_else(new_id), begun: false, stale })
    }

    /// Sends stdout as text, and returns why the program did not succeed, unless it did.
    async fn stream_text(&mut self, process: &mut Process) -> Result<Option<Failure>, BoxError> {
        let limit = CHUNK_BYTES.min(self.task.size_limit() / 4).max(4);
        let mut open = true;
        while open {
            open = process.read().await?;
            if open && let Ok(read) = timeout(LOOKAHEAD, process.read()).await {
                open = read?;
            }
            while open || process.output.len() > limit {
                match take_text(&mut process.output, limit) {
                    None => return Ok(Some(Failure::Own(NOT_TEXT.into()))),
                    Some(text) if text.is_empty() => break,
                    Some(text) => self.send(Part::text(text), false).await?,
                }
            }
        }
        self.end_text(process).await
    }

    /// Sends what is left of the text, which fits into one chunk.
    async fn end_text(&mut self, process: &mut Process) -> Result<Option<Failure>, BoxError> {
        let mut text = take_text(&mut process.output, usize::MAX).unwrap_or_default();
        let mut failure = match timeout(EXIT_WAIT, process.failure()).await {
            Ok(failure) => failure?,
            Err(_) => {
                if !text.is_empty() {
                    self.send(Part::text(std::mem::take(&mut text)), false).await?;
                }
                process.failure().await?
            }
        };
        // A program that failed may have stopped within a character, which is then not the cause.
        if failure.is_none() && !process.output.is_empty() {
            failure = Some(Failure::Own(NOT_TEXT.into()));
        }
        let is_whole = failure.is_none();
        let closes_or_replaces = if self.begun { is_whole } else { self.stale };
        if !text.is_empty() || closes_or_replaces {
            self.send(Part::text(text), is_whole).await?;
        }
        Ok(failure)
    }

    /// Sends stdout as one file. That is a single event if it fits into one and the memory budget has
    /// room to spare, and otherwise chunks, so it never waits for memory.
    /// The file gets its last chunk only if the program succeeds.
    async fn stream_file(
        &self,
        process: &mut Process,
        media_type: &str,
    ) -> Result<Option<Failure>, BoxError> {
        let filename = format!("output.{}", extension(media_type));
        let whole = |bytes: Bytes| {
            let part = Part::raw(bytes).with_filename(&filename).with_media_type(media_type);
            Artifact { artifact_id: self.id.clone(), ..Artifact::new(NAME, part) }
        };
        let overhead = whole(Bytes::new()).encoded_len() + EVENT_OVERHEAD;
        let most_in_one_event = self.task.size_limit().saturating_sub(overhead);
        let mut file =
            self.task.stream_file(&filename, media_type).with_id(&self.id).with_name(NAME);
        while process.output.len() <= most_in_one_event && process.charge_if_spare(1) {
            if process.read().await? {
                continue;
            }
            let failure = process.failure().await?;
            let has_room = failure.is_none() && process.charge_if_spare(COPIES);
            let bytes = process.output.split().freeze();
            match (&failure, bytes.is_empty()) {
                (_, true) if !self.stale => {}
                (None, _) if has_room => drop(self.task.add_artifact(whole(bytes)).await?),
                (None, _) => {
                    file.write(bytes).await?;
                    file.finish().await?;
                }
                (Some(_), true) => self.task.undo_artifacts().await?,
                (Some(_), false) => file.write(bytes).await?,
            }
            return Ok(failure);
        }
        loop {
            file.write(std::mem::take(&mut process.output)).await?;
            while process.output.len() < FILE_CHUNK_BYTES && process.charge_if_spare(1) {
                if !process.read().await? {
                    file.write(process.output.split()).await?;
                    let failure = process.failure().await?;
                    if failure.is_none() {
                        file.finish().await?;
                    }
                    return Ok(failure);
                }
            }
        }
    }

    async fn send(&mut self, part: Part, last_chunk: bool) -> Result<(), Stopped> {
        let artifact = Some(Artifact { artifact_id: self.id.clone(), ..Artifact::new(NAME, part) });
        let append = std::mem::replace(&mut self.begun, true);
        self.task
            .update_artifact(TaskArtifactUpdateEvent {
                artifact,
                append,
                last_chunk,
                ..Default::default()
            })
            .await
    }
}

fn extension(media_type: &str) -> &str {
    match media_type.split(['/', '+', ';']).nth(1).unwrap_or_default().trim() {
        "plain" => "txt",
        subtype if !subtype.is_empty() && subtype.bytes().all(|it| it.is_ascii_alphanumeric()) => {
            subtype
        }
        _ => "bin",
    }
}

/// Takes the whole characters among the first `limit` bytes. Returns `None` if the bytes begin with
/// something that is not UTF-8, whatever follows it.
fn take_text(bytes: &mut BytesMut, limit: usize) -> Option<String> {
    let start = &bytes[..bytes.len().min(limit)];
    let length = match str::from_utf8(start) {
        Ok(text) => text.len(),
        Err(cause) if cause.valid_up_to() == 0 && cause.error_len().is_some() => return None,
        Err(cause) => cause.valid_up_to(),
    };
    String::from_utf8(bytes.split_to(length).to_vec()).ok()
}
