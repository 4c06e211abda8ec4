//! A message that the agent has not yet decided on.

use std::ops::Deref;

use super::{Ending, Incoming, Outcome, Stopped, TaskHandle};
use crate::proto::{Message, TaskState};
use crate::task::{Change, Input, Refusal};

/// One run of the agent for one message. The agent [replies](Self::reply) or
/// [accepts](Self::accept); until then the client waits.
#[derive(Debug)]
pub struct Turn(pub(in crate::runtime) Incoming);

impl Turn {
    /// Answers with a message, and no task ever exists. If one already does, as for a follow-up,
    /// a message that had to queue or a client that stopped waiting, this completes it.
    pub fn reply(self, message: impl Into<Message>) -> Outcome {
        self.0.end(Input::Reply(Box::new(message.into())))
    }

    /// Makes the message a working task, or carries on with the one that it belongs to.
    pub fn accept(self) -> TaskHandle {
        // If the turn is already stopped, the handle's first use says so.
        let _ = self.0.write(Input::Accept);
        TaskHandle(self.0)
    }

    /// Whether the message already belongs to a task, as a follow-up does, or one that had to queue.
    #[cfg(feature = "upstream")]
    pub(crate) fn has_task(&self) -> bool {
        self.0.attempt.turn.writer.read(|task| task.progress.has_task())
    }

    /// Changes the artifacts of a task that exists, without deciding on the turn's message.
    pub(crate) async fn change_artifacts(&self, change: Change) -> Result<(), Stopped> {
        self.0.write(Input::Output(change))?;
        self.0.attempt.turn.writer.wait_for_room().await;
        Ok(())
    }

    /// Gives the turn back without using up its attempt, since nothing has begun to run it.
    pub(crate) fn requeue(self) -> Outcome {
        let awaits_worker = self.0.attempt.turn.rerun(true).awaits_worker;
        let _ = self.0.write(Input::Requeue { awaits_worker });
        Outcome(Ending::Written)
    }

    /// Tells the client to send the message again later, as UNAVAILABLE with this reason. No task
    /// is made, and a task that was waiting for an answer goes back to waiting. Any other task
    /// that already exists fails.
    pub fn unavailable(self, reason: impl Into<String>) -> Outcome {
        Outcome(Ending::Unavailable(reason.into()))
    }

    /// Answers with the error that has this JSON-RPC code. No task is made, and a task that was
    /// waiting for an answer goes back to waiting. Any other task that already exists fails.
    pub(crate) fn refuse(self, code: i32, text: String) -> Outcome {
        self.0.refuse_message(code, text)
    }
}

impl TaskHandle {
    /// Fails the task, and gives its message's sender the error that has this JSON-RPC code.
    pub(crate) fn refuse(self, code: i32, text: String) -> Outcome {
        self.0.end_with_error(code, text, TaskState::Failed)
    }

    /// As [`Turn::unavailable`], for an answer that turns out not to have been taken.
    #[cfg(feature = "upstream")]
    pub(crate) fn decline_answer(self, reason: &str) -> Outcome {
        Turn(self.0).unavailable(reason)
    }

    /// As [`Turn::refuse`], for an answer that turns out not to have been taken.
    #[cfg(feature = "upstream")]
    pub(crate) fn refuse_answer(self, code: i32, text: String) -> Outcome {
        self.0.refuse_message(code, text)
    }
}

impl Incoming {
    fn refuse_message(self, code: i32, text: String) -> Outcome {
        let answered = self.attempt.request.answers();
        let then = if answered.is_interrupted() { answered } else { TaskState::Failed };
        self.end_with_error(code, text, then)
    }

    fn end_with_error(self, code: i32, text: String, then: TaskState) -> Outcome {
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
