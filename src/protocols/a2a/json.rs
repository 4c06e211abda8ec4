//! What REST and JSON-RPC share: JSON bodies in, the call, and JSON out.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use http::request::Parts;
use http::{HeaderValue, header};
use http_body::Frame;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};
use tokio::time::timeout;
use uuid::Uuid;

use super::print::Printer;
use super::reply::Reply;
use super::{A2a, Operation, Translation, headers, sse};
use crate::basics::budget::{Reservation, SMALL};
use crate::basics::offload::offload_if;
use crate::error::{Error, Kind, Result};
use crate::proto::lossless::{self, ParseError};
use crate::proto::{Message, SendMessageRequest, json};
use crate::task::{Weight, check};
use crate::tasks::{Caller, EventStream, Resume, SendOptions, WebhookStyle};
use crate::transport::observe::{observe, span};
use crate::transport::outgoing::{WHOLE_BYTES, charged};
use crate::transport::response::{A2A_JSON, PLAIN_JSON, respond};
use crate::transport::{Received, Response};

pub(crate) type Params = Map<String, Json>;

/// An operation as either JSON binding has read it.
pub(super) struct JsonRequest {
    pub(super) operation: Operation,
    pub(super) params: Params,
    /// The request's id in JSON-RPC, if that is a UUID. A proxy's retry has the same.
    pub(super) id: Option<Uuid>,
    /// A request of the older version has this.
    pub(super) translation: Option<&'static dyn Translation>,
}

pub(super) enum Answer {
    Reply(Reply),
    /// A result that holds no task.
    Plain(Json),
    Stream(EventStream),
}

impl A2a {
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
        self.handler.decode(body, &mut received.reserved, Weight::of_json, parse_body).await
    }

    /// Runs an operation for as long as its caller has access. Also returns the extensions that are
    /// active for it, as a header's value.
    pub(super) async fn dispatch_while_allowed(
        self: &Arc<Self>,
        binding: &'static str,
        head: &Parts,
        received: Received,
        request: JsonRequest,
    ) -> (Result<(Answer, Reservation)>, Option<HeaderValue>) {
        let access = received.caller.access.clone();
        let is_send = request.operation.sends();
        let work = pin!(self.dispatch(binding, head, received, request));
        match self.handler.while_allowed(&access, is_send, work).await {
            Ok((Ok((Answer::Stream(events), reserved)), extensions)) => {
                let events = self.handler.stream_while_allowed(&access, events);
                (Ok((Answer::Stream(events), reserved)), extensions)
            }
            Ok(answered) => answered,
            Err(error) => (Err(error), None),
        }
    }

    async fn dispatch(
        self: &Arc<Self>,
        binding: &'static str,
        head: &Parts,
        received: Received,
        request: JsonRequest,
    ) -> (Result<(Answer, Reservation)>, Option<HeaderValue>) {
        let Received { mut caller, mut reserved, .. } = received;
        let operation = request.operation;
        let version = self.check_version(head, request.translation.is_some());
        let resume = headers::resume(head);
        caller.extensions = self.requested_extensions(head);
        let span = span(operation.name(), binding, &mut caller);
        let caller = Arc::new(caller);
        let a2a = self.clone();
        let own_caller = caller.clone();
        let is_heavy = reserved.bytes() > SMALL;
        let answer = Box::pin(async move {
            let answer = {
                let work = pin!(async {
                    version?;
                    a2a.run_json(&own_caller, request, resume, &mut reserved).await
                });
                observe(operation.name(), binding, span, work).await?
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
                Ok((Answer::Stream(Box::pin(events)), self.handler.reserve_for(&caller.name)))
            }),
        };
        (answer, headers::active_extensions(&caller))
    }

    async fn run_json(
        &self,
        caller: &Caller,
        request: JsonRequest,
        resume: Option<Resume>,
        reserved: &mut Reservation,
    ) -> Result<Answer> {
        use Operation::*;
        let JsonRequest { operation, mut params, id, translation } = request;
        // Clients that have moved to 1.0 often keep the older names here, which must not be ignored.
        if let Some(configuration) = params.get_mut("configuration") {
            self.older.upgrade_configuration(configuration);
        }
        let style = translation.map_or(&WebhookStyle::DEFAULT, |it| it.webhook_style());
        let tasks = &self.handler.tasks;
        // All but the commonest are boxed, so that those do not carry the space for the others.
        match operation {
            SendMessage => {
                let (request, options) = read_send(params, id, style)?;
                tasks.send(caller, request, &options, reserved).await.map(Answer::reply)
            }
            GetTask => tasks.read(caller, read(params)?).await.map(Answer::reply),
            SendStreamingMessage => {
                let (request, options) = read_send(params, id, style)?;
                Box::pin(tasks.send_and_follow(caller, request, &options, reserved))
                    .await
                    .map(Answer::Stream)
            }
            ListTasks => Box::pin(tasks.list(caller, read(params)?)).await.map(Answer::reply),
            CancelTask => Box::pin(tasks.cancel(caller, read(params)?)).await.map(Answer::reply),
            SubscribeToTask => {
                Box::pin(tasks.follow(caller, read(params)?, resume)).await.map(Answer::Stream)
            }
            CreateTaskPushNotificationConfig => {
                plain(Box::pin(tasks.create_webhook(caller, read(params)?, style.dialect)).await?)
            }
            GetTaskPushNotificationConfig => {
                plain(Box::pin(tasks.get_webhook(caller, read(params)?)).await?)
            }
            ListTaskPushNotificationConfigs => {
                plain(Box::pin(tasks.list_webhooks(caller, read(params)?)).await?)
            }
            DeleteTaskPushNotificationConfig => {
                Box::pin(tasks.delete_webhook(caller, read(params)?)).await?;
                plain(Params::new())
            }
            GetExtendedAgentCard => plain(
                Box::pin(self.extended_card(caller, read(params)?, translation.is_some())).await?,
            ),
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
                return Ok(sse::respond(
                    &self.handler.outgoing,
                    reserved,
                    events,
                    printer,
                    failure,
                ));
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
        let body =
            self.handler.outgoing.reply(pieces.map_ok(|piece| Frame::data(piece.into())), reserved);
        Ok(response.map(|_| body))
    }
}

