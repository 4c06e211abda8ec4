//! What a stored remote task holds that our task lacks, given that servers store their events in
//! many different ways.

use std::collections::{HashMap, HashSet};

use prost::Message as _;

use crate::proto::{Artifact, Message, Part, Role, Task};

/// Gives every artifact an id of its own, so that none replaces another, and drops the empty ones.
pub(super) fn separate_artifacts(artifacts: &mut Vec<Artifact>) {
    artifacts.retain(|artifact| !artifact.parts.is_empty());
    let mut uses = HashMap::<String, usize>::new();
    for artifact in artifacts {
        name_artifact(artifact);
        let count =
            *uses.entry(artifact.artifact_id.clone()).and_modify(|it| *it += 1).or_insert(1);
        if count > 1 {
            artifact.artifact_id = format!("{}-{count}", artifact.artifact_id);
        }
    }
}

pub(super) fn name_artifact(artifact: &mut Artifact) {
    if artifact.artifact_id.is_empty() {
        artifact.artifact_id = "artifact".into();
    }
}

/// Drops the stored artifacts whose content has been streamed to us already. A server may have
/// joined their chunks, kept only some of them, or stored them under another id. `streamed` has the
/// ids of those that this turn streamed.
pub(super) fn drop_streamed_artifacts(
    ours: &Task,
    streamed: &HashSet<String>,
    stored: &mut Vec<Artifact>,
) {
    let by_id: HashMap<_, _> =
        ours.artifacts.iter().map(|it| (&it.artifact_id, content(&it.parts))).collect();
    let stored_ids: HashSet<_> = stored.iter().map(|it| it.artifact_id.clone()).collect();
    let renamed: HashSet<_> =
        by_id.iter().filter(|(id, _)| !stored_ids.contains(**id)).map(|it| it.1).collect();
    stored.retain(|artifact| {
        let theirs = content(&artifact.parts);
        match by_id.get(&artifact.artifact_id) {
            Some(known) if !streamed.contains(&artifact.artifact_id) => *known != theirs,
            Some((text, others)) => {
                let others: HashSet<_> = others.iter().collect();
                !(text.contains(&theirs.0) && theirs.1.iter().all(|part| others.contains(part)))
            }
            None => !renamed.contains(&theirs),
        }
    });
}

/// The text of these parts joined, and the parts that are not text.
fn content(parts: &[Part]) -> (String, Vec<Vec<u8>>) {
    let others = parts.iter().filter(|part| part.as_text().is_none());
    (parts.iter().filter_map(Part::as_text).collect(), others.map(Part::encode_to_vec).collect())
}

/// The agent's messages of the current turn that are only in the remote history. `sent_id` is the
/// id under which the turn's own message was sent.
pub(super) fn unseen_messages(ours: &Task, theirs: &Task, sent_id: &str) -> Vec<Message> {
    let key = |it: &Message| {
        (it.message_id.clone(), Vec::from_iter(it.parts.iter().map(Part::encode_to_vec)))
    };
    let turn_start = |history: &[Message]| history.iter().rposition(|it| it.role() == Role::User);
    let start = turn_start(&theirs.history);
    // If the remote history lacks this turn's message, its end may belong to an earlier turn.
    let is_current = start.is_some_and(|at| theirs.history[at].message_id == sent_id);
    let our_start = turn_start(&ours.history).filter(|_| is_current).unwrap_or(0);
    // Messages are counted, since neither their ids nor their texts need be unique.
    let mut seen = HashMap::<_, usize>::new();
    for message in &ours.history[our_start..] {
        *seen.entry(key(message)).or_default() += 1;
    }
    let mut is_seen = |message| match seen.get_mut(&key(message)) {
        Some(count @ 1..) => {
            *count -= 1;
            true
        }
        _ => false,
    };
    let said = &theirs.history[start.map_or(0, |at| at + 1)..];
    // The status message is forwarded with its status.
    let current = theirs.status.as_ref().and_then(|status| status.message.as_ref()).map(key);
    let said =
        said.split_last().filter(|(last, _)| Some(key(last)) == current).map_or(said, |it| it.1);
    // Some servers keep their answer both as an artifact and as a message.
    let answers: HashSet<_> =
        ours.artifacts.iter().chain(&theirs.artifacts).map(|it| content(&it.parts)).collect();
    let is_news = |it: &&Message| !it.parts.is_empty() && !answers.contains(&content(&it.parts));
    said.iter().filter(is_news).filter(|message| !is_seen(message)).cloned().collect()
}
