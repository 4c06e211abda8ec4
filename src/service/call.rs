//! What every call carries beside its request, and the checks that every call passes.

use std::sync::{Arc, OnceLock};

use http::HeaderMap;
use uuid::Uuid;

use super::{Address, Service};
use crate::auth::{Access, Credentials, Peer};
use crate::basics::trace::Trace;
use crate::error::{Error, Kind, Result};
use crate::runtime::{ServedAgent, parse_task_id};
use crate::store::{Head, Scope};
use crate::task::{InlineLimit, View, check};

pub(crate) struct Call {
    pub(crate) caller: Arc<str>,
    pub(crate) options: CallOptions,
    pub(crate) access: Access,
    active_extensions: OnceLock<Vec<String>>,
}

/// What a transport has read from a request's headers.
pub(crate) struct CallOptions {
    pub(crate) trace: Trace,
    pub(crate) address: Address,
    /// The number of the last event that a subscriber has seen.
    pub(crate) resume_after: Option<i64>,
    /// The extensions that the client asks for.
    pub(crate) extensions: Vec<String>,
    /// The call came in A2A 0.3, so a webhook that it registers is called in that version.
    pub(crate) is_v0_3: bool,
    /// The call's id in JSON-RPC, if that is a UUID. A proxy's retry has the same.
    pub(crate) call_id: Option<Uuid>,
}

impl Call {
    pub(crate) fn new(caller: Arc<str>, options: CallOptions) -> Self {
        Self { caller, options, access: Access::default(), active_extensions: OnceLock::new() }
    }

    /// The requested extensions that the agent declares, once the call has reached one.
    pub(crate) fn extensions(&self) -> &[String] {
        self.active_extensions.get().map_or(&[], Vec::as_slice)
    }
}

/// The agent that a call is for, and the scope of the tasks that its caller may see.
pub(super) struct Target {
    pub(super) agent: Arc<ServedAgent>,
    pub(super) scope: Scope,
}

impl Service {
    /// Identifies the caller, and applies the connection limit and the caller's rate limit. This
    /// runs before the request's body is read.
    pub(crate) async fn admit(&self, headers: &HeaderMap, peer: &Peer) -> Result<Arc<str>> {
        if let Some(limit) = peer.over_limit {
            return Err(
                Kind::TooMany.because(format!("the limit of {limit} connections is reached"))
            );
        }
        let caller = self.authenticator.identify(headers, peer).await?;
        if let Some((limit, rate)) = self.rate.load().as_deref()
            && rate.check_key(&caller).is_err()
        {
            return Err(Kind::TooMany
                .because(format!("the limit of {limit} calls a second per caller is reached")));
        }
        Ok(caller)
    }

    /// Checks that a call in progress would still be let in. One whose agent is removed goes on.
    pub(crate) async fn check_again(&self, credentials: &Credentials) -> Result<()> {
        if !self.authenticator.still_accepts(credentials).await {
            return Err(Kind::Unauthenticated.because(
                "the credentials have expired or been withdrawn; a task that they started goes on",
            ));
        }
        match credentials.agent.get().and_then(|name| self.agent(name).ok()) {
            Some(agent) => agent.callers.check(&credentials.caller),
            None => Ok(()),
        }
    }

    pub(super) async fn target(&self, call: &Call, name: &str) -> Result<Target> {
        let agent = self.agent(name)?;
        agent.callers.check(&call.caller)?;
        call.access.tie_to(&agent.name);
        if !call.options.extensions.is_empty() {
            let declared = agent.description.extension_uris().await.into_iter();
            let active = declared.filter(|uri| call.options.extensions.contains(uri)).collect();
            call.active_extensions.get_or_init(|| active);
        }
        let scope = Scope { agent: agent.name.clone(), caller: call.caller.clone() };
        Ok(Target { agent, scope })
    }

    pub(super) fn agent(&self, name: &str) -> Result<Arc<ServedAgent>> {
        check::id("tenant", name)?;
        self.replica.agents.served(name).ok_or_else(|| match name {
            "" => Error::invalid("tenant", "is required, since this server has no default agent"),
            _ => Error::invalid("tenant", format!("this server has no agent named {name:?}")),
        })
    }

    /// The URL below which the agent's REST routes are, as the client knows it.
    pub(super) fn agent_url(&self, call: &Call, scope: &Scope) -> String {
        // A service that is mounted in another server may not know its address.
        let base = self.publisher.base(&call.options.address).map(String::from).unwrap_or_default();
        format!("{}/{}", base.trim_end_matches('/'), scope.agent).trim_end_matches('/').into()
    }

    /// How this client is shown a task, with its last `history` messages.
    pub(super) fn view(&self, call: &Call, scope: &Scope, history: Option<usize>) -> View {
        let limit = |bytes| InlineLimit { bytes, agent_url: self.agent_url(call, scope) };
        View { history, inline_limit: self.inline_limit.map(limit), ..View::default() }
    }

    pub(super) async fn head(&self, target: &Target, field: &str, id: &str) -> Result<Head> {
        self.reader.head(&target.scope, task_id(field, id)?).await
    }
}

pub(super) fn task_id(field: &str, id: &str) -> Result<Uuid> {
    check::required_id(field, id)?;
    parse_task_id(id)
}
