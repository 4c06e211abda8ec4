//! Signing in. The browser keeps the operator's key or token, which is checked on every request. So
//! any replica can serve the session, and it ends when the key is removed or the token expires.
//!
//! Browsers send a cookie to every port of a host, so the cookie holds only a random secret. The key
//! is sealed with it, and kept in the storage of the console's origin, from where the script sends it
//! in a header. That storage outlasts the browser's session, and the cookie does not.

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderName, HeaderValue, header};
use maud::html;
use tonic::body::Body;
use url::Url;

use super::fields::{Fields, SMALL_FORM_BYTES};
use super::layout::Page;
use super::reply::{self, Response};
use super::seal::{self, Halves};
use super::widgets;
use crate::admin::{Admin, Operator};
use crate::auth::Peer;
use crate::error::{Error, Kind, Result};

/// All ports of a host share their cookies, so the name ends in the port that the browser used.
const COOKIE_PREFIX: &str = "a2ad-session-";
const MOST_COOKIES: usize = 64;
/// The header in which the sealed key goes to the script, and comes back.
const SEALED_KEY: HeaderName = HeaderName::from_static("a2ad-session");
/// A longer token would not fit the 8 KiB that proxies commonly allow a header, once it is sealed.
const KEY_BYTES: usize = 6000;

/// There is no `Path`, so the browser takes the console's own folder, with any proxy's prefix.
const ATTRIBUTES: &str = "HttpOnly; SameSite=Lax";

/// Returns the operator, and whether a session identified them.
pub(super) async fn identify(
    admin: &Arc<Admin>,
    head: &Parts,
    peer: &Peer,
) -> Result<(Operator, bool)> {
    if let Some((_, key)) = session(head).filter(|_| admin.needs_sign_in()) {
        match check_key(admin, head, peer, &key).await {
            Ok(operator) => return Ok((operator, true)),
            Err(error) if error.is_transient() => return Err(error),
            Err(_) => {}
        }
    }
    Ok((admin.operator(&head.headers, peer).await?, false))
}

pub(super) async fn sign_in(
    admin: &Arc<Admin>,
    head: &Parts,
    body: Body,
    peer: &Peer,
) -> Result<Response> {
    let form = Fields::from_body(admin, body, SMALL_FORM_BYTES).await?;
    let key = form.text("key").trim();
    check_key(admin, head, peer, key).await.map_err(|error| match error.kind {
        Kind::Unauthenticated => error.kind.because("this key or token is not valid"),
        Kind::PermissionDenied => error.kind.because(format!("the caller {error}")),
        _ => error,
    })?;

    // Only `Origin` says how the browser reached a proxy.
    let origin = head.headers.get(header::ORIGIN).and_then(|it| Url::parse(it.to_str().ok()?).ok());
    let port = origin.as_ref().and_then(Url::port_or_known_default).unwrap_or_default();
    let is_https = origin.map_or(peer.tls, |origin| origin.scheme() == "https");
    if key.len() > KEY_BYTES {
        return Err(Kind::TooLarge.because("this token is too long for a browser to send"));
    }
    let Halves { secret, sealed } = seal::seal(key).map_err(Error::internal)?;
    let secure = if is_https { "; Secure" } else { "" };
    let cookie = format!("{COOKIE_PREFIX}{port}={secret}; {ATTRIBUTES}{secure}");
    let response = reply::with_header(reply::done(), header::SET_COOKIE, &cookie);
    Ok(reply::with_header(response, SEALED_KEY, &sealed))
}

/// Removes the session's cookie, and has the script forget the sealed key.
pub(super) fn sign_out(head: &Parts) -> Response {
    let response = reply::with_header(reply::done(), SEALED_KEY, "none");
    let Some((name, _)) = session(head) else { return response };
    reply::with_header(response, header::SET_COOKIE, &format!("{name}=; Max-Age=0; {ATTRIBUTES}"))
}

/// Is shown in place of the page that was asked for, which loads once the operator has signed in.
pub(super) fn page(head: &Parts, refusal: &Error) -> Response {
    // A browser that follows a link sends only the cookie. The script then asks again with both halves.
    if !head.headers.contains_key(SEALED_KEY) && cookies(head).next().is_some() {
        let empty = Page::new("Loading", html! { div id="resume" {} });
        return reply::failing(empty.render(None), refusal);
    }
    let content = html! {
        form .card .sign-in method="post" action="sign-in" {
            h1 { "Sign in" }
            p .muted { "Use the API key or token of a caller that this server names with " code { "--operator" } "." }
            label for="key" { "Key or token" }
            input id="key" name="key" type="password" autocomplete="current-password" required autofocus;
            output { @if refusal.kind != Kind::Unauthenticated { (widgets::problem(&refusal.message)) } }
            button .primary disabled { "Sign in" }
        }
    };
    reply::failing(Page::new("Sign in", content).render(None), refusal)
}

async fn check_key(admin: &Arc<Admin>, head: &Parts, peer: &Peer, key: &str) -> Result<Operator> {
    let mut bearer = HeaderValue::try_from(format!("Bearer {key}"))
        .map_err(|_| Kind::Unauthenticated.because("this is not a key or a token"))?;
    bearer.set_sensitive(true);
    let mut headers = head.headers.clone();
    headers.insert(header::AUTHORIZATION, bearer);
    admin.operator(&headers, peer).await
}

/// The name of the session's cookie, and the key. A proxy may have changed the port in `Host`, so the
/// cookie of every port is tried.
fn session(head: &Parts) -> Option<(&str, String)> {
    let sealed = head.headers.get(SEALED_KEY)?.as_bytes();
    cookies(head).find_map(|(name, secret)| Some((name, seal::open(secret, sealed)?)))
}

/// The names and values of the session cookies.
fn cookies(head: &Parts) -> impl Iterator<Item = (&str, &str)> {
    let lines = head.headers.get_all(header::COOKIE).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'))
        .filter_map(|cookie| str::from_utf8(cookie).ok()?.trim().split_once('='))
        .filter(|(name, _)| name.starts_with(COOKIE_PREFIX))
        .take(MOST_COOKIES)
}
