//! Holds a conversation's turns and its last memory against promise 14.

use std::collections::{BTreeSet, HashSet};

use a2ad::proto::TaskState::Completed;

use super::{Conversation, Memory, Note};

/// Returns each way in which the promise was broken.
pub fn check(conversation: &Conversation) -> BTreeSet<&'static str> {
    let Conversation { notes, memory } = conversation;
    let completed = Vec::from_iter(notes.iter().filter(|it| it.state == Completed));
    let counts = Vec::from_iter(completed.iter().filter_map(|it| Some(it.saw.as_ref()?.count)));
    let mut rules = vec![
        (notes.iter().all(|it| it.state.is_terminal()), "a message waits in line for ever"),
        (counts.len() == completed.len(), "a completed turn's reply is gone"),
        (HashSet::<_>::from_iter(&counts).len() == counts.len(), "two turns saw the same count"),
    ];
    if let Some(memory) = memory {
        rules.extend(check_memory(memory, &completed));
    }
    rules.into_iter().filter(|(holds, _)| !holds).map(|(_, how)| how).collect()
}

fn check_memory(memory: &Memory, completed: &[&Note]) -> [(bool, &'static str); 6] {
    let written = &memory.messages;
    let place = |note: &Note| written.iter().position(|id| *id == note.id);
    let placed = Vec::from_iter(completed.iter().filter_map(|it| Some((place(it)?, *it))));
    let has_completed = |id: &String| completed.iter().any(|it| it.id == *id);
    let saw_all_before = |(place, note): &(usize, &Note)| {
        note.saw.iter().all(|saw| saw.count == *place && saw.messages == written[..*place])
    };
    let was_overtaken = |(place, note): &(usize, &Note)| {
        let is_later = |other: &Note| note.acknowledged.is_some_and(|at| at < other.sent);
        placed.iter().any(|(other_place, other)| other_place < place && is_later(other))
    };
    [
        (placed.len() == completed.len(), "a completed turn's write is gone"),
        (HashSet::<_>::from_iter(written).len() == written.len(), "a write was saved twice"),
        (written.iter().all(has_completed), "a turn that did not complete left its write"),
        (memory.count == written.len(), "a write was saved in part"),
        (placed.iter().all(saw_all_before), "a turn did not see just the writes before its own"),
        (!placed.iter().any(was_overtaken), "a message overtook one that was acknowledged before"),
    ]
}
