//! The memory budget. Whatever holds memory on a caller's behalf first reserves it here.
//!
//! A caller may hold only a multiple of what is left free, so the budget never runs out: one caller
//! can take three quarters, the next three quarters of the rest, and so on. Work that was already
//! accepted, and small reservations, have a higher multiple and so find room when others do not.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytesize::ByteSize;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::basics::allowance::Account;
use crate::basics::backoff::Backoff;
use crate::error::{Kind, Result};

/// A reservation of up to this many bytes is small.
pub(crate) const SMALL: usize = 256 << 10;

const SPARE_MULTIPLE: usize = 1;
const NEW_WORK_MULTIPLE: usize = 3;
const ACCEPTED_WORK_MULTIPLE: usize = 7;
const SMALL_MULTIPLE: usize = 15;

const BRIEF_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Budget {
    limit: usize,
    /// The sum of `by_caller`. It changes only under that lock.
    used: AtomicUsize,
    by_caller: Mutex<HashMap<Arc<str>, usize>>,
    /// The one turn whose [allowances](super::allowance) may be larger than what is reserved for them.
    pub(super) overdrawn: Mutex<Weak<Mutex<Account>>>,
}

/// How long to wait for room.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MemoryWait {
    /// The call can still be refused.
    Brief,
    /// The work was accepted, so a refusal would lose it or invite a repeat. Whoever waits like this
    /// must not hold a large reservation meanwhile, or two might wait for each other.
    Unlimited,
}

/// Some of the budget, held for one caller until this is dropped.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    caller: Arc<str>,
    bytes: usize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: AtomicUsize::new(0),
            by_caller: Mutex::default(),
            overdrawn: Mutex::default(),
        })
    }

    /// An empty reservation.
    pub(crate) fn open(self: &Arc<Self>, caller: &Arc<str>) -> Reservation {
        Reservation { budget: self.clone(), caller: caller.clone(), bytes: 0 }
    }

    /// The most that one reservation can have.
    pub(crate) fn largest_share(&self) -> usize {
        self.limit / (NEW_WORK_MULTIPLE + 1) * NEW_WORK_MULTIPLE
    }

    /// The most to reserve for data in passing, so that its caller still has room for other work.
    pub(crate) fn largest_buffer(&self) -> usize {
        self.largest_share() / 2
    }

    /// The most to reserve for an estimate, so that it can be granted while a little else is held.
    pub(crate) fn largest_estimate(&self) -> usize {
        self.largest_share() / 5 * 4
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// Whether enough is in use that readers which have stalled should give their share back.
    pub(crate) fn is_under_pressure(&self) -> bool {
        self.used() > self.limit / 8
    }
}

impl Reservation {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// An empty reservation for the same caller.
    pub(crate) fn another(&self) -> Self {
        self.budget.open(&self.caller)
    }

