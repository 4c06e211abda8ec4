//! Reads what a request's headers say about its call, so that the service never sees a header.

use std::borrow::Cow;

use http::header::{ACCEPT, HOST, HeaderName};
use http::request::Parts;
use http::uri::Authority;

use crate::auth::Peer;
use crate::basics::trace::Trace;
use crate::error::{Error, Kind, Result};
use crate::proto::{VERSION, is_our_version, v0_3};
use crate::service::{Address, CallOptions};

/// The header that lists extensions, by its names in 1.0 and in 0.3.
static EXTENSIONS: [HeaderName; 2] =
    [HeaderName::from_static("a2a-extensions"), HeaderName::from_static("x-a2a-extensions")];
static LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");
static A2A_VERSION: HeaderName = HeaderName::from_static("a2a-version");

const ONLY_VERSION_1: &str = "that version of A2A is not supported; this server speaks only 1.0";

pub(super) fn call_options(request: &Parts, peer: &Peer) -> CallOptions {
    let split = |list: Cow<'_, str>| Vec::from_iter(list.split(',').map(|uri| uri.trim().into()));
    CallOptions {
        trace: Trace::from_headers(&request.headers),
        address: address(request, peer),
        // An id that is not a number becomes -1, which no event has, so the service refuses it.
        resume_after: values(request, &LAST_EVENT_ID)
            .next()
            .map(|id| id.trim().parse().unwrap_or(-1)),
        extensions: EXTENSIONS
            .iter()
            .flat_map(|name| values(request, name))
            .flat_map(split)
            .collect(),
        is_v0_3: false,
        call_id: None,
    }
}

pub(super) fn address(request: &Parts, peer: &Peer) -> Address {
    let header = || Authority::try_from(request.headers.get(HOST)?.as_bytes()).ok();
    let named = request.uri.authority().cloned().or_else(header);
    Address { named, local: peer.local, tls: peer.tls }
}

/// Refuses a request that names a version other than that of its own form. It need not name one.
pub(super) fn check_version(request: &Parts, is_v0_3: bool, serves_v0_3: bool) -> Result<()> {
    let Some(named) = version(request).filter(|named| is_v0_3 || named != VERSION) else {
        return Ok(());
    };
    let refusal = match (is_v0_3, is_our_version(&named), v0_3::is_its_version(&named)) {
        (false, true, _) | (true, _, true) => return Ok(()),
        _ if !serves_v0_3 => ONLY_VERSION_1,
        (true, true, _) => "A2A-Version is 1.0, but the method has its name from 0.3",
        (false, _, true) => {
            "A2A-Version is 0.3, which is served only by that version's JSON-RPC methods"
        }
        _ => "that A2A-Version is not supported; this server speaks 1.0, and 0.3 over JSON-RPC",
    };
    Err(Kind::VersionNotSupported.because(refusal))
}

/// Whether the client is known to read 1.0's agent card. The clients of 0.3 name no version.
pub(super) fn names_version_1(request: &Parts) -> bool {
    version(request).is_some_and(|version| version.trim().split('.').next() == Some("1"))
}

/// The refusal of a request that has the shape of A2A 0.3's REST or gRPC binding.
pub(super) fn old_version(serves_v0_3: bool) -> Error {
    let advice = "this server speaks A2A 0.3 only over JSON-RPC; use that binding, or upgrade the client to 1.0";
    Kind::VersionNotSupported.because(if serves_v0_3 { advice } else { ONLY_VERSION_1 })
}

pub(super) fn accepts_only_events(request: &Parts) -> bool {
    let is_events = |range: &str| range.trim().starts_with("text/event-stream");
    values(request, &ACCEPT).map(|list| list.split(',').all(is_events)).min() == Some(true)
}

fn version(request: &Parts) -> Option<Cow<'_, str>> {
    let query = url::form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    let query =
        query.filter_map(|(name, value)| name.eq_ignore_ascii_case("a2a-version").then_some(value));
    values(request, &A2A_VERSION).chain(query).find(|version| !version.is_empty())
}

/// The values of a header that are not empty.
fn values<'a>(
    request: &'a Parts,
    name: &HeaderName,
) -> impl Iterator<Item = Cow<'a, str>> + use<'a> {
    let all = request.headers.get_all(name).iter().filter(|value| !value.is_empty());
    all.map(|value| String::from_utf8_lossy(value.as_bytes()))
}
