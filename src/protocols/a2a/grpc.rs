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
use http::request::Parts;
use http::{HeaderMap, HeaderValue, header};
use http_body::Frame;
use http_body_util::StreamBody;
use prost::Message;
use tonic::Status;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic_types::{ErrorDetails, StatusExt};

use super::reply::Reply;
use super::{A2a, Operation, headers};
use crate::auth::Peer;
use crate::basics::budget::{Reservation, SMALL};
use crate::basics::offload::offload_if;
use crate::error::{BoxError, ERROR_DOMAIN, Error, Kind, Result};
use crate::task::{Rope, Shape, WebhookDialect, Weight, check};
use crate::tasks::{Caller, EventStream, SendOptions};
use crate::transport::observe::{observe, span};
use crate::transport::outgoing::{Frames, WHOLE_BYTES, WRITE_BYTES, charged};
use crate::transport::{Deadline, Received, Request, Response, message_length};

const BINDING: &str = "grpc";

/// The size of the prefix of each gRPC message: a compression flag and a length.
const FRAMING: usize = 5;

/// The `lf.a2a.v1.A2AService` alone, to add to a tonic server of your own.
#[derive(Clone)]
pub struct GrpcService {
    a2a: Arc<A2a>,
}

impl GrpcService {
    pub(in crate::protocols) fn new(a2a: Arc<A2a>) -> Self {
        Self { a2a }
    }
}

impl A2a {
    pub(in crate::protocols) async fn grpc(&self, request: Request, peer: &Peer) -> Response {
        let mut response = self.try_grpc(request, peer).await.unwrap_or_else(Status::into_http);
        response
            .headers_mut()
            .insert("grpc-accept-encoding", HeaderValue::from_static("gzip,identity"));
        response
    }

    async fn try_grpc(&self, request: Request, peer: &Peer) -> Result<Response, Status> {
        let handler = &self.handler;
        let (head, body) = request.into_parts();
        let Received { mut caller, body, mut reserved } =
            handler.receive(&head, body, peer, FRAMING).await?;
        let method = head.uri.path().rsplit('/').next().unwrap_or_default();
        let known = Operation::named(method).zip(Shape::of_request(method));
        let (operation, shape) =
            known.ok_or_else(|| Status::unimplemented("there is no such method"))?;
        let is_gzip = match head.headers.get("grpc-encoding").map(HeaderValue::as_bytes) {
            None | Some(b"identity") => false,
            Some(b"gzip") => true,
            Some(_) => return Err(Status::unimplemented("the only compression accepted is gzip")),
        };
        let weigh = |message: &[u8]| Weight::of_protobuf(shape, message);
        let message = handler.decode(unframe(body, is_gzip)?, &mut reserved, weigh, Ok).await?;

        caller.extensions = self.requested_extensions(&head);
        let span = span(operation.name(), BINDING, &mut caller);
        let is_heavy = reserved.bytes() > SMALL;
        let answer = {
            let work = pin!(async {
                self.check_version(&head, false)?;
                let run = pin!(self.run_grpc(&head, &caller, operation, message, &mut reserved));
                handler.while_allowed(&caller.access, operation.sends(), run).await?
            });
            offload_if(is_heavy, pin!(observe(operation.name(), BINDING, span, work))).await
        };
        let mut response = answer.map_or_else(
            |error| Status::from(error).into_http(),
            |answer| Response::new(self.grpc_body(&caller, answer, reserved)),
        );
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        if let Some(active) = headers::active_extensions(&caller) {
            response.headers_mut().insert(&headers::EXTENSIONS, active);
        }
        Ok(response)
    }

    async fn run_grpc(
        &self,
        head: &Parts,
        caller: &Caller,
        operation: Operation,
        message: Bytes,
        reserved: &mut Reservation,
    ) -> Result<Answer> {
        use Operation::*;
        let tasks = &self.handler.tasks;
        // All but the commonest are boxed, so that those do not carry the space for the others.
        Ok(match operation {
            SendMessage => Answer::Reply(
                tasks.send(caller, read(message)?, &SendOptions::DEFAULT, reserved).await?.into(),
            ),
            GetTask => Answer::Reply(tasks.read(caller, read(message)?).await?.into()),
            SendStreamingMessage => Answer::Stream(
                Box::pin(tasks.send_and_follow(
                    caller,
                    read(message)?,
                    &SendOptions::DEFAULT,
                    reserved,
                ))
                .await?,
            ),
            ListTasks => Answer::Reply(Box::pin(tasks.list(caller, read(message)?)).await?.into()),
            CancelTask => {
                Answer::Reply(Box::pin(tasks.cancel(caller, read(message)?)).await?.into())
            }
            SubscribeToTask => Answer::Stream(
                Box::pin(tasks.follow(caller, read(message)?, headers::resume(head))).await?,
            ),
            CreateTaskPushNotificationConfig => {
                plain(tasks.create_webhook(caller, read(message)?, WebhookDialect::A2a)).await?
            }
            GetTaskPushNotificationConfig => {
                plain(tasks.get_webhook(caller, read(message)?)).await?
            }
            ListTaskPushNotificationConfigs => {
                plain(tasks.list_webhooks(caller, read(message)?)).await?
            }
            DeleteTaskPushNotificationConfig => {
                plain(tasks.delete_webhook(caller, read(message)?)).await?
            }
            GetExtendedAgentCard => {
                plain(self.extended_card(caller, read(message)?, false)).await?
            }
        })
    }

    fn grpc_body(&self, caller: &Caller, answer: Answer, mut reserved: Reservation) -> Body {
        let outgoing = &self.handler.outgoing;
        let mut out = Rope::default();
        match answer {
            Answer::Stream(events) => {
                let events = self.handler.stream_while_allowed(&caller.access, events);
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
                    Some(Ok(item)) => add_reply(&mut out, item.output.into(), &mut reserved),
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
        let a2a = self.a2a.clone();
        let request = request.map(Body::new);
        let peer = Peer::default();
        Box::pin(async move {
            let deadline = Deadline::of(request.headers());
            Ok(deadline.limit(pin!(a2a.grpc(request, &peer))).await)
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
