//! A server's settings.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::AgentConfig;
use crate::auth::Auth;
use crate::runtime::Limit;
use crate::store::Storage;
use crate::tasks::Dedupe;

/// Collects a [`Server`](super::Server)'s settings. Only an agent is required.
#[must_use]
pub struct Builder {
    pub(super) agents: Vec<AgentConfig>,
    #[cfg(feature = "admin")]
    pub(super) admin: super::admin::AdminSettings,
    #[cfg(feature = "schedules")]
    pub(super) schedules: BTreeMap<String, crate::Schedule>,
    pub(super) storage: Storage,
    pub(super) drain: Duration,
    pub(super) drain_delay: Duration,
    pub(super) lease: Duration,
    pub(super) dedupe: Dedupe,
    pub(super) retain: Option<Duration>,
    pub(super) public_url: Option<String>,
    pub(super) card_bindings: Option<Vec<String>>,
    pub(super) serves_v0_3: bool,
    pub(super) push_allow: Vec<String>,
    pub(super) push_attempts: Option<u32>,
    pub(super) auth: Vec<Auth>,
    pub(super) back_ends: Vec<String>,
    pub(super) allow_anonymous: bool,
    pub(super) origins: Vec<String>,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<super::Tls>,
    #[cfg(feature = "jwt")]
    pub(super) signing_key: Option<crate::SigningKey>,
    pub(super) max_request_size: usize,
    pub(super) max_task_size: usize,
    pub(super) memory_budget: Option<usize>,
    pub(super) inline_limit: Option<usize>,
    pub(super) max_connections: usize,
    pub(super) max_connection_streams: u32,
    pub(super) max_connection_age: Option<Duration>,
    pub(super) read_timeout: Duration,
    pub(super) caller_rate: Option<u32>,
    pub(super) caller_tasks: Option<usize>,
    pub(super) caller_streams: Option<usize>,
    pub(super) caller_webhooks: usize,
    pub(super) limits: BTreeMap<String, Limit>,
}

impl Builder {
    pub(super) fn new() -> Self {
        Self {
            agents: Vec::new(),
            #[cfg(feature = "admin")]
            admin: Default::default(),
            #[cfg(feature = "schedules")]
            schedules: BTreeMap::new(),
            storage: Storage::sqlite("a2ad.db"),
            drain: Duration::from_secs(25),
            drain_delay: Duration::ZERO,
            lease: Duration::from_secs(10),
            dedupe: Dedupe { recognises_repeats: true, window: Duration::from_secs(24 * 3600) },
            retain: None,
            public_url: None,
            card_bindings: None,
            serves_v0_3: true,
            push_allow: Vec::new(),
            push_attempts: None,
            auth: Vec::new(),
            back_ends: Vec::new(),
            allow_anonymous: false,
            origins: Vec::new(),
            #[cfg(feature = "tls")]
            tls: None,
            #[cfg(feature = "jwt")]
            signing_key: None,
            max_request_size: 16 << 20,
            max_task_size: 256 << 20,
            memory_budget: None,
            inline_limit: None,
            max_connections: 10_000,
            max_connection_streams: 1024,
            max_connection_age: None,
            read_timeout: Duration::from_secs(30),
            caller_rate: None,
            caller_tasks: None,
            caller_streams: None,
            caller_webhooks: 10_000,
            limits: BTreeMap::new(),
        }
    }

    /// Adds an agent. Several need different [tenant](AgentConfig::tenant) names.
    pub fn agent(mut self, agent: impl Into<AgentConfig>) -> Self {
        self.agents.push(agent.into());
        self
    }

    /// Where tasks are kept. The default is the SQLite file `a2ad.db`.
    pub fn storage(self, storage: Storage) -> Self {
        Self { storage, ..self }
    }

    /// How long running turns may take to finish at shutdown. The default is 25 seconds.
    pub fn drain(self, drain: Duration) -> Self {
        Self { drain, ..self }
    }

    /// How long [`Server::serve`](crate::Server::serve) goes on taking work after its signal, while it
    /// reports that it is not ready. This gives a load balancer time to notice. The default is zero.
    pub fn drain_delay(self, drain_delay: Duration) -> Self {
        Self { drain_delay, ..self }
    }

    /// How long a silent replica keeps its work, and how long a commit that the store refuses is
    /// tried again. The default is 10 seconds.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Gives the same message from the same caller the same task or reply for this long. The default
    /// is 24 hours, and a shorter [`retain`](Self::retain) shortens it.
    pub fn dedupe(self, window: Duration) -> Self {
        Self { dedupe: Dedupe { recognises_repeats: true, window }, ..self }
    }

    /// Takes every message that a client sends as a new one, even if it is a repeat.
    pub fn without_dedupe(self) -> Self {
        Self { dedupe: Dedupe { recognises_repeats: false, ..self.dedupe }, ..self }
    }

    /// Removes tasks this long after they end. By default nothing is removed.
    pub fn retain(self, age: Duration) -> Self {
        Self { retain: Some(age), ..self }
    }

