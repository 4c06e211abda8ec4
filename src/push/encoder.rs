//! What a protocol tells the sender about the webhooks of its dialect.

use futures_util::stream::BoxStream;

use crate::error::Result;
use crate::proto::Update;
use crate::task::PackedTask;

#[derive(Clone, Copy)]
pub(crate) struct WebhookEncoder {
    pub(crate) media_type: &'static str,
    pub(crate) body: WebhookBody,
}

/// What each delivery holds, with the function that prints it.
#[derive(Clone, Copy)]
pub(crate) enum WebhookBody {
    /// Every event is delivered by itself.
    Event(fn(Update) -> Result<Vec<u8>>),
    /// The whole task is delivered at each change of its state.
    Task(PrintTask),
}

/// Prints a task piece by piece.
pub(super) type PrintTask = fn(PackedTask) -> BoxStream<'static, Result<Vec<u8>>>;
