//! The steps of one message, and the one rule by which a call finds its own among them.
//!
//! A turn runs from the top, and each of its calls **claims** one step. A step that an earlier run has
//! left is claimed by at most one call.

use std::collections::{BTreeMap, BTreeSet};

use super::call::hash;
use super::{StepCall, StepHeader, StepStatus};

#[derive(Default)]
pub(crate) struct Ledger {
    headers: BTreeMap<u32, StepHeader>,
    /// The highest number that any of the task's steps has.
    last_number: u32,
    /// What the steps count against their limit.
    size: usize,
    /// The unclaimed steps, under the hash of their parent, name and fingerprint.
    unclaimed: Groups,
    /// Those of them that have run, under the hash of their parent, their name and whether they have a key.
    namesakes: Groups,
    /// The same steps, under their parent's number.
    unreached: Groups,
    /// The steps that calls with other hints have claimed, grouped as in `unclaimed`.
    guessed: Groups,
    /// The claimed steps that have a parent, under its number.
    claimed_children: Groups,
}

/// What a call finds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Match {
    /// This step is the call's own.
    Same(u32),
    /// This step has the call's arguments and other hints. It is the call's own unless another claims it.
    Likely(u32),
    /// This step has the call's name, and other arguments or another kind of key. Unless another call claims it, nobody can tell
    /// whether an argument has changed or the call is new.
    Doubtful(u32),
    /// This step has the call's arguments and no key, so it was made before the call had one.
    Unkeyed(u32),
    /// This step fits the call better than the one that has claimed it as likely.
    Taken(u32),
    New,
}

/// Sets of steps' numbers, each in order.
#[derive(Default)]
struct Groups(BTreeSet<(u128, u32)>);

impl Groups {
    fn members(&self, group: u128) -> impl Iterator<Item = u32> {
        self.0.range((group, 0)..=(group, u32::MAX)).map(|(_, number)| *number)
    }
}

fn group(parent: u32, name: &str, fingerprint: &[u8]) -> u128 {
    u128::from_le_bytes(hash(&[&parent.to_le_bytes(), name.as_bytes(), fingerprint]))
}

fn namesakes(parent: u32, name: &str, has_key: bool) -> u128 {
    group(parent, name, &[has_key.into()])
}

fn groups_of(step: &StepHeader) -> (u128, u128) {
    let equals = group(step.parent, &step.name, &step.fingerprint);
    (equals, namesakes(step.parent, &step.name, !step.key.is_empty()))
}

impl StepCall {
    /// Calls that could claim the same steps have the same group.
    pub(crate) fn group(&self) -> u128 {
        group(self.parent, &self.name, &self.fingerprint)
    }
}

impl Ledger {
    pub(crate) fn new(last_number: u32) -> Self {
        Self { last_number, ..Self::default() }
    }

    /// Adds a step that an earlier run has left.
    pub(crate) fn restore(&mut self, number: u32, header: StepHeader) {
        self.size += StepHeader::OVERHEAD + header.body_size as usize;
        self.headers.insert(number, header);
        self.offer(number);
    }

    /// Makes a step one that the run is expected to reach.
    fn offer(&mut self, number: u32) {
        self.offer_to_equals(number);
        let Some(step) = self.headers.get(&number) else { return };
        if !step.is_only_usage && step.status() != StepStatus::Reopened {
            self.namesakes.0.insert((groups_of(step).1, number));
            self.unreached.0.insert((step.parent.into(), number));
        }
    }

    /// Lets the next equal call claim a step whose own call the agent has given up.
    pub(crate) fn offer_to_equals(&mut self, number: u32) {
        let Some(step) = self.headers.get(&number) else { return };
        let (equals, _) = groups_of(step);
        self.guessed.0.remove(&(equals, number));
        self.claimed_children.0.remove(&(step.parent.into(), number));
        self.unclaimed.0.insert((equals, number));
    }

