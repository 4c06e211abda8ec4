//! Takes over the tasks and webhooks whose owner is gone.

use std::sync::Arc;

use metrics::counter;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{AgentTable, LeaseRenewer, LogWriter};
use crate::store::{OwnedWork, StoreResult};

pub(crate) struct Rescuer {
    pub(crate) writer: Arc<LogWriter>,
    pub(crate) lease: Arc<LeaseRenewer>,
    pub(crate) agents: Arc<AgentTable>,
    pub(crate) draining: CancellationToken,
}

/// When a rescan of this replica's own work was last requested, and when one was last made.
struct Rescan {
    requested: Instant,
    made: Instant,
}

impl Rescuer {
    pub(crate) async fn run(self: Arc<Self>) {
        let mut rescan = None;
        while !self.draining.is_cancelled() {
            let agents = self.agents.current();
            if self.writer.health().check_writable().is_ok() {
                match self.claim(&agents.names(), &mut rescan).await {
                    Ok(0) => {}
                    Ok(_) => continue,
                    // This is the only write of an idle server, so its readiness depends on it.
                    Err(cause) if cause.is_file_lost() => {
                        _ = self.writer.health().set_writable(false)
                    }
                    Err(cause) if cause.is_permanent() => {
                        tracing::error!(%cause, "cannot take work over")
                    }
                    Err(cause) => {
                        tracing::debug!(%cause, "cannot look for work to take over");
                        self.writer.request_rescan();
                    }
                }
            }
            agents.replaced.run_until_cancelled(sleep(self.lease.interval())).await;
        }
    }

    /// Returns how many tasks and webhooks it took from other owners.
    async fn claim(&self, tenants: &[String], rescan: &mut Option<Rescan>) -> StoreResult<usize> {
        // A statement that timed out may still arrive, however late, and give this replica work.
        // So a rescan is repeated, at ever longer intervals.
        let is_due =
            |it: &&Rescan| it.made.elapsed() > self.lease.lease.max(it.made - it.requested);
        let now = Instant::now();
        let repeated = rescan.as_ref().filter(is_due).map(|it| it.requested);
        if let Some(requested) = self.writer.take_rescan_request().then_some(now).or(repeated) {
            *rescan = Some(Rescan { requested, made: now });
            self.take_over(self.writer.store.owned().await?);
        }
        if Instant::now() < *self.lease.grace_period_end.lock() {
            return Ok(0);
        }
        let work = self.writer.store.claim(tenants).await?;
        let tasks = work.tasks.len();
        let webhooks = work.webhooks.len();
        if tasks + webhooks > 0 {
            tracing::info!(tasks, webhooks, "taking over work that has no live owner");
            counter!("a2ad_takeovers_total").increment(tasks as u64);
            self.take_over(work);
        }
        Ok(tasks + webhooks)
    }

    fn take_over(&self, mut work: OwnedWork) {
        work.tasks.sort_by_key(|head| head.at.stamp);
        for head in work.tasks {
            if let Some(runner) = self.agents.runner(&head.scope.tenant) {
                runner.take_over(head, None);
            }
        }
        work.webhooks.into_iter().for_each(|key| self.writer.start_webhook(key, None));
    }
}
