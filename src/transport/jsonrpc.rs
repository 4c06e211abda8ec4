//! The JSON-RPC 2.0 binding, for A2A 1.0 and 0.3. The method's name tells the two apart.

use std::sync::Arc;

use http::HeaderName;
use http::request::Parts;
use serde_json::{Value as Json, json};
use tonic::body::Body;

use super::json::{Answer, Params, details, respond, set_tenant};
use super::operation::Operation;
use super::print::Printer;
use super::v0_3::{self, OldCall};
use super::{Received, RequestHandler, Response, headers, sse};
use crate::auth::Peer;
use crate::error::{Error, Kind, Result};

/// The code for errors that the HTTP status describes.
const SERVER_ERROR: i32 = -32000;

const MAX_ID_BYTES: usize = 4096;

/// What is known of a request so far, which is what its answer or its refusal is made from.
#[derive(Clone, Default)]
struct Envelope {
    id: Json,
    operation: Option<Operation>,
    old: Option<OldCall>,
}

impl RequestHandler {
    pub(super) async fn json_rpc(
        self: &Arc<Self>,
        head: &Parts,
        body: Body,
        peer: &Peer,
        tenant: Option<&str>,
    ) -> Response {
        let mut envelope = Envelope::default();
        let opened = async {
            let mut received = self.receive(head, body, peer, 0).await?;
            let (operation, mut params) = envelope.open(self.parse(head, &mut received).await?)?;
            if envelope.old.is_some() && !self.service.serves_v0_3 {
                return Err(Kind::VersionNotSupported
                    .because("this server has A2A 0.3 turned off; upgrade the client to 1.0"));
            }
            set_tenant(&mut params, tenant)?;
            received.call.options.is_v0_3 = envelope.old.is_some();
            received.call.options.call_id = envelope.id.as_str().and_then(|id| id.parse().ok());
            Ok::<(Received, _, _), Error>((received, operation, params))
        };
        let (answer, extensions) = match opened.await {
            Ok((received, operation, params)) => {
                self.dispatch_while_allowed("jsonrpc", head, received, operation, params).await
            }
            Err(error) => (Err(error), None),
        };
        let name = if envelope.old.is_some() { "x-a2a-extensions" } else { "a2a-extensions" };
        let response = async {
            let answer = match answer? {
                (Answer::Stream(events), reserved) if envelope.old.is_some() => {
                    (Answer::Stream(v0_3::until_final(events)), reserved)
                }
                other => other,
            };
            let in_stream = envelope.clone();
            self.answer(head, answer, envelope.printer(), move |error| in_stream.failure(error))
                .await
        };
        let mut response = response.await.unwrap_or_else(|error| envelope.refuse(head, error));
        response.headers_mut().extend(extensions.map(|it| (HeaderName::from_static(name), it)));
        response
    }
}

impl Envelope {
    /// Takes a request apart. Each field is set as soon as it is known, so that an error can use it.
    fn open(&mut self, request: Json) -> Result<(Operation, Params)> {
        let malformed = |problem: &str| Err(Kind::MalformedEnvelope.because(problem));
        let Json::Object(mut request) = request else {
            return malformed("a request is one JSON object; batches are not supported");
        };
        match request.remove("id").unwrap_or_default() {
            // The id is repeated in every event of a stream.
            Json::String(id) if id.len() > MAX_ID_BYTES => {
                return malformed(&format!("id is over the limit of {MAX_ID_BYTES} bytes"));
            }
            given @ (Json::String(_) | Json::Number(_) | Json::Null) => self.id = given,
            _ => return malformed("id must be a string or a number"),
        }
        if request.get("jsonrpc").is_none_or(|version| version != "2.0") {
            return malformed(
                r#"jsonrpc must be "2.0"; a bare request belongs at a REST path such as /message:send"#,
            );
        }
        let Some(Json::String(method)) = request.remove("method") else {
            return malformed("method must be a string");
        };
        let params = request.remove("params").unwrap_or_default();
        self.old = OldCall::named(&method, &self.id, &params);
        self.operation = self.old.map(OldCall::operation).or_else(|| Operation::named(&method));
        let Some(operation) = self.operation else {
            return Err(Kind::NoSuchMethod.because(format!("there is no method {method:.100}")));
        };
        let params = match params {
            Json::Object(params) => params,
            Json::Null => Params::new(),
            _ => return Err(Error::invalid("params", "must be an object")),
        };
        match self.old {
            Some(old) => old.request(params),
            None => Ok((operation, params)),
        }
    }

    fn printer(&self) -> Printer {
        let opening = format!(r#"{{"jsonrpc":"2.0","id":{},"result":"#, self.id);
        Printer { opening, closing: "}", old: self.old }
    }

    fn refuse(self, head: &Parts, error: Error) -> Response {
        let mapping = error.kind.mapping();
        if mapping.json_rpc.is_some() && self.wants_refusal_as_event(head, &error) {
            return sse::refuse(&self.failure(&error));
        }
        let status = mapping.json_rpc.map_or(mapping.http, |_| 200);
        respond(&head.headers, status, self.failure(&error).to_string())
    }

    /// Some clients read nothing but events from the answer to a streaming call: those of 0.3, and
    /// those that accept no other type. The conformance kit, one of the latter, still wants a plain
    /// refusal of a subscription to a task that has ended.
    fn wants_refusal_as_event(&self, head: &Parts, error: &Error) -> bool {
        let has_ended = self.operation == Some(Operation::SubscribeToTask)
            && error.kind == Kind::UnsupportedOperation;
        self.operation.is_some_and(Operation::streams)
            && (self.old.is_some() || (headers::accepts_only_events(head) && !has_ended))
    }

    fn failure(&self, error: &Error) -> Json {
        let code = self.old.and_then(|old| old.code(error)).or(error.kind.mapping().json_rpc);
        let error = json!({"code": code.unwrap_or(SERVER_ERROR), "message": error.message, "data": details(error)});
        json!({"jsonrpc": "2.0", "id": self.id, "error": error})
    }
}
