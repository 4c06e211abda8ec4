//! Serves the worker protocol to one local process, on the loopback port that it was given.

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use http::{Request, Response, header};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::BoxStream;

use super::connection;
use super::loss::LocalProcess;
use super::pool::WorkerPool;
use crate::basics::backoff::Backoff;
use crate::proto::worker::FromServer;
use crate::protocols::serve_worker;
use crate::runtime::{LocalControl, NewWorker};

/// Says whether a supervisor's first process has connected, or why it never will.
pub(super) type Started = Arc<Mutex<Option<oneshot::Sender<Result<(), String>>>>>;

pub(super) struct LocalService {
    pub(super) pool: Arc<WorkerPool>,
    pub(super) control: LocalControl,
    /// The value that the process must send in its `Authorization` header.
    pub(super) authorization: String,
    pub(super) started: Started,
    pub(super) process: LocalProcess,
    /// Tracks each of its streams until that has drained or is lost.
    pub(super) streams: TaskTracker,
}

impl LocalService {
    pub(super) async fn serve(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let service =
            service_fn(move |request| self.clone().handle(request).map(Ok::<_, Infallible>));
        let mut connections = JoinSet::new();
        let mut backoff = Backoff::short();
        loop {
            // A brief lack of file descriptors must not end a worker that is already connected.
            let Ok((socket, _)) = listener.accept().await else {
                backoff.wait().await;
                continue;
            };
            let _ = socket.set_nodelay(true);
            while connections.try_join_next().is_some() {}
            let http = http2::Builder::new(TokioExecutor::new());
            connections.spawn(http.serve_connection(TokioIo::new(socket), service.clone()));
        }
    }

    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let shown = request.headers().get(header::AUTHORIZATION);
        if !shown.is_some_and(|it| it.as_bytes().ct_eq(self.authorization.as_bytes()).into()) {
            return Status::unauthenticated("send A2AD_KEY as a Bearer token").into_http();
        }
        let size_limit = self.pool.context.size_limit;
        let connect = move |worker| {
            let stream = self.connect(worker);
            let _ = self.started.lock().take().map(|started| started.send(Ok(())));
            stream
        };
        serve_worker(request.map(Body::new), size_limit, connect).await
    }

    /// Adds a worker to the pool, once it is enabled.
    fn connect(&self, worker: NewWorker) -> Result<BoxStream<FromServer>, Status> {
        let pool = self.pool.clone();
        let tracked = self.streams.token();
        let process = self.process.clone();
        let enabled = self.control.enabled.clone();
        let open = move || {
            if process.leaving.is_cancelled() {
                return Err(Status::unavailable("this worker is being stopped"));
            }
            let revoked = Box::pin(process.leaving.clone().cancelled_owned().map(Ok));
            let mut orders = connection::open(&pool, worker, revoked, Some(process))?;
            let orders: BoxStream<FromServer> = Box::pin(async_stream::stream! {
                let _tracked = tracked;
                while let Some(batch) = orders.next().await {
                    yield batch;
                }
            });
            Ok(orders)
        };
        if enabled.is_cancelled() {
            return open();
        }
        Ok(Box::pin(stream::once(enabled.cancelled_owned().map(|()| open())).try_flatten()))
    }
}
