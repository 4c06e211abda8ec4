//! What all the task writers of a replica share. The commit loop is in `commit.rs`.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::queue::Queue;
use super::{Followers, TaskWriter};
use crate::error::{Kind, Result};
use crate::runtime::{Quota, QuotaPermit};
use crate::store::{Cursor, Head, Store, StoreHealth, WebhookKey};
use crate::task::StopReason;

/// A webhook that this replica now owns. A new one already counts against its caller's quota.
pub(crate) type DueWebhook = (WebhookKey, Option<QuotaPermit>);

pub(crate) struct LogWriter {
    pub(crate) store: Arc<dyn Store>,
    /// Canceling this stops every turn on this replica.
    pub(crate) halt: CancellationToken,
    pub(crate) task_size_limit: usize,
    pub(crate) webhook_quota: Arc<Quota>,
    /// Changes whenever another replica is seen to write a task that it owns.
    pub(crate) others_wrote: watch::Sender<()>,
    /// Gets a permit whenever a commit here has parked a task.
    pub(crate) parked: Notify,
    /// Gets a permit whenever a commit here may have ended a child or a parent, or made a child ask.
    pub(crate) settled: Notify,
    pub(crate) followers: Arc<Followers>,
    pub(super) queue: Queue,
    /// The store bounds how many webhooks there can be.
    due_webhooks: mpsc::UnboundedSender<DueWebhook>,
    /// The one writer that each task may have here, from its first write until its last commit.
    active: Mutex<HashMap<Uuid, Arc<TaskWriter>>>,
    last_stamp: AtomicI64,
    needs_rescan: AtomicBool,
}

/// The system's time in microseconds.
pub(crate) fn clock() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

/// Stamps keep rising while the clock catches up with a small step back. After a step of more than
/// a minute they follow the clock, which was probably wrong before.
fn next_stamp(last: i64, clock: i64) -> i64 {
    if (0..60_000_000).contains(&(last - clock)) { last + 1 } else { clock }
}

impl LogWriter {
    pub(crate) fn new(
        followers: Arc<Followers>,
        task_size_limit: usize,
        webhook_quota: Arc<Quota>,
        due_webhooks: mpsc::UnboundedSender<DueWebhook>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: followers.reader.store.clone(),
            halt: CancellationToken::new(),
            task_size_limit,
            webhook_quota,
            others_wrote: watch::Sender::new(()),
            parked: Notify::new(),
            settled: Notify::new(),
            followers,
            queue: Queue::default(),
            due_webhooks,
            active: Mutex::default(),
            last_stamp: AtomicI64::new(0),
            needs_rescan: AtomicBool::new(false),
        })
    }

    pub(crate) fn health(&self) -> &StoreHealth {
        &self.followers.reader.health
    }

    /// Refuses a new message while the store is down, or too much is waiting for it.
    pub(crate) fn check_room(&self, is_small: bool) -> Result<()> {
        self.health().check_writable()?;
        let full = "the limit of 128 MiB waiting to be stored is reached; try again";
        if self.queue.is_full() && !is_small { Err(Kind::TooMany.because(full)) } else { Ok(()) }
    }

    /// The time in microseconds, never the same twice, so that it orders this replica's statuses.
    pub(crate) fn now(&self) -> i64 {
        let clock = clock();
        let next = |last| Some(next_stamp(last, clock));
        let (Ok(last) | Err(last)) =
            self.last_stamp.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
        next_stamp(last, clock)
    }

    pub(crate) fn active(&self, task: Uuid) -> Option<Arc<TaskWriter>> {
        self.active.lock().get(&task).cloned()
    }

    pub(crate) fn active_tasks(&self) -> Vec<Uuid> {
        self.active.lock().keys().copied().collect()
    }

    /// The task's active writer, or else a new one whose writes lose if `head` is stale.
    pub(crate) fn writer_for(self: &Arc<Self>, head: Head) -> Arc<TaskWriter> {
        self.active(head.id).unwrap_or_else(|| TaskWriter::continuing(self, head))
    }

    /// Makes `writer` its task's active one. Returns false if the task has another.
    pub(crate) fn register(&self, writer: &Arc<TaskWriter>) -> bool {
        Arc::ptr_eq(self.active.lock().entry(writer.id).or_insert_with(|| writer.clone()), writer)
    }

    pub(super) fn unregister(&self, writer: &TaskWriter) {
        if let Entry::Occupied(known) = self.active.lock().entry(writer.id)
            && std::ptr::eq(&**known.get(), writer)
        {
            known.remove();
        }
    }

    /// Makes the rescuer look for work that the store says this replica owns, but nothing here runs.
    pub(crate) fn request_rescan(&self) {
        self.needs_rescan.store(true, Ordering::Relaxed);
    }

    pub(crate) fn take_rescan_request(&self) -> bool {
        self.needs_rescan.swap(false, Ordering::Relaxed)
    }

    /// Starts a stored webhook's deliveries.
    pub(crate) fn start_webhook(&self, key: WebhookKey, permit: Option<QuotaPermit>) {
        // Nobody listens during shutdown, and then the next owner delivers it.
        let _ = self.due_webhooks.send((key, permit));
    }

    /// Stores a webhook's progress with the next commit.
    pub(crate) fn save_cursor(&self, cursor: Cursor) {
        self.queue.push_cursor(cursor);
    }

    /// Fails every follower and writer that is left, so that nothing more is committed.
    pub(crate) fn close(&self) {
        self.followers.close();
        let active: Vec<_> = self.active.lock().values().cloned().collect();
        active.iter().chain(&self.queue.close()).for_each(|it| it.abort(StopReason::Draining));
    }
}

#[cfg(test)]
mod tests {
    use super::next_stamp;

    #[test]
    fn stamps_rise_through_a_small_step_back_and_follow_a_large_one() {
        let now = 1_800_000_000_000_000;
        let year = 365 * 86_400_000_000;
        assert_eq!(next_stamp(now - 5, now), now);
        assert_eq!(next_stamp(now, now), now + 1);
        assert_eq!(next_stamp(now + 1_000_000, now), now + 1_000_001);
        assert_eq!(next_stamp(now + year, now), now);
    }
}
