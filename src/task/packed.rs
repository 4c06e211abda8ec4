//! A task as it is folded from its log and sent: still encoded, so that it takes about its size on the
//! wire, and in pieces, so that it is freed as it is sent.

use foldhash::HashMap;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::index::{ArtifactEntry, StatusIndex};
use super::open_files::{Chunk, OpenFiles, incomplete_file};
use super::parts::{PIECE_BYTES, Parts, Piece, field_len};
use super::raw::{RawArtifact, RawArtifactUpdate, RawPart, RawTask, merge};
use super::{Event, InlineLimit, Shape, Weight};
use crate::basics::budget::Reservation;
use crate::error::{Error, Result};
use crate::proto::{Artifact, Part, Struct, Task, TaskState};

/// About what an artifact takes in memory, apart from its bytes.
pub(crate) const ARTIFACT_OVERHEAD: usize = 512;

/// Which parts of a task a reader wants.
#[derive(Clone, Default)]
pub(crate) struct View {
    /// How many of the last messages, if not all.
    pub(crate) history: Option<usize>,
    pub(crate) artifacts: Artifacts,
    pub(crate) inline_limit: Option<InlineLimit>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) enum Artifacts {
    #[default]
    All,
    None,
    Named(String),
    WithId(String),
}

impl View {
    /// Neither history nor artifacts.
    pub(crate) const BRIEF: Self =
        Self { history: Some(0), artifacts: Artifacts::None, inline_limit: None };

    pub(crate) fn shows(&self, artifact: &RawArtifact) -> bool {
        match &self.artifacts {
            Artifacts::All => true,
            Artifacts::None => false,
            Artifacts::Named(name) => artifact.name == *name,
            Artifacts::WithId(id) => artifact.id == *id,
        }
    }
}

/// A task being built from its events, each at a cost that does not grow with the task.
#[derive(Default)]
pub(crate) struct TaskFold {
    pub(crate) statuses: StatusIndex,
    pub(crate) open_files: OpenFiles,
    artifacts: Vec<PackedArtifact>,
    /// Where each artifact stands in `artifacts`.
    places: HashMap<String, usize>,
}

pub(super) struct PackedArtifact {
    /// The artifact without its parts.
    pub(super) header: RawArtifact,
    pub(super) parts: Parts,
    /// The parts of earlier events have been replaced.
    first_seq: i64,
}

pub(crate) struct PackedTask {
    /// The task without its artifacts and its history.
    pub(super) header: RawTask,
    pub(super) artifacts: Vec<PackedArtifact>,
    pub(super) history: Vec<Vec<u8>>,
    pub(crate) reserved: Reservation,
}

impl TaskFold {
    /// Applies the next event of a log that is folded from its start.
    pub(crate) fn apply(&mut self, event: Event) -> Result<()> {
        self.open_files.apply(&event);
        if !event.is_artifact() {
            return self.statuses.apply(event);
        }
        let joins = event.joins_text;
        let needs_last_chunk = event.needs_last_chunk;
        let Some(RawArtifactUpdate { mut artifact, append, last_chunk, .. }) =
            event.into_artifact()?
        else {
            return Ok(());
        };
        let parts = std::mem::take(&mut artifact.parts);
        let known = self.places.get(&artifact.id);
        let place = known.copied().unwrap_or(self.artifacts.len());
        if parts.is_empty() && !append {
            self.remove_artifact(&artifact.id);
            return Ok(());
        }
        match self.artifacts.get_mut(place) {
            Some(known) if append => merge(&mut known.header.metadata, artifact.metadata),
            Some(known) => (known.header, known.parts) = (artifact, Parts::default()),
            None => self.add_artifact(artifact, Parts::default(), 0),
        }
        let artifact = &mut self.artifacts[place];
        let mut continues_file = false;
        for part in &parts {
            continues_file = artifact.parts.push(part, joins)?;
        }
        let chunk = Chunk { is_last: last_chunk, needs_last_chunk, continues_file };
        self.open_files.add_chunk(&artifact.header.id, chunk);
        Ok(())
    }

    /// Adds an artifact that an index has found. Returns false if its content is not shown, and
    /// otherwise its events must be given to [`apply_indexed`](Self::apply_indexed).
    pub(crate) fn add_indexed(
        &mut self,
        entry: ArtifactEntry,
        limit: Option<&InlineLimit>,
    ) -> bool {
        let ArtifactEntry { header, content, first_seq, .. } = entry;
        if self.open_files.is_cut_short(&header.id, self.statuses.state()) {
            self.add_artifact(header, Parts::default(), i64::MAX);
            return false;
        }
        let mut parts = Parts::default();
        let task_id = &self.statuses.task.id;
        match limit.map(|limit| (limit.bytes, limit.url(task_id, &header.id))) {
            Some((limit, url))
                if content.length > limit as u64 && (content.is_text() || content.is_file()) =>
            {
                parts.push_whole(&content.last.linked(url));
                self.add_artifact(header, parts, i64::MAX);
                false
            }
            limit => {
                parts.inline_limit = limit.map(Box::new);
                self.add_artifact(header, parts, first_seq);
                true
            }
        }
    }