impl Answer {
    fn reply(reply: impl Into<Reply>) -> Self {
        Self::Reply(reply.into())
    }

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

/// Reads the request of a send whose JSON-RPC id is `id`.
fn read_send(
    params: Params,
    id: Option<Uuid>,
    webhook: &'static WebhookStyle,
) -> Result<(SendMessageRequest, SendOptions)> {
    let request: SendMessageRequest = read(params)?;
    let key_piece = id.filter(|_| request.message.as_ref().is_some_and(has_borrowed_id));
    Ok((request, SendOptions { key_piece, webhook, ..SendOptions::DEFAULT }))
}

/// Whether Microsoft's Agent Framework is passing an agent's answer on under the id of its artifact, and
/// that id is the same in every task. Two such messages can be equal and yet both be meant.
///
/// That client shows itself by putting empty metadata on a message and on each of its
/// parts. An id that was chosen to be unique has a digit, and a fixed one such as `answer` has none. The
/// exception is `output-1`, which is what release 2's Python package calls a task's text.
fn has_borrowed_id(message: &Message) -> bool {
    let id = &message.message_id;
    let is_fixed = id == "output-1" || !id.contains(|it: char| it.is_ascii_digit());
    let is_empty = |metadata: &Option<crate::proto::Struct>| {
        metadata.as_ref().is_some_and(|it| it.0.fields.is_empty())
    };
    is_fixed && is_empty(&message.metadata) && message.parts.iter().all(|it| is_empty(&it.metadata))
}

fn plain(answer: impl Serialize) -> Result<Answer> {
    serde_json::to_value(&answer).map(Answer::Plain).map_err(Error::internal)
}

/// Puts the agent of the path into the request, which may repeat it but not contradict it.
pub(super) fn set_agent(params: &mut Params, agent: Option<&str>) -> Result<()> {
    let Some(agent) = agent else { return Ok(()) };
    match params.insert("tenant".into(), agent.into()) {
        Some(other) if !other.is_null() && other != "" && other != agent => {
            Err(Error::invalid("tenant", "is not the one in the path"))
        }
        _ => Ok(()),
    }
}
