//! The one table of a replica's agents, which a reload swaps.

use std::collections::BTreeMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::watch;

use super::{ServedAgent, Standing};

type Agents = BTreeMap<Arc<str>, Arc<ServedAgent>>;

#[derive(Default)]
pub(crate) struct AgentTable {
    /// A removed agent stays here, so that it has the same slots if it comes back.
    agents: ArcSwap<Agents>,
    changes: watch::Sender<()>,
}

impl AgentTable {
    /// Every agent in order of name, whatever its standing.
    pub(crate) fn all(&self) -> Vec<Arc<ServedAgent>> {
        self.agents.load().values().cloned().collect()
    }

    /// The newest agent of this name, even if it has been removed.
    pub(crate) fn get(&self, name: &str) -> Option<Arc<ServedAgent>> {
        self.agents.load().get(name).cloned()
    }

    /// The agent that takes calls under this name.
    pub(crate) fn served(&self, name: &str) -> Option<Arc<ServedAgent>> {
        self.get(name).filter(|agent| agent.standing() == Standing::Served)
    }

    /// Whether any agent may have children.
    pub(crate) fn has_callees(&self) -> bool {
        self.agents.load().values().any(|agent| !agent.callees.is_empty())
    }

    /// Serves all of `agents` at once, each in place of any that has its name.
    pub(crate) fn insert(&self, agents: impl Iterator<Item = Arc<ServedAgent>>) {
        let mut all = Agents::clone(&self.agents.load());
        all.extend(agents.map(|agent| (agent.name.clone(), agent)));
        self.agents.store(all.into());
        self.changes.send_replace(());
    }

    pub(crate) fn set_standing(&self, agent: &ServedAgent, standing: Standing) {
        *agent.standing.lock() = standing;
        self.changes.send_replace(());
    }

    /// Waits until the table is such that `holds` says so.
    pub(crate) async fn until(&self, holds: impl Fn(&Self) -> bool) {
        // The table keeps the sender, so this cannot fail.
        let _ = self.changes.subscribe().wait_for(|()| holds(self)).await;
    }
}