    /// Adds the parts of event `seq`, if they are in the current content of an indexed artifact.
    pub(crate) fn apply_indexed(&mut self, seq: i64, event: Event) -> Result<()> {
        let joins = event.joins_text;
        let Some(RawArtifactUpdate { artifact, .. }) = event.into_artifact()? else {
            return Ok(());
        };
        match self.places.get(&artifact.id).and_then(|place| self.artifacts.get_mut(*place)) {
            Some(known) if seq >= known.first_seq => {
                artifact.parts.iter().try_for_each(|part| known.parts.push(part, joins).map(drop))
            }
            _ => Ok(()),
        }
    }

    fn add_artifact(&mut self, header: RawArtifact, parts: Parts, first_seq: i64) {
        self.places.insert(header.id.clone(), self.artifacts.len());
        self.artifacts.push(PackedArtifact { header, parts, first_seq });
    }

    fn remove_artifact(&mut self, id: &str) {
        let Some(place) = self.places.remove(id) else { return };
        self.artifacts.remove(place);
        for (place, later) in self.artifacts.iter().enumerate().skip(place) {
            self.places.insert(later.header.id.clone(), place);
        }
    }

    /// The reservation is changed to what the task holds, with room to print its largest piece.
    pub(crate) fn finish(mut self, view: &View, reserved: Reservation) -> PackedTask {
        self.statuses.trim(view.history);
        self.artifacts.retain(|artifact| view.shows(&artifact.header));
        for artifact in &mut self.artifacts {
            if self.open_files.is_cut_short(&artifact.header.id, self.statuses.state()) {
                artifact.parts = Parts::default();
                artifact.parts.push_whole(&recode(&incomplete_file()).unwrap_or_default());
            }
            artifact.parts.close();
        }
        let mut header = self.statuses.task;
        let history = std::mem::take(&mut header.history);
        let mut task = PackedTask { header, artifacts: self.artifacts, history, reserved };
        let printed_whole = task.encoded_pieces().map(|(_, piece)| piece.len());
        let largest = printed_whole.max().unwrap_or_default().max(task.header.encoded_len());
        task.reserved
            .force(task.encoded_len() + task.artifacts.len() * ARTIFACT_OVERHEAD + 2 * largest);
        task
    }
}

impl PackedArtifact {
    fn encoded_len(&self) -> usize {
        self.header.encoded_len() + self.parts.pieces.iter().map(Piece::encoded_len).sum::<usize>()
    }

    fn decode(self) -> Result<Artifact> {
        let RawArtifact { id, name, description, metadata, extensions, .. } = self.header;
        let metadata = metadata.as_ref().map(recode).transpose()?;
        let parts = Vec::new();
        let mut artifact =
            Artifact { artifact_id: id, name, description, parts, metadata, extensions };
        for piece in self.parts.pieces {
            match piece {
                Piece::Fields(fields) => artifact.merge(&*fields)?,
                Piece::Long(part) => artifact.parts.push(part.into_whole().into_part()?),
            }
        }
        Ok(artifact)
    }
}

impl RawPart {
    /// Decodes a text or a file without copying its content.
    pub(super) fn into_part(mut self) -> Result<Part> {
        let bytes = self.take_text_or_file().unwrap_or_default();
        let content = match self.is_text() {
            true => Part::text(String::from_utf8(bytes).map_err(Error::damaged)?),
            false => Part::raw(bytes),
        };
        Ok(Part { content: content.content, ..recode(&self)? })
    }
}

/// Turns a message into another type that has the same encoding.
pub(super) fn recode<T: Message + Default>(message: &impl Message) -> Result<T> {
    Ok(T::decode(&*message.encode_to_vec())?)
}

impl PackedTask {
    /// Packs a small task that has no artifacts.
    pub(crate) fn of(task: &Task, reserved: Reservation) -> Result<Self> {
        let mut fold = TaskFold::default();
        fold.statuses.task = recode(task)?;
        Ok(fold.finish(&View::default(), reserved))
    }

    pub(crate) fn id(&self) -> &str {
        &self.header.id
    }

    pub(crate) fn context_id(&self) -> &str {
        &self.header.context_id
    }

