//! An artifact's bytes as a file, with ranges and conditions.

use std::ops::Range;

use futures_util::TryStreamExt;
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, StatusCode, header};
use http_body::Frame;
use percent_encoding::{AsciiSet, utf8_percent_encode};
use tonic::body::Body;

use super::{RequestHandler, Response};
use crate::basics::budget::Reservation;
use crate::error::{Error, Result};
use crate::runtime::{Download, Selection};
use crate::task::{Content, ESCAPED};

/// These say whether the artifact is whole, and whether its task can still add to it.
pub(super) const COMPLETE: HeaderName = HeaderName::from_static("a2ad-artifact-complete");
pub(super) const TASK_STATE: HeaderName = HeaderName::from_static("a2ad-task-state");

/// The longest name that common file systems take.
const FILENAME_BYTES: usize = 255;

/// This is room for an extension of several parts, such as `.backup.tar.gz`.
const EXTENSION_BYTES: usize = 20;

impl RequestHandler {
    /// What a request's query selects of an artifact.
    pub(crate) fn selection(head: &Parts, artifact: &str) -> Result<Selection> {
        Ok(Selection {
            artifact_id: artifact.into(),
            event: parameter(head, "event", "a whole number")?,
            part: parameter(head, "part", "a whole number")?,
            accepts_partial: parameter(head, "partial", "true or false")?.unwrap_or(false),
        })
    }

    pub(crate) fn send_file(
        &self,
        head: &Parts,
        download: Download,
        reserved: Reservation,
    ) -> Response {
        let (response, range) = describe(head, &download);
        match range.filter(|_| head.method == Method::GET) {
            Some(range) => {
                let frames = download.bytes(range).map_ok(|bytes| Frame::data(bytes.into()));
                response.map(|_| self.outgoing.reply(frames, reserved))
            }
            None => response,
        }
    }
}

fn parameter<T: std::str::FromStr>(head: &Parts, name: &str, expected: &str) -> Result<Option<T>> {
    let mut query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let value = query.find(|(key, _)| key == name).map(|(_, value)| value.parse());
    value.transpose().map_err(|_| Error::invalid(name, format!("must be {expected}")))
}

/// The response without its body, and the bytes that its body is to have, if it has one.
fn describe(head: &Parts, download: &Download) -> (Response, Option<Range<u64>>) {
    let Download { content, events: (first, last), is_complete, .. } = download;
    let etag = format!("\"{first}-{last}\"");
    let length = content.length;
    let condition = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
    let mut headers = vec![
        (header::ACCEPT_RANGES, "bytes".into()),
        (header::CACHE_CONTROL, "private, no-cache".into()),
        // Agents write what users tell them to, so a browser must never run it or show it as our page.
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; sandbox".into()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CONTENT_DISPOSITION, disposition(content.filename())),
        (header::ETAG, etag.clone()),
        (COMPLETE, is_complete.to_string()),
        (TASK_STATE, download.head.at.state.as_str_name().into()),
    ];
    let is_unchanged =
        condition(header::IF_NONE_MATCH).is_some_and(|it| it == "*" || it.contains(&etag));
    let has_changed = condition(header::IF_MATCH)
        .is_some_and(|tags| !tags.split(',').any(|tag| ["*", &etag].contains(&tag.trim())));
    let wanted = condition(header::RANGE)
        .filter(|_| head.method == Method::GET)
        .filter(|_| condition(header::IF_RANGE).is_none_or(|it| it == etag));
    let (status, range) = match wanted.and_then(|wanted| parse_range(wanted, length)) {
        _ if has_changed => (StatusCode::PRECONDITION_FAILED, None),
        _ if is_unchanged => (StatusCode::NOT_MODIFIED, None),
        None => (StatusCode::OK, Some(0..length)),
        Some(range) if range.is_empty() => {
            headers.push((header::CONTENT_RANGE, format!("bytes */{length}")));
            (StatusCode::RANGE_NOT_SATISFIABLE, None)
        }
        Some(range) => {
            headers.push((
                header::CONTENT_RANGE,
                format!("bytes {}-{}/{length}", range.start, range.end - 1),
            ));
            (StatusCode::PARTIAL_CONTENT, Some(range))
        }
    };
    let mut response = Response::new(Body::empty());
    if let Some(range) = &range {
        headers.push((header::CONTENT_LENGTH, (range.end - range.start).to_string()));
        response.headers_mut().insert(header::CONTENT_TYPE, media_type(content));
    }
    *response.status_mut() = status;
    let valid = |(name, value): (_, String)| Some((name, HeaderValue::try_from(value).ok()?));
    response.headers_mut().extend(headers.into_iter().filter_map(valid));
    (response, range)
}

/// Reads a `Range` header. It is ignored, as HTTP allows, unless it is one well-formed range of bytes.
fn parse_range(header: &str, length: u64) -> Option<Range<u64>> {
    let (first, last) = header.strip_prefix("bytes=")?.split_once('-')?;
    Some(match (first.trim(), last.trim()) {
        ("", suffix) => match suffix.parse().ok()? {
            // The end of an empty file is all of it, which no `Content-Range` can express.
            1.. if length == 0 => return None,
            suffix => length.saturating_sub(suffix)..length,
        },
        (first, "") => first.parse().ok()?..length,
        (first, last) => {
            let first: u64 = first.parse().ok()?;
            let last: u64 = last.parse().ok()?;
            if first > last {
                return None;
            }
            first..length.min(last.saturating_add(1))
        }
    })
}

fn media_type(content: &Content) -> HeaderValue {
    let stated = content.media_type();
    let charset = if content.is_text() && !stated.contains(';') { "; charset=utf-8" } else { "" };
    let is_usable = stated.is_ascii() && stated.len() <= 255 && stated.contains('/');
    let value = HeaderValue::try_from(format!("{stated}{charset}")).ok().filter(|_| is_usable);
    value.unwrap_or(HeaderValue::from_static("application/octet-stream"))
}

/// Names the file as RFC 6266 says, without any folders, and in plain ASCII too for older clients.
fn disposition(filename: &str) -> String {
    let name = shortened(filename.rsplit(['/', '\\']).next().unwrap_or_default());
    let is_plain = |it: char| it.is_ascii_alphanumeric() || " -_.()".contains(it);
    match name.replace(|it| !is_plain(it), "_") {
        _ if name.is_empty() => "attachment".into(),
        plain if plain == name => format!("attachment; filename=\"{plain}\""),
        plain => {
            const IN_FILENAME: &AsciiSet = &ESCAPED.remove(b'.');
            let exact = utf8_percent_encode(&name, IN_FILENAME);
            format!("attachment; filename=\"{plain}\"; filename*=UTF-8''{exact}")
        }
    }
}

/// Cuts the stem of a name that is too long, and keeps its extension.
fn shortened(name: &str) -> String {
    if name.len() <= FILENAME_BYTES {
        return name.into();
    }
    let mut dots = name.match_indices('.').map(|(at, _)| at);
    let dot = dots.find(|at| name.len() - at <= EXTENSION_BYTES);
    let (stem, extension) = name.split_at(dot.unwrap_or(name.len()));
    let end = (0..=FILENAME_BYTES - extension.len()).rfind(|at| stem.is_char_boundary(*at));
    format!("{}{extension}", &stem[..end.unwrap_or_default()])
}
