//! Memory for what a turn takes in, whose size is known only as it arrives.
//!
//! Turns that each hold a part of their need could wait for each other for ever. So when a caller's share
//! is used up, one turn in the server at a time may overdraw the budget, and the others wait for that one.
//! Since it may be idle, each of the others settles its overdraft for it as soon as that fits.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::backoff::Backoff;
use super::budget::Reservation;
use crate::error::{BoxError, Kind, Result};

const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// Some of the server's memory budget, held for a turn's caller until this is dropped.
///
/// An agent that reads something of unknown size, such as another server's answer, makes room for it
/// first. Many turns at once then slow down instead of using the machine's memory up.
///
/// ```
/// # use a2ad::{AgentResult, Turn};
/// # async fn next_chunk() -> Option<Vec<u8>> { None }
/// async fn fetch(turn: Turn) -> AgentResult {
///     let allowance = turn.allowance();
///     let mut page = Vec::new();
///     while let Some(chunk) = next_chunk().await {
///         allowance.resize(page.len() + chunk.len()).await?;
///         page.extend(chunk);
///     }
///     Ok(turn.reply(format!("The page has {} bytes.", page.len())))
/// }
/// ```
pub struct Allowance {
    account: Arc<Mutex<Account>>,
    /// This changes only under the account's lock.
    bytes: AtomicUsize,
}

/// All the allowances of one turn, which therefore never wait for each other.
pub(super) struct Account {
    bytes: usize,
    /// This is less than `bytes` only during an overdraft.
    reserved: Reservation,
}

impl Account {
    /// Reserves what is overdrawn, and returns false if there is no room for that yet.
    fn settle(&mut self) -> bool {
        self.reserved.try_resize(self.bytes).is_ok()
    }

    /// The account's size if one of its allowances had this size.
    fn total_with(&self, allowance: &Allowance, bytes: usize) -> usize {
        (self.bytes - allowance.bytes.load(Ordering::Relaxed)).saturating_add(bytes)
    }
}

impl Allowance {
    /// The first allowance of a turn, which grows within an empty reservation.
    pub(crate) fn new(reserved: Reservation) -> Self {
        let account = Account { bytes: 0, reserved };
        Self { account: Arc::new(account.into()), bytes: 0.into() }
    }

    /// An empty allowance for the same turn.
    pub(crate) fn another(&self) -> Self {
        Self { account: self.account.clone(), bytes: 0.into() }
    }

    /// Sets how many bytes are held, and waits if there is no room for more yet. It is safe to cancel.
    ///
    /// This fails at once if the turn's allowances would pass one caller's share, which is three quarters
    /// of the [budget](crate::Builder::memory_budget). It also fails after five minutes without room.
    pub async fn resize(&self, bytes: usize) -> Result<(), BoxError> {
        Ok(self.wait_for(bytes).await?)
    }

    /// As [`resize`](Self::resize), with the server's own type of error.
    pub(crate) async fn wait_for(&self, bytes: usize) -> Result<()> {
        let mut waiting = None;
        loop {
            let refusal = match self.try_resize(bytes) {
                Err(refusal) if refusal.kind == Kind::TooMany => refusal,
                other => return other,
            };
            let (since, backoff) =
                waiting.get_or_insert_with(|| (Instant::now(), Backoff::short()));
            if since.elapsed() > LONGEST_WAIT {
                return Err(refusal);
            }
            backoff.wait().await;
        }
    }

    /// Changes the size if there is room now, or if this turn may overdraw.
    pub(crate) fn try_resize(&self, bytes: usize) -> Result<()> {
        let account = &mut *self.account.lock();
        let total = account.total_with(self, bytes);
        let budget = account.reserved.budget();
        let mut overdrawn = budget.overdrawn.lock();
        // An account that is locked is this one or is about to resize, and so settles by itself.
        let settle =
            |other: Arc<Mutex<Account>>| other.try_lock().is_some_and(|mut it| it.settle());
        if overdrawn.upgrade().is_none_or(settle) {
            *overdrawn = Weak::new();
        }
        let is_overdrawn = overdrawn.as_ptr() == Arc::as_ptr(&self.account);
        let may_overdraw = is_overdrawn || overdrawn.strong_count() == 0;
        match account.reserved.try_resize(total) {
            Ok(()) if is_overdrawn => *overdrawn = Weak::new(),
            Ok(()) => {}
            Err(refusal) if refusal.kind == Kind::TooMany && may_overdraw => {
                *overdrawn = Arc::downgrade(&self.account);
            }
            Err(refusal) => return Err(refusal),
        }
        account.bytes = total;
        self.bytes.store(bytes, Ordering::Relaxed);
        Ok(())
    }

