//! The memory that an upstream's answers take, as they arrive and for as long as the turn keeps them.

use std::collections::HashMap;
use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::binding::{CALL_TIMEOUT, UpstreamError};
use super::task_copy::continuation;
use crate::Allowance;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::proto::stream_response::Payload;
use crate::proto::{Artifact, Part, Struct, Task};
use crate::task::{Shape, Weight};

/// How many copies of an answer exist at most, on its way from the socket to the disk.
const COPIES: usize = 3;

/// The most memory for an answer that no turn has asked for, such as a card.
const LIMIT_WITHOUT_TURN: ByteSize = ByteSize::mib(32);

/// An answer that has passed this size must keep arriving, since others may be waiting for its memory.
const LARGE_BYTES: usize = 1 << 20;

/// Charges the answers of one turn, which reads them one at a time. The default belongs to no turn.
#[derive(Clone, Default)]
pub(super) struct AnswerMemory(Arc<Shared>);

#[derive(Default)]
struct Shared {
    allowance: Option<Allowance>,
    sizes: Mutex<Sizes>,
}

/// The turn keeps a decoded copy of its task, in order to compare the upstream's with it.
#[derive(Default)]
struct Sizes {
    /// How much of the next answer has arrived.
    arrived: usize,
    /// The last whole task that came.
    task: usize,
    /// All the updates and messages that came, less those of artifacts that were replaced.
    updates: usize,
    artifacts: HashMap<String, KeptArtifact>,
}

#[derive(Default)]
struct KeptArtifact {
    /// Its part of the size of all updates.
    bytes: usize,
    /// The metadata of its last chunk.
    metadata: Option<Struct>,
    /// Its last part with the text left out, if that part is a text.
    last_text: Option<Part>,
}

impl KeptArtifact {
    /// Adds a chunk, and returns by how much the turn's copy grows. That copy joins texts.
    fn add(&mut self, chunk: &Artifact) -> usize {
        let added = self.joined_bytes(chunk).unwrap_or_else(|| {
            self.metadata.clone_from(&chunk.metadata);
            let last_text = chunk.parts.last().filter(|part| part.as_text().is_some());
            self.last_text = last_text.map(without_text);
            size(Shape::Artifact, chunk)
        });
        self.bytes += added;
        added
    }

    /// The length of a chunk's text, if it brings nothing but more of the last text.
    fn joined_bytes(&self, chunk: &Artifact) -> Option<usize> {
        let last = self.last_text.as_ref()?;
        if chunk.metadata.is_some() && chunk.metadata != self.metadata {
            return None;
        }
        chunk.parts.iter().map(|part| continuation(last, part).map(str::len)).sum()
    }
}

fn without_text(part: &Part) -> Part {
    Part {
        metadata: part.metadata.clone(),
        filename: part.filename.clone(),
        media_type: part.media_type.clone(),
        ..Part::text("")
    }
}

impl AnswerMemory {
    pub(super) fn new(allowance: Allowance) -> Self {
        Self(Arc::new(Shared { allowance: Some(allowance), sizes: Mutex::default() }))
    }

    /// Begins the next answer or event. Of the last one, only what the turn keeps stays charged.
    pub(super) async fn begin(&self) -> Result<(), UpstreamError> {
        self.0.sizes.lock().arrived = 0;
        self.charge(0).await
    }

    /// Awaits more of an answer.
    pub(super) async fn wait<T>(&self, more: impl Future<Output = T>) -> Result<T, UpstreamError> {
        if self.0.sizes.lock().arrived <= LARGE_BYTES {
            return Ok(more.await);
        }
        timeout(CALL_TIMEOUT, more).await.map_err(UpstreamError::interrupted)
    }

    /// Waits until there is room for this much more of an answer.
    pub(super) async fn add(&self, bytes: usize) -> Result<(), UpstreamError> {
        let arrived = {
            let mut sizes = self.0.sizes.lock();
            sizes.arrived += bytes;
            sizes.arrived
        };
        self.charge(COPIES * arrived).await
    }

    /// Decodes an answer once there is room for its objects too.
    pub(super) async fn decode<T>(
        &self,
        answer: &[u8],
        weigh: impl FnOnce(&[u8]) -> Weight,
        decode: impl FnOnce() -> Result<T, UpstreamError>,
    ) -> Result<T, UpstreamError> {
        let is_heavy = answer.len() > HEAVY_BYTES;
        let weight = compute_if(is_heavy, || weigh(answer)).await;
        self.charge(COPIES * (answer.len() + weight.bytes())).await?;
        compute_if(is_heavy, decode).await
    }

    /// Records that the turn keeps what has just been decoded.
    pub(super) fn keep(&self, payload: &Payload) {
        match payload {
            Payload::Task(task) => self.keep_task(task),
            Payload::Message(message) => {
                self.0.sizes.lock().updates += size(Shape::Message, message)
            }
            Payload::StatusUpdate(update) => {
                // A status that says nothing only replaces the last one.
                if update.metadata.is_some() || update.status.iter().any(|it| it.message.is_some())
                {
                    self.0.sizes.lock().updates += size(Shape::TaskStatusUpdateEvent, update);
                }
            }
            Payload::ArtifactUpdate(update) => {
                let Some(artifact) = &update.artifact else { return };
                let sizes = &mut *self.0.sizes.lock();
                let known = sizes.artifacts.entry(artifact.artifact_id.clone()).or_default();
                if !update.append {
                    sizes.updates -= std::mem::take(known).bytes;
                }
                sizes.updates += known.add(artifact);
            }
        }
    }

    pub(super) fn keep_task(&self, task: &Task) {
        self.0.sizes.lock().task = size(Shape::Task, task);
    }

    /// Sets the charge to what the turn keeps, and `passing` bytes more.
    async fn charge(&self, passing: usize) -> Result<(), UpstreamError> {
        let Some(allowance) = &self.0.allowance else {
            if passing as u64 > LIMIT_WITHOUT_TURN.as_u64() {
                let cause = format!("it would take over {LIMIT_WITHOUT_TURN} of memory");
                return Err(UpstreamError::TooLarge(cause));
            }
            return Ok(());
        };
        let kept = {
            let sizes = self.0.sizes.lock();
            sizes.task + sizes.updates
        };
        let resized = allowance.resize(kept + passing).await;
        resized.map_err(|cause| UpstreamError::TooLarge(cause.to_string()))
    }
}

/// About how much memory a decoded message takes.
fn size(shape: Shape, message: &impl prost::Message) -> usize {
    let encoded = message.encode_to_vec();
    encoded.len() + Weight::of_protobuf(shape, &encoded).bytes()
}
