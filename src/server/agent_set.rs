//! The agents that a server has, and how a new list of them takes their place.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::AgentConfig;
use crate::error::SetupError;
use crate::runtime::{AgentRunner, AgentTable, Callee, Capacity, Turns};
use crate::service::Tenant;
use crate::status::StatusReporter;
use crate::transport::{HostContext, LocalControl, RequestHandler, WorkerHost};

/// How often a removed agent is asked whether it still needs its workers.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct AgentSet {
    pub(super) handler: Arc<RequestHandler>,
    pub(super) turns: Turns,
    reporter: Arc<StatusReporter>,
    table: Arc<AgentTable>,
    lease: Duration,
    /// A removed agent keeps its entry, so that it has the same slots if it comes back.
    entries: BTreeMap<String, Entry>,
    /// The supervisors of local workers. They stop their processes once the turns are halted.
    supervisors: Vec<JoinSet<()>>,
}

struct Entry {
    config: AgentConfig,
    tenant: Arc<Tenant>,
    /// The last host of this name. It outlasts a change to another kind of agent, as its workers may.
    host: Option<Arc<dyn WorkerHost>>,
    local: Option<LocalControl>,
    /// A removed agent has this task, which sends its workers away once it has no turns.
    removal: Option<AbortOnDropHandle<()>>,
}

/// The names of the agents that differ from before.
#[derive(Default)]
pub(super) struct Changes {
    pub(super) added: Vec<String>,
    pub(super) changed: Vec<String>,
    pub(super) removed: Vec<String>,
}

impl AgentSet {
    pub(super) fn new(
        handler: Arc<RequestHandler>,
        reporter: Arc<StatusReporter>,
        turns: Turns,
        table: Arc<AgentTable>,
        lease: Duration,
    ) -> Self {
        let entries = BTreeMap::new();
        let supervisors = Vec::new();
        Self { handler, turns, reporter, table, lease, entries, supervisors }
    }

    /// Serves these agents from now on. If this fails or is canceled, nothing has changed.
    pub(super) async fn replace(
        &mut self,
        agents: Vec<AgentConfig>,
    ) -> Result<Changes, SetupError> {
        let mut changes = Changes::default();
        let is_starting = self.entries.is_empty();
        let is_gone = |name: &&String| {
            self.served(name).is_some() && agents.iter().all(|it| it.tenant != **name)
        };
        changes.removed.extend(self.entries.keys().filter(is_gone).cloned());

        let mut entries = Vec::new();
        let mut starting = Vec::new();
        for mut config in agents {
            let served = self.served(&config.tenant);
            match served {
                Some(served) if config.carry_over(&served.config) => continue,
                Some(_) => changes.changed.push(config.tenant.clone()),
                None => changes.added.push(config.tenant.clone()),
            }
            let mut entry = self.entry(config);
            if let Some(host) = &entry.config.workers {
                let is_same = |it: &&Entry| {
                    it.config.workers.as_ref().is_some_and(|it| it.local() == host.local())
                };
                entry.local = served.filter(is_same).and_then(|it| it.local.clone());
                if entry.local.is_none() {
                    let control = entry.local.insert(LocalControl::default());
                    // A server that is starting has no turns to keep from its workers.
                    if is_starting {
                        control.enabled.cancel();
                    }
                    starting.push(host.clone().start(control.clone()));
                }
            }
            entries.push(entry);
        }
        let supervisors = try_join_all(starting).await?;
        // An operator may have paused an added agent before, or through another replica.
        if !is_starting && !changes.added.is_empty() {
            let paused = self.reporter.report().await.map_err(|cause| {
                SetupError::new(format!("cannot read which agents are paused: {cause}"))
            })?;
            for Entry { config, tenant, .. } in &entries {
                if changes.added.contains(&config.tenant) {
                    tenant.runner.capacity.set_paused(paused.contains(&config.tenant));
                }
            }
        }

        self.supervisors.retain_mut(|tasks| {
            while tasks.try_join_next().is_some() {}
            !tasks.is_empty()
        });
        self.supervisors.extend(supervisors);
        self.commit(entries, &changes.removed);
        Ok(changes)
    }

