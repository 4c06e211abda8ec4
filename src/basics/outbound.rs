//! The HTTP client settings that every outgoing call shares.

use std::time::Duration;

use reqwest::{Client, ClientBuilder};

use crate::error::chain;

/// By default a client follows no redirects, since they would carry credentials elsewhere.
fn builder() -> ClientBuilder {
    Client::builder()
        .user_agent(concat!("a2ad/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(5))
        // uvicorn and Node close a connection after five idle seconds, which could cut off a call on it.
        .pool_idle_timeout(Duration::from_secs(4))
        .redirect(reqwest::redirect::Policy::none())
}

/// A client for any URL. On a machine with no CA bundle it trusts no certificate, and logs that.
pub(crate) fn client(
    configure: impl Fn(ClientBuilder) -> ClientBuilder,
) -> reqwest::Result<Client> {
    configure(builder()).build().or_else(|cause| {
        let client = configure(builder()).tls_certs_only([]).build()?;
        tracing::warn!(
            cause = chain(&cause),
            "calls to https URLs will fail; install a CA bundle or set SSL_CERT_FILE, and restart"
        );
        Ok(client)
    })
}

/// A client for the origin of `url`, which needs a CA bundle only if that is https. It follows the
/// proxy variables, except to reach this machine.
#[cfg(any(feature = "jwt", feature = "upstream"))]
pub(crate) fn client_for(
    url: &url::Url,
    configure: impl Fn(ClientBuilder) -> ClientBuilder,
) -> reqwest::Result<Client> {
    let is_local = crate::basics::net::is_loopback(url);
    let builder = || configure(if is_local { builder().no_proxy() } else { builder() });
    match builder().build() {
        Err(_) if url.scheme() == "http" => builder().tls_certs_only([]).build(),
        built => built,
    }
}
