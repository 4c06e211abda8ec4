//! Writing a file of any size, a chunk at a time.

use bytes::Bytes;

use super::{Incoming, Stopped, TaskHandle};
use crate::proto::{Artifact, Part, TaskArtifactUpdateEvent, new_id};
use crate::runtime::Staged;
use crate::task::{Change, Input, incomplete_file};

const CHUNK_BYTES: usize = 1 << 20;

/// An artifact that holds one file. Streams carry its chunks, and the task shows them as one part.
///
/// Until it is [finished](Self::finish) the file is incomplete, and is never served as whole.
#[derive(Debug)]
pub struct FileStream<'a> {
    task: &'a TaskHandle,
    /// The artifact with an empty file.
    empty: Artifact,
    has_begun: bool,
}

impl TaskHandle {
    /// Begins a new artifact that holds one file, which may be as large as a task may be.
    pub fn stream_file(
        &self,
        filename: impl Into<String>,
        media_type: impl Into<String>,
    ) -> FileStream<'_> {
        // Only the chunks of a file that has a name are joined.
        let filename = Some(filename.into()).filter(|it| !it.is_empty()).unwrap_or("file".into());
        let file = Part::raw(Bytes::new()).with_filename(&filename).with_media_type(media_type);
        let empty = Artifact { artifact_id: new_id(), ..Artifact::new(filename, file) };
        FileStream { task: self, empty, has_begun: false }
    }
}

impl Incoming {
    /// Puts a short text in the place of each file that was not finished. A client that adds up a
    /// stream's chunks would otherwise be left with a completed task and a part of a file.
    pub(super) fn replace_unfinished_files(&self) {
        let unfinished = std::mem::take(&mut *self.unfinished_files.lock());
        for (artifact_id, name) in unfinished {
            let artifact = Some(Artifact { artifact_id, ..Artifact::new(name, incomplete_file()) });
            let update =
                TaskArtifactUpdateEvent { artifact, last_chunk: true, ..Default::default() };
            // A turn that was stopped already has its ending.
            let _ = self
                .attempt
                .write(Input::Output(Change::Artifact(update.into())), Staged::default());
        }
    }
}

impl FileStream<'_> {
    /// Gives the artifact this id, so that a rerun replaces what an earlier attempt wrote.
    #[must_use]
    pub fn with_id(mut self, id: impl Into<String>) -> Self {
        self.empty.artifact_id = id.into();
        self
    }

    /// Gives the artifact this name, in place of the file's.
    #[must_use]
    pub fn with_name(mut self, name: impl Into<String>) -> Self {
        self.empty.name = name.into();
        self
    }

    /// The artifact's id.
    pub fn id(&self) -> &str {
        &self.empty.artifact_id
    }

    /// Appends bytes, and waits while the store is behind.
    pub async fn write(&mut self, bytes: impl Into<Bytes>) -> Result<(), Stopped> {
        let mut bytes = bytes.into();
        let most = CHUNK_BYTES.min(self.task.size_limit().div_ceil(2));
        while !bytes.is_empty() {
            self.send(bytes.split_to(most.min(bytes.len())), false).await?;
        }
        Ok(())
    }

    /// Marks the file as complete.
    pub async fn finish(mut self) -> Result<(), Stopped> {
        self.send(Bytes::new(), true).await
    }

    async fn send(&mut self, bytes: Bytes, last_chunk: bool) -> Result<(), Stopped> {
        let append = std::mem::replace(&mut self.has_begun, true);
        if !append {
            self.task.attempt.turn.writer.join_file(self.id().into());
        }
        let mut artifact = self.empty.clone();
        if let Some(file) = artifact.parts.first_mut() {
            file.content = Part::raw(bytes).content;
        }
        let artifact = Some(artifact);
        let update = TaskArtifactUpdateEvent { artifact, append, last_chunk, ..Default::default() };
        self.task.update_artifact(update).await?;
        if !last_chunk {
            self.task.unfinished_files.lock().insert(self.id().into(), self.empty.name.clone());
        }
        Ok(())
    }
}
