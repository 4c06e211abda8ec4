//! The gRPC binding. It frames its own answers, since tonic would copy each into one buffer, however
//! large the task.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{BufMut, Bytes};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use http::{HeaderMap, HeaderValue, header};
use http_body::Frame;
use http_body_util::StreamBody;
use prost::Message;
use tonic::Status;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic_types::{ErrorDetails, StatusExt};

use super::deadline::Deadline;
use super::operation::Operation;
use super::outgoing::{Frames, WHOLE_BYTES, WRITE_BYTES, charged};
use super::{Received, Request, RequestHandler, Response, active_extensions, headers};
use crate::auth::Peer;
use crate::basics::budget::{Reservation, SMALL};
use crate::basics::offload::offload_if;
use crate::error::{BoxError, ERROR_DOMAIN, Error, Kind, Result};
use crate::service::{Call, EventStream, Reply};
use crate::task::{Rope, Shape, Weight, check};

const BINDING: &str = "grpc";

/// The size of the prefix of each gRPC message: a compression flag and a length.
const FRAMING: usize = 5;

/// The `lf.a2a.v1.A2AService` alone, to add to a tonic server of your own.
#[derive(Clone)]
pub struct GrpcService {
    handler: Arc<RequestHandler>,
}

impl GrpcService {
    pub(crate) fn new(handler: Arc<RequestHandler>) -> Self {
        Self { handler }
    }

    pub(super) async fn handle(&self, request: Request, peer: &Peer) -> Response {
        let mut response = self.try_handle(request, peer).await.unwrap_or_else(Status::into_http);
        response
            .headers_mut()
            .insert("grpc-accept-encoding", HeaderValue::from_static("gzip,identity"));
        response
    }

    async fn try_handle(&self, request: Request, peer: &Peer) -> Result<Response, Status> {
        let handler = &self.handler;
        let (head, body) = request.into_parts();
        let Received { mut call, body, mut reserved } =
            handler.receive(&head, body, peer, FRAMING).await?;
        let operation = head.uri.path().rsplit('/').next().and_then(Operation::named);
        let operation =
            operation.ok_or_else(|| Status::unimplemented("there is no such method"))?;
        let is_gzip = match head.headers.get("grpc-encoding").map(HeaderValue::as_bytes) {
            None | Some(b"identity") => false,
            Some(b"gzip") => true,
            Some(_) => return Err(Status::unimplemented("the only compression accepted is gzip")),
        };
        let shape = match operation {
            Operation::SendMessage | Operation::SendStreamingMessage => Shape::Send,
            Operation::CancelTask => Shape::Cancel,
            _ => Shape::Flat,
        };
        let weigh = |message: &[u8]| Weight::of_protobuf(shape, message);
        let message = handler.decode(unframe(body, is_gzip)?, &mut reserved, weigh, Ok).await?;

        let span = operation.span(BINDING, &mut call);
        let is_heavy = reserved.bytes() > SMALL;
        let answer = {
            let work = pin!(async {
                headers::check_version(&head, false, handler.service.serves_v0_3)?;
                let run = pin!(self.run(&call, operation, message, &mut reserved));
                handler.while_allowed(&call.access, operation, run).await?
            });
            offload_if(is_heavy, pin!(operation.observe(BINDING, span, work))).await
        };
        let mut response = answer.map_or_else(
            |error| Status::from(error).into_http(),
            |answer| Response::new(self.body(&call, answer, reserved)),
        );
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        active_extensions(&call).map(|active| headers.insert("a2a-extensions", active));
        Ok(response)
    }

    async fn run(
        &self,
        call: &Call,
        operation: Operation,
        message: Bytes,
        reserved: &mut Reservation,
    ) -> Result<Answer> {
        use Operation::*;
        let service = &self.handler.service;
        // All but the commonest are boxed, so that those do not carry the space for the others.
        Ok(match operation {
            SendMessage => Answer::Reply(service.send(call, read(message)?, reserved).await?),
            GetTask => Answer::Reply(service.get_task(call, read(message)?).await?),
            SendStreamingMessage => Answer::Stream(
                Box::pin(service.send_streaming(call, read(message)?, reserved)).await?,
            ),
            ListTasks => Answer::Reply(Box::pin(service.list_tasks(call, read(message)?)).await?),
            CancelTask => Answer::Reply(Box::pin(service.cancel_task(call, read(message)?)).await?),
            SubscribeToTask => {
                Answer::Stream(Box::pin(service.subscribe(call, read(message)?)).await?)
            }
            CreateTaskPushNotificationConfig => {
                plain(service.create_webhook(call, read(message)?)).await?
            }
            GetTaskPushNotificationConfig => {
                plain(service.get_webhook(call, read(message)?)).await?
            }
            ListTaskPushNotificationConfigs => {
                plain(service.list_webhooks(call, read(message)?)).await?
            }
            DeleteTaskPushNotificationConfig => {
                plain(service.delete_webhook(call, read(message)?)).await?
            }
            GetExtendedAgentCard => plain(service.extended_card(call, read(message)?)).await?,
        })
    }

