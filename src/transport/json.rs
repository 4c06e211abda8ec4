//! What REST and JSON-RPC share: JSON bodies in, the call, and JSON out.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body::Frame;
use http_body_util::Full;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json, json};
use tokio::time::timeout;
use tonic::body::Body;

use super::operation::Operation;
use super::outgoing::{WHOLE_BYTES, charged};
use super::print::Printer;
use super::{Received, RequestHandler, Response, active_extensions, headers, sse};
use crate::basics::budget::{Reservation, SMALL};
use crate::basics::offload::offload_if;
use crate::error::{ERROR_DOMAIN, Error, Kind, Result};
use crate::proto::json;
use crate::proto::lossless::{self, ParseError};
use crate::proto::v0_3::upgrade;
use crate::service::{Call, EventStream, Reply};
use crate::task::{Weight, check};

const PLAIN_JSON: &str = "application/json";
const A2A_JSON: &str = "application/a2a+json";

pub(super) type Params = Map<String, Json>;

pub(super) enum Answer {
    Reply(Reply),
    /// A result that holds no task.
    Plain(Json),
    Stream(EventStream),
}

impl RequestHandler {
    pub(super) async fn parse(&self, head: &Parts, received: &mut Received) -> Result<Json> {
        let value = |name| {
            head.headers
                .get(name)
                .map(|it| String::from_utf8_lossy(it.as_bytes()).to_ascii_lowercase())
        };
        let essence = |text: &str| {
            text.split(';').next().is_some_and(|it| [PLAIN_JSON, A2A_JSON].contains(&it.trim()))
        };
        if value(header::CONTENT_TYPE).is_some_and(|media_type| !essence(&media_type)) {
            let advice = format!("send the body with Content-Type: {PLAIN_JSON} or {A2A_JSON}");
            return Err(Kind::BodyTypeNotSupported.because(advice));
        }
        let is_gzip = match value(header::CONTENT_ENCODING).as_deref() {
            None | Some("identity") => false,
            Some("gzip") => true,
            Some(_) => {
                return Err(Kind::BodyTypeNotSupported
                    .because("the only Content-Encoding accepted is gzip"));
            }
        };
        let body = (std::mem::take(&mut received.body), is_gzip);
        self.decode(body, &mut received.reserved, Weight::of_json, parse_body).await
    }

    /// Runs an operation. Also returns the extensions that are active for it, as a header's value.
    pub(super) async fn dispatch(
        self: &Arc<Self>,
        binding: &'static str,
        head: &Parts,
        received: Received,
        operation: Operation,
        params: Params,
    ) -> (Result<(Answer, Reservation)>, Option<HeaderValue>) {
        let Received { mut call, mut reserved, .. } = received;
        let version = headers::check_version(head, call.options.is_v0_3, self.service.serves_v0_3);
        let span = operation.span(binding, &mut call);
        let call = Arc::new(call);
        let handler = self.clone();
        let own_call = call.clone();
        let is_heavy = reserved.bytes() > SMALL;
        let answer = Box::pin(async move {
            let params = version.map(|()| params);
            let answer = {
                let work =
                    pin!(async { handler.run(&own_call, operation, params?, &mut reserved).await });
                operation.observe(binding, span, work).await?
            };
            Ok((answer, reserved))
        });
        let mut answer = offload_if(is_heavy, answer);
        let answer = match operation.streams() {
            false => answer.await,
            // A client must hear something before its read timeout, even if the agent has not
            // decided yet. A refusal that comes later than this is then an event of the stream.
            true => Box::pin(timeout(sse::KEEP_ALIVE, &mut answer)).await.unwrap_or_else(|_| {
                let events = answer.map_ok(|(answer, _)| answer.into_events()).try_flatten_stream();
                Ok((
                    Answer::Stream(Box::pin(events)),
                    self.service.reader.budget.open(&call.caller),
                ))
            }),
        };
        (answer, active_extensions(&call))
    }

