//! The calls that a2ad makes to an upstream, whichever binding they go over.

use std::time::Duration;

use futures_util::stream::BoxStream;
use http::HeaderMap;
use tonic::async_trait;

use super::answer_memory::AnswerMemory;
use crate::proto::stream_response::Payload;
use crate::proto::{SendMessageRequest, Task};

/// How much of an HTTP/2 stream may arrive before it is read.
pub(super) const STREAM_WINDOW: u32 = 256 << 10;

/// This is the most that HTTP/2 allows, so that streams which wait for memory hold no other up.
pub(super) const CONNECTION_WINDOW: u32 = i32::MAX as u32;

/// How long a connection, a card or a task may take, which covers an upstream's cold start.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(45);

pub(super) type Events = BoxStream<'static, Result<Payload, UpstreamError>>;

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum UpstreamError {
    /// The call did not reach the agent, so it is safe to make it again.
    #[error("the upstream is unavailable: {0}")]
    Down(String),
    /// The call may have reached the agent, but its answer was lost.
    #[error("the connection to the upstream broke: {0}")]
    Interrupted(String),
    #[error("the upstream does not know the task")]
    NotFound,
    /// One of the protocol's refusals, in words that are meant for clients.
    #[error("the upstream refused: {0}")]
    Refused(String),
    /// The agent reported a fault of its own, or its answer makes no sense.
    #[error("the upstream went wrong: {0}")]
    Broken(String),
    /// The answer does not fit into the memory budget.
    #[error("the upstream's answer is too large: {0}")]
    TooLarge(String),
}

impl UpstreamError {
    pub(super) fn down(cause: impl std::error::Error + 'static) -> Self {
        Self::Down(crate::error::chain(&cause))
    }

    pub(super) fn interrupted(cause: impl std::error::Error + 'static) -> Self {
        Self::Interrupted(crate::error::chain(&cause))
    }

    /// Whether the error says nothing about the agent, since it never answered.
    pub(super) fn is_outage(&self) -> bool {
        matches!(self, Self::Down(_) | Self::Interrupted(_))
    }

    /// Whether the error may be the upstream's way to say that it cannot take a message now. JSON-RPC
    /// has no code of its own for that, so it comes as the general server error.
    pub(super) fn may_be_unavailable(&self) -> bool {
        match self {
            Self::Down(_) => true,
            Self::Broken(cause) => cause.starts_with("-32000 "),
            Self::Interrupted(_) | Self::NotFound | Self::Refused(_) | Self::TooLarge(_) => false,
        }
    }
}

#[async_trait]
pub(super) trait Binding: Send + Sync {
    /// Without `streaming`, the one answer is the only event.
    async fn send(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        request: SendMessageRequest,
        streaming: bool,
    ) -> Result<Events, UpstreamError>;
    async fn get(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        id: &str,
    ) -> Result<Task, UpstreamError>;
    async fn subscribe(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        id: &str,
    ) -> Result<Events, UpstreamError>;
    async fn cancel(
        &self,
        headers: HeaderMap,
        answer_memory: &AnswerMemory,
        id: &str,
    ) -> Result<(), UpstreamError>;
}

/// The events of an answer that is not a stream.
pub(super) fn only(answer: Option<Payload>) -> Events {
    let empty = || UpstreamError::Broken("its answer is neither a task nor a message".into());
    Box::pin(tokio_stream::once(answer.ok_or_else(empty)))
}
