//! Accepts connections, and limits their number and their lifetime.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::OptionFuture;
use http::{HeaderValue, header};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;

use super::cork::Corked;
use super::head_timer::HeadTimer;
use crate::auth::Peer;
use crate::basics::backoff::Backoff;
use crate::error::SetupError;
use crate::protocols::Router;

/// How many connections beyond the limit are accepted just long enough to be sent a refusal.
const SPARE_CONNECTIONS: usize = 128;
/// How long a connection that is being closed gets to finish.
const LINGER: Duration = Duration::from_secs(1);
/// How much of an answer is buffered for each stream, and the most that HTTP/1 headers may take.
const BUFFER_BYTES: usize = 64 << 10;
const HTTP2_HEADER_BYTES: u32 = 16 << 10;
const PING_EVERY: Duration = Duration::from_secs(30);

/// What a port serves.
pub(super) enum Routes {
    Main(Router),
    #[cfg(feature = "admin")]
    Admin(crate::admin::AdminRouter),
}

#[derive(Clone)]
pub(super) struct ListenSettings {
    pub(super) anonymous: bool,
    pub(super) allow_anonymous: bool,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<super::Tls>,
    pub(super) max_connections: usize,
    pub(super) max_streams: u32,
    pub(super) max_age: Option<Duration>,
    pub(super) read_timeout: Duration,
}

impl ListenSettings {
    pub(super) fn check(&self, address: SocketAddr) -> Result<(), SetupError> {
        if !self.anonymous || self.allow_anonymous || address.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        Err(SetupError::new(format!(
            "anyone who can reach {address} could run the agent and read its tasks; \
             set up authentication, or pass --allow-anonymous"
        )))
    }

    /// Serves connections until `closing` is canceled. From `leaving` on, each one ends after the calls
    /// that it has, or after its first, so that a TCP balancer can take its client elsewhere.
    pub(super) async fn accept(
        self: Arc<Self>,
        listener: TcpListener,
        router: Arc<Routes>,
        leaving: &CancellationToken,
        closing: &CancellationToken,
    ) {
        let mut served = JoinSet::new();
        let mut spare = JoinSet::new();
        let mut backoff = None;
        loop {
            let accepted = tokio::select! {
                biased;
                () = closing.cancelled() => break,
                Some(_) = served.join_next() => continue,
                Some(_) = spare.join_next() => continue,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((socket, remote)) => {
                    backoff = None;
                    let over_limit =
                        (served.len() >= self.max_connections).then_some(self.max_connections);
                    let peer = Peer {
                        remote: Some(canonical(remote)),
                        local: socket.local_addr().ok().map(canonical),
                        over_limit,
                        ..Peer::default()
                    };
                    let connection =
                        self.clone().open(socket, peer, router.clone(), leaving.child_token());
                    if over_limit.is_none() {
                        served.spawn(connection);
                    } else if spare.len() < SPARE_CONNECTIONS {
                        spare.spawn(timeout(LINGER, connection));
                    }
                }
                Err(cause) => {
                    // The cause is usually the limit on open files, which takes a moment to clear.
                    tracing::warn!(%cause, "cannot accept a connection");
                    let first = Duration::from_millis(10);
                    let longest = Duration::from_millis(250);
                    backoff.get_or_insert_with(|| Backoff::new(first, longest)).wait().await;
                }
            }
        }
        drop(listener);
        let _ = timeout(LINGER, async { while served.join_next().await.is_some() {} }).await;
        served.shutdown().await;
    }

