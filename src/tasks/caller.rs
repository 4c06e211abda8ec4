//! Who is calling, and which agent and tasks that caller may reach.

use std::sync::{Arc, OnceLock};

use uuid::Uuid;

use super::{BaseUrl, Tasks};
use crate::auth::Access;
use crate::basics::trace::Trace;
use crate::error::{Error, Result};
use crate::runtime::{ServedAgent, parse_task_id};
use crate::store::{Head, Scope};
use crate::task::{InlineLimit, View, check};

/// Who makes one call, and what the call carries beside its request.
pub(crate) struct Caller {
    pub(crate) name: Arc<str>,
    pub(crate) access: Access,
    pub(crate) trace: Trace,
    pub(crate) base_url: BaseUrl,
    /// The extensions that the caller asks for.
    pub(crate) extensions: Vec<String>,
    /// The operator who answers a question in this caller's place.
    pub(super) operator: Option<Arc<str>>,
    active_extensions: OnceLock<Vec<String>>,
}

impl Caller {
    pub(crate) fn new(name: Arc<str>) -> Self {
        Self {
            name,
            access: Access::default(),
            trace: Trace::default(),
            base_url: BaseUrl::default(),
            extensions: Vec::new(),
            operator: None,
            active_extensions: OnceLock::new(),
        }
    }

    /// The requested extensions that the agent declares, once the call has reached one.
    pub(crate) fn active_extensions(&self) -> &[String] {
        self.active_extensions.get().map_or(&[], Vec::as_slice)
    }
}

/// The agent that a call is for, and the scope of the tasks that its caller may see.
pub(super) struct Target {
    pub(super) agent: Arc<ServedAgent>,
    pub(super) scope: Scope,
}

impl Tasks {
    /// Checks that an agent still lets a caller in. A call whose agent is removed goes on.
    pub(crate) fn check_still_allowed(&self, caller: &Arc<str>, agent: &str) -> Result<()> {
        match self.replica.agents.served(agent) {
            Some(agent) => agent.callers.check(caller),
            None => Ok(()),
        }
    }

    /// The agent of this name, if the caller may use it.
    pub(crate) async fn agent_for(&self, caller: &Caller, name: &str) -> Result<Arc<ServedAgent>> {
        Ok(self.target(caller, name).await?.agent)
    }

    pub(super) async fn target(&self, caller: &Caller, name: &str) -> Result<Target> {
        let agent = self.agent(name)?;
        agent.callers.check(&caller.name)?;
        caller.access.tie_to(&agent.name);
        if !caller.extensions.is_empty() {
            let declared = agent.description.extension_uris().await.into_iter();
            let active = declared.filter(|uri| caller.extensions.contains(uri)).collect();
            caller.active_extensions.get_or_init(|| active);
        }
        let scope = Scope { agent: agent.name.clone(), caller: caller.name.clone() };
        Ok(Target { agent, scope })
    }

    /// The agent of this name, for what anyone may know of it.
    pub(crate) fn agent(&self, name: &str) -> Result<Arc<ServedAgent>> {
        check::id("tenant", name)?;
        self.replica.agents.served(name).ok_or_else(|| match name {
            "" => Error::invalid("tenant", "is required, since this server has no default agent"),
            _ => Error::invalid("tenant", format!("this server has no agent named {name:?}")),
        })
    }

    /// How this client is shown a task, with its last `history` messages.
    pub(super) fn view(&self, caller: &Caller, scope: &Scope, history: Option<usize>) -> View {
        let limit =
            |bytes| InlineLimit { bytes, agent_url: caller.base_url.of_agent(&scope.agent) };
        View { history, inline_limit: self.inline_limit.map(limit), ..View::default() }
    }

    pub(super) async fn head(&self, target: &Target, field: &str, id: &str) -> Result<Head> {
        self.replica.reader.head(&target.scope, task_id(field, id)?).await
    }
}

pub(super) fn task_id(field: &str, id: &str) -> Result<Uuid> {
    check::required_id(field, id)?;
    parse_task_id(id)
}
