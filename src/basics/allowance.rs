//! Memory for what a turn takes in, whose size is known only as it arrives.
//!
//! Turns that each hold a part of their need could wait for each other for ever. So when a caller's share
//! is used up, one turn in the server at a time may overdraw the budget, and the others wait for that one.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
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
struct Account {
    bytes: usize,
    /// This is less than `bytes` only during an overdraft.
    reserved: Reservation,
    overdraft: Option<OwnedSemaphorePermit>,
}

impl Allowance {
    /// The first allowance of a turn, which grows within an empty reservation.
    pub(crate) fn new(reserved: Reservation) -> Self {
        let account = Account { bytes: 0, reserved, overdraft: None };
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
        let total = (account.bytes - self.bytes.load(Ordering::Relaxed)).saturating_add(bytes);
        match account.reserved.try_resize(total) {
            Ok(()) => account.overdraft = None,
            Err(refusal) if refusal.kind != Kind::TooMany => return Err(refusal),
            Err(_) if account.overdraft.is_some() => {}
            Err(refusal) => account.overdraft = Some(account.reserved.overdraft().ok_or(refusal)?),
        }
        account.bytes = total;
        self.bytes.store(bytes, Ordering::Relaxed);
        Ok(())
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
}
