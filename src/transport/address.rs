//! Where a request was sent, and so by which URL its client knows the server.

use std::sync::Arc;

use http::header::HOST;
use http::request::Parts;
use http::uri::Authority;
use url::Url;

use crate::auth::Peer;
use crate::tasks::BaseUrl;

/// How the server finds the URL that it gives in cards and links.
pub(crate) struct PublicAddress {
    pub(crate) url: Option<Arc<Url>>,
    /// Whether the host that a client names is used where no URL is set.
    pub(crate) trusts_host: bool,
}

impl PublicAddress {
    pub(crate) fn base_url(&self, request: &Parts, peer: &Peer) -> BaseUrl {
        if let Some(url) = &self.url {
            return BaseUrl::Public(url.clone());
        }
        let scheme = if peer.tls { "https" } else { "http" };
        if self.trusts_host
            && let Some(host) = named_host(request)
        {
            return BaseUrl::Host { scheme, host };
        }
        peer.local.map_or(BaseUrl::Unknown, |address| BaseUrl::Socket { scheme, address })
    }
}

/// The host and port as the client wrote them.
pub(super) fn named_host(request: &Parts) -> Option<Authority> {
    let header = || Authority::try_from(request.headers.get(HOST)?.as_bytes()).ok();
    request.uri.authority().cloned().or_else(header)
}
