//! Keeps web pages from driving the server through their visitors' browsers.

use std::net::Ipv4Addr;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, header};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use url::{Host, Url};

use super::address::named_host;
use crate::error::{Kind, Result, SetupError};

#[derive(Clone)]
pub(crate) struct BrowserPolicy {
    origins: Vec<HeaderValue>,
    public_host: Option<String>,
}

impl BrowserPolicy {
    pub(crate) fn new(origins: &[String], public_url: Option<&Url>) -> Result<Self, SetupError> {
        let origin = |text: &String| {
            let url = Url::parse(text.trim())
                .ok()
                .filter(|url| url.origin().is_tuple() && !text.contains('*'));
            url.and_then(|url| url.origin().ascii_serialization().try_into().ok()).ok_or_else(
                || {
                    SetupError::new(format!(
                        "{text:?} is not an origin such as https://app.example"
                    ))
                },
            )
        };
        let origins = origins.iter().map(origin).collect::<Result<_, _>>()?;
        Ok(Self { origins, public_host: public_url.and_then(Url::host_str).map(Into::into) })
    }

    pub(crate) fn check_origin(&self, head: &Parts) -> Result<()> {
        if head.headers.get_all(header::ORIGIN).iter().all(|origin| self.origins.contains(origin)) {
            return Ok(());
        }
        Err(Kind::PermissionDenied
            .because("this Origin is not allowed; the server lists origins with --allow-origin"))
    }

    /// Checks the host against DNS rebinding, in which a page points its own name at the loopback
    /// address so that its requests are no longer cross-origin.
    pub(crate) fn check_host(&self, head: &Parts) -> Result<()> {
        let named = named_host(head);
        // These need none of the slow parsing that a name does.
        let is_plain = |host: &str| host == "localhost" || host.parse::<Ipv4Addr>().is_ok();
        let known = match named
            .filter(|it| !is_plain(it.host()))
            .map(|authority| Host::parse(authority.host()))
        {
            Some(Ok(Host::Domain(name))) => {
                crate::basics::net::is_localhost(&name) || self.public_host == Some(name)
            }
            Some(Ok(Host::Ipv4(_) | Host::Ipv6(_))) | None => true,
            Some(Err(_)) => false,
        };
        let advice = "a local server without authentication answers only to localhost, an address, or its --public-url";
        if known {
            Ok(())
        } else {
            Err(Kind::PermissionDenied.because(format!("this Host is not allowed: {advice}")))
        }
    }

    /// Whether the request's host passes [`Self::check_host`] or is that of an allowed origin.
    #[cfg(feature = "admin")]
    pub(crate) fn knows_host(&self, head: &Parts) -> bool {
        let named = named_host(head);
        let named = named.and_then(|authority| Host::parse(authority.host()).ok());
        let host = |it: &HeaderValue| Some(Url::parse(it.to_str().ok()?).ok()?.host()?.to_owned());
        self.check_host(head).is_ok()
            || self.origins.iter().filter_map(host).any(|it| Some(it) == named)
    }

    /// A page may read the headers of downloads and refusals, and those in `exposed`.
    pub(crate) fn cors(&self, mut exposed: Vec<HeaderName>) -> CorsLayer {
        exposed.extend([
            header::ETAG,
            header::CONTENT_DISPOSITION,
            header::CONTENT_RANGE,
            super::download::COMPLETE,
            super::download::TASK_STATE,
            header::RETRY_AFTER,
        ]);
        CorsLayer::new()
            .allow_origin(AllowOrigin::list(self.origins.clone()))
            .allow_methods([Method::GET, Method::POST, Method::DELETE])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(exposed)
            .max_age(Duration::from_secs(600))
    }
}
