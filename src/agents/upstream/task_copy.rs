//! The local task as an upstream's events have made it, kept in order to compare the two.

use std::collections::HashMap;

use crate::proto::part::Content;
use crate::proto::stream_response::Payload;
use crate::proto::{Part, Struct, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent};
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
                for part in artifact.parts {
                    append(&mut known.parts, part);
                }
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

/// Adds a part, or only its text if that continues the last part. A token then takes only its own bytes.
fn append(parts: &mut Vec<Part>, part: Part) {
    if let Some(last) = parts.last_mut()
        && let Some(more) = continuation(last, &part)
        && let Some(Content::Text(text)) = &mut last.content
    {
        text.push_str(more);
    } else {
        parts.push(part);
    }
}

/// The text of `next`, if both parts are texts that differ in nothing else.
pub(super) fn continuation<'a>(last: &Part, next: &'a Part) -> Option<&'a str> {
    let is_alike = last.as_text().is_some()
        && last.media_type == next.media_type
        && last.filename == next.filename
        && last.metadata == next.metadata;
    next.as_text().filter(|_| is_alike)
}

fn merge(into: &mut Option<Struct>, from: Option<Struct>) {
    if let Some(from) = from {
        into.get_or_insert_default().0.fields.extend(from.0.fields);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Artifact;

    #[test]
    fn appended_texts_are_joined_unless_they_differ_in_more_than_their_text() {
        let marked = |text| Part::text(text).with_media_type("text/markdown");
        let mut copy = TaskCopy::default();
        for part in [Part::text("a"), Part::text("b"), marked("c"), marked("d"), Part::text("e")] {
            let artifact = Some(Artifact { parts: vec![part], ..Default::default() });
            let update = TaskArtifactUpdateEvent { artifact, append: true, ..Default::default() };
            copy.apply(Payload::ArtifactUpdate(update));
        }
        assert_eq!(copy.task.artifacts[0].parts, [Part::text("ab"), marked("cd"), Part::text("e")]);
    }
}
