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
use crate::runtime::{
    Capacity, Description, Habits, HostContext, LocalControl, Replica, ServedAgent, Standing,
    StatusReporter, WorkerHost, clock, count_stored_messages,
};
use crate::transport::RequestHandler;

/// How often a removed agent is asked whether it has run its last turn. This is longer than the
/// pause of a turn that no worker has confirmed.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct AgentSet {
    pub(super) handler: Arc<RequestHandler>,
    reporter: Arc<StatusReporter>,
    lease: Duration,
    entries: BTreeMap<String, Entry>,
    /// The supervisors of local workers. They stop their processes once the turns are halted.
    supervisors: Vec<JoinSet<()>>,
}

/// What the next reload needs to know of an agent.
struct Entry {
    config: AgentConfig,
    agent: Arc<ServedAgent>,
    /// The last host of this name. It outlasts a change to another kind of agent, as its workers may.
    host: Option<Arc<dyn WorkerHost>>,
    local: Option<LocalControl>,
    /// A removed agent has this task, which retires it once it has no turns.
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
        lease: Duration,
    ) -> Self {
        let entries = BTreeMap::new();
        let supervisors = Vec::new();
        Self { handler, reporter, lease, entries, supervisors }
    }

    /// Serves these agents from now on. If this fails or is canceled, nothing has changed.
    pub(super) async fn replace(
        &mut self,
        agents: Vec<AgentConfig>,
    ) -> Result<Changes, SetupError> {
        let mut changes = Changes::default();
        let is_starting = self.entries.is_empty();
        let is_gone = |name: &&String| {
            self.served(name).is_some() && agents.iter().all(|it| it.name != **name)
        };
        changes.removed.extend(self.entries.keys().filter(is_gone).cloned());

        let mut entries = Vec::new();
        let mut starting = Vec::new();
        for mut config in agents {
            let served = self.served(&config.name);
            match served {
                Some(served) if config.carry_over(&served.config) => continue,
                Some(_) => changes.changed.push(config.name.clone()),
                None => changes.added.push(config.name.clone()),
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
        let replica = &self.handler.tasks.replica;
        for entry in entries.iter().filter(|it| !self.entries.contains_key(&it.config.name)) {
            count_stored_messages(replica, &entry.agent).await.map_err(|cause| {
                SetupError::new(format!("cannot read the agents' queues: {cause}"))
            })?;
        }
        // An operator may have paused an added agent before, or through another replica.
        if !is_starting && !changes.added.is_empty() {
            let paused = self.reporter.report().await.map_err(|cause| {
                SetupError::new(format!("cannot read which agents are paused: {cause}"))
            })?;
            for Entry { config, agent, .. } in &entries {
                if changes.added.contains(&config.name) {
                    agent.capacity.set_paused(paused.contains(&config.name));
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
        let replica = &self.handler.tasks.replica;
        let name: Arc<str> = config.name.as_str().into();
        let earlier = self.entries.get(&config.name);
        let capacity = match earlier {
            Some(earlier) => earlier.agent.capacity.clone(),
            None => {
                Capacity::new(name.clone(), config.rules.concurrency, replica.look_for_work.clone())
            }
        };
        let habits = earlier.map_or_else(|| Habits::new(replica), |it| it.agent.habits.clone());
        let earlier_host = earlier.and_then(|it| it.host.clone());
        if let Some(host) = &config.workers {
            let context = HostContext {
                agent: config.name.clone(),
                capacity: capacity.clone(),
                habits: habits.clone(),
                lease: self.lease,
                size_limit: self.handler.size_limit,
                draining: replica.shutdown.draining.clone(),
                halt: replica.shutdown.halt.clone(),
            };
            host.attach(context, earlier_host.as_deref());
        }
        let description = Description::new(
            name.clone(),
            config.agent.clone(),
            config.workers.clone(),
            replica.store.clone(),
            config.card.clone(),
            config.extended_card.clone(),
        );
        let description = match earlier.map(|it| &it.agent.description) {
            Some(known) if known.is_same_as(&description) => known.clone(),
            _ => description.into(),
        };
        let agent = Arc::new(ServedAgent {
            callers: self.handler.authenticator.allowed_callers(&name, config.callers.clone()),
            name,
            code: config.agent.clone(),
            rules: config.rules,
            callees: config.callees.clone(),
            description,
            capacity,
            habits,
            workers: config.workers.clone(),
            standing: Standing::Served.into(),
        });
        let host = config.workers.clone().or(earlier_host);
        Entry { config, agent, host, local: None, removal: None }
    }

    fn commit(&mut self, entries: Vec<Entry>, removed: &[String]) {
        let replica = self.handler.tasks.replica.clone();
        replica.agents.insert(entries.iter().map(|entry| entry.agent.clone()));
        for entry in entries {
            // This follows the table, so that a queued turn which gets a new slot finds the new agent.
            let ServedAgent { capacity, rules, workers, .. } = &*entry.agent;
            capacity.configure(rules.concurrency, workers.is_some());
            let retired = |it: &Entry| it.local.as_ref().map(|local| local.retired.clone());
            let current = retired(&entry);
            if let Some(local) = &entry.local {
                local.enabled.cancel();
            }
            let earlier = self.entries.insert(entry.config.name.clone(), entry);
            let earlier = earlier.as_ref().and_then(retired);
            if let Some(replaced) = earlier.filter(|it| Some(it) != current.as_ref()) {
                replaced.cancel();
            }
        }
        for (_, entry) in self.entries.iter_mut().filter(|(name, _)| removed.contains(name)) {
            replica.agents.set_standing(&entry.agent, Standing::Removed);
            let removal = retire(replica.clone(), entry.agent.clone(), entry.local.clone());
            entry.removal = Some(AbortOnDropHandle::new(tokio::spawn(removal)));
        }
        replica.look_for_work.notify_one();
    }
}

/// Retires a removed agent and sends its workers away, once its running and queued turns and its reruns
/// have ended.
async fn retire(replica: Arc<Replica>, agent: Arc<ServedAgent>, local: Option<LocalControl>) {
    // A message that was admitted just before the removal may be queued just after it.
    let removed_at = clock() + IDLE_CHECK_INTERVAL.as_micros() as i64;
    let mut quiet_checks = 0;
    while quiet_checks < 2 {
        sleep(IDLE_CHECK_INTERVAL).await;
        let is_quiet = has_run_its_queue(&replica, &agent, removed_at).await;
        quiet_checks = if is_quiet { quiet_checks + 1 } else { 0 };
    }
    agent.capacity.configure(0, agent.workers.is_some());
    while agent.capacity.load().running > 0 {
        sleep(IDLE_CHECK_INTERVAL).await;
    }
    if let Some(local) = local {
        local.retired.cancel();
    }
    replica.agents.set_standing(&agent, Standing::Retired);
}

/// Whether a removed agent has no more turns to take. Other replicas may still serve it, and what they
/// queue after its removal here is theirs to run.
async fn has_run_its_queue(replica: &Replica, agent: &ServedAgent, removed_at: i64) -> bool {
    let Ok(backlog) = replica.store.status().backlog().await else { return false };
    let own = backlog.agents.iter().find(|it| *it.agent == *agent.name);
    // A rerun has no place in the queue during its pause, and a new one afterwards.
    if own.is_some_and(|it| it.reruns > 0) {
        return false;
    }
    let oldest = own.and_then(|it| it.queued_since);
    match replica.store.shared() {
        Some(_) => oldest.is_none_or(|since| since > removed_at),
        None => oldest.is_none() && agent.capacity.load().running == 0,
    }
}
