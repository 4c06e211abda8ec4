//! The style sheets, the script and the icon, which are compiled into the binary.

use http::request::Parts;
use http::{StatusCode, header};

use super::reply::{self, Response};

const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

pub(super) fn serve(head: &Parts, path: &str) -> Option<Response> {
    let (media_type, content) = match path {
        "base.css" => (CSS, include_str!("assets/base.css")),
        "pages.css" => (CSS, include_str!("assets/pages.css")),
        "timeline.css" => (CSS, include_str!("assets/timeline.css")),
        "console.js" => (SCRIPT, include_str!("assets/console.js")),
        "files.js" => (SCRIPT, include_str!("assets/files.js")),
        "forms.js" => (SCRIPT, include_str!("assets/forms.js")),
        "morph.js" => (SCRIPT, include_str!("assets/morph.js")),
        "request.js" => (SCRIPT, include_str!("assets/request.js")),
        "resume.js" => (SCRIPT, include_str!("assets/resume.js")),
        "session.js" => (SCRIPT, include_str!("assets/session.js")),
        "timeline.js" => (SCRIPT, include_str!("assets/timeline.js")),
        "icon.svg" => ("image/svg+xml", include_str!("assets/icon.svg")),
        _ => return None,
    };
    let etag = format!("\"{:08x}\"", crc32fast::hash(content.as_bytes()));
    let response = if head.headers.get(header::IF_NONE_MATCH).is_some_and(|known| *known == etag) {
        reply::empty(StatusCode::NOT_MODIFIED)
    } else {
        reply::bytes(media_type, content)
    };
    let response = reply::with_header(response, header::ETAG, &etag);
    Some(reply::with_header(response, header::CACHE_CONTROL, "no-cache"))
}
