//! What a replica does because others share its database: it keeps its lease and hears their writes.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{Followers, LogWriter};
use crate::error::Error;
use crate::store::{SharedStore, Store, StoreResult};

const POLL_INTERVAL: Duration = Duration::from_millis(30);

/// How often the tasks that are followed or run here are checked for having been removed.
const REMOVAL_INTERVAL: Duration = Duration::from_secs(1);

/// Failed renewals are logged no more often than this.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// The longest that a renewal may be overdue before the database's other hosts are tried.
const FAILOVER_DELAY: Duration = Duration::from_secs(1);

/// How long a newly chosen host has to renew the lease, before the others are tried again.
const FAILOVER_INTERVAL: Duration = Duration::from_secs(3);

pub(crate) struct LeaseRenewer {
    store: Arc<dyn Store>,
    pub(super) lease: Duration,
    /// After an outage every lease looks expired, so nothing is taken over until this time.
    pub(super) grace_period_end: Mutex<Instant>,
}

impl LeaseRenewer {
    pub(crate) fn new(store: Arc<dyn Store>, lease: Duration) -> Arc<Self> {
        Arc::new(Self { store, lease, grace_period_end: Mutex::new(Instant::now()) })
    }

    pub(super) fn interval(&self) -> Duration {
        Duration::from_millis(250).min(self.lease / 8)
    }

    /// This must succeed once before the replica writes, or others would take its tasks at once.
    pub(crate) async fn renew(&self) -> StoreResult<()> {
        let Some(shared) = self.store.shared() else { return Ok(()) };
        // An outage shorter than the lease must not outlast it, wherever in an interval it begins.
        shared.renew(self.lease + self.interval() * 2).await
    }

    pub(crate) async fn run(self: Arc<Self>) {
        let Some(shared) = self.store.shared() else { return };
        let mut last_renewal = Instant::now();
        let mut last_warning = None;
        loop {
            sleep(self.interval()).await;
            // Only a working primary can renew a lease, so an overdue renewal starts the search for one.
            let fail_over = async {
                sleep(FAILOVER_DELAY.min(self.lease / 4)).await;
                loop {
                    shared.fail_over().await;
                    sleep(FAILOVER_INTERVAL).await;
                }
            };
            tokio::select! {
                biased;
                () = self.renew_with_retries(&mut last_warning) => {}
                () = fail_over => {}
            }
            if last_renewal.elapsed() > self.lease / 2 {
                self.start_grace_period();
            }
            last_renewal = Instant::now();
        }
    }

    async fn renew_with_retries(&self, last_warning: &mut Option<Instant>) {
        while let Err(cause) = self.renew().await {
            if last_warning.is_none_or(|time| time.elapsed() > WARNING_INTERVAL) {
                *last_warning = Some(Instant::now());
                tracing::warn!(%cause, "cannot renew the lease; others take this replica's work if it runs out");
            }
            self.start_grace_period();
            sleep(self.interval()).await;
        }
    }

    fn start_grace_period(&self) {
        *self.grace_period_end.lock() = Instant::now() + self.lease / 2;
    }
}

/// Polls for the tasks that other replicas changed. The poll is also the database's health check.
pub(crate) struct ChangePoller {
    pub(crate) writer: Arc<LogWriter>,
    pub(crate) followers: Arc<Followers>,
    pub(crate) lease: Arc<LeaseRenewer>,
}

impl ChangePoller {
    pub(crate) async fn run(self: Arc<Self>) {
        let Some(shared) = self.writer.store.shared() else { return };
        // After a failure or a restart of this loop, changes may have been missed.
        let mut failed = false;
        let mut ask_by_task = true;
        let mut last_removal_check = Instant::now();
        let mut only_followed = HashSet::new();
        loop {
            sleep(POLL_INTERVAL).await;
            let live = || [self.followers.tasks(), self.writer.active_tasks()].concat();
            let changes = shared.changes(&ask_by_task.then(live).unwrap_or_default()).await;
            ask_by_task = changes.is_err();
            match changes {
                Ok(mut changes) => {
                    if self.writer.health().set_reachable(true) {
                        tracing::info!("the database answers again");
                    }
                    let me = self.writer.store.replica();
                    if changes.iter().any(|it| it.owner.is_some_and(|owner| owner != me)) {
                        self.writer.others_wrote.send_replace(());
                    }
                    changes
                        .retain(|it| it.owner != Some(me) || self.writer.active(it.task).is_none());
                    // A change is only a hint. A writer here learns from its next commit if it has lost its task.
                    let writers = changes.iter().filter_map(|it| self.writer.active(it.task));
                    writers.for_each(|writer| writer.verify_ownership());
                    self.followers.publish_stored(shared, &changes).await;
                    if last_removal_check.elapsed() >= REMOVAL_INTERVAL {
                        self.notice_removals(shared, &mut only_followed).await;
                        last_removal_check = Instant::now();
                    }
                }
                Err(cause) => {
                    self.lease.start_grace_period();
                    // One failure is often just a connection that has gone stale.
                    if failed && self.writer.health().set_reachable(false) {
                        tracing::error!(%cause, "the database does not answer");
                    }
                }
            }
            failed = ask_by_task;
        }
    }

    /// A task that is ended and removed between two polls leaves no change behind. Its followers
    /// would wait for ever, and its turn would run on.
    ///
    /// `only_followed` holds the tasks that had followers and no writer here at the last check. A new
    /// task is such a one for a moment before it is stored, so a task has to be one twice in a row.
    async fn notice_removals(&self, shared: &dyn SharedStore, only_followed: &mut HashSet<Uuid>) {
        let followed = self.followers.tasks().into_iter();
        let now = followed.filter(|task| self.writer.active(*task).is_none()).collect();
        let before = std::mem::replace(only_followed, now);
        let stored = &before & &*only_followed;
        let tasks = Vec::from_iter(stored.iter().copied().chain(self.writer.active_tasks()));
        if tasks.is_empty() {
            return;
        }
        let missing = shared.missing_among(&tasks).await.unwrap_or_else(|cause| {
            tracing::debug!(%cause, "cannot look for tasks that were removed");
            Vec::new()
        });
        for task in missing {
            if stored.contains(&task) {
                self.followers.fail(task, Error::task_not_found());
            } else if let Some(writer) = self.writer.active(task) {
                // This does no harm to a task whose first commit is still under way.
                writer.verify_ownership();
            }
        }
    }
}
