//! Cuts an artifact into updates that each fit into one event.

use crate::proto::part::Content;
use crate::proto::{Artifact, Part, TaskArtifactUpdateEvent};

/// The updates that write `artifact`, each of at most about `chunk_bytes`. The first replaces, and the
/// others append. If the artifact `is_whole`, the last one says so.
pub(crate) fn updates(
    mut artifact: Artifact,
    chunk_bytes: usize,
    is_whole: bool,
) -> Vec<TaskArtifactUpdateEvent> {
    let chunks = split(std::mem::take(&mut artifact.parts), chunk_bytes);
    let count = chunks.len();
    let update = |(index, parts)| TaskArtifactUpdateEvent {
        artifact: Some(Artifact { parts, ..artifact.clone() }),
        append: index > 0,
        last_chunk: is_whole && index + 1 == count,
        ..Default::default()
    };
    chunks.into_iter().enumerate().map(update).collect()
}

fn split(parts: Vec<Part>, chunk_bytes: usize) -> Vec<Vec<Part>> {
    let mut chunks = Vec::<Vec<Part>>::new();
    let mut bytes = 0;
    for part in parts.into_iter().flat_map(|part| pieces(part, chunk_bytes)) {
        let size = prost::encoding::message::encoded_len(1, &part);
        bytes += size;
        match chunks.last_mut() {
            Some(chunk) if bytes <= chunk_bytes => chunk.push(part),
            _ => {
                chunks.push(vec![part]);
                bytes = size;
            }
        }
    }
    chunks
}

/// Cuts a long text or named file into parts that read back as one once they are appended.
fn pieces(mut part: Part, most: usize) -> Vec<Part> {
    if joinable(&part).is_none_or(|content| content.len() <= most) {
        return vec![part];
    }
    // A character has up to four bytes.
    let most = most.max(4);
    let content = part.content.take();
    let piece = |content| Part { content: Some(content), ..part.clone() };
    let mut pieces = Vec::new();
    match content {
        Some(Content::Text(text)) => {
            let mut rest = &*text;
            while let Some((start, end)) = (1..=most).rev().find_map(|at| rest.split_at_checked(at))
            {
                pieces.push(piece(Content::Text(start.into())));
                rest = end;
            }
        }
        Some(Content::Raw(bytes)) => {
            pieces.extend(bytes.chunks(most).map(|it| piece(Content::Raw(bytes.slice_ref(it)))));
        }
        _ => {}
    }
    pieces
}

/// The content of a text or a named file, which a server may join with the part before it.
pub(crate) fn joinable(part: &Part) -> Option<&[u8]> {
    match part.content.as_ref()? {
        Content::Text(text) => Some(text.as_bytes()),
        Content::Raw(bytes) if !part.filename.is_empty() => Some(bytes),
        _ => None,
    }
}
