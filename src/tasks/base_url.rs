//! The server's URL as one client knows it, from which links are made.

use std::net::SocketAddr;
use std::sync::Arc;

use http::uri::Authority;
use url::Url;

/// The URL is kept in its parts, since most calls need no link.
#[derive(Default)]
pub(crate) enum BaseUrl {
    /// The call did not come through a listener of this server.
    #[default]
    Unknown,
    Public(Arc<Url>),
    Host {
        scheme: &'static str,
        host: Authority,
    },
    Socket {
        scheme: &'static str,
        address: SocketAddr,
    },
}

impl BaseUrl {
    pub(crate) fn to_url(&self) -> Option<Url> {
        match self {
            Self::Unknown => None,
            Self::Public(url) => Some(Url::clone(url)),
            Self::Host { scheme, host } => format!("{scheme}://{host}").parse().ok(),
            Self::Socket { scheme, address } => format!("{scheme}://{address}").parse().ok(),
        }
    }

    /// The URL below which an agent's routes are.
    pub(super) fn of_agent(&self, agent: &str) -> String {
        let base = self.to_url().map(String::from).unwrap_or_default();
        format!("{}/{agent}", base.trim_end_matches('/')).trim_end_matches('/').into()
    }
}
