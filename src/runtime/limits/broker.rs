//! Asks the store for each limit's places and starts, and hands them to the tries that wait here.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until, timeout};

use super::gate::Gate;
use crate::basics::backoff::Backoff;
use crate::runtime::{LeaseRenewer, Replica};
use crate::store::{LimitGrant, START_HORIZON};

/// How often the store is asked while a try could start at any moment, and how often otherwise.
const SHORT_POLL: Duration = Duration::from_millis(25);
const LONG_POLL: Duration = Duration::from_millis(500);

/// A start may be this late without putting off the next, since timers count whole milliseconds.
const TIMER_SLACK: Duration = Duration::from_millis(2);

pub(crate) struct LimitBroker {
    pub(crate) replica: Arc<Replica>,
    pub(crate) lease: Arc<LeaseRenewer>,
}

impl LimitBroker {
    pub(crate) async fn run(self: Arc<Self>) {
        let limits = &self.replica.limits;
        let mut serving = FuturesUnordered::new();
        loop {
            for gate in limits.gates_after(serving.len()) {
                serving.push(self.serve(gate));
            }
            tokio::select! {
                () = limits.added.notified() => {}
                Some(()) = serving.next() => {}
            }
        }
    }

    /// Runs for ever. A grant is handed out before the next demand, which therefore counts its places.
    async fn serve(&self, gate: Arc<Gate>) {
        let mut backoff = None;
        let mut earliest_start = Instant::now();
        loop {
            let frees_lost = !self.lease.is_in_grace_period();
            let Some(demand) = gate.demand(backoff.is_some(), frees_lost) else {
                gate.changed.notified().await;
                continue;
            };
            let grant = match self.replica.store.share_limit(&demand).await {
                Ok(grant) => grant,
                Err(cause) => {
                    if backoff.is_none() {
                        tracing::warn!(%cause, limit = gate.name, "cannot ask the store for a limit's places; its steps wait");
                    }
                    backoff.get_or_insert_with(Backoff::short).wait().await;
                    continue;
                }
            };
            backoff = None;
            if grant.starts > 0 {
                let spacing = micros(demand.spacing.unwrap_or(0));
                hand_out(&gate, grant, spacing, &mut earliest_start).await;
                continue;
            }
            let pause = match demand.outer.tries + demand.nested.tries {
                0 => LONG_POLL,
                _ => micros(grant.delay).saturating_sub(START_HORIZON).clamp(SHORT_POLL, LONG_POLL),
            };
            // Either way it is time to ask again.
            let _ = timeout(pause, gate.changed.notified()).await;
        }
    }
}

/// A start that comes late puts off the next, so that a stall is not followed by a burst.
async fn hand_out(gate: &Arc<Gate>, grant: LimitGrant, spacing: Duration, earliest: &mut Instant) {
    let mut places = grant.places;
    let mut due = Instant::now() + micros(grant.delay);
    // A reload may have raised the rate since the last start.
    due = due.max((*earliest).min(due + spacing.min(LONG_POLL)));
    for _ in 0..grant.starts {
        if due > Instant::now() {
            sleep_until(due).await;
        }
        if !gate.admit_next(&mut places) {
            return;
        }
        due += due.elapsed().saturating_sub(TIMER_SLACK) + spacing;
        *earliest = due;
    }
}

fn micros(count: i64) -> Duration {
    Duration::from_micros(count.max(0).unsigned_abs())
}