    pub(crate) fn find(&self, call: &StepCall) -> Match {
        let has_key = !call.key.is_empty();
        let equals = call.group();
        let has_hints =
            |number: &u32| self.get(*number).is_some_and(|it| it.has_hints(&call.hints));
        if let Some(number) = self.unclaimed.members(equals).find(|it| has_key || has_hints(it)) {
            return Match::Same(number);
        }
        if call.is_only_usage {
            return Match::New;
        }
        if has_key {
            let unkeyed = group(call.parent, &call.name, &call.unkeyed_fingerprint);
            if let Some(number) = self.unclaimed.members(unkeyed).find(has_hints) {
                return Match::Unkeyed(number);
            }
        }
        if let Some(number) = self.guessed.members(equals).find(has_hints) {
            return Match::Taken(number);
        }
        // One hint that has drifted must not undo the others. Earlier hints count for more.
        let candidates = self.unclaimed.members(equals).filter_map(|it| Some((it, self.get(it)?)));
        let likely = candidates
            .filter(|(_, step)| step.has_firm_hints(&call.hints, call.firm_hints))
            .min_by_key(|(_, step)| step.missed_hints(&call.hints));
        if let Some((number, _)) = likely {
            return Match::Likely(number);
        }
        // Only two keys that differ show that two calls do.
        let first =
            |has_key| self.namesakes.members(namesakes(call.parent, &call.name, has_key)).next();
        first(false).or(first(true).filter(|_| !has_key)).map_or(Match::New, Match::Doubtful)
    }

    /// Whether the agent gave this step up in an earlier run, and went on to steps that this run has not reached.
    pub(crate) fn was_passed(&self, number: u32) -> bool {
        let Some(step) = self.get(number).filter(|it| it.abandoned_after > 0) else { return false };
        let parent = step.parent.into();
        let later = (parent, step.abandoned_after.saturating_add(1))..=(parent, u32::MAX);
        step.status() != StepStatus::Reopened && self.unreached.0.range(later).next().is_some()
    }

    pub(crate) fn last_number(&self) -> u32 {
        self.last_number
    }

    /// Gives a call the step that it has found.
    pub(crate) fn claim(&mut self, number: u32, call: &StepCall) {
        let Some(step) = self.headers.get(&number) else { return };
        let (equals, namesakes) = groups_of(step);
        self.unclaimed.0.remove(&(equals, number));
        self.namesakes.0.remove(&(namesakes, number));
        self.unreached.0.remove(&(step.parent.into(), number));
        if call.key.is_empty() && !step.has_hints(&call.hints) {
            self.guessed.0.insert((equals, number));
        }
        if step.parent != 0 {
            self.claimed_children.0.insert((step.parent.into(), number));
        }
    }

    /// Makes a step for a new call, and returns its number.
    pub(crate) fn add(&mut self, header: StepHeader) -> u32 {
        self.last_number = self.last_number.saturating_add(1);
        self.size += StepHeader::OVERHEAD;
        if header.parent != 0 {
            self.claimed_children.0.insert((header.parent.into(), self.last_number));
        }
        self.headers.insert(self.last_number, header);
        self.last_number
    }

    /// Lets a step's new try find the steps inside its earlier ones.
    pub(crate) fn release_children(&mut self, parent: u32) {
        for number in Vec::from_iter(self.claimed_children.members(parent.into())) {
            self.offer(number);
        }
    }

    /// Whether a step's outcome stands. An error inside an earlier try of its parent does not.
    pub(crate) fn is_finished(&self, step: &StepHeader) -> bool {
        match step.status() {
            StepStatus::Done => true,
            StepStatus::Failed => step.parent_errors == self.errors_of(step.parent),
            StepStatus::Running | StepStatus::Pausing | StepStatus::Reopened => false,
        }
    }

    pub(crate) fn errors_of(&self, number: u32) -> u32 {
        self.get(number).map_or(0, |it| it.errors)
    }

    pub(crate) fn get(&self, number: u32) -> Option<&StepHeader> {
        self.headers.get(&number)
    }

    /// Replaces a step's header.
    pub(crate) fn set(&mut self, number: u32, header: StepHeader) {
        self.size += header.body_size as usize;
        let replaced = self.headers.insert(number, header);
        self.size -= replaced.map_or(0, |it| it.body_size as usize);
    }

    pub(crate) fn count(&self) -> usize {
        self.headers.len()
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }
}
