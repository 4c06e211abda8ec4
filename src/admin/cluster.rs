//! The agents, workers and replicas of the whole cluster, and pausing an agent on all of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{Admin, Operator, time_of, to_the_end};
use crate::error::{Error, Result};
use crate::proto::TaskState;
use crate::proto::admin::*;
use crate::runtime::{AgentStatus, ReplicaStatus};

/// How long a pause or a resumption waits for the other replicas to report it.
const SPREAD_TIMEOUT: Duration = Duration::from_secs(3);
const SPREAD_POLL: Duration = Duration::from_millis(100);

impl Admin {
    pub(super) async fn get_cluster(
        self: &Arc<Self>,
        _: &Operator,
        _: GetClusterRequest,
    ) -> Result<Cluster> {
        let backlog = self.replica().store.status().backlog().await?;
        let mut agents = BTreeMap::<String, Agent>::new();
        let mut replicas = Vec::new();
        for (place, (id, status)) in self.replicas().await?.into_iter().enumerate() {
            let is_in_use = |(name, status): &(String, AgentStatus)| {
                let has_queue = backlog.agents.iter().any(|it| it.agent == *name && it.queued > 0);
                !status.is_removed || status.running > 0 || has_queue
            };
            for (name, status) in status.agents.into_iter().filter(is_in_use) {
                add(agents.entry(name).or_default(), status, &id);
            }
            let start_time = status.started.and_then(time_of);
            let draining = status.is_draining;
            replicas.push(Replica {
                id,
                host: status.host,
                version: status.version,
                start_time,
                draining,
                is_self: place == 0,
            });
        }
        let mut counts = self.store().count_by_agent().await?;
        counts.sort_by_key(|(_, state, _)| *state);
        for (name, state, count) in counts.into_iter().filter(|it| it.1 != TaskState::Unspecified) {
            agents.entry(name).or_default().tasks.push(StateCount { state: state.into(), count });
        }
        for waiting in backlog.agents {
            let agent = agents.entry(waiting.agent).or_default();
            agent.queued = waiting.queued.unsigned_abs();
            agent.oldest_queue_time = waiting.queued_since.and_then(time_of);
            agent.parked = waiting.parked.unsigned_abs();
        }
        replicas.sort_by(|a, b| (&a.host, &a.id).cmp(&(&b.host, &b.id)));
        Ok(Cluster {
            agents: agents.into_iter().map(|(name, agent)| Agent { name, ..agent }).collect(),
            replicas,
        })
    }

    pub(super) async fn pause_agent(
        self: &Arc<Self>,
        operator: &Operator,
        request: PauseAgentRequest,
    ) -> Result<PauseAgentResponse> {
        to_the_end(self.clone().set_paused(operator.clone(), request.agent, true))
            .await
            .map(|()| PauseAgentResponse {})
    }

    pub(super) async fn resume_agent(
        self: &Arc<Self>,
        operator: &Operator,
        request: ResumeAgentRequest,
    ) -> Result<ResumeAgentResponse> {
        to_the_end(self.clone().set_paused(operator.clone(), request.agent, false))
            .await
            .map(|()| ResumeAgentResponse {})
    }

    async fn set_paused(
        self: Arc<Self>,
        operator: Operator,
        agent: String,
        is_paused: bool,
    ) -> Result<()> {
        let states = async || -> Result<Vec<bool>> {
            let replicas = self.replicas().await?;
            Ok(replicas
                .iter()
                .filter_map(|(_, it)| Some(it.agents.get(&agent)?.is_paused))
                .collect())
        };
        if states().await?.is_empty() {
            return Err(match &*agent {
                "" => Error::invalid("agent", "is required, since there is no default agent"),
                _ => Error::invalid("agent", format!("no replica serves an agent named {agent:?}")),
            });
        }
        self.store().set_paused(&agent, is_paused).await?;
        let done = if is_paused { "paused" } else { "resumed" };
        tracing::info!(operator = &*operator.name, tenant = agent, "an operator {done} an agent");
        self.reporter.report().await?;
        let spread = async {
            while states().await.is_ok_and(|states| states.contains(&!is_paused)) {
                sleep(SPREAD_POLL).await;
            }
        };
        // A replica that is frozen or cut off follows as soon as it reaches the store.
        let _ = timeout(SPREAD_TIMEOUT, spread).await;
        Ok(())
    }

    /// Each replica's id and status, beginning with this one's.
    async fn replicas(&self) -> Result<Vec<(String, ReplicaStatus)>> {
        let own = (self.replica().store.replica().to_string(), self.reporter.current());
        let others = self.store().other_replicas().await?.into_iter().map(|(id, report)| {
            (
                id.to_string(),
                report.and_then(|it| serde_json::from_slice(&it).ok()).unwrap_or_default(),
            )
        });
        Ok(std::iter::once(own).chain(others).collect())
    }
}

/// Adds what one replica says of an agent.
fn add(agent: &mut Agent, status: AgentStatus, replica: &str) {
    agent.served |= !status.is_removed;
    agent.paused |= status.is_paused;
    agent.running += status.running;
    agent.takes_workers |= status.workers.is_some();
    agent.workers.extend(status.workers.into_iter().flatten().map(|it| Worker {
        name: it.name,
        replica: replica.into(),
        slots: it.slots,
        running: it.running,
        draining: it.is_draining,
    }));
}
