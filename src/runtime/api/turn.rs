//! A message that the agent has not yet decided on.

use std::ops::Deref;

use super::{Ending, Incoming, Outcome, ProtocolError, TaskHandle};
use crate::proto::{Message, TaskState};
use crate::task::{Input, Refusal};

/// One run of the agent for one message. The agent [replies](Self::reply) or
/// [accepts](Self::accept); until then the client waits.
#[derive(Debug)]
pub struct Turn(pub(in crate::runtime) Incoming);

impl Turn {
    /// Answers with a message, and no task ever exists. If one already does, as for a follow-up,
    /// a message that had to queue or a client that stopped waiting, this completes it.
    pub fn reply(self, message: impl Into<Message>) -> Outcome {
        self.0.replace_unfinished_files();
        self.0.end(Input::Reply(Box::new(message.into())))
    }

    /// Makes the message a working task, or carries on with the one that it belongs to.
    pub fn accept(self) -> TaskHandle {
        // If the turn is already stopped, the handle's first use says so.
        let _ = self.0.write(Input::Accept);
        TaskHandle(self.0)
    }

    /// Tells the client to send the message again later, as UNAVAILABLE with this reason. No task
    /// is made, and a task that was waiting for an answer goes back to waiting. Any other task
    /// that already exists fails.
    pub fn unavailable(self, reason: impl Into<String>) -> Outcome {
        Outcome(Ending::Unavailable(reason.into()))
    }

    /// Answers the message, and any repeat of it, with one of A2A's errors. No task is made, and a task
    /// that was waiting for an answer goes back to waiting. Any other task that already exists fails.
    pub fn refuse(self, error: ProtocolError, text: impl Into<String>) -> Outcome {
        let answered = self.0.attempt.request.answers();
        let then = if answered.is_interrupted() { answered } else { TaskState::Failed };
        self.0.end_with_error(error, text.into(), then)
    }
}

impl TaskHandle {
    /// Fails the task, and gives the message's sender an error in its place, as [`Turn::refuse`] does.
    pub fn fail_with_error(self, error: ProtocolError, text: impl Into<String>) -> Outcome {
        self.0.end_with_error(error, text.into(), TaskState::Failed)
    }

    /// Gives the turn back, for a relay that learns only after accepting an answer that the other side
    /// has not taken it. The task and its output stay. [`Turn::refuse`] or [`Turn::unavailable`] then
    /// sends the task back to its question.
    pub fn into_turn(self) -> Turn {
        Turn(self.0)
    }
}

impl Incoming {
    fn end_with_error(self, error: ProtocolError, text: String, then: TaskState) -> Outcome {
        let code = error.code();
        tracing::info!(code, "the agent answered with an error");
        let refusal = Box::new(Refusal { code, text, after: self.attempt.request.after });
        // As with any error, the staged memory is not saved.
        Outcome(Ending::Refused { refusal, then })
    }
}

impl Deref for Turn {
    type Target = Incoming;

    fn deref(&self) -> &Incoming {
        &self.0
    }
}
