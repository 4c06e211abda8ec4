//! Takes back the output of a turn's earlier attempts, for a worker that starts each attempt afresh.

use std::collections::HashSet;

use crate::agents::diff;
use crate::proto::Task;
use crate::proto::stream_response::Payload;
use crate::task::Change;
use crate::{BoxError, Turn};

/// Removes the artifacts that were added since the turn's message, and restores those that were changed.
pub(super) async fn undo_earlier_attempts(turn: &Turn) -> Result<(), BoxError> {
    let (changed, mut before) = turn.artifacts_changed_since_message().await?;
    let is_changed: HashSet<_> = changed.iter().collect();
    before.artifacts.retain(|artifact| is_changed.contains(&artifact.artifact_id));
    let is_old: HashSet<_> = before.artifacts.iter().map(|it| it.artifact_id.clone()).collect();
    // The last artifact is the cheapest for a reader to remove.
    for id in changed.into_iter().rev().filter(|id| !is_old.contains(id)) {
        turn.change_artifacts(Change::RemoveArtifact(id)).await?;
    }

    let chunk_bytes = turn.size_limit().div_ceil(2);
    for update in diff::missing(&Task::default(), before, chunk_bytes) {
        if let Payload::ArtifactUpdate(update) = update {
            turn.change_artifacts(Change::Artifact(update.into())).await?;
        }
    }
    Ok(())
}
