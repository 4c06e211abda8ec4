//! Keeps this replica's lease, by which the others know that its work has a live owner.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::store::{Store, StoreResult};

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
    grace_period_end: Mutex<Instant>,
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

    pub(super) fn is_in_grace_period(&self) -> bool {
        Instant::now() < *self.grace_period_end.lock()
    }

    pub(super) fn start_grace_period(&self) {
        *self.grace_period_end.lock() = Instant::now() + self.lease / 2;
    }
}