    /// Changes the size for memory that the turn can do without. It never overdraws, and returns false
    /// unless the caller then still has room for new work.
    pub(crate) fn resize_if_spare(&self, bytes: usize) -> bool {
        let account = &mut *self.account.lock();
        let total = account.total_with(self, bytes);
        let fits = account.reserved.resize_if_spare(total);
        if fits {
            account.bytes = total;
            self.bytes.store(bytes, Ordering::Relaxed);
        }
        fits
    }

    pub(crate) fn release(&self) {
        // Shrinking is never refused.
        let _ = self.try_resize(0);
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.release();
    }
}

impl fmt::Debug for Allowance {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Allowance").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;
    use crate::basics::budget::Budget;

    const MIB: usize = 1 << 20;

    #[tokio::test(start_paused = true)]
    async fn turns_that_fill_a_share_with_parts_of_their_need_all_finish() {
        let budget = Budget::new(64 * MIB);
        let held = AtomicUsize::new(0);
        let grow = async |_| {
            let first = Allowance::new(budget.open(&"a".into()));
            let second = first.another();
            for allowance in [&first, &second] {
                for size in 1..=20 {
                    allowance.wait_for(size * MIB).await.unwrap();
                    assert!(held.fetch_add(1, Ordering::Relaxed) < 48 + 40);
                    budget.open(&"b".into()).try_resize(8 * MIB).unwrap();
                    tokio::task::yield_now().await;
                }
            }
            held.fetch_sub(40, Ordering::Relaxed);
        };
        join_all((0..16).map(grow)).await;
        assert_eq!(budget.used(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_turn_gets_no_more_than_a_share_and_does_not_wait_for_ever() {
        let budget = Budget::new(64 * MIB);
        let [a, b, c] = [(); 3].map(|()| Allowance::new(budget.open(&"a".into())));
        a.wait_for(40 * MIB).await.unwrap();
        assert_eq!(a.another().wait_for(9 * MIB).await.unwrap_err().kind, Kind::TooLarge);
        b.wait_for(40 * MIB).await.unwrap();
        assert_eq!(c.wait_for(40 * MIB).await.unwrap_err().kind, Kind::TooMany);
        b.release();
        c.try_resize(40 * MIB).unwrap();
    }

    #[test]
    fn an_idle_turn_does_not_keep_the_overdraft_once_there_is_room() {
        let budget = Budget::new(64 * MIB);
        let [full, idle, a, b] = [(); 4].map(|()| Allowance::new(budget.open(&"a".into())));
        full.try_resize(48 * MIB).unwrap();
        idle.try_resize(8 * MIB).unwrap();
        drop(full);
        a.try_resize(20 * MIB).unwrap();
        b.try_resize(20 * MIB).unwrap();
        assert_eq!(budget.used(), 48 * MIB);
        a.try_resize(30 * MIB).unwrap();
        assert_eq!(b.try_resize(30 * MIB).unwrap_err().kind, Kind::TooMany);
    }

    #[test]
    fn spare_room_leaves_some_for_new_work() {
        let budget = Budget::new(64 * MIB);
        let [spare, new] = [(); 2].map(|()| Allowance::new(budget.open(&"a".into())));
        assert!(spare.resize_if_spare(32 * MIB));
        assert!(!spare.resize_if_spare(33 * MIB));
        new.try_resize(16 * MIB).unwrap();
        assert_eq!(budget.used(), 48 * MIB);
    }
}
