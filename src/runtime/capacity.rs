//! One agent's concurrency slots, and the turns that wait for one.
//!
//! The number of slots changes as the agent's workers come and go. Callers take turns, and each
//! caller's turns start in the order of their arrival.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{Gauge, gauge};
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// The caller of a [placeholder](Capacity::take_placeholder). No real caller has an empty name.
const NO_CALLER: &str = "";

pub(crate) struct Capacity {
    state: Mutex<State>,
    running_gauge: Gauge,
    queued_gauge: Gauge,
}

/// Where a turn comes from, which decides the line that it waits in.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// A client's message. It is subject to the queue's limit, and cannot use a lent slot.
    Client,
    /// Work that was accepted earlier: a child, a wake or a takeover.
    Accepted,
}

#[derive(Default)]
struct State {
    /// The agent's concurrency limit, which holds however many workers there are.
    limit: usize,
    worker_slots: usize,
    /// How many of the workers' slots must not be borrowed, even while they are lent.
    withheld: usize,
    needs_no_workers: bool,
    is_paused: bool,
    held: usize,
    /// How many of the held slots belong to turns that await a child.
    lent: usize,
    /// One line for each [`Source`].
    lines: [Line; 2],
    clients_went_last: bool,
    last_place: u64,
}

/// What grants a waiting turn its slot, and when that turn joined the line.
type Waiter = (oneshot::Sender<()>, Instant);

#[derive(Default)]
struct Line {
    by_caller: HashMap<Arc<str>, BTreeMap<u64, Waiter>>,
    /// The callers that have a turn waiting, in the order in which they are served.
    callers: VecDeque<Arc<str>>,
    len: usize,
}

/// What an agent's slots are doing.
pub(crate) struct Load {
    pub(crate) is_paused: bool,
    pub(crate) running: usize,
    pub(crate) queued: usize,
    pub(crate) longest_wait: Option<Duration>,
}

/// A slot, or a place in line for one. Dropping it gives either up.
pub(super) struct Slot {
    capacity: Arc<Capacity>,
    waiting: Option<Box<Place>>,
}

struct Place {
    source: Source,
    caller: Arc<str>,
    number: u64,
    granted: oneshot::Receiver<()>,
}

/// Lets accepted work use a slot whose turn awaits a child, so that parents cannot starve their children.
pub(super) struct Loan(Arc<Capacity>);

impl Capacity {
    /// It has no slots until it is resized or configured.
    pub(crate) fn new(tenant: &str, limit: usize) -> Arc<Self> {
        let gauge = |name: &'static str| gauge!(name, "tenant" => tenant.to_owned());
        let running_gauge = gauge("a2ad_running_turns");
        let queued_gauge = gauge("a2ad_queue_depth");
        let state = Mutex::new(State { limit, ..State::default() });
        Arc::new(Self { state, running_gauge, queued_gauge })
    }

    #[cfg(test)]
    pub(crate) fn resize(&self, slots: usize) {
        self.resize_withholding(slots, 0);
    }

    /// Says how many turns the agent's workers can hold, and how many loans are of no use because
    /// the lender's worker takes no other turn.
    pub(crate) fn resize_withholding(&self, slots: usize, withheld: usize) {
        self.update(|state| {
            state.worker_slots = slots;
            state.withheld = withheld;
        });
    }

    /// Turns beyond a lowered limit keep their slots.
    pub(crate) fn configure(&self, limit: usize, has_workers: bool) {
        self.update(|state| {
            state.limit = limit;
            state.needs_no_workers = !has_workers;
        });
    }

