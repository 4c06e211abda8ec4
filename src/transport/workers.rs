//! The gRPC service that workers dial. It finds out who a worker is and which agent it runs, and
//! then hands the stream to that agent.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::codegen::BoxStream;
use tonic::{Status, Streaming, async_trait};
use tower::Service as _;

use super::{Request, RequestHandler, Response};
use crate::auth::{Peer, is_listed};
use crate::error::SetupError;
use crate::proto::worker::worker_service_server::{WorkerService, WorkerServiceServer};
use crate::proto::worker::{FromServer, FromWorker, Hello};
use crate::runtime::Capacity;

/// How much larger than one event a worker's batch may be.
const BATCH_ALLOWANCE: usize = 1 << 20;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// Completes when a worker is to get no more turns, with how its stream ends once it has finished those it has.
/// An error means that its access is withdrawn.
pub(crate) type Revoked = BoxFuture<'static, Result<(), Status>>;

/// An agent whose turns are run by workers.
#[async_trait]
pub(crate) trait WorkerHost: Any + Send + Sync {
    /// The callers that may connect as workers.
    fn allowed(&self) -> &[String];

    fn connected(&self) -> Vec<WorkerStatus>;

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

/// What a [`WorkerHost`] needs of its server.
#[derive(Clone)]
pub(crate) struct HostContext {
    pub(crate) tenant: String,
    pub(crate) capacity: Arc<Capacity>,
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

/// Answers one call of the worker service with whatever `accept` makes of the worker.
pub(crate) async fn serve_worker<F>(request: Request, size_limit: usize, accept: F) -> Response
where
    F: Fn(NewWorker) -> Result<BoxStream<FromServer>, Status> + Send + Sync + 'static,
{
    let server = WorkerServiceServer::new(WorkerCall(accept));
    let Ok(response) =
        server.max_decoding_message_size(size_limit + BATCH_ALLOWANCE).call(request).await;
    response
}

struct WorkerCall<F>(F);

#[async_trait]
impl<F> WorkerService for WorkerCall<F>
where
    F: Fn(NewWorker) -> Result<BoxStream<FromServer>, Status> + Send + Sync + 'static,
{
    type WorkStream = BoxStream<FromServer>;

    async fn work(
        &self,
        request: tonic::Request<Streaming<FromWorker>>,
    ) -> Result<tonic::Response<Self::WorkStream>, Status> {
        let mut messages = request.into_inner();
        let first = timeout(HELLO_TIMEOUT, messages.message()).await;
        let first = first.map_err(|_| Status::deadline_exceeded("no hello has arrived"))??;
        let hello = first.and_then(|it| it.hello).filter(|hello| hello.slots > 0);
        let hello = hello.ok_or_else(|| {
            Status::invalid_argument("the first message must be a hello with at least one slot")
        })?;
        self.0(NewWorker { hello, messages }).map(tonic::Response::new)
    }
}

impl RequestHandler {
    pub(super) async fn remote_worker(self: &Arc<Self>, request: Request, peer: &Peer) -> Response {
        let caller = match self.service.admit(request.headers(), peer).await {
            Ok(caller) => caller,
            Err(error) => return logged(error.into()).into_http(),
        };
        // Nothing is read from a caller that no agent would take.
        if !self.workers.borrow().values().any(|host| allows(&**host, &caller)) {
            return logged(not_allowed(&caller)).into_http();
        }
        let handler = self.clone();
        let access = self.service.authenticator.access(&caller, request.headers(), peer);
        let accept = move |worker: NewWorker| {
            let agent = &worker.hello.agent;
            let host = handler.workers.borrow().get(agent).cloned();
            let host = host.ok_or_else(|| match agent.as_str() {
                "" => Status::invalid_argument("the default agent takes no workers; name an agent"),
                _ => {
                    let agent = format!("{agent:.100}");
                    Status::invalid_argument(format!("no agent named {agent:?} takes workers"))
                }
            })?;
            if !allows(&*host, &caller) {
                return Err(not_allowed(&caller));
            }
            let handler = handler.clone();
            let access = access.clone();
            let agent = agent.clone();
            let caller = caller.clone();
            let revoked = async move {
                let mut hosts = handler.workers.subscribe();
                let unlisted =
                    hosts.wait_for(|all| !all.get(&agent).is_some_and(|it| allows(&**it, &caller)));
                Err(tokio::select! {
                    _ = handler.withdrawn(&access) => Status::unauthenticated("the worker's credentials are no longer valid"),
                    // The worker may connect again, since another replica may still take it.
                    _ = unlisted => Status::unavailable("the agent no longer takes this worker here"),
                })
            };
            host.connect(worker, Box::pin(revoked))
        };
        serve_worker(request, self.size_limit, move |worker| accept(worker).map_err(logged)).await
    }
}

fn allows(host: &dyn WorkerHost, caller: &str) -> bool {
    is_listed(host.allowed(), caller)
}

fn logged(refusal: Status) -> Status {
    tracing::info!(reason = refusal.message(), "refusing a worker");
    refusal
}

fn not_allowed(caller: &str) -> Status {
    Status::permission_denied(format!(
        "{caller} may not be a worker of this agent; list it in allow-worker"
    ))
}
