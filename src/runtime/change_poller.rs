//! How a replica hears of what the others have written.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{LeaseRenewer, Replica, queue};
use crate::error::Error;
use crate::store::{Changed, SharedStore};

const POLL_INTERVAL: Duration = Duration::from_millis(30);

/// How often the tasks that are followed or run here are checked for having been removed.
const REMOVAL_INTERVAL: Duration = Duration::from_secs(1);

/// Polls for the tasks that other replicas changed. The poll is also the database's health check.
pub(crate) struct ChangePoller {
    pub(crate) replica: Arc<Replica>,
    pub(crate) lease: Arc<LeaseRenewer>,
}

impl ChangePoller {
    pub(crate) async fn run(self: Arc<Self>) {
        let Some(shared) = self.replica.store.shared() else { return };
        // After a failure or a restart of this loop, changes may have been missed.
        let mut failed = false;
        let mut ask_by_task = true;
        let mut last_removal_check = Instant::now();
        let mut only_followed = HashSet::new();
        loop {
            sleep(POLL_INTERVAL).await;
            let live = || {
                [
                    self.replica.followers.tasks(),
                    self.replica.writer.active_tasks(),
                    queue::counted_elsewhere(&self.replica),
                ]
                .concat()
            };
            let changes = shared.changes(&ask_by_task.then(live).unwrap_or_default()).await;
            ask_by_task = changes.is_err();
            match changes {
                Ok(mut changes) => {
                    if self.replica.health().set_reachable(true) {
                        tracing::info!("the database answers again");
                    }
                    queue::after_changes(&self.replica, &changes);
                    let me = Some(self.replica.store.replica());
                    changes.retain(|change| {
                        change.turn.and_then(|turn| turn.owner) != me
                            || self.replica.writer.active(change.task).is_none()
                    });
                    // A change is only a hint. A writer here learns from its next commit if it has lost its task.
                    let writers =
                        changes.iter().filter_map(|it| self.replica.writer.active(it.task));
                    writers.for_each(|writer| writer.verify_ownership());
                    self.replica.followers.publish_stored(shared, &changes).await;
                    if last_removal_check.elapsed() >= REMOVAL_INTERVAL {
                        self.notice_removals(shared, &mut only_followed).await;
                        last_removal_check = Instant::now();
                    }
                }
                Err(cause) => {
                    self.lease.start_grace_period();
                    // One failure is often just a connection that has gone stale.
                    if failed && self.replica.health().set_reachable(false) {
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
        let followed = self.replica.followers.tasks().into_iter();
        let now = followed.filter(|task| self.replica.writer.active(*task).is_none()).collect();
        let before = std::mem::replace(only_followed, now);
        let stored = &before & &*only_followed;
        let tasks = Vec::from_iter(
            stored
                .iter()
                .copied()
                .chain(self.replica.writer.active_tasks())
                .chain(queue::counted_elsewhere(&self.replica)),
        );
        if tasks.is_empty() {
            return;
        }
        let missing = shared.missing_among(&tasks).await.unwrap_or_else(|cause| {
            tracing::debug!(%cause, "cannot look for tasks that were removed");
            Vec::new()
        });
        for task in missing {
            // A task without a turn no longer counts against its caller's limit.
            if self.replica.writer.active(task).is_none() {
                queue::after_changes(
                    &self.replica,
                    &[Changed { task, seq: 0, turn: None, waits_in_line: false }],
                );
            }
            if stored.contains(&task) {
                self.replica.followers.fail(task, Error::task_not_found());
            } else if let Some(writer) = self.replica.writer.active(task) {
                // This does no harm to a task whose first commit is still under way.
                writer.verify_ownership();
            }
        }
    }
}