    /// Whether no turn runs or waits.
    pub(crate) fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.held == 0 && state.lines.iter().all(|line| line.len == 0)
    }

    /// While paused, it gives no slots out. Returns whether that is a change.
    pub(crate) fn set_paused(&self, is_paused: bool) -> bool {
        self.update(|state| std::mem::replace(&mut state.is_paused, is_paused) != is_paused)
    }

    pub(crate) fn load(&self) -> Load {
        let state = self.state.lock();
        let lines = state.lines.iter().flat_map(|it| &it.by_caller);
        let turns = lines.filter(|(caller, _)| &***caller != NO_CALLER);
        let earliest = turns.filter_map(|(_, own)| Some(own.first_key_value()?.1.1)).min();
        Load {
            is_paused: state.is_paused,
            running: state.held,
            queued: state.queued_turns(),
            longest_wait: earliest.map(|it| it.elapsed()),
        }
    }

    pub(super) fn size(&self) -> usize {
        self.state.lock().usable(0)
    }

    /// How many more accepted turns could start now.
    pub(super) fn free(&self) -> usize {
        let state = self.state.lock();
        state.usable(state.lent).saturating_sub(state.held)
    }

    /// How many accepted turns wait for a slot, and the callers that have at least `many` of them.
    pub(super) fn backlog(&self, many: usize) -> (usize, Vec<Arc<str>>) {
        let line = &self.state.lock().lines[Source::Accepted as usize];
        let busy = line.by_caller.iter().filter(|(_, own)| own.len() >= many);
        (line.len, busy.map(|(caller, _)| caller.clone()).collect())
    }

    /// Takes a slot for accepted work, if one is free.
    pub(super) fn try_take(self: &Arc<Self>) -> Option<Slot> {
        let is_taken = self.update(|state| state.try_take(Source::Accepted));
        is_taken.then(|| Slot { capacity: self.clone(), waiting: None })
    }

    /// Takes a slot or a place in line for accepted work.
    pub(super) fn take(self: &Arc<Self>, caller: &Arc<str>) -> Slot {
        let waiting = self.update(|state| state.take_or_join(Source::Accepted, caller));
        Slot { capacity: self.clone(), waiting }
    }

    /// Takes a slot or a place in line for a turn that is yet to be found. It does not count as queued.
    pub(super) fn take_placeholder(self: &Arc<Self>) -> Slot {
        self.take(&NO_CALLER.into())
    }

    /// Takes a slot for a client's message, or one of `queue` places in line. A caller that has less
    /// than an equal share of a full queue still gets a place, so no caller can shut others out.
    pub(super) fn take_within(self: &Arc<Self>, caller: &Arc<str>, queue: usize) -> Option<Slot> {
        let waiting = self.update(|state| {
            let fits = state.has_room(Source::Client)
                || state.lines[Source::Client as usize].has_place(caller, queue);
            fits.then(|| state.take_or_join(Source::Client, caller))
        })?;
        Some(Slot { capacity: self.clone(), waiting })
    }

    pub(super) fn lend(self: &Arc<Self>) -> Loan {
        self.update(|state| state.lent += 1);
        Loan(self.clone())
    }

    /// Makes a change, and then gives any free slots to the turns that wait.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        while state.grant_next() {}
        self.running_gauge.set(state.held as f64);
        self.queued_gauge.set(state.queued_turns() as f64);
        result
    }
}

impl State {
    fn queued_turns(&self) -> usize {
        let placeholders = self.lines[Source::Accepted as usize].len_of(NO_CALLER);
        self.lines.iter().map(|line| line.len).sum::<usize>() - placeholders
    }

    fn usable(&self, borrowed: usize) -> usize {
        if self.is_paused {
            return 0;
        }
        let slots = if self.needs_no_workers { usize::MAX } else { self.worker_slots };
        let on_workers = slots.saturating_add(borrowed.saturating_sub(self.withheld));
        on_workers.min(self.limit.saturating_add(borrowed))
    }

    fn has_room(&self, source: Source) -> bool {
        let borrowable = if source == Source::Accepted { self.lent.min(self.held) } else { 0 };
        self.held < self.usable(borrowable)
    }

    fn try_take(&mut self, source: Source) -> bool {
        let has_room = self.has_room(source);
        self.held += usize::from(has_room);
        has_room
    }

    fn take_or_join(&mut self, source: Source, caller: &Arc<str>) -> Option<Box<Place>> {
        if self.try_take(source) {
            return None;
        }
        self.last_place += 1;
        let number = self.last_place;
        let (grant, granted) = oneshot::channel();
        self.lines[source as usize].push(caller, number, grant);
        Some(Box::new(Place { source, caller: caller.clone(), number, granted }))
    }

    /// Serves the two lines in turn. Returns false if no waiting turn can start.
    fn grant_next(&mut self) -> bool {
        let mut order = [Source::Client, Source::Accepted];
        order.rotate_left(self.clients_went_last.into());
        let can_start = |it: &Source| self.lines[*it as usize].len > 0 && self.has_room(*it);
        let Some(source) = order.into_iter().find(can_start) else { return false };
        self.held += 1;
        self.clients_went_last = source == Source::Client;
        // A turn that has stopped listening frees the slot when it is dropped.
        let _ = self.lines[source as usize].pop().map(|grant| grant.send(()));
        true
    }
}