    /// The URL that cards advertise. By default it is the URL at which the card was requested.
    pub fn public_url(self, url: impl Into<String>) -> Self {
        Self { public_url: Some(url.into()), ..self }
    }

    /// The interfaces that cards list, in this order, out of `jsonrpc`, `rest` and `grpc`. That is
    /// also the default. All three are served whatever the cards list.
    pub fn card_bindings(self, bindings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { card_bindings: Some(bindings.into_iter().map(Into::into).collect()), ..self }
    }

    /// Refuses A2A 0.3, and leaves its fields out of cards, for clients that take no unknown field.
    pub fn without_v0_3(self) -> Self {
        Self { serves_v0_3: false, ..self }
    }

    /// Lets webhooks reach a loopback, private or link-local host, address or CIDR range.
    pub fn push_allow(mut self, target: impl Into<String>) -> Self {
        self.push_allow.push(target.into());
        self
    }

    /// How often a delivery is tried before its webhook is given up. By default it is tried for
    /// three days.
    pub fn push_attempts(self, push_attempts: u32) -> Self {
        Self { push_attempts: Some(push_attempts), ..self }
    }

    /// Adds a way to authenticate. Once there is one, every call needs credentials.
    pub fn auth(mut self, auth: Auth) -> Self {
        self.auth.push(auth);
        self
    }

    /// Allows listening beyond loopback without authentication.
    pub fn allow_anonymous(self) -> Self {
        Self { allow_anonymous: true, ..self }
    }

    /// Lets this caller, such as `key:backend`, name a user in the header `A2A-On-Behalf-Of`. Each user is
    /// then a caller of their own, named as in `user:key:backend/ann`.
    pub fn may_act_for(mut self, caller: impl Into<String>) -> Self {
        self.back_ends.push(caller.into());
        self
    }

    /// Lets web pages from this origin call the server.
    pub fn allow_origin(mut self, origin: impl Into<String>) -> Self {
        self.origins.push(origin.into());
        self
    }

    /// Serves TLS in place of plain text.
    #[cfg(feature = "tls")]
    pub fn tls(self, tls: super::Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Signs the agent cards.
    #[cfg(feature = "jwt")]
    pub fn signing_key(self, key: crate::SigningKey) -> Self {
        Self { signing_key: Some(key), ..self }
    }

    /// The most bytes in a request, after decompression, and in one event from an agent. The
    /// default is 16 MiB.
    pub fn max_request_size(self, max_request_size: usize) -> Self {
        Self { max_request_size, ..self }
    }

    /// The most bytes in all the events of one task. The default is 256 MiB.
    pub fn max_task_size(self, max_task_size: usize) -> Self {
        Self { max_task_size, ..self }
    }

    /// The most bytes that calls and turns hold at once. It must be at least twice the largest task
    /// and 16 times the largest request. The default is that, or 512 MiB if that is more.
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { memory_budget: Some(bytes), ..self }
    }

    /// Shows clients a link in place of each text or file of an artifact that is larger than this.
    pub fn inline_limit(self, bytes: usize) -> Self {
        Self { inline_limit: Some(bytes), ..self }
    }

    /// The most connections served at once. The default is 10,000.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// The most calls and streams at once on one HTTP/2 connection. A client holds back any more
    /// until one ends, or opens another connection. The default is 1,024.
    pub fn max_connection_streams(self, max_connection_streams: u32) -> Self {
        Self { max_connection_streams, ..self }
    }

    /// Asks clients to reconnect after about this long, so that they spread over new replicas.
    /// Calls and streams in progress go on.
    pub fn max_connection_age(self, age: Duration) -> Self {
        Self { max_connection_age: Some(age), ..self }
    }

    /// How long a client may take over a handshake, its headers or its body. The default is 30
    /// seconds.
    pub fn read_timeout(self, read_timeout: Duration) -> Self {
        Self { read_timeout, ..self }
    }

    /// The most calls a second from one caller to one replica.
    pub fn caller_rate(self, calls: u32) -> Self {
        Self { caller_rate: Some(calls), ..self }
    }

    /// The most running and queued tasks that one caller has on one replica.
    pub fn caller_tasks(self, tasks: usize) -> Self {
        Self { caller_tasks: Some(tasks), ..self }
    }

    /// The most streams that one caller has open on one replica.
    pub fn caller_streams(self, streams: usize) -> Self {
        Self { caller_streams: Some(streams), ..self }
    }

    /// The most unfinished webhooks that one caller has on one replica. The default is 10,000.
    pub fn caller_webhooks(self, caller_webhooks: usize) -> Self {
        Self { caller_webhooks, ..self }
    }

    /// Defines a limit that steps [name](crate::Step::limit), in place of any earlier one of that name.
    pub fn limit(mut self, name: impl Into<String>, limit: Limit) -> Self {
        self.limits.insert(name.into(), limit);
        self
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Builder")
            .field("agents", &self.agents)
            .field("storage", &self.storage)
            .finish_non_exhaustive()
    }
}
