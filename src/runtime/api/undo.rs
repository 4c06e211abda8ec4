//! Taking back a turn's artifacts, for an agent that starts each attempt afresh.

use std::collections::HashSet;

use super::{Incoming, Stopped};
use crate::error::BoxError;
use crate::task::{Change, Input, View, chunks};

impl Incoming {
    /// Makes the task's artifacts what they were before the turn's message: it removes those that any
    /// attempt has added since, and restores those that it has changed. A2A has no event that removes
    /// an artifact, so streams and webhooks see it replaced by an empty text.
    pub async fn undo_artifacts(&self) -> Result<(), BoxError> {
        let written = self.written_artifact_ids().await?;
        if written.is_empty() {
            return Ok(());
        }
        let view = View { history: Some(0), ..View::default() };
        let mut before = self.view_before_message(&view).await?.unwrap_or_default();
        let is_written: HashSet<_> = written.iter().collect();
        before.artifacts.retain(|artifact| is_written.contains(&artifact.artifact_id));
        self.unfinished_files.lock().clear();

        let is_old: HashSet<_> = before.artifacts.iter().map(|it| it.artifact_id.clone()).collect();
        // The last artifact is the cheapest for a reader to remove.
        for id in written.into_iter().rev().filter(|id| !is_old.contains(id)) {
            self.change_artifact(Change::RemoveArtifact(id)).await?;
        }

        let chunk_bytes = self.size_limit().div_ceil(2);
        let is_whole = before.state().is_settled();
        for artifact in before.artifacts {
            for update in chunks::updates(artifact, chunk_bytes, is_whole) {
                self.change_artifact(Change::Artifact(update.into())).await?;
            }
        }
        Ok(())
    }

    async fn change_artifact(&self, change: Change) -> Result<(), Stopped> {
        self.write(Input::Output(change))?;
        self.attempt.turn.writer.wait_for_room().await;
        Ok(())
    }
}
