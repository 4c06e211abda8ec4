//! The gRPC service that workers dial. It finds out who a worker is and which agent it runs, and
//! then hands the stream to that agent.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tonic::codegen::BoxStream;
use tonic::{Status, Streaming, async_trait};
use tower::Service as _;

use crate::auth::{Peer, is_listed};
use crate::proto::worker::worker_service_server::{WorkerService, WorkerServiceServer};
use crate::proto::worker::{FromServer, FromWorker};
use crate::runtime::{AgentTable, NewWorker, ServedAgent};
use crate::transport::{Request, RequestHandler, Response};

/// How much larger than one event a worker's batch may be.
const BATCH_ALLOWANCE: usize = 1 << 20;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers one call of the worker service with whatever `accept` makes of the worker.
pub(crate) async fn serve_worker<F>(request: Request, size_limit: usize, accept: F) -> Response
where
    F: Fn(NewWorker) -> Result<BoxStream<FromServer>, Status> + Send + Sync + 'static,
{
    let server = WorkerServiceServer::new(WorkerEndpoint(accept));
    let Ok(response) =
        server.max_decoding_message_size(size_limit + BATCH_ALLOWANCE).call(request).await;
    response
}

struct WorkerEndpoint<F>(F);

#[async_trait]
impl<F> WorkerService for WorkerEndpoint<F>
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

pub(super) async fn serve_remote_worker(
    handler: &Arc<RequestHandler>,
    request: Request,
    peer: &Peer,
) -> Response {
    let caller = match handler.admit(request.headers(), peer).await {
        Ok(caller) => caller,
        Err(error) => return logged(error.into()).into_http(),
    };
    // Nothing is read from a caller that no agent would take.
    if !handler.tasks.replica.agents.all().iter().any(|agent| allows(agent, &caller)) {
        return logged(not_allowed(&caller)).into_http();
    }
    let size_limit = handler.size_limit;
    let handler = handler.clone();
    let access = handler.authenticator.access(&caller, request.headers(), peer);
    let accept = move |worker: NewWorker| {
        let agent = &worker.hello.agent;
        let served = handler.tasks.replica.agents.get(agent);
        let host = served.and_then(|it| it.worker_host().cloned());
        let host = host.ok_or_else(|| match agent.as_str() {
            "" => Status::invalid_argument("the default agent takes no workers; name an agent"),
            _ => {
                let agent = format!("{agent:.100}");
                Status::invalid_argument(format!("no agent named {agent:?} takes workers"))
            }
        })?;
        if !is_listed(host.allowed(), &caller) {
            return Err(not_allowed(&caller));
        }
        let handler = handler.clone();
        let access = access.clone();
        let agent = agent.clone();
        let caller = caller.clone();
        let revoked = async move {
            let is_unlisted =
                |agents: &AgentTable| !agents.get(&agent).is_some_and(|it| allows(&it, &caller));
            let unlisted = handler.tasks.replica.agents.until(is_unlisted);
            Err(tokio::select! {
                _ = handler.withdrawn(&access) => Status::unauthenticated("the worker's credentials are no longer valid"),
                // The worker may connect again, since another replica may still take it.
                _ = unlisted => Status::unavailable("the agent no longer takes this worker here"),
            })
        };
        host.connect(worker, Box::pin(revoked))
    };
    serve_worker(request, size_limit, move |worker| accept(worker).map_err(logged)).await
}

fn allows(agent: &ServedAgent, worker: &str) -> bool {
    agent.worker_host().is_some_and(|host| is_listed(host.allowed(), worker))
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
