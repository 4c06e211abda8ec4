//! One agent as a replica serves it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Description, Habits, Overlap, WorkerHost};
use crate::auth::AllowedCallers;
use crate::runtime::{Capacity, DynAgent};
use crate::task::{Artifacts, View};

/// A reload that changes an agent makes a new one of these. A running turn keeps the one that it has.
pub(crate) struct ServedAgent {
    /// This is empty for the default agent.
    pub(crate) name: Arc<str>,
    pub(crate) code: Arc<dyn DynAgent>,
    pub(crate) rules: Rules,
    pub(crate) callers: AllowedCallers,
    /// The names of the agents that this one may call.
    pub(crate) callees: Vec<String>,
    pub(crate) description: Arc<Description>,
    /// All the agents that have had this name share this.
    pub(crate) capacity: Arc<Capacity>,
    /// They share this too.
    pub(crate) habits: Arc<Habits>,
    /// If the agent has this, its slots are those of its workers, so a replica may have none.
    pub(crate) workers: Option<Arc<dyn WorkerHost>>,
    pub(crate) standing: Mutex<Standing>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Standing {
    #[default]
    Served,
    /// A reload has removed the agent. It takes no more calls, but still runs its queue.
    Removed,
    /// The removed agent has run its last turn.
    Retired,
}

impl ServedAgent {
    pub(crate) fn standing(&self) -> Standing {
        *self.standing.lock()
    }

    /// The host that takes the agent's workers, for as long as it needs any.
    pub(crate) fn worker_host(&self) -> Option<&Arc<dyn WorkerHost>> {
        self.workers.as_ref().filter(|_| self.standing() != Standing::Retired)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Rules {
    pub(crate) concurrency: usize,
    pub(crate) queue: usize,
    pub(crate) overlap: Option<Overlap>,
    pub(crate) timeout: Option<Duration>,
    /// Without this, only a resumable turn runs again.
    pub(crate) max_attempts: Option<u32>,
    pub(crate) joins_text: bool,
    /// How many of its last messages the task that a turn is given has, if not all.
    pub(crate) input_history: Option<usize>,
    pub(crate) omits_input_artifacts: bool,
}

impl Rules {
    /// What a turn is given of its task.
    pub(in crate::runtime) fn input(&self) -> View {
        let artifacts = if self.omits_input_artifacts { Artifacts::None } else { Artifacts::All };
        View { history: self.input_history, artifacts, inline_limit: None }
    }
}
