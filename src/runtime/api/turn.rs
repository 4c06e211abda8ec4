//! A message that the agent has not yet decided on.

use std::ops::Deref;

use super::{Ending, Incoming, Outcome, TaskHandle};
use crate::proto::{Message, TaskState};
use crate::task::{Change, Status};

/// One run of the agent for one message. The agent [replies](Self::reply) or
/// [accepts](Self::accept); until then the client waits.
#[derive(Debug)]
pub struct Turn(pub(in crate::runtime) Incoming);

impl Turn {
    /// Answers with a message, and no task ever exists. If one already does, as for a follow-up
    /// or a message that had to queue, this completes it with that status message.
    pub fn reply(self, message: impl Into<Message>) -> Outcome {
        let change = match self.0.job.has_task() {
            true => Change::Status(Status::new(TaskState::Completed, Some(message.into()))),
            false => Change::Reply(Box::new(message.into())),
        };
        self.0.end(change)
    }

    /// Makes the message a working task, or carries on with the one that it belongs to.
    pub fn accept(self) -> TaskHandle {
        // If the turn is already stopped, the handle's first use says so.
        let _ = self.0.write(None);
        TaskHandle(self.0)
    }

    /// Tells the client to send the message again later, as UNAVAILABLE with this reason. No task
    /// is made, and a task that was waiting for an answer goes back to waiting. Any other task
    /// that already exists fails.
    pub fn unavailable(self, reason: impl Into<String>) -> Outcome {
        Outcome(Ending::Declined(reason.into()))
    }
}

impl Deref for Turn {
    type Target = Incoming;

    fn deref(&self) -> &Incoming {
        &self.0
    }
}
