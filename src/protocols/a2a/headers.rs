//! The headers that A2A defines: extensions, the version, and where a stream resumes.

use std::borrow::Cow;

use http::HeaderValue;
use http::header::{ACCEPT, HeaderName};
use http::request::Parts;

use super::A2a;
use crate::error::Result;
use crate::proto::{VERSION, is_our_version};
use crate::tasks::{Caller, Resume};

pub(super) static EXTENSIONS: HeaderName = HeaderName::from_static("a2a-extensions");
static LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");
static A2A_VERSION: HeaderName = HeaderName::from_static("a2a-version");

impl A2a {
    /// The extensions that a client asks for, under the header's name in either version.
    pub(super) fn requested_extensions(&self, request: &Parts) -> Vec<String> {
        let mut extensions = Vec::new();
        for name in [&EXTENSIONS, self.older.extensions_header()] {
            for list in values(request, name) {
                extensions.extend(list.split(',').map(|uri| uri.trim().to_owned()));
            }
        }
        extensions
    }

    /// Refuses a request that names a version other than that of its own form. It need not name one.
    pub(super) fn check_version(&self, request: &Parts, is_older: bool) -> Result<()> {
        match version(request) {
            None => Ok(()),
            Some(named) if is_older => self.older.check_version(&named),
            Some(named) if named == VERSION || is_our_version(&named) => Ok(()),
            Some(named) => Err(self.older.refuse_version(&named)),
        }
    }
}

/// The value of the header that tells a client which of its extensions are active, if any is.
pub(super) fn active_extensions(caller: &Caller) -> Option<HeaderValue> {
    let active = Some(caller.active_extensions()).filter(|active| !active.is_empty())?;
    active.join(", ").try_into().ok()
}

pub(super) fn resume(request: &Parts) -> Option<Resume> {
    // An id that is not a number becomes -1, which no event has, so it is refused.
    let after = values(request, &LAST_EVENT_ID).next()?.trim().parse().unwrap_or(-1);
    Some(Resume { after, field: "Last-Event-ID" })
}

pub(super) fn accepts_only_events(request: &Parts) -> bool {
    let is_events = |range: &str| range.trim().starts_with("text/event-stream");
    values(request, &ACCEPT).map(|list| list.split(',').all(is_events)).min() == Some(true)
}

pub(super) fn version(request: &Parts) -> Option<Cow<'_, str>> {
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
