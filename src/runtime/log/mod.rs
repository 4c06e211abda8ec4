//! The log as the rest of the server uses it: pens append, followers read along, and one writer
//! commits for all of them.

mod feed;
mod follower;
mod pen;
mod queue;
mod read;
mod writer;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

pub(crate) use follower::Follower;
pub(crate) use pen::{Draft, Pen, Refused, Ticket};
pub(crate) use read::parse_task_id;

use crate::error::{Error, Result};
use crate::store::{Changed, Head, HookKey, Store};

/// The parts of the store that can fail apart from each other.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Health {
    /// A shared database answers the poll.
    pub(crate) reachable: bool,
    /// Commits succeed.
    pub(crate) writable: bool,
}

impl Health {
    pub(crate) fn is_up(&self) -> bool {
        self.reachable && self.writable
    }
}

pub(crate) struct Log {
    pub(crate) store: Box<dyn Store>,
    pub(crate) health: watch::Sender<Health>,
    /// Stops every turn on this replica.
    pub(crate) halt: CancellationToken,
    /// Webhooks that this replica has come to own. The store bounds their number.
    pub(crate) hooks_due: mpsc::UnboundedSender<HookKey>,
    task_size_limit: usize,
    feeds: feed::Feeds,
    /// The one pen that may write each task from here, from its first edit until its last commit.
    pens: Mutex<HashMap<Uuid, Arc<Pen>>>,
    queue: queue::Queue,
    last_stamp: AtomicI64,
    in_doubt: AtomicBool,
}

impl Log {
    pub(crate) fn new(
        store: Box<dyn Store>,
        task_size_limit: usize,
        hooks_due: mpsc::UnboundedSender<HookKey>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store,
            health: watch::Sender::new(Health { reachable: true, writable: true }),
            halt: CancellationToken::new(),
            hooks_due,
            task_size_limit,
            feeds: feed::Feeds::default(),
            pens: Mutex::default(),
            queue: queue::Queue::default(),
            last_stamp: AtomicI64::new(0),
            in_doubt: AtomicBool::new(false),
        })
    }

    /// The time in microseconds, never the same twice, so that it orders this replica's statuses.
    pub(crate) fn now(&self) -> i64 {
        let clock =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64;
        let next = |last: i64| clock.max(last + 1);
        let update = self
            .last_stamp
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |last| Some(next(last)));
        next(update.unwrap_or_else(|last| last))
    }

    /// Records that the store may name this replica as the owner of work that nothing here does.
    pub(crate) fn doubt(&self) {
        self.in_doubt.store(true, Ordering::Relaxed);
    }

    pub(crate) fn take_doubt(&self) -> bool {
        self.in_doubt.swap(false, Ordering::Relaxed)
    }

    /// Changes the health, and says whether that made a difference.
    pub(crate) fn set_health(&self, change: impl FnOnce(&mut Health)) -> bool {
        self.health.send_if_modified(|health| {
            let before = *health;
            change(health);
            *health != before
        })
    }

    pub(crate) fn check_reachable(&self) -> Result<()> {
        if self.health.borrow().reachable { Ok(()) } else { Err(Error::store_down()) }
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.health.borrow().is_up() { Ok(()) } else { Err(Error::store_down()) }
    }

    /// Waits for `work` unless the store fails first. The writer itself keeps trying.
    pub(crate) async fn unless_down<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let outage =
            async { self.health.subscribe().wait_for(|health| !health.is_up()).await.is_ok() };
        tokio::select! {
            biased;
            done = work => Ok(done),
            _ = outage => Err(Error::store_down()),
        }
    }

    pub(crate) fn open_pen(&self, task: Uuid) -> Option<Arc<Pen>> {
        self.pens.lock().get(&task).cloned()
    }

    /// The task's pen, or a new one that continues from `head` and loses if that is stale.
    pub(crate) fn pen_for(self: &Arc<Self>, head: Head) -> Arc<Pen> {
        self.open_pen(head.id).unwrap_or_else(|| Pen::continuing(self, head))
    }

    /// Every task that is being written or followed here.
    pub(crate) fn live_tasks(&self) -> Vec<Uuid> {
        let mut tasks = self.feeds.tasks();
        tasks.extend(self.pens.lock().keys());
        tasks
    }

    /// Passes on a write that another replica may have made. It is only a hint: the fence decides.
    pub(crate) async fn hear(&self, change: Changed) {
        if let Some(pen) = self.open_pen(change.task) {
            if change.owner == Some(self.store.replica()) {
                return;
            }
            pen.probe();
        }
        // One read here spares each follower its own.
        if let Some(seen) =
            self.feeds.seen(change.task).filter(|seen| (1..change.seq).contains(seen))
        {
            for run in self.runs(change.task, seen, change.seq).await.unwrap_or_default() {
                self.feeds.publish(change.task, run);
            }
        }
        self.nudge(change.task, change.seq);
    }

    /// Wakes a task's followers, and tells them that its log has at least `seq` events.
    pub(crate) fn nudge(&self, task: Uuid, seq: i64) {
        self.feeds.nudge(task, seq);
    }

    /// Fails every follower and pen that is left, and leaves the writer nothing more to commit.
    pub(crate) fn close(&self) {
        self.feeds.close();
        let pens: Vec<_> = self.pens.lock().values().cloned().collect();
        pens.iter().chain(&self.queue.close()).for_each(|pen| pen.lose());
    }
}
