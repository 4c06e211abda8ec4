//! The terms on which a question may be answered. Their protobuf encoding is the stored format.

use std::sync::Arc;

use super::turn::Transition;
use super::{Change, Effect, Losses, TurnRequest, TurnState};

/// The key in an answer's metadata that names the message id of its question.
pub(crate) const ANSWERS_KEY: &str = "a2ad/answers";

/// These are stored in the event that asks, and hold for as long as that is its task's last.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Terms {
    /// The time in microseconds from which no answer is taken.
    #[prost(int64, optional, tag = "1")]
    pub(crate) deadline: Option<i64>,
    /// Who may answer. With none, that is the task's caller.
    #[prost(string, repeated, tag = "2")]
    pub(crate) approvers: Vec<String>,
    /// The text of a JSON Schema that an answer must fit, or empty.
    #[prost(string, tag = "3")]
    pub(crate) schema: String,
    /// The turn that asked had steps, so the one at the deadline is resumable from its start.
    #[prost(bool, tag = "4")]
    pub(crate) has_steps: bool,
}

/// What a request has only if its message is an answer.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct AnswerDetails {
    /// An operator may answer whoever the approvers are.
    #[prost(bool, tag = "1")]
    pub(crate) is_from_operator: bool,
    /// The question that the sender has named.
    #[prost(string, optional, tag = "2")]
    pub(crate) question_id: Option<String>,
    /// Why the agent's card does not admit the answer's data. A question's schema overrules that.
    #[prost(string, optional, tag = "3")]
    pub(crate) data_refusal: Option<String>,
    /// The encoded request of the turn at the question's deadline. It is needed again if the agent does
    /// not take the answer.
    #[prost(bytes = "vec", tag = "4")]
    pub(crate) on_timeout: Vec<u8>,
}

/// A question's terms, and the request of the turn at its deadline.
#[derive(Clone)]
pub(crate) struct Asking {
    pub(crate) terms: Terms,
    pub(crate) on_timeout: Option<Arc<TurnRequest>>,
}

impl Asking {
    /// Adds the terms to a transition that asks a question. With a deadline, the turn is parked until then.
    pub(super) fn add_to(self, attempts: u32, (state, mut effects): Transition) -> Transition {
        if state != TurnState::AwaitingClient {
            return (state, effects);
        }
        let Terms { deadline, has_steps, .. } = self.terms;
        if let Some(Effect::Append(Change::Status(status))) = effects.first_mut() {
            status.terms = Some(self.terms.into());
        }
        let Some((deadline, request)) = deadline.zip(self.on_timeout) else {
            return (state, effects);
        };
        effects.extend([
            Effect::StoreWakeRequest(request),
            Effect::DueAt(deadline),
            Effect::SetLosses(Losses { is_resumable: has_steps, ..Losses::default() }),
        ]);
        (TurnState::Parked { attempts }, effects)
    }
}

impl TurnRequest {
    /// The request of the turn at the deadline, if the task asks now.
    pub(crate) fn for_timeout(&self) -> Self {
        Self { has_timed_out: true, answered_by: String::new(), wait: None, ..self.for_wake() }
    }
}
