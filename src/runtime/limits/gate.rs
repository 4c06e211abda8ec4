//! One limit on this replica: the tries that hold its places, and those that wait.

use std::collections::BTreeSet;
use std::sync::Arc;

use metrics::{Gauge, Histogram, gauge, histogram};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

use super::Limit;
use super::line::Line;
use crate::runtime::clock;
use crate::store::LimitDemand;

pub(super) struct Gate {
    pub(super) name: String,
    state: Mutex<State>,
    /// Tells the broker that the store has to hear of a change.
    pub(super) changed: Notify,
    holders_gauge: Gauge,
    waiters_gauge: Gauge,
    wait_seconds: Histogram,
}

#[derive(Default)]
struct State {
    limit: Limit,
    holders: BTreeSet<u64>,
    outer: Line<Waiter>,
    nested: Line<Waiter>,
    last_ticket: u64,
    sequence: i64,
    has_changed: bool,
}

struct Waiter {
    caller: Arc<str>,
    admit: oneshot::Sender<Ticket>,
}

/// Dropping this gives up whatever its number has: a position in a line, or a place.
struct Ticket {
    gate: Arc<Gate>,
    caller: Arc<str>,
    number: u64,
    is_admitted: bool,
}

/// A try's right to run under its limit. Its place is free once this and the permits inside it are dropped.
pub(in crate::runtime) struct LimitPermit {
    /// The tries inside this one share its place, so they run one at a time.
    inside: Arc<Semaphore>,
    _ticket: Option<Ticket>,
    _among_siblings: Option<OwnedSemaphorePermit>,
    _around: Option<Arc<LimitPermit>>,
}

impl Gate {
    pub(super) fn new(name: String, limit: Limit) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State { limit, ..State::default() }),
            changed: Notify::new(),
            holders_gauge: gauge!("a2ad_limit_holders", "limit" => name.clone()),
            waiters_gauge: gauge!("a2ad_limit_waiters", "limit" => name.clone()),
            wait_seconds: histogram!("a2ad_limit_wait_seconds", "limit" => name.clone()),
            name,
        })
    }

    /// Tries beyond a lowered concurrency keep their places.
    pub(super) fn configure(&self, limit: Limit) {
        self.state.lock().limit = limit;
        self.changed.notify_one();
    }

    /// Waits until a try may start. `around` is the permit of the nearest step around it under this limit.
    pub(super) async fn enter(
        self: &Arc<Self>,
        caller: Arc<str>,
        around: Option<Arc<LimitPermit>>,
    ) -> Option<LimitPermit> {
        let began = Instant::now();
        let limit = self.state.lock().limit;
        let among_siblings = match around.as_ref().filter(|_| limit.concurrency.is_some()) {
            Some(around) => Some(around.inside.clone().acquire_owned().await.ok()?),
            None => None,
        };
        let is_nested = around.is_some();
        let ticket = if is_nested && limit.spacing().is_none() {
            None
        } else {
            Some(self.wait_in_line(caller, is_nested).await?)
        };
        self.wait_seconds.record(began.elapsed());
        Some(LimitPermit {
            inside: Arc::new(Semaphore::new(1)),
            _ticket: ticket,
            _among_siblings: among_siblings,
            _around: around,
        })
    }

    async fn wait_in_line(self: &Arc<Self>, caller: Arc<str>, is_nested: bool) -> Option<Ticket> {
        let (admit, admitted) = oneshot::channel();
        let number = self.update(|state| {
            state.last_ticket += 1;
            let line = if is_nested { &mut state.nested } else { &mut state.outer };
            line.push(&caller, state.last_ticket, Waiter { caller: caller.clone(), admit });
            state.last_ticket
        });
        let _in_line = Ticket { gate: self.clone(), caller, number, is_admitted: false };
        admitted.await.ok()
    }

    /// Starts the next try, which may take one of `places`. Returns false if there is none to start.
    pub(super) fn admit_next(self: &Arc<Self>, places: &mut i64) -> bool {
        let next = self.update(|state| {
            let nested = state.nested.unserved_since();
            let outer = state.outer.unserved_since().filter(|_| *places > 0);
            if outer.is_none_or(|outer| nested.is_some_and(|nested| nested < outer)) {
                return state.nested.pop();
            }
            let (number, waiter) = state.outer.pop()?;
            *places -= 1;
            state.holders.insert(number);
            Some((number, waiter))
        });
        let Some((number, Waiter { caller, admit })) = next else { return false };
        // If the try has just left, dropping its ticket frees the place.
        drop(admit.send(Ticket { gate: self.clone(), caller, number, is_admitted: true }));
        true
    }

    /// What to tell the store, unless this replica has nothing to do with the limit and has said so.
    pub(super) fn demand(&self, is_in_doubt: bool, frees_lost: bool) -> Option<LimitDemand> {
        let mut state = self.state.lock();
        let has_changed = std::mem::take(&mut state.has_changed) || is_in_doubt;
        if !has_changed && state.holders.is_empty() && state.waiters() == 0 {
            return None;
        }
        state.sequence += 1;
        Some(LimitDemand {
            name: self.name.clone(),
            concurrency: state.limit.concurrency,
            spacing: state.limit.spacing(),
            now: clock(),
            sequence: state.sequence,
            has_changed,
            frees_lost,
            held: state.holders.len() as i64,
            outer: state.outer.waiting(),
            nested: state.nested.waiting(),
        })
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.has_changed = true;
        self.holders_gauge.set(state.holders.len() as f64);
        self.waiters_gauge.set(state.waiters() as f64);
        self.changed.notify_one();
        result
    }
}

impl State {
    fn waiters(&self) -> usize {
        self.outer.len() + self.nested.len()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.gate.update(|state| {
            if self.is_admitted {
                state.holders.remove(&self.number);
            } else {
                state.outer.remove(&self.caller, self.number);
                state.nested.remove(&self.caller, self.number);
            }
        });
    }
}