    pub(crate) fn state(&self) -> TaskState {
        self.header.status.as_ref().map_or(TaskState::Unspecified, |status| status.state())
    }

    /// Decodes the task without its artifacts and its history.
    pub(crate) fn decode_header(&self) -> Result<Task> {
        recode(&self.header)
    }

    pub(crate) fn merge_metadata(&mut self, metadata: &Struct) -> Result<()> {
        recode(metadata).map(|raw| merge(&mut self.header.metadata, Some(raw)))
    }

    /// The messages, and the parts that are not long.
    pub(super) fn encoded_pieces(&self) -> impl Iterator<Item = (Shape, &Vec<u8>)> {
        let pieces = self.artifacts.iter().flat_map(|artifact| &artifact.parts.pieces);
        let fields = pieces.filter_map(|piece| match piece {
            Piece::Fields(fields) => Some((Shape::Artifact, fields)),
            Piece::Long(_) => None,
        });
        fields.chain(self.history.iter().map(|message| (Shape::Message, message)))
    }

    pub(crate) fn encoded_len(&self) -> usize {
        let artifacts = self.artifacts.iter().map(PackedArtifact::encoded_len);
        let fields = artifacts.chain(self.history.iter().map(Vec::len));
        self.header.encoded_len() + fields.map(field_len).sum::<usize>()
    }

    /// About how much memory [`decode`](Self::decode) will take.
    pub(crate) fn decoded_size(&self) -> usize {
        let mut weight = Weight::of_protobuf(Shape::Task, &self.header.encode_to_vec());
        self.encoded_pieces()
            .for_each(|(shape, bytes)| weight += Weight::of_protobuf(shape, bytes));
        self.encoded_len() + weight.bytes() + self.artifacts.len() * ARTIFACT_OVERHEAD
    }

    /// Returns the task, and the reservation that it had.
    pub(crate) fn decode(self) -> Result<(Task, Reservation)> {
        let RawTask { id, context_id, status, metadata, .. } = self.header;
        let history = self.history.into_iter().map(|message| Ok(Message::decode(&*message)?));
        let task = Task {
            id,
            context_id,
            status: status.as_ref().map(recode).transpose()?,
            artifacts: self
                .artifacts
                .into_iter()
                .map(PackedArtifact::decode)
                .collect::<Result<_>>()?,
            history: history.collect::<Result<_>>()?,
            metadata: metadata.as_ref().map(recode).transpose()?,
        };
        Ok((task, self.reserved))
    }

    /// Adds the task's encoding to `out` without copying what is large, and returns its reservation.
    pub(crate) fn encode_into(self, out: &mut Rope) -> Reservation {
        out.message(&self.header);
        for artifact in self.artifacts {
            out.field_start(RawTask::ARTIFACTS, artifact.encoded_len());
            out.message(&artifact.header);
            for piece in artifact.parts.pieces {
                match piece {
                    Piece::Fields(fields) => out.bytes(fields),
                    Piece::Long(part) => {
                        out.field_start(RawArtifact::PARTS, part.encoded_len());
                        let number =
                            if part.header.is_text() { RawPart::TEXT } else { RawPart::RAW };
                        out.field_start(number, part.length);
                        part.content.into_iter().for_each(|piece| out.bytes(piece));
                        out.message(&RawPart { content: None, ..part.header });
                    }
                }
            }
        }
        for message in self.history {
            out.field_start(RawTask::HISTORY, message.len());
            out.bytes(message);
        }
        self.reserved
    }
}

/// Encoded bytes in pieces. Small additions are copied together, and large ones are moved.
#[derive(Default)]
pub(crate) struct Rope {
    pub(crate) pieces: Vec<Vec<u8>>,
}

impl Rope {
    /// The piece that small additions go into.
    pub(crate) fn tail(&mut self) -> &mut Vec<u8> {
        if self.pieces.last().is_none_or(|last| last.len() >= PIECE_BYTES * 2 / 3) {
            self.pieces.push(Vec::with_capacity(512));
        }
        let last = self.pieces.len() - 1;
        &mut self.pieces[last]
    }

    pub(crate) fn message(&mut self, message: &impl Message) {
        let tail = self.tail();
        tail.reserve(message.encoded_len());
        message.encode_raw(tail);
    }

    pub(crate) fn field_start(&mut self, number: u32, length: usize) {
        let tail = self.tail();
        encode_key(number, WireType::LengthDelimited, tail);
        encode_varint(length as u64, tail);
    }

    fn bytes(&mut self, bytes: Vec<u8>) {
        match bytes.len() < PIECE_BYTES / 3 {
            true => self.tail().extend_from_slice(&bytes),
            false => self.pieces.push(bytes),
        }
    }
}
