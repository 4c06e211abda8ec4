//! An agent with the settings that it is served under.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use crate::auth::{check_entry, check_entry_or_user};
use crate::error::SetupError;
use crate::proto::AgentCard;
use crate::protocols::is_agent_name;
use crate::runtime::{Agent, DynAgent, Overlap, Rules, WorkerHost};

/// An agent and how it is served. A bare agent converts into one with the defaults.
#[must_use]
pub struct AgentConfig {
    pub(super) agent: Arc<dyn DynAgent>,
    revision: Option<u64>,
    pub(super) name: String,
    pub(super) card: AgentCard,
    pub(super) extended_card: Option<AgentCard>,
    pub(super) callers: Vec<String>,
    pub(super) callees: Vec<String>,
    pub(super) rules: Rules,
    pub(super) workers: Option<Arc<dyn WorkerHost>>,
}

impl AgentConfig {
    /// Serves `agent` as the default one, to every caller.
    pub fn new(agent: impl Agent) -> Self {
        let concurrency = Agent::concurrency(&agent);
        Self {
            agent: Arc::new(agent),
            revision: None,
            name: String::new(),
            card: AgentCard::default(),
            extended_card: None,
            callers: Vec::new(),
            callees: Vec::new(),
            rules: Rules {
                concurrency,
                queue: 1000,
                max_attempts: None,
                joins_text: true,
                ..Rules::default()
            },
            workers: None,
        }
    }

    /// Serves the agent under a name, which clients give as `tenant` or as a path prefix.
    pub fn tenant(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Card fields that win over the agent's own. Setting the `streaming` or `push_notifications`
    /// capability to false turns that feature off. The server supplies the interfaces, the
    /// security fields and the signature.
    pub fn card(self, card: AgentCard) -> Self {
        Self { card, ..self }
    }

    /// Serves an extended card: the public one, with these descriptive fields in place of its own.
    pub fn extended_card(self, card: AgentCard) -> Self {
        Self { extended_card: Some(card), ..self }
    }

    /// Adds a caller, such as `key:alice`, to those that may use the agent. `key:*` adds all of that
    /// scheme. If none is added, all may, except as [`Auth::trusted_header`](crate::Auth::trusted_header) says.
    pub fn allow_caller(mut self, caller: impl Into<String>) -> Self {
        self.callers.push(caller.into());
        self
    }

    /// Adds an agent of this server to those that this one may [call](crate::TaskHandle::call). It may
    /// call none by default. The default agent's name is empty.
    pub fn calls(mut self, agent: impl Into<String>) -> Self {
        self.callees.push(agent.into());
        self
    }

    /// How many turns run at once on each replica. The default is the [agent's own](Agent::concurrency).
    pub fn concurrency(mut self, turns: usize) -> Self {
        self.rules.concurrency = turns;
        self
    }

    /// How many more turns may wait as submitted tasks on each replica. The default is 1,000.
    pub fn queue(mut self, turns: usize) -> Self {
        self.rules.queue = turns;
        self
    }

    /// What happens to a message for a conversation that has a running turn. It wins over what workers
    /// declare. By default it is queued if the agent [uses memory](Agent::uses_memory), and else runs at once.
    pub fn overlap(mut self, overlap: Overlap) -> Self {
        self.rules.overlap = Some(overlap);
        self
    }

    /// Fails a turn that runs for longer than this. Time in the queue and [parked](crate::TaskHandle::wait)
    /// does not count. There is no limit by default.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.rules.timeout = Some(limit);
        self
    }

    /// How often a turn may be started when its server or worker dies under it. The default is 5 for a
    /// [resumable](crate::Agent::is_resumable) turn, and 1 for any other, since a rerun repeats side effects.
    /// A drain uses up no attempt, and a finished step starts the count again.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.rules.max_attempts = Some(attempts);
        self
    }

    /// Whether text that is appended to an artifact reads back as one part. Streams carry each chunk
    /// either way. It is on by default.
    pub fn join_text(mut self, joins: bool) -> Self {
        self.rules.joins_text = joins;
        self
    }

    /// Gives a turn only this many of the last messages in its [task](crate::Incoming::task).
    pub fn input_history(mut self, messages: usize) -> Self {
        self.rules.input_history = Some(messages);
        self
    }

    /// Whether the [task](crate::Incoming::task) that a turn is given has its artifacts. It has by default.
    pub fn input_artifacts(mut self, has_them: bool) -> Self {
        self.rules.omits_input_artifacts = !has_them;
        self
    }

    /// Identifies what the agent was made from, such as its command or its URL. A
    /// [reload](crate::Reloader::reload) that finds the same revision keeps the agent that it has, and takes
    /// only the other settings. An agent without a revision is always replaced.
    pub fn revision(self, revision: impl Hash) -> Self {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(revision);
        Self { revision: Some(hash), ..self }
    }

    /// Takes the agent of `earlier` if the revision is the same. Returns whether nothing at all differs.
    pub(super) fn carry_over(&mut self, earlier: &Self) -> bool {
        let Self {
            agent,
            revision,
            name: _,
            card,
            extended_card,
            callers,
            callees,
            rules,
            workers,
        } = earlier;
        if revision.is_none()
            || self.revision != *revision
            || self.workers.is_some() != workers.is_some()
        {
            return false;
        }
        self.agent = agent.clone();
        self.workers = workers.clone();
        (&self.card, &self.extended_card, &self.callers, &self.callees, &self.rules)
            == (card, extended_card, callers, callees, rules)
    }

    pub(crate) fn with_workers(self, host: Arc<dyn WorkerHost>) -> Self {
        Self { workers: Some(host), ..self }
    }

    /// `schemes` has the prefixes of the names that the server gives to callers.
    pub(super) fn check(&self, schemes: &[&str], agents: &[Self]) -> Result<(), SetupError> {
        let anonymous = schemes.is_empty();
        let name = &self.name;
        let workers = self.workers.iter().flat_map(|host| host.allowed());
        let workers = Vec::from_iter(workers.filter(|it| !(anonymous && *it == "anonymous")));
        let problem = if !is_agent_name(name) {
            "its name is reserved, or is not a letter or digit and up to 63 of those, `-`, `_` and `.`".into()
        } else if self.rules.concurrency == 0
            || self.rules.max_attempts == Some(0)
            || self.rules.timeout == Some(Duration::ZERO)
        {
            "concurrency, max-attempts and timeout must be more than 0".into()
        } else if let Some(callee) =
            self.callees.iter().find(|name| agents.iter().all(|it| it.name != **name))
        {
            format!("it calls {callee:?}, but the server has no agent of that name")
        } else if anonymous && !self.callers.is_empty() {
            "it is limited to named callers, but the server has no authentication".into()
        } else if anonymous && !workers.is_empty() {
            "the server has no authentication, so allow-worker can only be `anonymous`".into()
        } else if let Err(problem) = self
            .callers
            .iter()
            .try_for_each(|entry| check_entry_or_user(entry, schemes))
            .and_then(|()| workers.iter().try_for_each(|entry| check_entry(entry, schemes)))
        {
            problem
        } else {
            return Ok(());
        };
        let agent = if name.is_empty() {
            "the default agent".into()
        } else {
            format!("the agent {name:?}")
        };
        Err(SetupError::new(format!("{agent}: {problem}")))
    }
}

impl<A: Agent> From<A> for AgentConfig {
    fn from(agent: A) -> Self {
        Self::new(agent)
    }
}

impl fmt::Debug for AgentConfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("AgentConfig").field("tenant", &self.name).finish_non_exhaustive()
    }
}