impl Line {
    fn len_of(&self, caller: &str) -> usize {
        self.by_caller.get(caller).map_or(0, BTreeMap::len)
    }

    fn has_place(&self, caller: &str, limit: usize) -> bool {
        let own = self.len_of(caller);
        self.len < limit || own < limit / (self.callers.len() + usize::from(own == 0))
    }

    fn push(&mut self, caller: &Arc<str>, number: u64, grant: oneshot::Sender<()>) {
        let own = self.by_caller.entry(caller.clone()).or_default();
        if own.is_empty() {
            self.callers.push_back(caller.clone());
        }
        own.insert(number, (grant, Instant::now()));
        self.len += 1;
    }

    fn pop(&mut self) -> Option<oneshot::Sender<()>> {
        let caller = self.callers.front()?.clone();
        self.callers.rotate_left(1);
        let number = *self.by_caller.get(&caller)?.first_key_value()?.0;
        self.remove(&caller, number)
    }

    fn remove(&mut self, caller: &Arc<str>, number: u64) -> Option<oneshot::Sender<()>> {
        let own = self.by_caller.get_mut(caller)?;
        let (grant, _) = own.remove(&number)?;
        self.len -= 1;
        if own.is_empty() {
            self.by_caller.remove(caller);
            self.callers.iter().rposition(|it| it == caller).map(|at| self.callers.remove(at));
        }
        Some(grant)
    }
}

impl Slot {
    pub(super) fn is_taken(&self) -> bool {
        self.waiting.is_none()
    }

    /// Waits until the place in line has become a slot. It is safe to cancel.
    pub(super) async fn taken(&mut self) {
        if let Some(place) = &mut self.waiting {
            // The line keeps the sender until it grants the slot.
            let _ = (&mut place.granted).await;
            self.waiting = None;
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.capacity.update(|state| {
            let leave = |it: &Place| state.lines[it.source as usize].remove(&it.caller, it.number);
            if self.waiting.as_deref().and_then(leave).is_none() {
                state.held -= 1;
            }
        });
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.update(|state| state.lent -= 1);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn capacity(slots: usize) -> Arc<Capacity> {
        let capacity = Capacity::new("", 4);
        capacity.resize(slots);
        capacity
    }

    fn has_slot(slot: &mut Slot) -> bool {
        slot.taken().now_or_never().is_some()
    }

    #[test]
    fn slots_in_use_outlast_a_shrink_and_count_against_the_next_growth() {
        let capacity = capacity(9);
        let take_all = || Vec::from_iter(std::iter::from_fn(|| capacity.try_take()));
        let mut held = take_all();
        assert_eq!(held.len(), 4);
        capacity.resize(0);
        held.truncate(2);
        assert_eq!(take_all().len(), 0);
        capacity.resize(3);
        assert_eq!(take_all().len(), 1);
        drop(held);
        assert_eq!(take_all().len(), 3);
    }

    #[test]
    fn callers_take_turns_and_none_can_fill_the_queue_for_the_others() {
        let capacity = capacity(0);
        let join = |name: &'static str| Some((name, capacity.take_within(&name[..1].into(), 4)?));
        let names = ["a1", "a2", "a3", "a4", "a5", "b1", "b2", "b3", "c1"];
        let mut waiting = Vec::from_iter(names.into_iter().filter_map(join));
        waiting.retain(|(name, _)| *name != "a2");
        capacity.resize(1);
        let next = || {
            let at = waiting.iter_mut().position(|(_, slot)| has_slot(slot))?;
            Some(waiting.remove(at).0)
        };
        assert_eq!(Vec::from_iter(std::iter::from_fn(next)), ["a1", "b1", "c1", "a3", "b2", "a4"]);
        assert_eq!(capacity.free(), 1);
    }

    #[test]
    fn a_lent_slot_goes_to_accepted_work_and_not_to_a_client() {
        let capacity = capacity(1);
        let caller = "a".into();
        let parent = capacity.try_take();
        let mut client = capacity.take_within(&caller, 1).unwrap();
        let mut child = capacity.take(&caller);
        let loan = capacity.lend();
        assert_eq!((has_slot(&mut client), has_slot(&mut child)), (false, true));
        drop(child);
        assert!(!has_slot(&mut client));
        drop((loan, parent));
        assert!(has_slot(&mut client));
    }
}