    /// Waits until the local workers have been stopped.
    pub(super) async fn workers_stopped(&mut self) {
        for supervisors in &mut self.supervisors {
            while supervisors.join_next().await.is_some() {}
        }
    }

    fn served(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name).filter(|it| it.removal.is_none())
    }

    /// Puts an agent together, without serving it yet.
    fn entry(&self, config: AgentConfig) -> Entry {
        let service = &self.handler.service;
        let name = &config.tenant;
        let earlier = self.entries.get(name);
        let capacity = match earlier {
            Some(earlier) => earlier.tenant.runner.capacity.clone(),
            None => Capacity::new(name, config.rules.concurrency),
        };
        let earlier_host = earlier.and_then(|it| it.host.clone());
        if let Some(host) = &config.workers {
            let context = HostContext {
                tenant: name.clone(),
                capacity: capacity.clone(),
                lease: self.lease,
                size_limit: self.handler.size_limit,
                draining: self.turns.draining.clone(),
                halt: service.writer.halt.clone(),
            };
            host.attach(context, earlier_host.as_deref());
        }
        let runner = AgentRunner::new(
            name,
            config.agent.clone(),
            config.rules,
            config.callees.clone(),
            capacity,
            self.turns.clone(),
            service.writer.clone(),
        );
        let callers = service.authenticator.allowed_callers(name, config.callers.clone());
        let card = config.card.clone();
        let extended_card = config.extended_card.clone();
        let tenant = Arc::new(Tenant::new(name, runner, callers, card, extended_card));
        if let Some(earlier) = earlier {
            tenant.keep_card_of(&earlier.tenant);
        }
        let host = config.workers.clone().or(earlier_host);
        Entry { config, tenant, host, local: None, removal: None }
    }

    fn commit(&mut self, entries: Vec<Entry>, removed: &[String]) {
        for entry in entries {
            let name = entry.config.tenant.clone();
            let workers = entry.config.workers.clone();
            let retired = |it: &Entry| it.local.as_ref().map(|local| local.retired.clone());
            let current = retired(&entry);
            if let Some(local) = &entry.local {
                local.enabled.cancel();
            }
            let earlier = self.entries.insert(name.clone(), entry).as_ref().and_then(retired);
            if let Some(replaced) = earlier.filter(|it| Some(it) != current.as_ref()) {
                replaced.cancel();
            }
            self.handler.workers.send_modify(|hosts| match workers {
                Some(host) => drop(hosts.insert(name, host)),
                None => drop(hosts.remove(&name)),
            });
        }
        let removed = self.entries.iter_mut().filter(|(name, _)| removed.contains(name));
        for (_, entry) in removed {
            let removal = tokio::spawn(entry.dismiss_workers(self.handler.clone()));
            entry.removal = Some(AbortOnDropHandle::new(removal));
        }

        let (served, removed): (Vec<_>, Vec<_>) =
            self.entries.iter().partition(|(_, it)| it.removal.is_none());
        let tenants = || served.iter().map(|&(name, it)| (name.clone(), it.tenant.clone()));
        self.table.replace(
            tenants().map(|(name, tenant)| (name, tenant as Arc<dyn Callee>)).collect(),
            removed.iter().map(|&(name, it)| (name.clone(), it.tenant.runner.clone())).collect(),
        );
        // This follows the table, so that a queued turn which gets a new slot finds the new agent.
        for (_, Entry { config: AgentConfig { rules, .. }, tenant, .. }) in &served {
            tenant.runner.capacity.configure(rules.concurrency, rules.has_workers);
        }
        self.handler.service.tenants.store(Arc::new(tenants().collect()));
    }
}

impl Entry {
    /// Sends the agent's workers away, once its running and queued turns have ended.
    fn dismiss_workers(&self, handler: Arc<RequestHandler>) -> impl Future<Output = ()> + use<> {
        let capacity = self.tenant.runner.capacity.clone();
        let host = self.config.workers.clone();
        let retired = self.local.clone().map(|it| it.retired);
        async move {
            let Some((host, retired)) = host.zip(retired) else { return };
            while !capacity.is_idle() {
                sleep(IDLE_CHECK_INTERVAL).await;
            }
            retired.cancel();
            handler.workers.send_modify(|hosts| hosts.retain(|_, it| !Arc::ptr_eq(it, &host)));
        }
    }
}
