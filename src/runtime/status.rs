//! What a replica says about itself to operators, and how it learns which agents they have paused.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use metrics::gauge;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::{Replica, Standing, WorkerStatus, clock};
use crate::store::{AgentBacklog, StoreResult};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// The store's backlog is counted as often as that takes this share of the time, within these bounds.
const COUNTING_SHARE: u32 = 200;
const SHORTEST_COUNTING_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_COUNTING_PAUSE: Duration = Duration::from_secs(10);

/// Replicas of different releases read each other's JSON of this, so fields may only be added.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ReplicaStatus {
    pub(crate) host: String,
    pub(crate) version: String,
    /// The time in microseconds.
    pub(crate) started: Option<i64>,
    pub(crate) is_draining: bool,
    pub(crate) agents: BTreeMap<String, AgentStatus>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct AgentStatus {
    /// A reload has removed the agent, which still runs the turns that it had.
    pub(crate) is_removed: bool,
    pub(crate) is_paused: bool,
    pub(crate) running: u64,
    /// This is `None` if the agent takes no workers.
    pub(crate) workers: Option<Vec<WorkerStatus>>,
}

pub(crate) struct StatusReporter {
    replica: Arc<Replica>,
    started: i64,
    /// This is held during a report, so that an older list of paused agents cannot replace a newer one.
    reporting: Mutex<()>,
}

impl StatusReporter {
    pub(crate) fn new(replica: Arc<Replica>) -> Arc<Self> {
        Arc::new(Self { replica, started: clock(), reporting: Mutex::default() })
    }

    pub(crate) fn current(&self) -> ReplicaStatus {
        let mut agents = BTreeMap::new();
        for agent in self.replica.agents.all() {
            let load = agent.capacity.load();
            let status = AgentStatus {
                is_removed: agent.standing() != Standing::Served,
                is_paused: load.is_paused,
                running: load.running as u64,
                workers: agent.worker_host().map(|host| host.connected()),
            };
            agents.insert(agent.name.to_string(), status);
        }
        ReplicaStatus {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            version: env!("CARGO_PKG_VERSION").into(),
            started: Some(self.started),
            is_draining: self.replica.shutdown.stopping.is_cancelled(),
            agents,
        }
    }

    /// Stores this replica's status, and pauses or resumes its agents. Returns those that are paused.
    pub(crate) async fn report(&self) -> StoreResult<Vec<String>> {
        let _reporting = self.reporting.lock().await;
        loop {
            let paused =
                self.replica.store.status().report(serde_json::to_vec(&self.current())?).await?;
            let mut has_changed = false;
            for agent in self.replica.agents.all() {
                let is_paused = paused.iter().any(|name| **name == *agent.name);
                if agent.capacity.set_paused(is_paused) {
                    tracing::info!(
                        tenant = &*agent.name,
                        "the agent is {}",
                        if is_paused { "paused" } else { "resumed" }
                    );
                    has_changed = true;
                }
            }
            // A change is reported at once, since the operator who made it waits for every replica.
            if !has_changed {
                return Ok(paused);
            }
        }
    }

    pub(crate) async fn run(self: Arc<Self>) {
        // Counting may wait behind clients' calls, which must not delay an operator's pause.
        let sharing = super::keep_sharing_habits(&self.replica);
        tokio::join!(self.keep_reporting(), self.keep_counting(), sharing);
    }

    async fn keep_reporting(&self) {
        loop {
            sleep(REPORT_INTERVAL).await;
            if let Err(cause) = self.report().await {
                tracing::debug!(%cause, "cannot report this replica's status");
            }
            // Reading the card of an agent's workers stores it for the replicas that have none.
            for agent in self.replica.agents.all() {
                if agent.worker_host().is_some_and(|host| !host.connected().is_empty()) {
                    let _ = agent.description.card().await;
                }
            }
        }
    }

    async fn keep_counting(&self) {
        loop {
            let began = Instant::now();
            if let Err(cause) = self.measure_backlog().await {
                tracing::debug!(%cause, "cannot count the turns and webhooks that wait");
            }
            let pause = began.elapsed() * COUNTING_SHARE;
            sleep(pause.clamp(SHORTEST_COUNTING_PAUSE, LONGEST_COUNTING_PAUSE)).await;
        }
    }

    async fn measure_backlog(&self) -> StoreResult<()> {
        let backlog = self.replica.store.status().backlog().await?;
        let none = AgentBacklog::default();
        for agent in self.replica.agents.all() {
            let own = backlog.agents.iter().find(|it| *it.agent == *agent.name).unwrap_or(&none);
            let gauge = |name: &'static str| gauge!(name, "tenant" => agent.name.to_string());
            gauge("a2ad_queue_depth").set(own.queued as f64);
            gauge("a2ad_queue_age_seconds").set(age(own.queued_since));
            gauge("a2ad_parked_tasks").set(own.parked as f64);
        }
        gauge!("a2ad_webhook_lag_events").set(backlog.webhook_events as f64);
        gauge!("a2ad_webhook_lag_seconds").set(age(backlog.webhook_failing_since));
        Ok(())
    }
}

fn age(since: Option<i64>) -> f64 {
    since.map_or(0.0, |since| clock().saturating_sub(since).max(0) as f64 / 1e6)
}