    async fn open(
        self: Arc<Self>,
        socket: TcpStream,
        peer: Peer,
        router: Arc<Routes>,
        leaving: CancellationToken,
    ) {
        if let Err(cause) = socket.set_nodelay(true) {
            return tracing::debug!(%cause, "a connection ended at once");
        }
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            // The future is boxed, so that plain connections do not pay for the size of the TLS
            // state.
            let secure = async {
                match timeout(self.read_timeout, tls.accept(socket, leaving.clone()))
                    .await
                    .unwrap_or_else(|late| Err(late.into()))
                {
                    Ok((stream, certificate)) => {
                        self.serve(stream, Peer { tls: true, certificate, ..peer }, router, leaving)
                            .await
                    }
                    Err(cause) => tracing::debug!(%cause, "a TLS handshake failed"),
                }
            };
            return Box::pin(secure).await;
        }
        self.serve(socket, peer, router, leaving).await;
    }

    fn http(&self, head_timer: HeadTimer) -> auto::Builder<TokioExecutor> {
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1()
            .timer(head_timer)
            .header_read_timeout(self.read_timeout)
            .max_buf_size(BUFFER_BYTES);
        // h2 closes a connection that has too many resets of streams that we have not yet seen, or
        // too many small unread frames for its window. Both limits leave room for a client that
        // starts or cancels all its calls at once.
        let burst = self.max_streams.clamp(1 << 10, 1 << 20);
        http.http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_EVERY)
            .max_concurrent_streams(self.max_streams)
            .max_pending_accept_reset_streams(burst as usize)
            .initial_connection_window_size(burst << 10)
            .max_header_list_size(HTTP2_HEADER_BYTES)
            .max_send_buf_size(BUFFER_BYTES);
        http
    }

    async fn serve<S>(&self, stream: S, peer: Peer, router: Arc<Routes>, leaving: CancellationToken)
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        // The age is cut by up to a tenth, so that clients that connected together reconnect apart.
        let jitter = RandomState::new().hash_one(peer.remote) as f64 / u64::MAX as f64;
        let age = self.max_age.map(|age| sleep(age.mul_f64(1.0 - jitter / 10.0)));
        let shared = Arc::new((router, peer, leaving.clone()));
        let used = AtomicBool::new(false);
        let first_call = Notify::new();
        let socket = Corked::new(stream);
        let service = service_fn(|request: http::Request<Incoming>| {
            if !used.swap(true, Ordering::Relaxed) {
                first_call.notify_one();
            }
            let is_http2 = request.version() == http::Version::HTTP_2;
            if is_http2 {
                socket.cork();
            }
            let shared = shared.clone();
            // The future is boxed, so that its memory is freed while a long stream goes on.
            Box::pin(async move {
                let (router, peer, leaving) = &*shared;
                let request = request.map(Body::new);
                let mut response = match &**router {
                    Routes::Main(router) => router.handle(request, peer).await,
                    #[cfg(feature = "admin")]
                    Routes::Admin(router) => Box::pin(router.handle(request, peer)).await,
                };
                // A quick answer is written before the graceful shutdown below could mark it.
                if !is_http2 && leaving.is_cancelled() {
                    let close = HeaderValue::from_static("close");
                    response.headers_mut().insert(header::CONNECTION, close);
                }
                Ok::<_, Infallible>(response)
            })
        });
        let http = self.http(HeadTimer(socket.has_read()));
        let mut connection = pin!(http.serve_connection(TokioIo::new(socket.clone()), service));

        // hyper's own timeout starts only once it knows the connection to be HTTP/1.
        let is_used = || used.load(Ordering::Relaxed);
        let unused_after = |time| async move {
            sleep(time).await;
            if is_used() {
                std::future::pending::<()>().await;
            }
        };
        let ended = |result: Result<(), _>| {
            result.unwrap_or_else(|cause| tracing::debug!(%cause, "a connection broke"))
        };
        // Each call in progress holds a clone of `shared`.
        let is_busy = || Arc::strong_count(&shared) > 2;
        // A new connection is left open for its first call, which may be a probe or a read.
        let must_leave = async {
            leaving.cancelled().await;
            first_call.notified().await;
        };
        // GOAWAY goes out ahead of the drain's refusals, so that their retries use a new connection.
        tokio::select! {
            biased;
            () = must_leave => {}
            result = socket.drive(connection.as_mut(), is_busy) => return ended(result),
            () = unused_after(self.read_timeout) => {}
            Some(()) = OptionFuture::from(age) => {}
        }
        connection.as_mut().graceful_shutdown();
        tokio::select! {
            result = socket.drive(connection, is_busy) => ended(result),
            () = unused_after(LINGER) => {}
        }
    }
}

/// Undoes the mapping of an IPv4 address by a listener that also takes IPv6.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}
