//! How an agent calls other agents, and waits for them or for a time.

use std::collections::BTreeMap;

use super::{Ending, Incoming, Outcome, Stopped, TaskHandle};
use crate::proto::{Message, Task};
use crate::runtime::Staged;
use crate::task::{Wait, WokenBy};

/// A message to another agent of this server, which becomes a child of the calling task.
#[derive(Clone, Debug)]
#[must_use]
pub struct Call {
    pub(in crate::runtime) key: String,
    pub(in crate::runtime) agent: String,
    pub(in crate::runtime) message: Message,
    pub(in crate::runtime) detached: bool,
}

impl Call {
    /// The `key` names the child within its parent, and `agent` is a name that the caller is
    /// [allowed to call](crate::AgentConfig::calls). The message needs no id and no role. Without a
    /// context's id, the child begins a new context.
    pub fn new(
        key: impl Into<String>,
        agent: impl Into<String>,
        message: impl Into<Message>,
    ) -> Self {
        Self { key: key.into(), agent: agent.into(), message: message.into(), detached: false }
    }

    /// Lets the child go on when its parent ends, instead of being canceled. Like any other task, it
    /// may be deleted or removed by retention before its parent ends.
    pub fn detached(self) -> Self {
        Self { detached: true, ..self }
    }
}

impl TaskHandle {
    /// Makes a child, and returns its task's id without waiting for it. A key that this task has used
    /// in any turn or attempt gives the same child again. Like an event, the call is on disk a moment
    /// later. A call that is not allowed fails this task, as does a used key with another agent or message.
    pub async fn call(&self, call: Call) -> Result<String, Stopped> {
        let checkpoint = self.staged.lock().checkpoint.take();
        let child = Box::pin(self.attempt.call(call, checkpoint)).await?;
        self.pace().await;
        Ok(child.to_string())
    }

    /// Makes a child under `new_key` that goes on from the failed step of the child `key`, and returns its
    /// task's id. Repeating this gives the same child again. It fails this task unless the child `key` has
    /// failed, or was canceled or rejected.
    pub async fn retry_child(&self, key: &str, new_key: &str) -> Result<String, Stopped> {
        let checkpoint = self.staged.lock().checkpoint.take();
        let child = Box::pin(self.attempt.retry_child(key, new_key, checkpoint)).await?;
        Ok(child.to_string())
    }

    /// Answers a child's question, and returns once the answer is on disk. Returns false, and does
    /// nothing, if the child is not asking, if an earlier attempt at this turn gave this answer, or if
    /// the answer has an id and the child has had it with that id. So it does if the question's terms
    /// rule the answer out.
    pub async fn answer_child(
        &self,
        key: &str,
        answer: impl Into<Message>,
    ) -> Result<bool, Stopped> {
        Box::pin(self.attempt.answer_child(key, answer.into())).await
    }

    /// Waits in place until a child has ended or asks a question, and returns it. Meanwhile children
    /// may use this turn's concurrency slot. For a long wait, [park](Self::wait) instead.
    pub fn await_child(
        &self,
        key: &str,
    ) -> impl Future<Output = Result<Task, Stopped>> + Send + use<> {
        let attempt = self.attempt.clone();
        let key = key.to_owned();
        Box::pin(async move { attempt.await_child(&key).await })
    }

    /// Ends the turn, and parks the task. It stays working for its clients, and holds no slot or memory.
    /// When the wait is over, a new turn runs with the same message and the task's checkpoint.
    pub fn wait(self, wait: Wait) -> Outcome {
        let Staged { checkpoint, .. } = self.0.staged.into_inner();
        Outcome(Ending::Park { wait, checkpoint })
    }
}

impl Incoming {
    /// What ended the task's [wait](TaskHandle::wait) or unanswered question, if this turn follows one.
    pub fn woken_by(&self) -> Option<WokenBy> {
        if self.attempt.request.has_timed_out {
            Some(WokenBy::Timeout)
        } else {
            self.prior.woken_by
        }
    }

    /// How many waits and unanswered questions there have been since the message.
    pub fn wakes(&self) -> u32 {
        self.attempt.request.wakes
    }

    /// The task's children as they are now, by their keys.
    pub async fn children(&self) -> Result<BTreeMap<String, Task>, Stopped> {
        Box::pin(self.attempt.read_children()).await
    }
}
