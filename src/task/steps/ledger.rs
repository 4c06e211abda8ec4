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
    /// Those of them that a call with other arguments might be, under the hash of their parent and name.
    doubtful: Groups,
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
    /// This step has the call's name and other arguments. Unless another call claims it, nobody can tell
    /// whether an argument has changed or the call is new.
    Doubtful(u32),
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

fn groups_of(step: &StepHeader) -> (u128, u128) {
    (group(step.parent, &step.name, &step.fingerprint), group(step.parent, &step.name, &[]))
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

    fn offer(&mut self, number: u32) {
        let Some(step) = self.headers.get(&number) else { return };
        let (equals, namesakes) = groups_of(step);
        self.guessed.0.remove(&(equals, number));
        self.claimed_children.0.remove(&(step.parent.into(), number));
        self.unclaimed.0.insert((equals, number));
        if step.key.is_empty() && !step.is_only_usage && step.status() != StepStatus::Reopened {
            self.doubtful.0.insert((namesakes, number));
        }
    }

    pub(crate) fn find(&self, call: &StepCall) -> Match {
        let equals = call.group();
        let has_hints = |number: &u32| {
            !call.key.is_empty() || self.get(*number).is_some_and(|it| it.has_hints(&call.hints))
        };
        if let Some(number) = self.unclaimed.members(equals).find(has_hints) {
            return Match::Same(number);
        }
        if let Some(number) = self.guessed.members(equals).find(has_hints) {
            return Match::Taken(number);
        }
        // One hint that has drifted must not undo the others. Earlier hints count for more.
        let misses = |number: &u32| self.get(*number).map(|it| it.missed_hints(&call.hints));
        if let Some(number) = self.unclaimed.members(equals).min_by_key(misses) {
            return Match::Likely(number);
        }
        if !call.key.is_empty() || call.is_only_usage {
            return Match::New;
        }
        let namesakes = group(call.parent, &call.name, &[]);
        self.doubtful.members(namesakes).next().map_or(Match::New, Match::Doubtful)
    }

    /// Gives a call the step that it has found.
    pub(crate) fn claim(&mut self, number: u32, call: &StepCall) {
        let Some(step) = self.headers.get(&number) else { return };
        let (equals, namesakes) = groups_of(step);
        self.unclaimed.0.remove(&(equals, number));
        self.doubtful.0.remove(&(namesakes, number));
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
