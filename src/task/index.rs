//! Summaries of a log up to some event, so that reading a long log costs in proportion to what is wanted.
//!
//! Readers store them beside the log, and bring them up to date from the events that follow. Their
//! protobuf encoding is a stored format, but one that is missing is simply made again.

use std::collections::HashMap;

use prost::Message;

use super::Event;
use super::open_files::{Chunk, OpenFiles};
use super::parts::field_len;
use super::raw::{RawArtifact, RawArtifactUpdate, RawPart, RawStatusUpdate, RawTask, merge};
use crate::error::Result;
use crate::proto::{Encoded, TaskState};

/// A stored status index keeps at most this many messages, and this many bytes of them.
const INDEXED_MESSAGES: usize = 100;
const INDEXED_MESSAGE_BYTES: usize = 32 << 10;

/// The distance between an artifact's marks, in bytes of content.
const MARK_BYTES: u64 = 1 << 20;

/// A task without its artifacts.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct StatusIndex {
    /// Its history may lack the oldest messages.
    #[prost(message, required, tag = "1")]
    pub(crate) task: RawTask,
    /// How many messages the whole history has, and their size.
    #[prost(uint64, tag = "2")]
    messages: u64,
    #[prost(uint64, tag = "3")]
    pub(crate) history_bytes: u64,
}

impl StatusIndex {
    pub(crate) fn state(&self) -> TaskState {
        self.task.status.as_ref().map_or(TaskState::Unspecified, |status| status.state())
    }

    /// Applies an event, and ignores one for an artifact.
    pub(crate) fn apply(&mut self, event: Event) -> Result<()> {
        if let Some(answer) = event.answer {
            self.add_message(answer.encode_to_vec());
        }
        match event.update.into_encoded() {
            Some(Encoded::Task(task)) => {
                self.task = RawTask::decode(&*task)?;
                self.task.artifacts.clear();
                std::mem::take(&mut self.task.history)
                    .into_iter()
                    .for_each(|it| self.add_message(it));
            }
            Some(Encoded::Status(update)) => {
                let RawStatusUpdate { status, metadata, .. } = Message::decode(&*update)?;
                // A status that only repeats its message, id and all, says nothing new.
                if let Some(said) = status.as_ref().and_then(|status| status.message.as_ref())
                    && self.task.history.last() != Some(said)
                    && !event.asks_again
                {
                    self.add_message(said.clone());
                }
                self.task.status = status;
                merge(&mut self.task.metadata, metadata);
            }
            _ => {}
        }
        Ok(())
    }

    fn add_message(&mut self, message: Vec<u8>) {
        self.messages += 1;
        self.history_bytes += message.len() as u64;
        self.task.history.push(message);
    }

    /// Whether it has the last `length` messages, or all of them.
    pub(crate) fn has_history(&self, length: Option<usize>) -> bool {
        let kept = self.task.history.len();
        kept as u64 == self.messages || length.is_some_and(|length| length <= kept)
    }

    /// Keeps the last `length` messages, or all of them. Later events need the last one.
    pub(crate) fn trim(&mut self, length: Option<usize>) {
        let history = &mut self.task.history;
        history.drain(..length.map_or(0, |length| history.len().saturating_sub(length)));
    }

    /// Keeps only the recent messages that a stored index has.
    pub(crate) fn trim_for_storage(&mut self) {
        let mut bytes = 0;
        let fits = |message: &&Vec<u8>| {
            bytes += message.len();
            bytes <= INDEXED_MESSAGE_BYTES
        };
        let recent = self.task.history.iter().rev().take(INDEXED_MESSAGES).take_while(fits).count();
        self.trim(Some(recent.max(1)));
    }
}

/// Where in the log each artifact's current content is.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct ArtifactIndex {
    #[prost(message, repeated, tag = "1")]
    pub(crate) entries: Vec<ArtifactEntry>,
    #[prost(message, required, tag = "2")]
    pub(crate) open_files: OpenFiles,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct ArtifactEntry {
    /// The artifact without its parts.
    #[prost(message, required, tag = "1")]
    pub(crate) header: RawArtifact,
    /// The event that made it or last replaced it, and the last that added to it.
    #[prost(int64, tag = "2")]
    pub(crate) first_seq: i64,
    #[prost(int64, tag = "3")]
    pub(crate) last_seq: i64,
    /// The encoded size of its parts.
    #[prost(uint64, tag = "4")]
    pub(crate) stored_bytes: u64,
    #[prost(bool, tag = "5")]
    pub(crate) is_closed: bool,
    #[prost(message, required, tag = "6")]
    pub(crate) content: Content,
}

