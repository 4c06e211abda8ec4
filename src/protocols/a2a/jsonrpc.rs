//! The JSON-RPC 2.0 binding, which the older version shares. The method's name tells the two apart.

use std::sync::Arc;

use http::request::Parts;
use serde_json::{Value as Json, json};
use tonic::body::Body;

use super::json::{Answer, JsonRequest, Params, set_agent};
use super::print::Printer;
use super::{A2a, OlderMethod, OlderVersion, Operation, headers, sse};
use crate::auth::Peer;
use crate::error::{Error, Kind, Result};
use crate::transport::Response;
use crate::transport::response::{details, respond};

/// The code for errors that the HTTP status describes.
const SERVER_ERROR: i32 = -32000;

const MAX_ID_BYTES: usize = 4096;

/// What is known of a request so far, which is what its answer or its refusal is made from.
#[derive(Clone, Default)]
struct Envelope {
    id: Json,
    operation: Option<Operation>,
    older: Option<OlderMethod>,
}

impl A2a {
    pub(super) async fn json_rpc(
        self: &Arc<Self>,
        head: &Parts,
        body: Body,
        peer: &Peer,
        agent: Option<&str>,
    ) -> Response {
        let mut envelope = Envelope::default();
        let opened = async {
            let mut received = self.handler.receive(head, body, peer, 0).await?;
            let json = self.parse(head, &mut received).await?;
            let (operation, mut params) = envelope.open(json, &*self.older)?;
            if envelope.older.is_some() {
                self.older.check_served()?;
            }
            set_agent(&mut params, agent)?;
            let id = envelope.id.as_str().and_then(|id| id.parse().ok());
            let translation = envelope.older.map(|older| older.translation);
            Ok::<_, Error>((received, JsonRequest { operation, params, id, translation }))
        };
        let (answer, extensions) = match opened.await {
            Ok((received, request)) => {
                self.dispatch_while_allowed("jsonrpc", head, received, request).await
            }
            Err(error) => (Err(error), None),
        };
        let name = match envelope.older {
            Some(_) => self.older.extensions_header(),
            None => &headers::EXTENSIONS,
        };
        let response = async {
            let answer = match (answer?, envelope.older) {
                ((Answer::Stream(events), reserved), Some(older)) => {
                    (Answer::Stream(older.translation.stream(events)), reserved)
                }
                (answer, _) => answer,
            };
            let in_stream = envelope.clone();
            self.answer(head, answer, envelope.printer(), move |error| in_stream.failure(error))
                .await
        };
        let mut response = response.await.unwrap_or_else(|error| envelope.refuse(head, error));
        if let Some(active) = extensions {
            response.headers_mut().insert(name, active);
        }
        response
    }
}

impl Envelope {
    /// Takes a request apart. Each field is set as soon as it is known, so that an error can use it.
    fn open(&mut self, request: Json, older: &dyn OlderVersion) -> Result<(Operation, Params)> {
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
        self.older = older.method(&method, &self.id, &params);
        self.operation = self.older.map(|it| it.named).or_else(|| Operation::named(&method));
        let Some(operation) = self.operation else {
            return Err(Kind::NoSuchMethod.because(format!("there is no method {method:.100}")));
        };
        let params = match params {
            Json::Object(params) => params,
            Json::Null => Params::new(),
            _ => return Err(Error::invalid("params", "must be an object")),
        };
        match self.older {
            Some(older) => older.translation.request(operation, params),
            None => Ok((operation, params)),
        }
    }

    fn printer(&self) -> Printer {
        let opening = format!(r#"{{"jsonrpc":"2.0","id":{},"result":"#, self.id);
        Printer { opening, closing: "}", older: self.older }
    }

    fn refuse(self, head: &Parts, error: Error) -> Response {
        let mapping = error.kind.mapping();
        if mapping.json_rpc.is_some() && self.wants_refusal_as_event(head, &error) {
            return sse::refuse(&self.failure(&error));
        }
        let status = mapping.json_rpc.map_or(mapping.http, |_| 200);
        respond(&head.headers, status, self.failure(&error).to_string())
    }

    /// Some clients read nothing but events from the answer to a streaming call: older ones, and
    /// those that accept no other type. The conformance kit, one of the latter, still wants a plain
    /// refusal of a subscription to a task that has ended.
    fn wants_refusal_as_event(&self, head: &Parts, error: &Error) -> bool {
        let has_ended = self.operation == Some(Operation::SubscribeToTask)
            && error.kind == Kind::UnsupportedOperation;
        self.operation.is_some_and(Operation::streams)
            && (self.older.is_some() || (headers::accepts_only_events(head) && !has_ended))
    }

    fn failure(&self, error: &Error) -> Json {
        let code = self
            .older
            .and_then(|it| it.translation.code(it.named, error))
            .or(error.kind.mapping().json_rpc);
        let error = json!({"code": code.unwrap_or(SERVER_ERROR), "message": error.message, "data": details(error)});
        json!({"jsonrpc": "2.0", "id": self.id, "error": error})
    }
}
