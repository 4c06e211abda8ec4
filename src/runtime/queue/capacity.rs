//! One agent's slots on this replica. Their number changes as the agent's workers come and go.

use std::sync::Arc;
use std::time::Duration;

use metrics::{Gauge, gauge};
use parking_lot::Mutex;
use tokio::sync::Notify;
use uuid::Uuid;

use super::places::Places;
use crate::runtime::QuotaPermit;
use crate::runtime::quota::CallerCounts;
use crate::store::{ACQUIRE_LIMIT, AgentDemand, COUNTED_TURNS};

/// A place this old is given back if the store's queue is empty. Its task must have been ended and
/// removed on another replica, which leaves no change for this one to see.
const STALE_PLACE: Duration = Duration::from_secs(2);

pub(crate) struct Capacity {
    agent: Arc<str>,
    state: Mutex<State>,
    look_for_work: Arc<Notify>,
    running_gauge: Gauge,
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
    /// How many of the held slots were taken on loan.
    borrowed: usize,
    /// How many of the held slots belong to turns that await a child, in all and for each caller.
    lent: usize,
    lenders: CallerCounts,
    places: Places,
    /// How many turns the store's queue had at the last look.
    queued_in_store: usize,
    /// The caller whose queued turn started last.
    last_caller: Arc<str>,
}

/// What an agent's slots are doing.
pub(crate) struct Load {
    pub(crate) is_paused: bool,
    pub(crate) running: usize,
}

/// The right to run one turn. Dropping it frees the slot.
pub(in crate::runtime) struct Slot {
    capacity: Arc<Capacity>,
    is_borrowed: bool,
}

/// A message's place under the queue's limit. Dropping it gives that up, unless it has been kept.
pub(in crate::runtime) struct Place(Option<(Arc<Capacity>, Uuid)>);

/// Lets other turns use a slot whose turn awaits a child, so that parents cannot starve their children.
///
/// Of the lending callers' own turns, only children may borrow it. Otherwise each of a caller's queued
/// parents would start in the slot that the one before it lends.
pub(in crate::runtime) struct Loan(Arc<Capacity>, Arc<str>);

