//! Choosing the interface at which to call an upstream.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use tokio::time::timeout;
use url::Url;

use super::UpstreamSettings;
use super::answer_memory::AnswerMemory;
use super::binding::{Binding, CALL_TIMEOUT, UpstreamError};
use super::grpc::Grpc;
use super::http::{Dialect, Http};
use crate::basics::net::{is_http, is_loopback};
use crate::proto::{AgentCard, AgentInterface, is_our_version, new_id, v0_3};

/// How long an interface may take to answer. The upstream is awake by then, since it gave its card.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Connection {
    pub(super) card: AgentCard,
    pub(super) interface: Interface,
    pub(super) binding: Box<dyn Binding>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Interface {
    /// This is `None` for gRPC.
    dialect: Option<Dialect>,
    url: Url,
    tenant: String,
}

impl Connection {
    /// Uses the first of the card's interfaces that answers. After those it tries the origin that
    /// the operator gave, since a card often names an address that exists only inside a container.
    pub(super) async fn open(
        settings: &UpstreamSettings,
        card: AgentCard,
        card_url: &Url,
    ) -> Result<Self, UpstreamError> {
        let listed = Vec::from_iter(
            card.supported_interfaces.iter().filter_map(|it| Interface::read(it, card_url)),
        );
        let moved = listed.iter().flat_map(|interface| interface.at_origin_of(card_url));
        let mut failures = Vec::new();
        let mut queue = VecDeque::new();
        for interface in listed.iter().cloned().chain(moved) {
            if queue.iter().all(|(queued, _)| *queued != interface) {
                queue.push_back((interface, PROBE_TIMEOUT));
            }
        }
        while let Some((interface, limit)) = queue.pop_front() {
            // The card's own origin has just answered over HTTP.
            let is_known = listed.contains(&interface)
                && interface.dialect.is_some()
                && interface.url.origin() == card_url.origin();
            match timeout(limit, interface.connect(settings, !is_known)).await {
                Ok(Ok(binding)) => {
                    if !failures.is_empty() {
                        tracing::warn!(%interface, passed_over = failures.join("; "), "using another interface of the upstream");
                    }
                    return Ok(Self { card, interface, binding });
                }
                Ok(Err(problem)) => failures.push(format!("{interface}: {problem}")),
                Err(_) => {
                    failures.push(format!("{interface}: no answer within {limit:?}"));
                    // It may be starting cold, so it gets longer if no other answers.
                    queue.extend((limit < CALL_TIMEOUT).then_some((interface, CALL_TIMEOUT)));
                }
            }
        }
        Err(UpstreamError::Down(match failures.is_empty() {
            true => "its card lists no interface that a2ad speaks: any binding of A2A 1.0, or JSON-RPC of 0.3".into(),
            false => format!("no interface in its card can be used: {}", failures.join("; ")),
        }))
    }

    /// Checks that the agent answers at the chosen interface, even if its origin is known to be up.
    pub(super) async fn probe(&self, settings: &UpstreamSettings) -> Result<(), String> {
        let probed = timeout(CALL_TIMEOUT, self.interface.connect(settings, true)).await;
        probed.map_err(|_| format!("no answer within {CALL_TIMEOUT:?}"))?.map(drop)
    }

    pub(super) fn streams(&self) -> bool {
        self.card.capabilities.as_ref().is_some_and(|capabilities| capabilities.streaming())
    }

    /// A subscription in 0.3 opens without the task, so nothing shows which events it has missed.
    pub(super) fn can_subscribe(&self) -> bool {
        self.streams() && self.interface.dialect != Some(Dialect::OldJsonRpc)
    }
}

impl Interface {
    /// Returns `None` for an interface that a2ad does not speak.
    fn read(listed: &AgentInterface, card_url: &Url) -> Option<Self> {
        let version = &listed.protocol_version;
        let is_current = is_our_version(version) || version.is_empty();
        let dialect = match &*listed.protocol_binding.to_ascii_uppercase() {
            "JSONRPC" if v0_3::is_its_version(version) => Some(Dialect::OldJsonRpc),
            "JSONRPC" if is_current => Some(Dialect::JsonRpc),
            "HTTP+JSON" if is_current => Some(Dialect::Rest),
            "GRPC" if is_current => None,
            _ => return None,
        };
        let url = match (dialect, listed.url.split_once("://")) {
            (Some(_), _) => card_url.join(&listed.url),
            // A bare `host:port` is taken to be as secure as the card that gave it.
            (None, None) => format!("{}://{}", card_url.scheme(), listed.url).parse(),
            (None, Some(("https" | "grpcs", address))) => format!("https://{address}").parse(),
            (None, Some((_, address))) => format!("http://{address}").parse(),
        };
        let url = url.ok().filter(is_http)?;
        Some(Self { dialect, url, tenant: listed.tenant.clone() })
    }

    /// This interface at the card's origin: under any prefix that the card was found at, and then without it.
    fn at_origin_of(&self, card_url: &Url) -> [Self; 2] {
        let prefix = card_url.path().split_once("/.well-known/").map_or("", |(prefix, _)| prefix);
        let path = self.url.path();
        [if path.starts_with(prefix) { "" } else { prefix }, ""].map(|prefix| {
            let mut url = card_url.clone();
            url.set_path(&format!("{prefix}{path}"));
            url.set_query(self.url.query());
            Self { url, ..self.clone() }
        })
    }

    async fn connect(
        &self,
        settings: &UpstreamSettings,
        probe: bool,
    ) -> Result<Box<dyn Binding>, String> {
        if is_loopback(&self.url) && !is_loopback(&settings.url) {
            return Err("that address means the upstream's own machine".into());
        }
        if !settings.may_call(&self.url) {
            return Err(
                "the token is not sent to another origin unless upstream-allow-origin lists it"
                    .into(),
            );
        }
        let url = self.url.clone();
        let tenant = self.tenant.clone();
        let binding: Box<dyn Binding> = match self.dialect {
            None => Box::new(Grpc::new(&url, tenant).map_err(|cause| cause.to_string())?),
            Some(dialect) => {
                let client = settings.client(&url).map_err(|cause| cause.to_string())?;
                Box::new(Http { client, url, tenant, dialect })
            }
        };
        // Asking for a task that does not exist is harmless, and any answer of the agent's will do.
        if probe
            && let Err(error) =
                binding.get(settings.headers.clone(), &AnswerMemory::default(), &new_id()).await
            && error.is_outage()
        {
            return Err(error.to_string());
        }
        Ok(binding)
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let binding = match self.dialect {
            None => "1.0 over gRPC",
            Some(Dialect::JsonRpc) => "1.0 over JSON-RPC",
            Some(Dialect::OldJsonRpc) => "0.3 over JSON-RPC",
            Some(Dialect::Rest) => "1.0 over REST",
        };
        // The query is left out, since it can hold a secret.
        write!(
            formatter,
            "A2A {binding} at {}{}",
            self.url.origin().ascii_serialization(),
            self.url.path()
        )
    }
}
