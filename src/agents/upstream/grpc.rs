//! An upstream over gRPC.

use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::uri::PathAndQuery;
use prost::Message as _;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Status, Streaming, async_trait};
use url::Url;

use super::answer_memory::AnswerMemory;
use super::binding::{
    Binding, CALL_TIMEOUT, CONNECTION_WINDOW, Events, STREAM_WINDOW, UpstreamError, only,
};
use super::grpc_frames::{Undecoded, charged};
use crate::BoxError;
use crate::proto::stream_response::Payload;
use crate::proto::{
    CancelTaskRequest, GetTaskRequest, SendMessageRequest, StreamResponse, SubscribeToTaskRequest,
    Task,
};
use crate::task::{Shape, Weight};

const KEEPALIVE: Duration = Duration::from_secs(15);

pub(super) struct Grpc {
    channel: Channel,
    tenant: String,
}

impl Grpc {
    pub(super) fn new(url: &Url, tenant: String) -> Result<Self, BoxError> {
        let mut endpoint = Endpoint::from_shared(url.origin().ascii_serialization())?
            .connect_timeout(CALL_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .tcp_keepalive(Some(KEEPALIVE))
            .tcp_keepalive_interval(Some(KEEPALIVE))
            .tcp_keepalive_retries(Some(3));
        if url.scheme() == "https" {
            endpoint = endpoint.tls_config(ClientTlsConfig::new().with_native_roots())?;
        }
        Ok(Self { channel: endpoint.connect_lazy(), tenant })
    }

    /// Makes a call. Its answers stay encoded, so that they can be weighed first.
    async fn call(
        &self,
        method: &str,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        request: impl prost::Message + 'static,
    ) -> Result<Streaming<Bytes>, UpstreamError> {
        let path = PathAndQuery::try_from(format!("/lf.a2a.v1.A2AService/{method}"));
        let path = path.map_err(UpstreamError::down)?;
        let request =
            Request::from_parts(MetadataMap::from_headers(headers), Default::default(), request);
        let channel = charged(self.channel.clone(), answer_memory.clone());
        // The memory budget limits an answer's size.
        let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(usize::MAX);
        client.ready().await.map_err(UpstreamError::down)?;
        answer_memory.begin().await?;
        Ok(client.server_streaming(request, path, Undecoded::default()).await?.into_inner())
    }
}

#[async_trait]
impl Binding for Grpc {
    async fn send(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        request: SendMessageRequest,
        streaming: bool,
    ) -> Result<Events, UpstreamError> {
        let request = SendMessageRequest { tenant: self.tenant.clone(), ..request };
        if streaming {
            let answers =
                self.call("SendStreamingMessage", headers, answer_memory, request).await?;
            return Ok(events(answers, answer_memory.clone()));
        }
        // On the wire, a `SendMessageResponse` is a `StreamResponse` that holds a task or a message.
        let answer =
            single(self.call("SendMessage", headers, answer_memory, request).await?).await?;
        event(&answer, answer_memory).await.map(only)
    }

    async fn get(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        id: &str,
    ) -> Result<Task, UpstreamError> {
        let request =
            GetTaskRequest { tenant: self.tenant.clone(), id: id.into(), history_length: None };
        let answer = single(self.call("GetTask", headers, answer_memory, request).await?).await?;
        let decode = || {
            let task = Task::decode(&*answer).map_err(malformed)?;
            answer_memory.keep_task(&task);
            Ok(task)
        };
        answer_memory.decode(&answer, |it| Weight::of_protobuf(Shape::Task, it), decode).await
    }

    async fn subscribe(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        id: &str,
    ) -> Result<Events, UpstreamError> {
        let request = SubscribeToTaskRequest { tenant: self.tenant.clone(), id: id.into() };
        Ok(events(
            self.call("SubscribeToTask", headers, answer_memory, request).await?,
            answer_memory.clone(),
        ))
    }

