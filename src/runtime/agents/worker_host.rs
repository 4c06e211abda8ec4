//! What the server needs of an agent whose turns are run by workers.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::codegen::BoxStream;
use tonic::{Status, Streaming, async_trait};

use crate::error::SetupError;
use crate::proto::worker::{FromServer, FromWorker, Hello};
use crate::runtime::{Capacity, Habits};

/// Completes when a worker is to get no more turns, with how its stream ends once it has finished those it has.
/// An error means that its access is withdrawn.
pub(crate) type Revoked = BoxFuture<'static, Result<(), Status>>;

/// An agent whose turns are run by workers.
#[async_trait]
pub(crate) trait WorkerHost: Any + Send + Sync {
    /// The callers that may connect as workers.
    fn allowed(&self) -> &[String];

    fn connected(&self) -> Vec<WorkerStatus>;

    /// Whether a worker has room for this turn, apart from the other suspects.
    fn has_place_for(&self, suspect: Suspect) -> bool;

    /// The command of the local workers, and how many of them there are.
    fn local(&self) -> (&str, usize);

    /// Readies the agent for workers. It shares those of an `earlier` host of the same name.
    fn attach(&self, context: HostContext, earlier: Option<&dyn WorkerHost>);

    /// Starts the local workers, which last no longer than the returned tasks.
    async fn start(self: Arc<Self>, control: LocalControl) -> Result<JoinSet<()>, SetupError>;

    /// Takes a worker on, until `revoked` completes at the latest. Returns what is sent to it.
    fn connect(
        self: Arc<Self>,
        worker: NewWorker,
        revoked: Revoked,
    ) -> Result<BoxStream<FromServer>, Status>;
}

/// A turn that was on a worker when that was lost, and may have been the cause.
#[derive(Clone, Copy)]
pub(crate) struct Suspect {
    /// Its task fails once this many more attempts are lost.
    pub(crate) attempts_left: u32,
}

/// What a [`WorkerHost`] needs of its server.
#[derive(Clone)]
pub(crate) struct HostContext {
    pub(crate) agent: String,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) habits: Arc<Habits>,
    pub(crate) lease: Duration,
    pub(crate) size_limit: usize,
    pub(crate) draining: CancellationToken,
    /// This is canceled once the drain is over.
    pub(crate) halt: CancellationToken,
}

/// When one set of local workers begins to take turns, and when it ends.
#[derive(Clone, Default)]
pub(crate) struct LocalControl {
    /// The workers get no turns until this is canceled, so that a reload can still fail.
    pub(crate) enabled: CancellationToken,
    /// Once this is canceled, the workers finish their turns and are stopped.
    pub(crate) retired: CancellationToken,
}

/// A connected worker, as operators see it.
#[derive(Default, serde::Deserialize, serde::Serialize)]
#[serde(default)]
pub(crate) struct WorkerStatus {
    pub(crate) name: String,
    pub(crate) slots: u32,
    pub(crate) running: u32,
    pub(crate) is_draining: bool,
}

/// A worker that has sent its first message.
pub(crate) struct NewWorker {
    pub(crate) hello: Hello,
    pub(crate) messages: Streaming<FromWorker>,
}
