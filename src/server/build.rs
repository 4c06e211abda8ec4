//! Checking the settings, and putting a server together from them.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use tokio::sync::mpsc;
use url::Url;

use super::agent_set::AgentSet;
use super::listener::ListenSettings;
use super::{Builder, Server};
use crate::auth::{Authenticator, check_entry};
use crate::basics::budget::Budget;
use crate::basics::net::parse_http_url;
use crate::error::SetupError;
use crate::protocols::{CardBinding, Protocols, Publisher, webhook_encoder};
use crate::push::{Allowlist, WebhookDispatcher};
use crate::runtime::{
    DamageHandler, LeaseRenewer, LogReader, Quota, Replica, ReplicaLimits, StatusReporter, Sweeper,
};
use crate::store::Store;
use crate::tasks::{Dedupe, Tasks};
use crate::transport::{BrowserPolicy, PublicAddress, RequestHandler};

const SHORTEST_LEASE: Duration = Duration::from_millis(500);
const LONGEST_SETTING: Duration = Duration::from_secs(100 * 365 * 86_400);

/// SQLite and PostgreSQL both limit one value to about 1 GB.
const LARGEST_REQUEST: usize = 512 << 20;

const DEFAULT_BUDGET: usize = 512 << 20;

/// How many damaged tasks may wait to be failed.
const DAMAGE_REPORTS: usize = 256;

impl Builder {
    /// Checks the settings for a server that would listen on `address`, without opening the store.
    pub fn check(&self, address: SocketAddr) -> Result<(), SetupError> {
        self.parse()?;
        #[cfg(feature = "schedules")]
        self.plans(&self.schemes())?;
        self.bindings()?;
        self.listening().check(address)
    }

    /// Opens the store, starts any local workers, and resumes the unfinished work in it.
    pub async fn build(self) -> Result<Server, SetupError> {
        let (public_url, allowlist, browsers) = self.parse()?;
        #[cfg(feature = "schedules")]
        let plans = self.plans(&self.schemes())?;
        let listening = self.listening();
        let certificates = self.takes_certificates();
        let bindings = self.bindings()?;
        #[cfg(feature = "admin")]
        let admin = self.admin.bind().await?;
        let budget = self.memory_budget.unwrap_or(DEFAULT_BUDGET.max(self.least_budget()));
        let budget = Budget::new(budget);
        let authenticator = Authenticator::new(self.auth, certificates);
        authenticator.set_back_ends(self.back_ends);
        let store: Arc<dyn Store> = self.storage.open().await?.into();
        let lease = LeaseRenewer::new(store.clone(), self.lease);

        let (report_damage, damaged) = mpsc::channel(DAMAGE_REPORTS);
        let (start_webhook, due_webhooks) = mpsc::unbounded_channel();
        let reader = LogReader::new(store, budget, self.max_request_size, report_damage);
        let limits = ReplicaLimits {
            task_size: self.max_task_size,
            caller_turns: self.caller_tasks,
            caller_webhooks: Some(self.caller_webhooks),
        };
        let replica = Replica::new(reader, limits, start_webhook);
        replica.limits.configure(self.limits);
        replica.schemes.get_or_init(|| authenticator.prefixes());
        let push = WebhookDispatcher::new(
            replica.clone(),
            due_webhooks,
            allowlist,
            self.push_attempts,
            self.inline_limit,
            webhook_encoder,
        );
        let damage_handler = DamageHandler { replica: replica.clone(), damaged: damaged.into() };
        // A repeat is answered from its task, so it cannot be recognised for longer than that is kept.
        let window = self.dedupe.window.min(self.retain.unwrap_or(Duration::MAX));
        let sweeper =
            Sweeper { replica: replica.clone(), retain: self.retain, dedupe_window: window };

        let tasks = Tasks {
            replica: replica.clone(),
            push,
            size_limit: self.max_request_size,
            dedupe: Dedupe { window, ..self.dedupe },
            inline_limit: self.inline_limit,
            streams: Quota::new("open streams", self.caller_streams),
            rate: Default::default(),
        };
        tasks.set_rate(self.caller_rate);
        let publisher = Publisher::new(bindings);
        #[cfg(feature = "jwt")]
        let publisher = publisher.with_key(self.signing_key);
        // A card's signature must not vouch for a host that the client made up.
        let address =
            PublicAddress { url: public_url.map(Arc::new), trusts_host: !publisher.signs() };
        let handler =
            Arc::new(RequestHandler::new(tasks, authenticator, address, self.read_timeout));
        let protocols = Protocols::new(handler.clone(), publisher, self.serves_v0_3);
        let reporter = StatusReporter::new(replica.clone());
        let mut agents = AgentSet::new(handler.clone(), reporter.clone(), self.lease);
        agents.replace(self.agents).await?;
        lease.renew().await.map_err(|cause| {
            SetupError::new(format!("cannot write to {}: {cause}", self.storage))
        })?;
        // Paused agents are known before any work is recovered.
        reporter.report().await.map_err(|cause| {
            SetupError::new(format!("cannot write to {}: {cause}", self.storage))
        })?;
        #[cfg(feature = "schedules")]
        let scheduler = crate::schedules::Scheduler::new(handler.clone());
        #[cfg(feature = "admin")]
        let admin = admin
            .map(|it| {
                self.admin.port(
                    it,
                    &handler,
                    &reporter,
                    &browsers,
                    #[cfg(feature = "schedules")]
                    &scheduler,
                )
            })
            .transpose()?;
        let background = super::background::BackgroundTasks::start(
            handler.clone(),
            reporter,
            lease,
            damage_handler,
            sweeper,
            self.lease,
        )
        .await;
        #[cfg(feature = "schedules")]
        scheduler.configure(plans);
        Ok(Server {
            #[cfg(feature = "schedules")]
            scheduler,
            #[cfg(feature = "admin")]
            admin,
            handler,
            protocols,
            replica,
            background,
            agents: Arc::new(agents.into()),
            listening,
            browsers,
            drain: self.drain,
            drain_delay: self.drain_delay,
        })
    }

