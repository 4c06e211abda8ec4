//! Holds what the workers saw of steps against promise 13.

use std::collections::{BTreeSet, HashMap};

use super::{Entry, Fact};
use crate::history::Sent;

/// Returns each way in which the promise was broken, with the message that shows it.
pub fn check<'a>(messages: impl IntoIterator<Item = &'a Sent>) -> Vec<(&'static str, &'a Sent)> {
    let mut owners = HashMap::new();
    let mut found = Vec::new();
    for message in messages {
        let mut flaws = BTreeSet::new();
        for call in BTreeSet::from_iter(message.steps.iter().map(|it| it.call)) {
            let entries = Vec::from_iter(message.steps.iter().filter(|it| it.call == call));
            flaws.extend(check_call(&entries));
        }
        for entry in &message.steps {
            let call = (&entry.task, &message.id, entry.call, &entry.name, &entry.input);
            if entry.key().is_some_and(|key| *owners.entry(key).or_insert(call) != call) {
                flaws.insert("two steps share an idempotency key");
            }
        }
        let has_begun = message.steps.iter().any(|it| it.fact != Fact::Asked);
        if has_begun && message.failed_after == Some(1) {
            flaws.insert("a turn that had begun a step was failed by one crash");
        }
        found.extend(flaws.into_iter().map(|how| (how, message)));
    }
    found
}

/// Checks the entries of one call, which are in the order in which they were made.
fn check_call(entries: &[&Entry]) -> Vec<&'static str> {
    // A frozen worker may act late on what an earlier run was told, so runs count before the order.
    let moments = || entries.iter().enumerate().map(|(index, it)| ((it.run, index), it));
    let finished = moments().filter(|(_, it)| it.acknowledged().is_some()).map(|it| it.0).min();
    let last_try = moments().filter(|(_, it)| it.key().is_some()).map(|it| it.0).max();
    let outcomes = BTreeSet::from_iter(entries.iter().filter_map(|it| it.acknowledged()));
    let is_own = |given| {
        entries.iter().any(|it| matches!(&it.fact, Fact::Tried { outcome, .. } if outcome == given))
    };
    let keys = BTreeSet::from_iter(entries.iter().filter_map(|it| it.key()));
    let rules = [
        (finished.is_none() || last_try < finished, "a finished step ran again"),
        (outcomes.iter().copied().all(is_own), "a call was given another's outcome"),
        (outcomes.len() <= 1, "a step's outcome changed"),
        (keys.len() <= 1, "a step's idempotency key changed"),
    ];
    rules.into_iter().filter(|(holds, _)| !holds).map(|(_, how)| how).collect()
}
