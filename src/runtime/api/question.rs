//! How an agent asks for an approval.

use std::time::Duration;

use serde_json::Value as Json;

use super::{Ending, Incoming, Outcome, TaskHandle};
use crate::proto::Message;
use crate::runtime::Staged;

/// A question, with the terms on which it may be answered.
///
/// ```
/// # use std::time::Duration;
/// let question = a2ad::Question::new("Refund 40 EUR?")
///     .timeout(Duration::from_secs(86_400))
///     .approvers(["key:supervisor"])
///     .schema(serde_json::json!({"enum": ["yes", "no"]}));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Question {
    pub(crate) message: Message,
    pub(crate) timeout: Option<Duration>,
    pub(crate) approvers: Option<Vec<String>>,
    pub(crate) schema: Option<Json>,
}

impl Question {
    /// A question that the task's caller may answer at any time. The server gives the message its id and role.
    pub fn new(message: impl Into<Message>) -> Self {
        Self { message: message.into(), timeout: None, approvers: None, schema: None }
    }

    /// After this long no answer is taken, and the task is woken as after a [wait](TaskHandle::wait),
    /// with [`WokenBy::Timeout`](crate::WokenBy::Timeout).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Only these callers may answer, and they can read the task while it asks. Each is a whole name
    /// such as `key:supervisor`, or `key:*` for all of a scheme. An empty list fails the task.
    pub fn approvers(self, approvers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { approvers: Some(approvers.into_iter().map(Into::into).collect()), ..self }
    }

    /// An answer must fit this JSON Schema. Without the feature `schema`, asking fails the task.
    pub fn schema(self, schema: impl Into<Json>) -> Self {
        Self { schema: Some(schema.into()), ..self }
    }
}

impl TaskHandle {
    /// Ends the turn with a question. Terms that nobody could meet fail the task with that reason.
    pub fn ask(self, question: Question) -> Outcome {
        let Staged { checkpoint, .. } = self.0.staged.into_inner();
        Outcome(Ending::Ask { question: question.into(), checkpoint })
    }
}

impl Incoming {
    /// Who sent the message, if it is an answer: the task's caller, an approver or an operator. It is
    /// `None` for a first message, and once a later question has timed out.
    pub fn answered_by(&self) -> Option<&str> {
        Some(self.attempt.request.answered_by.as_str()).filter(|name| !name.is_empty())
    }
}
