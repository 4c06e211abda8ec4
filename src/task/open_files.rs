//! Tells a file whose writing was cut short from a whole one.

use std::collections::BTreeMap;

use super::Event;
use crate::proto::{Part, TaskState};

/// The artifacts that end in a file which came in chunks, and has not had its last one.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct OpenFiles {
    /// Whether each is known to lack its end, by the artifact's id. An agent may also just leave
    /// `lastChunk` out, so a file that is open when its turn ends well counts as whole.
    #[prost(btree_map = "string, bool", tag = "1")]
    lacks_end: BTreeMap<String, bool>,
    /// How many attempts came before the one that wrote the last event.
    #[prost(uint32, tag = "2")]
    earlier_attempts: u32,
}

impl OpenFiles {
    /// Takes note of any event. For a chunk, [`add_chunk`](Self::add_chunk) must follow.
    pub(super) fn apply(&mut self, event: &Event) {
        let is_rerun = event.earlier_attempts > self.earlier_attempts;
        self.earlier_attempts = event.earlier_attempts;
        let is_bad_ending = || event.ends_task() && event.state() != Some(TaskState::Completed);
        if !self.lacks_end.is_empty() && (is_rerun || is_bad_ending()) {
            self.lacks_end.values_mut().for_each(|lacks_end| *lacks_end = true);
        }
    }

    pub(super) fn add_chunk(&mut self, artifact_id: &str, chunk: Chunk) {
        if chunk.is_last || !(chunk.needs_last_chunk || chunk.continues_file) {
            self.lacks_end.remove(artifact_id);
        } else {
            self.lacks_end.insert(artifact_id.into(), chunk.needs_last_chunk);
        }
    }

    /// While a task is at work, its turn or a rerun may still finish the file.
    pub(crate) fn is_cut_short(&self, artifact_id: &str, task: TaskState) -> bool {
        task.is_settled() && self.lacks_end.get(artifact_id) == Some(&true)
    }
}

/// What an artifact's update says about the artifact's file.
pub(super) struct Chunk {
    pub(super) is_last: bool,
    pub(super) needs_last_chunk: bool,
    /// Its last part is more of a file that an earlier part began.
    pub(super) continues_file: bool,
}

/// What is shown in place of a file that was cut short. It is part of the stored format: an artifact
/// that holds just this text stands for such a file, whether it came from here, a worker or an upstream.
pub(crate) const INCOMPLETE_FILE: &str = "This file is incomplete, so its content was removed.";

pub(crate) fn incomplete_file() -> Part {
    Part::text(INCOMPLETE_FILE)
}