    async fn cancel(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        id: &str,
    ) -> Result<(), UpstreamError> {
        let request =
            CancelTaskRequest { tenant: self.tenant.clone(), id: id.into(), metadata: None };
        single(self.call("CancelTask", headers, answer_memory, request).await?).await.map(drop)
    }
}

/// The answer of a method that has only one.
async fn single(mut answers: Streaming<Bytes>) -> Result<Bytes, UpstreamError> {
    let answer = answers.message().await?;
    answers.trailers().await?;
    answer.ok_or_else(|| UpstreamError::Broken("its answer is missing".into()))
}

fn events(mut answers: Streaming<Bytes>, answer_memory: AnswerMemory) -> Events {
    Box::pin(async_stream::try_stream! {
        while let Some(answer) = answers.message().await? {
            let payload = event(&answer, &answer_memory).await?;
            drop(answer);
            if let Some(payload) = payload {
                yield payload;
            }
            answer_memory.begin().await?;
        }
    })
}

/// Returns `None` for an event of a kind that a2ad does not know.
async fn event(
    answer: &[u8],
    answer_memory: &AnswerMemory,
) -> Result<Option<Payload>, UpstreamError> {
    let decode = || {
        let payload = StreamResponse::decode(answer).map_err(malformed)?.payload;
        if let Some(payload) = &payload {
            answer_memory.keep(payload);
        }
        Ok(payload)
    };
    answer_memory.decode(answer, |it| Weight::of_protobuf(Shape::StreamResponse, it), decode).await
}

fn malformed(cause: prost::DecodeError) -> UpstreamError {
    UpstreamError::Broken(cause.to_string())
}

impl From<Status> for UpstreamError {
    fn from(status: Status) -> Self {
        // Only a failure of the connection, or a refusal by the memory budget, has a source.
        if let Some(source) = std::error::Error::source(&status) {
            if let Some(refusal) = source.downcast_ref::<Self>() {
                return refusal.clone();
            }
            let never_connected = status.code() == Code::Unavailable;
            return if never_connected { Self::down(status) } else { Self::interrupted(status) };
        }
        match gateway_status(&status) {
            Some(300..=399 | 401 | 403..=405 | 429 | 502 | 503) => return Self::down(status),
            Some(408 | 504) => return Self::interrupted(status),
            _ => {}
        }
        if ["missing grpc-status", "Unexpected EOF"].iter().any(|it| status.message().contains(it))
        {
            return Self::interrupted(status);
        }
        match status.code() {
            Code::NotFound => Self::NotFound,
            Code::Cancelled | Code::DeadlineExceeded | Code::Aborted => Self::interrupted(status),
            Code::InvalidArgument
            | Code::FailedPrecondition
            | Code::Unimplemented
            | Code::AlreadyExists
            | Code::OutOfRange => Self::Refused(status.message().into()),
            Code::Internal | Code::Unknown | Code::DataLoss => Self::Broken(status.to_string()),
            _ => Self::down(status),
        }
    }
}

/// The HTTP status of an answer from a gateway that knows nothing of gRPC. tonic gives it only as text.
fn gateway_status(status: &Status) -> Option<u16> {
    let after = |words| Some(status.message().split_once(words)?.1);
    after("HTTP status code ").or_else(|| after("response with status: "))?.get(..3)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use hyper::server::conn::http2;
    use hyper_util::rt::{TokioExecutor, TokioIo};

    use super::*;

    async fn error_for(status: u16, body: &'static str) -> UpstreamError {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        let page = hyper::service::service_fn(move |_| async move {
            Ok::<_, Infallible>(
                http::Response::builder().status(status).body(body.to_owned()).unwrap(),
            )
        });
        tokio::spawn(async move {
            let socket = TokioIo::new(listener.accept().await.unwrap().0);
            http2::Builder::new(TokioExecutor::new()).serve_connection(socket, page).await
        });
        Grpc::new(&url, String::new())
            .unwrap()
            .get(HeaderMap::new(), &AnswerMemory::default(), "id")
            .await
            .unwrap_err()
    }

    #[tokio::test]
    async fn a_gateways_own_page_is_an_outage() {
        for body in ["", "<html>sorry</html>"] {
            for status in [404, 502, 503] {
                assert!(matches!(error_for(status, body).await, UpstreamError::Down(_)));
            }
            assert!(matches!(error_for(504, body).await, UpstreamError::Interrupted(_)));
        }
        let half_a_message = "\0\0\0\0\x09abc";
        assert!(matches!(error_for(200, half_a_message).await, UpstreamError::Interrupted(_)));
    }
}