    async fn run(
        &self,
        call: &Call,
        operation: Operation,
        mut params: Params,
        reserved: &mut Reservation,
    ) -> Result<Answer> {
        use Operation::*;
        // Clients that have moved to 1.0 often keep 0.3's names here, which must not be ignored.
        if let Some(configuration) = params.get_mut("configuration") {
            upgrade::configuration(configuration);
        }
        let service = &self.service;
        // All but the commonest are boxed, so that those do not carry the space for the others.
        match operation {
            SendMessage => service.send(call, read(params)?, reserved).await.map(Answer::Reply),
            GetTask => service.get_task(call, read(params)?).await.map(Answer::Reply),
            SendStreamingMessage => Box::pin(service.send_streaming(call, read(params)?, reserved))
                .await
                .map(Answer::Stream),
            ListTasks => Box::pin(service.list_tasks(call, read(params)?)).await.map(Answer::Reply),
            CancelTask => {
                Box::pin(service.cancel_task(call, read(params)?)).await.map(Answer::Reply)
            }
            SubscribeToTask => {
                Box::pin(service.subscribe(call, read(params)?)).await.map(Answer::Stream)
            }
            CreateTaskPushNotificationConfig => {
                plain(Box::pin(service.create_webhook(call, read(params)?)).await?)
            }
            GetTaskPushNotificationConfig => {
                plain(Box::pin(service.get_webhook(call, read(params)?)).await?)
            }
            ListTaskPushNotificationConfigs => {
                plain(Box::pin(service.list_webhooks(call, read(params)?)).await?)
            }
            DeleteTaskPushNotificationConfig => {
                Box::pin(service.delete_webhook(call, read(params)?)).await?;
                plain(Params::new())
            }
            GetExtendedAgentCard => {
                plain(Box::pin(service.extended_card(call, read(params)?)).await?)
            }
        }
    }

    /// Makes the response for an answer. `failure` gives the JSON of an error within a stream.
    pub(super) async fn answer(
        &self,
        head: &Parts,
        (answer, mut reserved): (Answer, Reservation),
        printer: Printer,
        failure: impl Fn(&Error) -> Json + Send + Sync + 'static,
    ) -> Result<Response> {
        let mut start = Vec::with_capacity(1 << 10);
        let rest = match answer {
            Answer::Stream(events) => {
                return Ok(sse::respond(&self.outgoing, reserved, events, printer, failure));
            }
            Answer::Plain(result) => printer.plain(&mut start, &result).map(|()| None)?,
            Answer::Reply(reply) => printer.reply(&mut start, reply, true).await?,
        };
        if rest.is_none() && start.len() <= WHOLE_BYTES {
            return Ok(respond(&head.headers, 200, charged(start.into(), reserved)));
        }
        let mut response = respond(&head.headers, 200, "");
        if rest.is_none() {
            response.headers_mut().insert(header::CONTENT_LENGTH, start.len().into());
        }
        reserved.force(start.len());
        let pieces = tokio_stream::once(Ok(start)).chain(stream::iter(rest).flatten());
        let body = self.outgoing.reply(pieces.map_ok(|piece| Frame::data(piece.into())), reserved);
        Ok(response.map(|_| body))
    }
}

impl Answer {
    fn into_events(self) -> EventStream {
        match self {
            Self::Stream(events) => events,
            _ => Box::pin(tokio_stream::once(Err(Error::internal("not a stream")))),
        }
    }
}

fn parse_body(body: Bytes) -> Result<Json> {
    let cause = match lossless::parse(&body) {
        Ok(json) => return Ok(json),
        Err(ParseError::Lossy(json::Mismatch { field, problem })) => {
            // JSON-RPC names a field as the other bindings do, without its envelope.
            return Err(Error::invalid(field.strip_prefix("params.").unwrap_or(&field), problem));
        }
        Err(ParseError::NotJson(cause)) => cause.to_string(),
    };
    if cause.starts_with("recursion limit") {
        return Err(check::too_deep("request"));
    }
    let expected = if str::from_utf8(&body).is_ok() { "valid JSON" } else { "UTF-8" };
    Err(Kind::MalformedJson.because(format!("the body is not {expected}: {cause}")))
}

fn read<T: DeserializeOwned>(params: Params) -> Result<T> {
    json::read(params.into()).map_err(|mismatch| Error::invalid(mismatch.field, mismatch.problem))
}

fn plain(answer: impl Serialize) -> Result<Answer> {
    serde_json::to_value(&answer).map(Answer::Plain).map_err(Error::internal)
}

/// Puts the tenant of the path into the request, which may repeat it but not contradict it.
pub(super) fn set_tenant(params: &mut Params, tenant: Option<&str>) -> Result<()> {
    let Some(tenant) = tenant else { return Ok(()) };
    match params.insert("tenant".into(), tenant.into()) {
        Some(other) if !other.is_null() && other != "" && other != tenant => {
            Err(Error::invalid("tenant", "is not the one in the path"))
        }
        _ => Ok(()),
    }
}

/// The `google.rpc` details of an error, as an array of `Any`.
pub(super) fn details(error: &Error) -> Json {
    let info = error.kind.mapping().reason.map(|reason| {
        json!({"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason, "domain": ERROR_DOMAIN})
    });
    let violation = error.field.as_ref().map(|field| {
        let violations = json!([{"field": field, "description": error.message}]);
        json!({"@type": "type.googleapis.com/google.rpc.BadRequest", "fieldViolations": violations})
    });
    info.into_iter().chain(violation).collect()
}

pub(super) fn respond(request: &HeaderMap, status: u16, body: impl Into<Bytes>) -> Response {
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