impl Capacity {
    /// It has no slots until it is resized or configured.
    pub(crate) fn new(agent: Arc<str>, limit: usize, look_for_work: Arc<Notify>) -> Arc<Self> {
        let running_gauge = gauge!("a2ad_running_turns", "tenant" => agent.to_string());
        let state = Mutex::new(State { limit, ..State::default() });
        Arc::new(Self { agent, state, look_for_work, running_gauge })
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

    /// While paused, it gives no slots out. Returns whether that is a change.
    pub(crate) fn set_paused(&self, is_paused: bool) -> bool {
        self.update(|state| std::mem::replace(&mut state.is_paused, is_paused) != is_paused)
    }

    pub(crate) fn load(&self) -> Load {
        let state = self.state.lock();
        Load { is_paused: state.is_paused, running: state.held }
    }

    pub(super) fn size(&self) -> usize {
        self.state.lock().usable(0)
    }

    /// Takes a slot for a turn that has not been queued, if no queued turn needs it.
    pub(super) fn slot_for_new_turn(
        self: &Arc<Self>,
        caller: &str,
        is_child: bool,
    ) -> Option<Slot> {
        self.update(|state| {
            let may_borrow = is_child || state.lenders.of(caller) == 0;
            let is_free = state.free(may_borrow) > state.waiting();
            is_free.then(|| self.take_slot(state))
        })
    }

    /// Takes a slot for a turn that has been acquired, unless that has gone since it was asked for.
    pub(super) fn slot_for_acquired_turn(self: &Arc<Self>, caller: &Arc<str>) -> Option<Slot> {
        self.update(|state| {
            if state.free(true) == 0 {
                return None;
            }
            state.last_caller = caller.clone();
            Some(self.take_slot(state))
        })
    }

    fn take_slot(self: &Arc<Self>, state: &mut State) -> Slot {
        let is_borrowed = state.free(false) == 0;
        state.held += 1;
        state.borrowed += usize::from(is_borrowed);
        Slot { capacity: self.clone(), is_borrowed }
    }

    /// The queued turns that this replica could start now.
    pub(super) fn demand(&self) -> AgentDemand {
        let state = self.state.lock();
        let (slots, only_children_of) = match state.free(false) {
            0 => (state.free(true), state.lenders.callers().cloned().collect()),
            own => (own, Vec::new()),
        };
        AgentDemand {
            agent: self.agent.clone(),
            slots: slots.min(ACQUIRE_LIMIT as usize) as i64,
            last_caller: state.last_caller.clone(),
            only_children_of,
        }
    }

    /// Records how many turns the store's queue has. Returns whether there is a slot for one of them.
    pub(super) fn set_queued(&self, counted: i64) -> bool {
        let mut state = self.state.lock();
        state.queued_in_store = if counted < COUNTED_TURNS { counted as usize } else { usize::MAX };
        if counted == 0 {
            state.places.remove_older_than(STALE_PLACE);
        }
        counted > 0 && state.free(true) > 0
    }

    /// Counts a turn that is about to be queued again, and returns whether it will find a slot here.
    /// If it `holds_slot` now, it is about to free that.
    pub(in crate::runtime) fn expect_rerun(&self, holds_slot: bool) -> bool {
        let mut state = self.state.lock();
        let others = state.held.saturating_sub(holds_slot.into());
        let has_room = state.usable(state.lent).saturating_sub(others) > state.waiting();
        state.queued_in_store = state.queued_in_store.saturating_add(1);
        has_room
    }

    /// Takes one of `limit` places for a message that has found no slot.
    pub(super) fn join_queue(
        self: &Arc<Self>,
        task: Uuid,
        caller: &Arc<str>,
        quota: QuotaPermit,
        limit: usize,
    ) -> Option<Place> {
        let mut state = self.state.lock();
        // The turns that are about to take the free slots no longer need their places.
        let limit = limit.saturating_add(state.free(false));
        if !state.places.has_room(caller, limit) {
            return None;
        }
        let is_new = state.places.insert(task, caller, quota);
        Some(Place(is_new.then(|| (self.clone(), task))))
    }

    /// Takes one of `limit` places for a message that waits for its conversation, and so needs no slot yet.
    pub(super) fn join_line(
        self: &Arc<Self>,
        task: Uuid,
        caller: &Arc<str>,
        quota: QuotaPermit,
        limit: usize,
    ) -> Option<Place> {
        let places = &mut self.state.lock().places;
        if !places.has_room(caller, limit) {
            return None;
        }
        let is_new = places.insert(task, caller, quota);
        places.put_in_line(task);
        Some(Place(is_new.then(|| (self.clone(), task))))
    }

    /// Gives back the task's place, if it has one.
    pub(super) fn leave_queue(&self, task: Uuid) {
        self.with_places(|places| places.remove(task));
    }

    pub(super) fn with_places<T>(&self, visit: impl FnOnce(&mut Places) -> T) -> T {
        visit(&mut self.state.lock().places)
    }

    pub(in crate::runtime) fn lend(self: &Arc<Self>, caller: &Arc<str>) -> Loan {
        self.update(|state| {
            state.lent += 1;
            state.lenders.add(caller);
        });
        Loan(self.clone(), caller.clone())
    }

    /// Makes a change, and tells the dispatcher if that has made room for a queued turn.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let free_before = state.free(true);
        let result = change(&mut state);
        if state.waiting() > 0 && state.free(true) > free_before {
            self.look_for_work.notify_one();
        }
        self.running_gauge.set(state.held as f64);
        result
    }
}

impl State {
    /// How many turns are known to be queued. A place counts even before its turn is stored.
    fn waiting(&self) -> usize {
        self.queued_in_store.max(self.places.needing_slots())
    }

    fn usable(&self, loans: usize) -> usize {
        if self.is_paused {
            return 0;
        }
        let slots = if self.needs_no_workers { usize::MAX } else { self.worker_slots };
        let on_workers = slots.saturating_add(loans.saturating_sub(self.withheld));
        on_workers.min(self.limit.saturating_add(loans))
    }

