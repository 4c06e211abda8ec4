//! An agent whose turns are run by workers: long-lived processes that dial the server.

mod connection;
mod frames;
mod local_service;
mod loss;
mod pool;
mod step_frames;
mod supervisor;
mod suspects;
mod turn;

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::task::JoinSet;
use tonic::codegen::BoxStream;
use tonic::{Status, async_trait};

use pool::WorkerPool;

use crate::proto::AgentCard;
use crate::proto::worker::{self, FromServer};
use crate::runtime::{
    HostContext, LocalControl, NewWorker, Revoked, Suspect, WorkerHost, WorkerStatus,
};
use crate::{
    Abandoned, AbandonedStep, Agent, AgentConfig, AgentResult, BoxError, SetupError, Turn,
};

/// An agent whose turns are run by workers, which speak the protocol in `proto/worker.proto`.
///
/// Convert it into an [`AgentConfig`] to serve it. A turn waits as a submitted task until a worker
/// on any replica has room for it. Remote workers need [`Server::serve`](crate::Server::serve).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Workers {
    command: String,
    processes: usize,
    allowed: Vec<String>,
}

impl Workers {
    /// An agent that has no workers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps this many copies of a shell command running as workers, for as long as the server runs.
    /// Building the server fails if one of them exits before it has connected.
    pub fn local(self, command: impl Into<String>, processes: usize) -> Self {
        Self { command: command.into(), processes, ..self }
    }

    /// Lets a caller, such as `key:fleet`, connect as a worker. `key:*` adds all of that scheme.
    /// Nobody may by default.
    pub fn allow(mut self, caller: impl Into<String>) -> Self {
        self.allowed.push(caller.into());
        self
    }
}

impl From<Workers> for AgentConfig {
    fn from(workers: Workers) -> Self {
        let host = Arc::new(Host { workers, pool: OnceLock::new() });
        Self::new(WorkerAgent(host.clone())).with_workers(host)
    }
}

struct Host {
    workers: Workers,
    /// This is set before any turn or worker arrives. All the hosts of one name share it.
    pool: OnceLock<Arc<WorkerPool>>,
}

impl Host {
    fn pool(&self) -> Result<&Arc<WorkerPool>, Status> {
        self.pool.get().ok_or_else(|| Status::unavailable("the server is starting; try again"))
    }
}

#[async_trait]
impl WorkerHost for Host {
    fn allowed(&self) -> &[String] {
        &self.workers.allowed
    }

    fn connected(&self) -> Vec<WorkerStatus> {
        self.pool.get().map(|pool| pool.connected()).unwrap_or_default()
    }

    fn has_place_for(&self, suspect: Suspect) -> bool {
        self.pool.get().is_some_and(|pool| pool.has_place_for(suspect))
    }

    fn local(&self) -> (&str, usize) {
        (&self.workers.command, self.workers.processes)
    }

    fn attach(&self, context: HostContext, earlier: Option<&dyn WorkerHost>) {
        let shared = earlier.and_then(|it| (it as &dyn Any).downcast_ref::<Self>()?.pool.get());
        self.pool.get_or_init(|| shared.cloned().unwrap_or_else(|| WorkerPool::new(context)));
    }

    async fn start(self: Arc<Self>, control: LocalControl) -> Result<JoinSet<()>, SetupError> {
        let pool = self.pool.get().expect("a host is attached before it is started");
        supervisor::start(pool, &self.workers.command, self.workers.processes, control).await
    }

    fn connect(
        self: Arc<Self>,
        worker: NewWorker,
        revoked: Revoked,
    ) -> Result<BoxStream<FromServer>, Status> {
        connection::open(self.pool()?, worker, revoked, None)
    }
}

struct WorkerAgent(Arc<Host>);

impl Agent for WorkerAgent {
    async fn run(&self, turn: Turn) -> AgentResult {
        turn::run(self.0.pool()?, turn).await
    }

    async fn card(&self) -> Result<AgentCard, BoxError> {
        Ok(self.0.pool()?.card())
    }

    fn is_resumable(&self) -> bool {
        self.0.pool.get().is_some_and(|pool| pool.is_resumable())
    }

    /// The past is read later, and only for a worker that wants it.
    fn reads_past(&self) -> bool {
        false
    }

    fn card_max_age(&self) -> Option<Duration> {
        Some(Duration::from_secs(1))
    }

    async fn abandon(&self, task: Abandoned) -> Result<(), BoxError> {
        let result = |AbandonedStep { name, idempotency_key, output }| worker::AbandonedStep {
            name,
            idempotency_key,
            output: output.map(String::from).unwrap_or_default(),
        };
        let steps = Vec::from_iter(task.steps().await?.into_iter().map(result));
        if task.checkpoint.is_none() && steps.is_empty() {
            return Ok(());
        }
        let checkpoint = task.checkpoint.as_ref().map(ToString::to_string).unwrap_or_default();
        let abandoned =
            vec![worker::Abandoned { task_id: task.task_id.clone(), checkpoint, steps }];
        let pool = self.0.pool()?;
        let worker = tokio::select! {
            biased;
            worker = pool.any_worker() => worker,
            () = pool.context.draining.cancelled() => return Err("no worker is connected".into()),
        };
        worker.send(FromServer { abandoned, ..Default::default() });
        Ok(())
    }
}
