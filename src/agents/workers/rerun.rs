//! Takes back the output of a turn's earlier attempts, for a worker that starts each attempt afresh.

use std::collections::HashSet;

use crate::agents::diff;
use crate::proto::part::Content;
use crate::proto::stream_response::Payload;
use crate::proto::{Part, Task};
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
    for artifact in &mut before.artifacts {
        let parts = std::mem::take(&mut artifact.parts);
        artifact.parts = parts.into_iter().flat_map(|part| split(part, chunk_bytes)).collect();
    }
    for update in diff::missing(&Task::default(), before, chunk_bytes) {
        if let Payload::ArtifactUpdate(update) = update {
            turn.change_artifacts(Change::Artifact(update.into())).await?;
        }
    }
    Ok(())
}

/// Splits a long text or file, which may have been joined from more chunks than one event can hold.
/// Reading joins the pieces again.
fn split(mut part: Part, size: usize) -> Vec<Part> {
    let contents: Vec<_> = match &part.content {
        Some(Content::Text(text)) if text.len() > size => {
            let mut pieces = Vec::new();
            let mut rest = text.as_str();
            while !rest.is_empty() {
                let end = (size..rest.len()).find(|at| rest.is_char_boundary(*at));
                let (piece, later) = rest.split_at(end.unwrap_or(rest.len()));
                pieces.push(Content::Text(piece.into()));
                rest = later;
            }
            pieces
        }
        Some(Content::Raw(bytes)) if bytes.len() > size && !part.filename.is_empty() => {
            bytes.chunks(size).map(|piece| Content::Raw(bytes.slice_ref(piece))).collect()
        }
        _ => return vec![part],
    };
    part.content = None;
    contents.into_iter().map(|content| Part { content: Some(content), ..part.clone() }).collect()
}
