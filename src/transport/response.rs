//! Responses of JSON, and refusals in the form that Google's HTTP APIs have.

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body_util::Full;
use serde_json::{Value as Json, json};
use tonic::body::Body;

use super::Response;
use super::observe::code_name;
use crate::error::{ERROR_DOMAIN, Error, Kind};

pub(crate) const PLAIN_JSON: &str = "application/json";
pub(crate) const A2A_JSON: &str = "application/a2a+json";

/// The `google.rpc` details of an error, as an array of `Any`.
pub(crate) fn details(error: &Error) -> Json {
    let info = error.kind.mapping().reason.map(|reason| {
        json!({"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason, "domain": ERROR_DOMAIN})
    });
    let violation = error.field.as_ref().map(|field| {
        let violations = json!([{"field": field, "description": error.message}]);
        json!({"@type": "type.googleapis.com/google.rpc.BadRequest", "fieldViolations": violations})
    });
    info.into_iter().chain(violation).collect()
}

pub(crate) fn respond(request: &HeaderMap, status: u16, body: impl Into<Bytes>) -> Response {
    let names_a2a = |name| {
        request.get_all(name).iter().any(|it| it.to_str().is_ok_and(|it| it.contains(A2A_JSON)))
    };
    let media_type = if names_a2a(header::ACCEPT) || names_a2a(header::CONTENT_TYPE) {
        A2A_JSON
    } else {
        PLAIN_JSON
    };
    let mut response = Response::new(Body::new(Full::new(body.into())));
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let mut set =
        |name, value| response.headers_mut().insert(name, HeaderValue::from_static(value));
    set(header::CONTENT_TYPE, media_type);
    match status {
        401 => set(header::WWW_AUTHENTICATE, "Bearer"),
        429 | 503 => set(header::RETRY_AFTER, "1"),
        _ => None,
    };
    response
}

pub(crate) fn failure(error: &Error) -> Json {
    let mapping = error.kind.mapping();
    let status = code_name(mapping.grpc);
    json!({"error": {"code": mapping.http, "status": status, "message": error.message, "details": details(error)}})
}

pub(crate) fn refuse(head: &Parts, error: &Error) -> Response {
    respond(&head.headers, error.kind.mapping().http, failure(error).to_string())
}

pub(crate) fn wrong_method(head: &Parts, allowed: &str) -> Response {
    let mut response =
        refuse(head, &Kind::WrongHttpMethod.because(format!("this path takes only {allowed}")));
    response
        .headers_mut()
        .extend(HeaderValue::try_from(allowed).map(|allowed| (header::ALLOW, allowed)));
    response
}

/// The answer to a HEAD request. hyper leaves the body out by itself only on HTTP/1.
pub(crate) fn without_body(response: Response) -> Response {
    let (mut head, body) = response.into_parts();
    if let Some(length) = http_body::Body::size_hint(&body).exact().filter(|length| *length > 0) {
        head.headers.insert(header::CONTENT_LENGTH, length.into());
    }
    Response::from_parts(head, Body::empty())
}
