//! Changing the agents and the limits of a running server.

use std::fmt;
use std::sync::{Arc, Weak};

use tokio::sync::Mutex;

use super::agent_set::{AgentSet, Changes};
use super::{Builder, Server};
use crate::error::SetupError;

/// Changes the agents and the per-caller limits of a [`Server`] while it serves.
#[derive(Clone)]
pub struct Reloader {
    agents: Weak<Mutex<AgentSet>>,
    #[cfg(feature = "schedules")]
    scheduler: Weak<crate::schedules::Scheduler>,
    schemes: Vec<&'static str>,
}

impl Server {
    /// A handle that reloads this server. It does not keep the server alive.
    pub fn reloader(&self) -> Reloader {
        let schemes = self.handler.authenticator.prefixes();
        Reloader {
            agents: Arc::downgrade(&self.agents),
            #[cfg(feature = "schedules")]
            scheduler: Arc::downgrade(&self.scheduler),
            schemes,
        }
    }
}

impl Reloader {
    /// Takes the agents, any schedules, [`may_act_for`](Builder::may_act_for), the four `caller_` limits and the
    /// [shared limits](Builder::limit) from `settings`,
    /// and logs what has changed. The other settings stay as the server was built. On an error, nothing
    /// has changed.
    ///
    /// A running turn finishes on the agent that it started with, and a queued one starts on the new agent.
    /// A removed agent takes no more calls, but finishes both. An agent is kept if its
    /// [revision](crate::AgentConfig::revision) is the same, and local workers are kept if their command
    /// and number are. New local workers must connect within 30 seconds.
    pub async fn reload(&self, settings: Builder) -> Result<(), SetupError> {
        settings.check_agents(&self.schemes)?;
        settings.check_back_ends(&self.schemes)?;
        settings.check_numbers()?;
        #[cfg(feature = "schedules")]
        let plans = settings.plans(&self.schemes)?;
        let stopping = || SetupError::new("the server is stopping");
        let agents = self.agents.upgrade().ok_or_else(stopping)?;
        let mut agents = agents.lock().await;
        let handler = agents.handler.clone();
        let tasks = &handler.tasks;
        let replica = &tasks.replica;
        let Changes { added, changed, removed } = tokio::select! {
            biased;
            () = replica.shutdown.draining.cancelled() => return Err(stopping()),
            () = replica.shutdown.halt.cancelled() => return Err(stopping()),
            changes = agents.replace(settings.agents) => changes?,
        };
        #[cfg(feature = "schedules")]
        if let Some(scheduler) = self.scheduler.upgrade() {
            let schedules = scheduler.configure(plans);
            if !schedules.is_empty() {
                tracing::info!(?schedules, "added, changed or removed these schedules");
            }
        }
        let webhooks = &replica.webhook_quota;
        let limits = [
            ("may-act-for", handler.authenticator.set_back_ends(settings.back_ends)),
            ("caller-rate", tasks.set_rate(settings.caller_rate)),
            ("caller-tasks", replica.turn_quota.set_limit(settings.caller_tasks)),
            ("caller-streams", tasks.streams.set_limit(settings.caller_streams)),
            ("caller-webhooks", webhooks.set_limit(Some(settings.caller_webhooks))),
            ("limits", replica.limits.configure(settings.limits)),
        ];
        let limits = Vec::from_iter(limits.iter().filter(|it| it.1).map(|it| it.0));
        tracing::info!(?added, ?changed, ?removed, ?limits, "reloaded the agents and limits");
        Ok(())
    }
}

impl fmt::Debug for Reloader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Reloader").finish_non_exhaustive()
    }
}
