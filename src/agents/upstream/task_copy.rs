//! The local task as an upstream's events have made it, kept in order to compare the two.

use std::collections::HashMap;

use crate::proto::stream_response::Payload;
use crate::proto::{Struct, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent};
use crate::task::drop_closing_part;

#[derive(Default)]
pub(super) struct TaskCopy {
    task: Task,
    /// Where each artifact stands in `task.artifacts`.
    places: HashMap<String, usize>,
}

impl From<Task> for TaskCopy {
    fn from(task: Task) -> Self {
        let ids = task.artifacts.iter().map(|artifact| artifact.artifact_id.clone());
        Self { places: ids.zip(0..).collect(), task }
    }
}

impl TaskCopy {
    pub(super) fn task(&self) -> &Task {
        &self.task
    }

    pub(super) fn has_artifact(&self, id: &str) -> bool {
        self.places.contains_key(id)
    }

    pub(super) fn apply(&mut self, payload: Payload) {
        match payload {
            Payload::Task(task) => *self = task.into(),
            Payload::StatusUpdate(update) => self.set_status(update),
            Payload::ArtifactUpdate(mut update) => {
                drop_closing_part(&mut update);
                self.put_artifact(update);
            }
            Payload::Message(_) => {}
        }
    }

    fn set_status(&mut self, update: TaskStatusUpdateEvent) {
        let said = update.status.as_ref().and_then(|status| status.message.as_ref());
        if said != self.task.history.last() {
            self.task.history.extend(said.cloned());
        }
        self.task.status = update.status;
        merge(&mut self.task.metadata, update.metadata);
    }

    fn put_artifact(&mut self, update: TaskArtifactUpdateEvent) {
        let artifact = update.artifact.unwrap_or_default();
        let artifacts = &mut self.task.artifacts;
        match self.places.get(&artifact.artifact_id).and_then(|at| artifacts.get_mut(*at)) {
            Some(known) if update.append => {
                known.parts.extend(artifact.parts);
                merge(&mut known.metadata, artifact.metadata);
            }
            Some(known) => *known = artifact,
            None => {
                self.places.insert(artifact.artifact_id.clone(), artifacts.len());
                artifacts.push(artifact);
            }
        }
    }
}

fn merge(into: &mut Option<Struct>, from: Option<Struct>) {
    if let Some(from) = from {
        into.get_or_insert_default().0.fields.extend(from.0.fields);
    }
}
