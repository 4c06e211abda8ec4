//! Removes tasks and dedupe keys once they are too old, and counts the tasks that are left.

use std::sync::Arc;
use std::time::Duration;

use metrics::gauge;
use tokio::time::{Instant, sleep};

use super::Replica;
use crate::proto::TaskState;
use crate::store::{StoreResult, Sweep};

/// A batch is small, so that a sweep never keeps a commit waiting for long.
const BATCH: i64 = 250;
/// Removing tasks takes some room too, so a full disk gets smaller batches.
const SMALL_BATCH: i64 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const SLOW_SEARCH: Duration = Duration::from_millis(100);

pub(crate) struct Sweeper {
    pub(crate) replica: Arc<Replica>,
    pub(crate) retain: Option<Duration>,
    /// How long deduplication keys and direct replies are kept. It is no longer than `retain`.
    pub(crate) dedupe_window: Duration,
}

impl Sweeper {
    pub(crate) async fn run(self: Arc<Self>) {
        let pause = LONGEST_PAUSE.min(self.dedupe_window / 4);
        loop {
            let mut searched = Duration::ZERO;
            // A store that refuses writes may be full, and then only a sweep can help it.
            if self.replica.health().check_reachable().is_ok()
                && let Err(cause) = self.sweep(&mut searched).await
            {
                tracing::warn!(%cause, "cannot remove or count old tasks");
            }
            // Old tasks that must stay, such as children of parked parents, are passed over by each
            // sweep. A sweep that spends long on them is repeated less often.
            let slowed = pause.mul_f64(searched.div_duration_f64(SLOW_SEARCH).clamp(1.0, 30.0));
            sleep(slowed).await;
        }
    }

    /// Returns whether there may be more to remove.
    async fn remove_batch(&self, what: Sweep, stamp: i64) -> StoreResult<bool> {
        let limit =
            if self.replica.health().check_writable().is_ok() { BATCH } else { SMALL_BATCH };
        Ok(self.replica.store.sweep(what, stamp, limit).await? == limit)
    }

    async fn sweep(&self, searched: &mut Duration) -> StoreResult<()> {
        let ages = [
            (Sweep::DedupeKeys, Some(self.dedupe_window)),
            (Sweep::DirectReplies, Some(self.dedupe_window)),
            (Sweep::FinishedTasks, self.retain),
            (Sweep::Memories, self.retain),
        ];
        for (what, age) in ages {
            let Some(age) = age else { continue };
            let stamp = self
                .replica
                .stamps
                .next()
                .saturating_sub(i64::try_from(age.as_micros()).unwrap_or(i64::MAX));
            let mut started = Instant::now();
            while self.remove_batch(what, stamp).await? {
                started = Instant::now();
            }
            *searched += started.elapsed();
        }
        let counts = self.replica.store.count_by_state().await?;
        while self.remove_batch(Sweep::EmptyCounts, 0).await? {}
        // A state whose counts are gone has no tasks.
        for state in crate::store::all_states() {
            let tasks = counts.iter().find(|it| it.0 == state).map_or(0, |it| it.1);
            if state != TaskState::Unspecified {
                gauge!("a2ad_tasks", "state" => state.as_str_name()).set(tasks as f64);
            }
        }
        Ok(())
    }
}
