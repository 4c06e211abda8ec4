//! The protocol of agents that run outside the server, apart from how it is encoded.
//!
//! Such an agent is given a [`TurnInput`] and sends [`Report`]s, which [`apply`] carries out. A program
//! has both as lines of JSON, and a worker as the messages of `proto/worker.proto`.

mod apply;
mod check;
mod input;
mod queries;
mod steps;

use std::sync::Arc;

use tonic::async_trait;

pub(super) use apply::apply;
pub(super) use check::{
    check_event, check_question, check_retries, check_seconds, check_wait, check_weight,
};
pub(super) use input::TurnInput;
pub(super) use queries::{Found, Query};
pub(super) use steps::{StepEnd, StepReply};

use crate::proto::stream_response::Payload;
use crate::proto::{Message, Task};
use crate::task::{Interruption, StepCall, Usage};
use crate::{BoxError, Call, Incoming, JsonText, ProtocolError, Question, Wait};

/// One thing that an outside agent says during a turn. Its content has been checked.
pub(super) struct Report {
    pub(super) action: Option<Action>,
    /// Beside an event, a call or an ending, it commits with that or not at all.
    pub(super) checkpoint: Option<JsonText>,
    /// An object that replaces the conversation's memory when the agent ends the turn.
    pub(super) memory: Option<JsonText>,
}

#[expect(clippy::large_enum_variant, reason = "there is one at a time, and most are events")]
pub(super) enum Action {
    Event(Payload),
    /// An event that makes the task input-required, and the terms of its question.
    Ask(Box<Payload>, Box<Question>),
    Call(Box<Call>),
    AnswerChild {
        key: String,
        message: Box<Message>,
    },
    RetryChild {
        key: String,
        new_key: String,
    },
    /// Asks to be sent the child with this key once it has ended or asks a question.
    AwaitChild(String),
    Query(Query),
    /// Opens a call to a step, under an id of the agent's choice.
    BeginStep(u64, Box<StepCall>),
    EndStep(u64, StepEnd),
    /// The tokens of a call that was made inside the step of this number, or with 0 outside any.
    Usage(Usage, u32),
    /// The turn is safe to run again from the top.
    DeclareResumable,
    End(TurnEnd),
}

/// How an outside agent's turn ends, unless an event ends it.
pub(super) enum TurnEnd {
    /// The agent has returned. That completes the task, unless it has just asked for credentials.
    Finished,
    Wait(Wait),
    /// The task fails with this reason, which clients see.
    Failed(String),
    /// The agent broke. Only operators see the cause. It may name the step whose error that is, or 0 for none.
    Broke {
        cause: String,
        failed_step: Option<u32>,
    },
    /// The attempt is given up for this reason.
    CutShort(String, Interruption),
    /// The client is to send its message again later.
    Unavailable(String),
    /// The message's sender gets this error. Only operators see the cause.
    Refused {
        error: ProtocolError,
        text: String,
        cause: String,
    },
}

impl From<TurnEnd> for Report {
    fn from(end: TurnEnd) -> Self {
        Self { action: Some(Action::End(end)), checkpoint: None, memory: None }
    }
}

/// An outside agent that has been given a turn.
pub(super) trait Reporter: Send {
    /// Waits for its next report. If the agent is gone, that report ends the turn.
    fn next(&mut self, turn: &Incoming) -> impl Future<Output = Result<Report, BoxError>> + Send;

    /// The way back to the agent. One that has none cannot send queries, await children or run steps.
    fn recipient(&self) -> Option<Arc<dyn Recipient>>;
}

/// Takes what an outside agent has asked for. A call that is dropped has sent nothing.
#[async_trait]
pub(super) trait Recipient: Send + Sync {
    async fn answer(&self, found: Result<Found, BoxError>);

    async fn child_settled(&self, key: String, child: Task);

    /// `call` is the agent's id for the call, and `number` is its step's.
    async fn step_reply(&self, call: u64, number: u32, reply: StepReply);
}