    /// Moves some of this reservation into a new one.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        let mut part = self.another();
        part.bytes = bytes.min(self.bytes);
        self.bytes -= part.bytes;
        part
    }

    /// Takes over another reservation of the same caller.
    pub(crate) fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    /// Changes the size whether or not there is room, for memory that is in use already.
    pub(crate) fn force(&mut self, bytes: usize) {
        self.change(bytes, None);
    }

    /// Changes the size if there is room now.
    pub(crate) fn try_resize(&mut self, bytes: usize) -> Result<()> {
        self.try_with(bytes, NEW_WORK_MULTIPLE)
    }

    /// Changes the size only if the caller then still has room for new work.
    pub(super) fn resize_if_spare(&mut self, bytes: usize) -> bool {
        self.change(bytes, Some(SPARE_MULTIPLE))
    }

    /// Changes the size once there is room.
    pub(crate) async fn resize(&mut self, bytes: usize, memory_wait: MemoryWait) -> Result<()> {
        let is_brief = memory_wait == MemoryWait::Brief;
        let multiple = if is_brief { NEW_WORK_MULTIPLE } else { ACCEPTED_WORK_MULTIPLE };
        let mut waiting = None;
        loop {
            let refusal = match self.try_with(bytes, multiple) {
                Err(refusal) if refusal.kind == Kind::TooMany => refusal,
                other => return other,
            };
            let (since, backoff) =
                &mut **waiting.get_or_insert_with(|| Box::new((Instant::now(), Backoff::short())));
            if is_brief && since.elapsed() > BRIEF_WAIT {
                return Err(refusal);
            }
            Box::pin(backoff.wait()).await;
        }
    }

    /// Whether the caller could not even have a small reservation now.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.budget.is_under_pressure() && self.another().try_resize(1).is_err()
    }

    pub(super) fn budget(&self) -> Arc<Budget> {
        self.budget.clone()
    }

    fn try_with(&mut self, bytes: usize, multiple: usize) -> Result<()> {
        let limit = ByteSize(self.budget.limit as u64);
        if bytes > self.budget.largest_share() {
            let need = ByteSize(bytes as u64);
            return Err(Kind::TooLarge.because(format!(
                "this would take {need} of memory, which is over one caller's share of the memory budget of {limit}"
            )));
        }
        match self.change(bytes, Some(if bytes <= SMALL { SMALL_MULTIPLE } else { multiple })) {
            true => Ok(()),
            false => Err(Kind::TooMany.because(format!(
                "the caller's share of the memory budget of {limit} is in use; try again"
            ))),
        }
    }

    /// Returns false, and changes nothing, if growing would leave the caller with more than `multiple`
    /// times what is free.
    fn change(&mut self, bytes: usize, multiple: Option<usize>) -> bool {
        if bytes == self.bytes {
            return true;
        }
        let Budget { limit, used, by_caller, .. } = &*self.budget;
        let mut by_caller = by_caller.lock();
        let known = by_caller.get_mut(&self.caller);
        let own = (known.as_deref().unwrap_or(&0) - self.bytes).saturating_add(bytes);
        let all = (used.load(Ordering::Relaxed) - self.bytes).saturating_add(bytes);
        let fits = |multiple: usize| own <= limit.saturating_sub(all).saturating_mul(multiple);
        if bytes > self.bytes && !multiple.is_none_or(fits) {
            return false;
        }
        match known {
            Some(known) if own > 0 => *known = own,
            Some(_) => drop(by_caller.remove(&self.caller)),
            None => drop(by_caller.insert(self.caller.clone(), own)),
        }
        used.store(all, Ordering::Relaxed);
        self.bytes = bytes;
        true
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.force(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// Reserves pieces of this size until one is refused.
    fn fill(budget: &Arc<Budget>, caller: &str, piece: usize) -> Vec<Reservation> {
        let take = || {
            let mut reserved = budget.open(&caller.into());
            reserved.try_resize(piece).ok().map(|()| reserved)
        };
        std::iter::from_fn(take).collect()
    }

    #[test]
    fn each_caller_leaves_room_for_the_next_and_for_small_calls() {
        let budget = Budget::new(64 * MIB);
        let held = ["a", "b", "c"].map(|caller| fill(&budget, caller, MIB));
        assert_eq!(held.each_ref().map(Vec::len), [48, 12, 3]);
        assert!(!fill(&budget, "d", SMALL).is_empty());
        drop(held);
        assert!(budget.used() == 0 && budget.by_caller.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn new_work_is_refused_after_a_moment_where_accepted_work_finds_room() {
        let budget = Budget::new(64 * MIB);
        let held = fill(&budget, "a", MIB);
        let mut more = held[0].another();
        assert_eq!(more.resize(MIB, MemoryWait::Brief).await.unwrap_err().kind, Kind::TooMany);
        more.resize(8 * MIB, MemoryWait::Unlimited).await.unwrap();
        let never = more.resize(49 * MIB, MemoryWait::Unlimited).await;
        assert_eq!(never.unwrap_err().kind, Kind::TooLarge);
    }
}
