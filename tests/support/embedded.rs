//! The library's server, in the test's own process.

use std::net::SocketAddr;

use a2ad::{AgentConfig, Builder, Server, Storage};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::{Binding, Client, within};

pub struct Embedded {
    pub address: SocketAddr,
    pub admin: Option<SocketAddr>,
    signal: oneshot::Sender<()>,
    serving: AbortOnDropHandle<()>,
}

/// Settings for one agent on a store in memory.
pub fn in_memory(agent: impl Into<AgentConfig>) -> Builder {
    Server::builder().storage(Storage::memory()).agent(agent)
}

impl Embedded {
    pub async fn start(builder: Builder) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, server) = (listener.local_addr().unwrap(), builder.build().await.unwrap());
        #[cfg(feature = "admin")]
        let admin = server.admin_address();
        #[cfg(not(feature = "admin"))]
        let admin = None;
        let (signal, signalled) = oneshot::channel();
        let serving =
            async { server.serve(listener, async { drop(signalled.await) }).await.unwrap() };
        Self { address, admin, signal, serving: AbortOnDropHandle::new(tokio::spawn(serving)) }
    }

    /// A server for one agent, and a gRPC client for it.
    pub async fn of(agent: impl Into<AgentConfig>) -> (Self, Client) {
        let server = Self::start(in_memory(agent)).await;
        let client = server.client();
        (server, client)
    }

    pub fn client(&self) -> Client {
        self.over(Binding::Grpc)
    }

    pub fn over(&self, binding: Binding) -> Client {
        Client::new(self.address, binding)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub async fn shutdown(self) {
        drop(self.signal);
        within("the server to stop", self.serving).await.unwrap();
    }
}
