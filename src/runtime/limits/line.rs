//! Waiters that are served with their callers in turn, and in order within each caller.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokio::time::Instant;

use crate::store::Waiting;

/// The most callers and tries that the store is told of at once.
const STATED_CALLERS: usize = 64;
const STATED_TRIES: usize = 1024;

pub(super) struct Line<T> {
    callers: HashMap<Arc<str>, CallerLine<T>>,
    /// The callers in the order in which they are served, with the time at which each went to the back.
    order: BTreeMap<u64, (Instant, Arc<str>)>,
    last_position: u64,
    len: usize,
}

struct CallerLine<T> {
    /// The caller's key in `order`.
    position: u64,
    waiters: BTreeMap<u64, T>,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self { callers: HashMap::new(), order: BTreeMap::new(), last_position: 0, len: 0 }
    }
}

impl<T> Line<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// A caller's waiters are served in the order of their tickets.
    pub(super) fn push(&mut self, caller: &Arc<str>, ticket: u64, waiter: T) {
        let mut own = self.callers.remove(caller).unwrap_or_else(|| CallerLine {
            position: self.send_to_back(caller),
            waiters: BTreeMap::new(),
        });
        own.waiters.insert(ticket, waiter);
        self.callers.insert(caller.clone(), own);
        self.len += 1;
    }

    pub(super) fn remove(&mut self, caller: &str, ticket: u64) -> Option<T> {
        let own = self.callers.get_mut(caller)?;
        let waiter = own.waiters.remove(&ticket)?;
        if own.waiters.is_empty() {
            self.order.remove(&own.position);
            self.callers.remove(caller);
        }
        self.len -= 1;
        Some(waiter)
    }

    pub(super) fn pop(&mut self) -> Option<(u64, T)> {
        let (_, (_, caller)) = self.order.pop_first()?;
        let position = self.send_to_back(&caller);
        let own = self.callers.get_mut(&caller)?;
        own.position = position;
        let ticket = *own.waiters.first_key_value()?.0;
        Some((ticket, self.remove(&caller, ticket)?))
    }

    fn send_to_back(&mut self, caller: &Arc<str>) -> u64 {
        self.last_position += 1;
        self.order.insert(self.last_position, (Instant::now(), caller.clone()));
        self.last_position
    }

    /// Since when the next caller has gone unserved.
    pub(super) fn unserved_since(&self) -> Option<Instant> {
        self.order.values().next().map(|(since, _)| *since)
    }

    pub(super) fn waiting(&self) -> Waiting {
        let next = self.order.values().take(STATED_CALLERS);
        let unserved = next.map(|(since, _)| since.elapsed().as_micros() as i64).collect();
        Waiting { tries: self.len.min(STATED_TRIES) as i64, unserved }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_take_turns_and_one_that_has_left_gets_none() {
        let mut line = Line::default();
        for (ticket, name) in (0..).zip(["a1", "a2", "a3", "a4", "b1", "c1", "b2"]) {
            line.push(&name[..1].into(), ticket, name);
        }
        assert_eq!(line.remove("a", 1), Some("a2"));
        assert_eq!(line.remove("c", 5), Some("c1"));
        assert_eq!((line.waiting().tries, line.waiting().unserved.len()), (5, 2));
        let served = Vec::from_iter(std::iter::from_fn(|| Some(line.pop()?.1)));
        assert_eq!(served, ["a1", "b1", "a3", "b2", "a4"]);
        assert!(line.len() == 0 && line.order.is_empty() && line.callers.is_empty());
    }
}