/// What some parts are when they are downloaded one after another.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Content {
    #[prost(uint64, tag = "1")]
    pub(crate) length: u64,
    /// How many parts there are once chunks are joined.
    #[prost(uint64, tag = "2")]
    pub(crate) parts: u64,
    /// The last part, without its content.
    #[prost(message, required, tag = "3")]
    pub(super) last: RawPart,
    /// The parts differ in their kind, media type or filename.
    #[prost(bool, tag = "4")]
    is_mixed: bool,
    /// Events at which reading can begin, in order.
    #[prost(message, repeated, tag = "5")]
    marks: Vec<Mark>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Mark {
    #[prost(int64, tag = "1")]
    pub(crate) seq: i64,
    /// How much content comes before that event's.
    #[prost(uint64, tag = "2")]
    pub(crate) offset: u64,
}

impl ArtifactIndex {
    /// Where each artifact stands among the entries.
    pub(crate) fn places(&self) -> HashMap<String, usize> {
        self.entries.iter().map(|entry| entry.header.id.clone()).zip(0..).collect()
    }

    /// Applies the next event, of any kind.
    pub(crate) fn apply(
        &mut self,
        places: &mut HashMap<String, usize>,
        seq: i64,
        event: Event,
    ) -> Result<()> {
        self.open_files.apply(&event);
        let joins = event.joins_text;
        let needs_last_chunk = event.needs_last_chunk;
        let Some(RawArtifactUpdate { mut artifact, append, last_chunk, .. }) =
            event.into_artifact()?
        else {
            return Ok(());
        };
        let parts = std::mem::take(&mut artifact.parts);
        if parts.is_empty() && !append {
            self.remove(places, &artifact.id);
            return Ok(());
        }
        let known = places.get(&artifact.id).copied();
        let place = known.unwrap_or_else(|| {
            places.insert(artifact.id.clone(), self.entries.len());
            self.entries.push(ArtifactEntry::default());
            self.entries.len() - 1
        });
        let entry = &mut self.entries[place];
        match known.is_some() && append {
            true => merge(&mut entry.header.metadata, artifact.metadata),
            false => {
                *entry = ArtifactEntry { header: artifact, first_seq: seq, ..Default::default() }
            }
        }
        entry.last_seq = seq;
        entry.is_closed = last_chunk;
        entry.content.mark(seq);
        let mut continues_file = false;
        for part in parts {
            entry.stored_bytes += field_len(part.len()) as u64;
            let parts_before = entry.content.parts;
            entry.content.add(RawPart::decode(&*part)?, joins)?;
            continues_file = entry.content.parts == parts_before && entry.content.last.is_file();
        }
        let chunk = Chunk { is_last: last_chunk, needs_last_chunk, continues_file };
        self.open_files.add_chunk(&entry.header.id, chunk);
        Ok(())
    }

    fn remove(&mut self, places: &mut HashMap<String, usize>, id: &str) {
        let Some(place) = places.remove(id) else { return };
        self.entries.remove(place);
        for (place, later) in self.entries.iter().enumerate().skip(place) {
            places.insert(later.header.id.clone(), place);
        }
    }
}

impl Content {
    fn mark(&mut self, seq: i64) {
        if self.length >= self.marks.last().map_or(0, |mark| mark.offset) + MARK_BYTES {
            self.marks.push(Mark { seq, offset: self.length });
        }
    }

    /// The last mark at or before `offset`, unless that is the start.
    pub(crate) fn mark_before(&self, offset: u64) -> Option<Mark> {
        self.marks[..self.marks.partition_point(|mark| mark.offset <= offset)].last().copied()
    }

    /// Adds a part, which may become one with the last if it `joins`, and returns its bytes.
    pub(crate) fn add(&mut self, mut part: RawPart, joins: bool) -> Result<Vec<u8>> {
        let bytes = part.take_download()?;
        let last = &self.last;
        self.is_mixed |= self.parts > 0
            && (&last.content, &last.media_type, &last.filename)
                != (&part.content, &part.media_type, &part.filename);
        self.parts += u64::from(!(joins && last.is_continued_by(&part)));
        self.length += bytes.len() as u64;
        self.last = part;
        Ok(bytes)
    }

    /// Whether it is one text, in however many chunks.
    pub(crate) fn is_text(&self) -> bool {
        !self.is_mixed && self.last.is_text()
    }

    /// Whether it is one file, given by its bytes.
    pub(crate) fn is_file(&self) -> bool {
        self.parts == 1 && self.last.is_file()
    }

    pub(crate) fn media_type(&self) -> &str {
        match self.last.download_type() {
            _ if self.is_mixed => "application/octet-stream",
            "application/json" if self.parts > 1 && !self.is_text() => "application/jsonl",
            alike => alike,
        }
    }

    pub(crate) fn filename(&self) -> &str {
        if self.is_mixed { "" } else { &self.last.filename }
    }
}
