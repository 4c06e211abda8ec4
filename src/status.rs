//! What a replica says about itself to operators, and how it learns which agents they have paused.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use metrics::gauge;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::sleep;

use crate::runtime::{AgentTable, clock};
use crate::store::StoreResult;
use crate::transport::{RequestHandler, WorkerStatus};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// How often the store's backlog is measured.
const BACKLOG_INTERVAL: Duration = Duration::from_secs(10);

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
    pub(crate) queued: u64,
    /// When the turn that has waited longest was queued, in microseconds.
    pub(crate) queued_since: Option<i64>,
    /// This is `None` if the agent takes no workers.
    pub(crate) workers: Option<Vec<WorkerStatus>>,
}

pub(crate) struct StatusReporter {
    handler: Arc<RequestHandler>,
    pub(crate) agents: Arc<AgentTable>,
    started: i64,
    /// This is held during a report, so that an older list of paused agents cannot replace a newer one.
    reporting: Mutex<()>,
}

impl StatusReporter {
    pub(crate) fn new(handler: Arc<RequestHandler>, agents: Arc<AgentTable>) -> Arc<Self> {
        Arc::new(Self { handler, agents, started: clock(), reporting: Mutex::default() })
    }

    pub(crate) fn current(&self) -> ReplicaStatus {
        let mut agents = BTreeMap::new();
        let hosts = self.handler.workers.borrow();
        for (name, runner, is_served) in self.agents.current().all_runners() {
            let load = runner.capacity.load();
            let status = AgentStatus {
                is_removed: !is_served,
                is_paused: load.is_paused,
                running: load.running as u64,
                queued: load.queued as u64,
                queued_since: load.longest_wait.map(|wait| clock() - wait.as_micros() as i64),
                workers: hosts.get(name).map(|host| host.connected()),
            };
            agents.insert(name.clone(), status);
        }
        ReplicaStatus {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            version: env!("CARGO_PKG_VERSION").into(),
            started: Some(self.started),
            is_draining: self.handler.service.stopping.is_cancelled(),
            agents,
        }
    }

    /// Stores this replica's status, and pauses or resumes its agents. Returns those that are paused.
    pub(crate) async fn report(&self) -> StoreResult<Vec<String>> {
        let _reporting = self.reporting.lock().await;
        let service = &self.handler.service;
        loop {
            let paused =
                service.reader.store.status().report(serde_json::to_vec(&self.current())?).await?;
            let mut has_changed = false;
            for (tenant, runner, _) in self.agents.current().all_runners() {
                let is_paused = paused.contains(tenant);
                if runner.capacity.set_paused(is_paused) {
                    tracing::info!(
                        tenant,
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
        tokio::join!(self.keep_reporting(), self.keep_counting());
    }

    async fn keep_reporting(&self) {
        loop {
            for (name, agent) in self.current().agents {
                gauge!("a2ad_queue_age_seconds", "tenant" => name).set(age(agent.queued_since));
            }
            sleep(REPORT_INTERVAL).await;
            if let Err(cause) = self.report().await {
                tracing::debug!(%cause, "cannot report this replica's status");
            }
        }
    }

    async fn keep_counting(&self) {
        loop {
            if let Err(cause) = self.measure_backlog(&self.current()).await {
                tracing::debug!(%cause, "cannot count parked tasks and webhooks");
            }
            sleep(BACKLOG_INTERVAL).await;
        }
    }

    async fn measure_backlog(&self, status: &ReplicaStatus) -> StoreResult<()> {
        let backlog = self.handler.service.reader.store.status().backlog().await?;
        for name in status.agents.keys() {
            let parked = backlog.parked.iter().find(|it| it.0 == *name).map_or(0, |it| it.1);
            gauge!("a2ad_parked_tasks", "tenant" => name.clone()).set(parked as f64);
        }
        gauge!("a2ad_webhook_lag_events").set(backlog.webhook_events as f64);
        gauge!("a2ad_webhook_lag_seconds").set(age(backlog.webhook_failing_since));
        Ok(())
    }
}

fn age(since: Option<i64>) -> f64 {
    since.map_or(0.0, |since| clock().saturating_sub(since).max(0) as f64 / 1e6)
}
