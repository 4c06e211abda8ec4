//! One agent as the server runs it. Its methods are in the files named for what they do.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{AgentTable, Capacity, DynAgent, Followers, LogReader, LogWriter, Quota};
use crate::task::{Artifacts, View};

/// What the turns of all a server's agents share.
#[derive(Clone)]
pub(crate) struct Turns {
    /// Tracks everything that a drain waits for.
    pub(crate) tracker: TaskTracker,
    pub(crate) draining: CancellationToken,
    /// The server has been told to stop. That is when the drain begins, or the drain delay before it.
    pub(crate) stopping: CancellationToken,
    pub(super) runtime: Handle,
    pub(crate) per_caller: Arc<Quota>,
    /// This is weak, since the table holds the runners.
    pub(super) agents: Weak<AgentTable>,
}

impl Turns {
    pub(crate) fn new(per_caller: Option<usize>, agents: &Arc<AgentTable>) -> Self {
        let tracker = TaskTracker::new();
        let draining = CancellationToken::new();
        let per_caller = Quota::new("running tasks", per_caller);
        let stopping = draining.child_token();
        let agents = Arc::downgrade(agents);
        Self { tracker, draining, stopping, runtime: Handle::current(), per_caller, agents }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Rules {
    pub(crate) concurrency: usize,
    pub(crate) queue: usize,
    pub(crate) timeout: Option<Duration>,
    pub(crate) max_attempts: u32,
    pub(crate) joins_text: bool,
    /// The agent's slots are those of its workers, so a replica may have none.
    pub(crate) has_workers: bool,
    /// How many of its last messages the task that a turn is given has, if not all.
    pub(crate) input_history: Option<usize>,
    pub(crate) omits_input_artifacts: bool,
}

impl Rules {
    /// What a turn is given of its task.
    pub(super) fn input(&self) -> View {
        let artifacts = if self.omits_input_artifacts { Artifacts::None } else { Artifacts::All };
        View { history: self.input_history, artifacts, inline_limit: None }
    }
}

/// A reload that changes an agent makes a new runner. A running turn keeps the one that it has.
pub(crate) struct AgentRunner {
    pub(super) tenant: Arc<str>,
    pub(crate) agent: Arc<dyn DynAgent>,
    pub(super) rules: Rules,
    /// The most bytes in one event or checkpoint.
    pub(super) size_limit: usize,
    /// All the runners of one name share this.
    pub(crate) capacity: Arc<Capacity>,
    /// The names of the agents that this one may call.
    pub(super) callees: Vec<String>,
    pub(super) turns: Turns,
    pub(super) writer: Arc<LogWriter>,
    pub(super) reader: Arc<LogReader>,
    pub(super) followers: Arc<Followers>,
}

impl AgentRunner {
    pub(crate) fn new(
        tenant: &str,
        agent: Arc<dyn DynAgent>,
        rules: Rules,
        callees: Vec<String>,
        capacity: Arc<Capacity>,
        turns: Turns,
        writer: Arc<LogWriter>,
    ) -> Arc<Self> {
        Arc::new(Self {
            tenant: tenant.into(),
            agent,
            rules,
            size_limit: writer.followers.reader.event_size_limit,
            capacity,
            callees,
            turns,
            reader: writer.followers.reader.clone(),
            followers: writer.followers.clone(),
            writer,
        })
    }

    pub(crate) fn has_workers(&self) -> bool {
        self.rules.has_workers
    }
}
