//! Turns a snapshot of a task into the updates that our copy of it lacks.

use std::collections::{HashMap, VecDeque};

use crate::proto::part::Content;
use crate::proto::stream_response::Payload;
use crate::proto::{Artifact, Part, Task, TaskStatus, TaskStatusUpdateEvent};
use crate::task::chunks::{self, joinable};

/// Returns the updates that turn `ours` into `theirs`. Artifacts come first, so that a final status
/// is the last update. They are split into chunks of at most about `chunk_bytes`.
pub(super) fn missing(ours: &Task, theirs: Task, chunk_bytes: usize) -> Vec<Payload> {
    let last_chunk = theirs.state().is_settled();
    let known: HashMap<_, _> =
        ours.artifacts.iter().map(|artifact| (&artifact.artifact_id, artifact)).collect();
    let mut updates = Vec::new();
    for mut artifact in theirs.artifacts {
        let appends = match known.get(&artifact.artifact_id) {
            Some(known) if **known == artifact => continue,
            Some(known) => cut_known(&mut artifact, known),
            None => false,
        };
        for mut update in chunks::updates(artifact, chunk_bytes, last_chunk) {
            update.append |= appends;
            updates.push(Payload::ArtifactUpdate(update));
        }
    }

    let fields = theirs.metadata.into_iter().flat_map(|metadata| metadata.0.fields);
    let ours_has = |key: &String, value: &_| {
        ours.metadata.as_ref().and_then(|it| it.0.fields.get(key)) == Some(value)
    };
    let changed = prost_types::Struct {
        fields: fields.filter(|(key, value)| !ours_has(key, value)).collect(),
    };
    let metadata = (!changed.fields.is_empty()).then(|| changed.into());
    let status =
        theirs.status.filter(|status| last_chunk || says_more(status, ours.status.as_ref()));
    if status.is_some() || metadata.is_some() {
        updates.push(Payload::StatusUpdate(TaskStatusUpdateEvent {
            status,
            metadata,
            ..Default::default()
        }));
    }
    updates
}

/// If `artifact` is `known` with more appended, removes what is known and returns true. Either of
/// the two may have joined chunks that the other keeps apart.
fn cut_known(artifact: &mut Artifact, known: &Artifact) -> bool {
    let mut rest = VecDeque::from(artifact.parts.clone());
    if !known.parts.iter().all(|part| remove_start(&mut rest, part).is_some()) {
        return false;
    }
    let header = |it: &Artifact| (it.name.clone(), it.description.clone(), it.metadata.clone());
    // An artifact in which only the header has changed is replaced.
    let is_appended = !rest.is_empty() || header(artifact) == header(known);
    if is_appended {
        artifact.parts = rest.into();
    }
    is_appended
}

/// Removes `known` from the start of `parts`. Returns `None` if they do not start with it.
fn remove_start(parts: &mut VecDeque<Part>, known: &Part) -> Option<()> {
    let Some(mut unmatched) = joinable(known) else {
        return (parts.pop_front()? == *known).then_some(());
    };
    let header = |it: &Part| {
        (it.as_text().is_some(), it.filename.clone(), it.media_type.clone(), it.metadata.clone())
    };
    loop {
        let mut next = parts.pop_front().filter(|next| header(next) == header(known))?;
        let content = joinable(&next)?;
        if let Some(left) = unmatched.strip_prefix(content) {
            unmatched = left;
            if unmatched.is_empty() {
                return Some(());
            }
            continue;
        }
        content.strip_prefix(unmatched)?;
        match next.content.as_mut()? {
            Content::Text(text) => *text = text.get(unmatched.len()..)?.into(),
            Content::Raw(bytes) => *bytes = bytes.slice(unmatched.len()..),
            _ => return None,
        }
        parts.push_front(next);
        return Some(());
    }
}

fn says_more(theirs: &TaskStatus, ours: Option<&TaskStatus>) -> bool {
    let parts = |status: &TaskStatus| status.message.as_ref().map(|message| message.parts.clone());
    ours.is_none_or(|ours| ours.state != theirs.state || parts(ours) != parts(theirs))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each update appends, and its texts.
    fn updates(ours: &[&str], theirs: &[&str], chunk_bytes: usize) -> Vec<(bool, Vec<String>)> {
        let task = |texts: &[&str]| {
            let parts = texts.iter().map(|text| Part::text(*text)).collect();
            Task { artifacts: vec![Artifact { parts, ..Default::default() }], ..Default::default() }
        };
        let brief = |update| {
            let Payload::ArtifactUpdate(update) = update else { return None };
            let parts = update.artifact?.parts;
            Some((update.append, parts.iter().filter_map(Part::as_text).map(Into::into).collect()))
        };
        missing(&task(ours), task(theirs), chunk_bytes).into_iter().filter_map(brief).collect()
    }

    #[test]
    fn only_new_text_is_appended_whichever_side_has_joined_its_chunks() {
        for (ours, theirs) in
            [(&["ab"][..], &["a", "b", "é"][..]), (&["a", "b"], &["abé"]), (&["ab"], &["a", "bé"])]
        {
            assert_eq!(updates(ours, theirs, 100), [(true, vec!["é".to_owned()])]);
        }
        assert_eq!(updates(&["ab"], &["a", "b"], 100), []);
    }

    #[test]
    fn text_that_has_changed_or_shrunk_is_replaced() {
        for theirs in ["ac", "a"] {
            assert_eq!(updates(&["ab"], &[theirs], 100), [(false, vec![theirs.to_owned()])]);
        }
    }

    #[test]
    fn a_long_text_is_cut_between_characters() {
        let expected = [(false, vec!["a😀".to_owned()]), (true, vec!["😀b".to_owned()])];
        assert_eq!(updates(&["x"], &["a😀😀b"], 6), expected);
    }
}