    /// How many more turns could start, with the lent slots or without them.
    fn free(&self, may_borrow: bool) -> usize {
        let with_loans = self.usable(self.lent.min(self.held)).saturating_sub(self.held);
        let own = self.usable(0).saturating_sub(self.held - self.borrowed);
        if may_borrow { with_loans } else { with_loans.min(own) }
    }
}

impl Place {
    /// Keeps the place until its turn is seen to leave the queue.
    pub(super) fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some((capacity, task)) = self.0.take() {
            capacity.leave_queue(task);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.capacity.update(|state| {
            state.held -= 1;
            state.borrowed -= usize::from(self.is_borrowed);
        });
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.update(|state| {
            state.lent -= 1;
            state.lenders.remove(&self.1);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::Quota;

    fn capacity(slots: usize) -> Arc<Capacity> {
        let capacity = Capacity::new("".into(), 4, Arc::default());
        capacity.resize_withholding(slots, 0);
        capacity
    }

    fn join(capacity: &Arc<Capacity>, caller: &str, limit: usize) -> Option<Place> {
        let caller = caller.into();
        capacity.join_queue(Uuid::new_v4(), &caller, Quota::new("", None).force(&caller), limit)
    }

    #[test]
    fn slots_in_use_outlast_a_shrink_and_count_against_the_next_growth() {
        let capacity = capacity(9);
        let take = || capacity.slot_for_new_turn("a", false);
        let take_all = || Vec::from_iter(std::iter::from_fn(take));
        let mut held = take_all();
        assert_eq!(held.len(), 4);
        capacity.resize_withholding(0, 0);
        held.truncate(2);
        assert_eq!(take_all().len(), 0);
        capacity.resize_withholding(3, 0);
        assert_eq!(take_all().len(), 1);
        drop(held);
        assert_eq!(take_all().len(), 3);
    }

    #[test]
    fn no_caller_can_fill_the_queue_for_the_others() {
        let capacity = capacity(0);
        let callers = ["a", "a", "a", "a", "a", "b", "b", "b", "c"];
        let places = callers.map(|caller| join(&capacity, caller, 4));
        let accepted = places.each_ref().map(Option::is_some);
        assert_eq!(accepted, [true, true, true, true, false, true, true, false, true]);
        drop(places);
        assert_eq!(capacity.state.lock().waiting(), 0);
    }

    #[test]
    fn a_new_turn_leaves_free_slots_to_the_turns_that_are_queued() {
        let capacity = capacity(2);
        assert!(capacity.set_queued(1));
        let first = capacity.slot_for_new_turn("a", false);
        assert!(first.is_some() && capacity.slot_for_new_turn("a", false).is_none());
        assert!(capacity.slot_for_acquired_turn(&"b".into()).is_some());
        assert_eq!(&*capacity.demand().last_caller, "b");
    }

    #[test]
    fn a_slot_that_was_never_lent_is_free_for_any_turn_while_a_child_borrows_another() {
        let capacity = capacity(2);
        let child = || capacity.slot_for_new_turn("a", true).unwrap();
        let _parent = capacity.slot_for_new_turn("a", false).unwrap();
        let _loan = capacity.lend(&"a".into());
        let in_own_slot = child();
        let _in_lent_slot = child();
        drop(in_own_slot);
        let demand = capacity.demand();
        assert_eq!((demand.slots, demand.only_children_of), (1, Vec::new()));
    }

    #[test]
    fn a_lent_slot_goes_to_a_child_or_to_another_caller() {
        let capacity = capacity(1);
        let _parent = capacity.slot_for_new_turn("a", false).unwrap();
        let loan = capacity.lend(&"a".into());
        let gets_slot = |caller, is_child| capacity.slot_for_new_turn(caller, is_child).is_some();
        assert!(!gets_slot("a", false) && gets_slot("a", true) && gets_slot("b", false));
        let demand = capacity.demand();
        assert_eq!((demand.slots, demand.only_children_of), (1, vec!["a".into()]));
        drop(loan);
        assert!(!gets_slot("a", true) && !gets_slot("b", false));
    }
}