    fn body(&self, call: &Call, answer: Answer, mut reserved: Reservation) -> Body {
        let outgoing = &self.handler.outgoing;
        let mut out = Rope::default();
        match answer {
            Answer::Stream(events) => {
                let events = self.handler.stream_while_allowed(&call.access, events);
                return outgoing.events(frames(events, reserved.another()), reserved);
            }
            Answer::Reply(reply) => add_reply(&mut out, reply, &mut reserved),
            Answer::Plain(message) => {
                add_prefix(&mut out, message.len());
                out.tail().extend(message);
            }
        }
        let end = Frame::trailers(trailers(None));
        if let [only] = &mut out.pieces[..]
            && only.len() <= WHOLE_BYTES
        {
            let frames = [Frame::data(charged(std::mem::take(only).into(), reserved)), end];
            return Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))));
        }
        reserved.force(out.pieces.iter().map(Vec::len).sum());
        let frames = out.pieces.into_iter().map(|piece| Frame::data(piece.into())).chain([end]);
        outgoing.reply(stream::iter(frames.map(Ok)), reserved)
    }
}

enum Answer {
    Reply(Reply),
    /// An encoded message that holds no task.
    Plain(Vec<u8>),
    Stream(EventStream),
}

fn plain<M: Message>(
    answer: impl Future<Output = Result<M>>,
) -> impl Future<Output = Result<Answer>> {
    Box::pin(answer).map(|answer| Ok(Answer::Plain(answer?.encode_to_vec())))
}

/// The length of the message that `body` begins with, once its prefix has arrived.
pub(super) fn message_length(body: &[u8]) -> Option<usize> {
    Some(u32::from_be_bytes(*body.get(1..)?.first_chunk()?) as usize)
}

/// Returns a request's message, and whether that is compressed.
fn unframe(body: Bytes, may_be_gzip: bool) -> Result<(Bytes, bool)> {
    let end = message_length(&body).map(|length| FRAMING + length).filter(|end| *end <= body.len());
    match (body.first(), end) {
        (Some(&flag), Some(end)) if flag <= may_be_gzip.into() => {
            Ok((body.slice(FRAMING..end), flag == 1))
        }
        _ => Err(Kind::MalformedEnvelope.because("the request is not a whole gRPC message")),
    }
}

fn read<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(|cause| match cause.to_string() {
        cause if cause.ends_with("recursion limit reached") => check::too_deep("request"),
        cause => Error::invalid(
            "request",
            cause.trim_start_matches("failed to decode Protobuf message: "),
        ),
    })
}

fn add_prefix(out: &mut Rope, length: usize) {
    let tail = out.tail();
    tail.put_u8(0);
    tail.put_u32(length.try_into().unwrap_or(u32::MAX));
}

fn add_reply(out: &mut Rope, reply: Reply, reserved: &mut Reservation) {
    add_prefix(out, reply.encoded_len());
    reply.encode_into(out, reserved);
}

fn trailers(error: Option<Error>) -> HeaderMap {
    let mut trailers = HeaderMap::with_capacity(1);
    // This fails only for metadata, which these statuses do not have.
    let _ = error.map_or_else(|| Status::ok(""), Status::from).add_header(&mut trailers);
    trailers
}

/// The messages of a stream, and then its status. Events that are ready together share a frame.
fn frames(mut events: EventStream, mut reserved: Reservation) -> impl Frames {
    async_stream::stream! {
        let mut last_size = 0;
        let error = loop {
            let mut next = Some(events.next().await);
            let mut ending = None;
            let mut out = Rope::default();
            // A stream that is behind fills frame after frame, which need not each grow from nothing.
            if last_size >= WRITE_BYTES && matches!(next, Some(Some(Ok(_)))) {
                out.tail().reserve(WRITE_BYTES + WRITE_BYTES / 8);
            }
            while let Some(item) = next.take() {
                match item {
                    Some(Ok(item)) => add_reply(&mut out, item.reply, &mut reserved),
                    other => ending = Some(other.and_then(Result::err)),
                }
                if ending.is_none() && out.pieces.len() == 1 && out.pieces[0].len() < WRITE_BYTES {
                    next = events.next().now_or_never();
                }
            }
            for piece in out.pieces {
                last_size = piece.len();
                yield Ok(Frame::data(piece.into()));
            }
            reserved.force(0);
            if let Some(error) = ending {
                break error;
            }
        };
        yield Ok(Frame::trailers(trailers(error)));
    }
}

impl NamedService for GrpcService {
    const NAME: &'static str = "lf.a2a.v1.A2AService";
}

impl<B> tower::Service<http::Request<B>> for GrpcService
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let service = self.clone();
        let request = request.map(Body::new);
        let peer = Peer::default();
        Box::pin(async move {
            let deadline = Deadline::of(request.headers());
            Ok(deadline.limit(pin!(service.handle(request, &peer))).await)
        })
    }
}

impl fmt::Debug for GrpcService {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("GrpcService").finish_non_exhaustive()
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let mapping = error.kind.mapping();
        let mut details = ErrorDetails::new();
        if let Some(reason) = mapping.reason {
            details.set_error_info(reason, ERROR_DOMAIN, HashMap::new());
        }
        if let Some(field) = error.field {
            details.add_bad_request_violation(field, &error.message);
        }
        Self::with_error_details(mapping.grpc, error.message, details)
    }
}
