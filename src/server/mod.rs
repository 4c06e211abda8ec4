//! The server: its settings, its listener, and its life from start to drain.

#[cfg(feature = "admin")]
mod admin;
mod agent;
mod agent_set;
mod background;
mod build;
mod builder;
mod cork;
mod head_timer;
mod listener;
mod reload;
#[cfg(feature = "schedules")]
mod schedules;
#[cfg(feature = "tls")]
mod tls;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub use agent::AgentConfig;
pub use builder::Builder;
pub use reload::Reloader;
#[cfg(feature = "tls")]
pub use tls::Tls;

use crate::error::SetupError;
use crate::protocols::{GrpcService, Protocols, Router};
use crate::runtime::{GRACE, Replica, queue_drained_turns};
use crate::transport::{BrowserPolicy, RequestHandler};

/// How long before the end of the drain delay clients are told to reconnect, so that the calls which
/// they have sent by then are still served.
const RECONNECT_TIME: Duration = Duration::from_secs(1);

/// A running task server. Dropping it stops everything at once, as a crash would.
pub struct Server {
    #[cfg(feature = "admin")]
    admin: Option<Box<admin::AdminPort>>,
    handler: Arc<RequestHandler>,
    protocols: Protocols,
    replica: Arc<Replica>,
    background: background::BackgroundTasks,
    agents: Arc<Mutex<agent_set::AgentSet>>,
    #[cfg(feature = "schedules")]
    scheduler: Arc<crate::schedules::Scheduler>,
    listening: listener::ListenSettings,
    browsers: BrowserPolicy,
    drain: Duration,
    drain_delay: Duration,
}

impl Server {
    /// Begins a server's settings.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// Serves gRPC, JSON-RPC, REST, the cards, health and reflection on `listener` until `signal`
    /// completes. After any [delay](Builder::drain_delay), it then tells its clients to reconnect, and
    /// [shuts down](Self::shutdown).
    pub async fn serve(
        #[cfg_attr(not(feature = "admin"), expect(unused_mut))] mut self,
        listener: TcpListener,
        signal: impl Future<Output = ()>,
    ) -> Result<(), SetupError> {
        let address = listener
            .local_addr()
            .map_err(|cause| SetupError::caused("the listener has no address", cause))?;
        let listening = Arc::new(self.listening.clone());
        listening.check(address)?;
        let local_only = listening.anonymous && address.ip().to_canonical().is_loopback();
        let router = Router::new(
            self.protocols.clone(),
            self.background.health.clone(),
            self.browsers.clone(),
            local_only,
        )?;
        // The listener outlasts the drain, so that probes and reads still get answers.
        let leaving = CancellationToken::new();
        let closing = CancellationToken::new();
        // Operators can watch the drain, so their connections are not asked to leave before it ends.
        #[cfg(feature = "admin")]
        let admin = self
            .admin
            .take()
            .map(|it| listening.clone().accept(it.listener, it.routes, &closing, &closing));
        #[cfg(not(feature = "admin"))]
        let admin = None::<std::future::Ready<()>>;
        let life = async {
            signal.await;
            self.delay_drain(&leaving).await;
            self.shutdown().await;
            closing.cancel();
        };
        let main =
            listening.accept(listener, listener::Routes::Main(router).into(), &leaving, &closing);
        tokio::join!(life, main, OptionFuture::from(admin));
        Ok(())
    }

    /// Fails the readiness checks, and cancels `leaving` once balancers have had time to notice.
    async fn delay_drain(&self, leaving: &CancellationToken) {
        if self.drain_delay.is_zero() {
            return leaving.cancel();
        }
        self.replica.shutdown.stopping.cancel();
        sleep(self.drain_delay.saturating_sub(RECONNECT_TIME)).await;
        leaving.cancel();
        sleep(self.drain_delay.min(RECONNECT_TIME)).await;
    }

    /// The gRPC service alone, for a tonic server of your own. Keep this server for as long as
    /// the service is used, and call [`shutdown`](Self::shutdown) before stopping yours.
    ///
    /// It does not see your connections, so callers cannot be named by a client certificate or a
    /// trusted header, and an extended card needs a [`public_url`](Builder::public_url).
    pub fn grpc_service(&self) -> GrpcService {
        self.protocols.grpc_service()
    }

    /// Refuses new turns, gives running ones until the drain time, queues those of the rest that
    /// may run again, flushes the log, and ends open streams with UNAVAILABLE.
    pub async fn shutdown(mut self) {
        self.replica.shutdown.draining.cancel();
        self.replica.shutdown.tracker.close();
        if timeout(self.drain, self.replica.shutdown.tracker.wait()).await.is_err() {
            tracing::warn!(
                turns = self.replica.shutdown.tracker.len(),
                "stopping the turns that outlasted the drain"
            );
        }
        self.replica.shutdown.halt.cancel();
        // Any turn that is still running after this wait is blocked on a store that is down.
        let _ = timeout(GRACE, self.replica.shutdown.tracker.wait()).await;
        queue_drained_turns(&self.replica);
        self.background.stop().await;
        self.agents.lock().await.workers_stopped().await;
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Server").finish_non_exhaustive()
    }
}