    /// The smallest memory budget in which one caller can send the largest request and read the largest task.
    fn least_budget(&self) -> usize {
        self.max_task_size.saturating_mul(2).max(self.max_request_size.saturating_mul(16))
    }

    fn takes_certificates(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls.as_ref().is_some_and(super::Tls::takes_certificates);
        #[cfg(not(feature = "tls"))]
        false
    }

    fn schemes(&self) -> Vec<&'static str> {
        Authenticator::prefixes_of(&self.auth, self.takes_certificates())
    }

    fn is_anonymous(&self) -> bool {
        self.auth.is_empty() && !self.takes_certificates()
    }

    fn listening(&self) -> ListenSettings {
        ListenSettings {
            anonymous: self.is_anonymous(),
            allow_anonymous: self.allow_anonymous,
            #[cfg(feature = "tls")]
            tls: self.tls.clone(),
            max_connections: self.max_connections,
            max_streams: self.max_connection_streams,
            max_age: self.max_connection_age,
            read_timeout: self.read_timeout,
        }
    }

    pub(super) fn check_agents(&self, schemes: &[&str]) -> Result<(), SetupError> {
        let mut names = HashSet::new();
        for agent in &self.agents {
            agent.check(schemes, &self.agents)?;
            require(
                names.insert(&agent.name),
                &format!("two agents have the tenant name {:?}", agent.name),
            )?;
        }
        require(!names.is_empty(), "a server needs an agent")
    }

    fn parse(&self) -> Result<(Option<Url>, Allowlist, BrowserPolicy), SetupError> {
        let schemes = self.schemes();
        self.check_agents(&schemes)?;
        self.check_back_ends(&schemes)?;
        Authenticator::check(&self.auth)?;
        #[cfg(feature = "admin")]
        self.admin.check(&schemes)?;
        self.check_numbers()?;
        let public_url = self.public_url.as_deref().map(public_url).transpose()?;
        let browsers = BrowserPolicy::new(&self.origins, public_url.as_ref())?;
        Ok((public_url, Allowlist::new(&self.push_allow)?, browsers))
    }

    pub(super) fn check_back_ends(&self, schemes: &[&str]) -> Result<(), SetupError> {
        if schemes.is_empty() && !self.back_ends.is_empty() {
            return Err(SetupError::new(
                "may-act-for names a caller, but the server has no authentication",
            ));
        }
        let checked = self.back_ends.iter().try_for_each(|entry| check_entry(entry, schemes));
        checked.map_err(|problem| SetupError::new(format!("may-act-for: {problem}")))
    }

    fn bindings(&self) -> Result<Vec<CardBinding>, SetupError> {
        let Some(names) = &self.card_bindings else { return Ok(CardBinding::DEFAULT_ORDER.into()) };
        let mut bindings = Vec::new();
        for name in names {
            let problem = format!(
                "card-bindings has {name:?} twice, or it is none of jsonrpc, rest and grpc"
            );
            let binding = CardBinding::named(name).filter(|it| !bindings.contains(it));
            bindings.push(binding.ok_or_else(|| SetupError::new(problem))?);
        }
        require(!bindings.is_empty(), "card-bindings needs at least one binding").map(|()| bindings)
    }

    pub(super) fn check_numbers(&self) -> Result<(), SetupError> {
        let times = [
            ("lease", Some(self.lease)),
            ("read-timeout", Some(self.read_timeout)),
            ("max-connection-age", self.max_connection_age),
            ("dedupe-window", Some(self.dedupe.window)),
            ("retain", self.retain),
        ];
        for (name, time) in times {
            let sane = time.is_none_or(|time| !time.is_zero() && time <= LONGEST_SETTING);
            require(sane, &format!("{name} must be more than 0 and at most 100 years"))?;
        }
        let counts = [
            ("max-request-size", Some(self.max_request_size)),
            ("max-task-size", Some(self.max_task_size)),
            ("max-connections", Some(self.max_connections)),
            ("max-connection-streams", Some(self.max_connection_streams as usize)),
            ("push-attempts", self.push_attempts.map(|attempts| attempts as usize)),
            ("caller-rate", self.caller_rate.map(|rate| rate as usize)),
            ("caller-tasks", self.caller_tasks),
            ("caller-streams", self.caller_streams),
            ("caller-webhooks", Some(self.caller_webhooks)),
        ];
        for (name, count) in counts {
            require(count != Some(0), &format!("{name} must be more than 0"))?;
        }
        for (name, limit) in &self.limits {
            limit.check(name)?;
        }
        require(self.lease >= SHORTEST_LEASE, "lease must be at least 500ms")?;
        require(
            self.max_request_size <= LARGEST_REQUEST,
            "max-request-size must be at most 512MiB",
        )?;
        if let Some(budget) = self.memory_budget.filter(|budget| *budget < self.least_budget()) {
            let [task, request] = [2, 16].map(|share| ByteSize((budget / share) as u64));
            return Err(SetupError::new(format!(
                "this memory-budget needs a max-task-size of at most {task} and a max-request-size of at most {request}"
            )));
        }
        Ok(())
    }
}

fn require(condition: bool, problem: &str) -> Result<(), SetupError> {
    if condition { Ok(()) } else { Err(SetupError::new(problem)) }
}

fn public_url(text: &str) -> Result<Url, SetupError> {
    let plain = |url: &Url| url.username().is_empty() && url.query().or(url.fragment()).is_none();
    let refusal = || {
        SetupError::new(
            "the public URL must be like https://agent.example or http://host:port/path",
        )
    };
    parse_http_url(text).filter(plain).ok_or_else(refusal)
}
