//! Ending a task from outside its turn, on whichever replica that runs: by a cancel, for damage or
//! for a purge.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use uuid::Uuid;

use super::start::{RACE_RETRIES, contended};
use super::{Abandoned, AgentRunner, DAMAGED, Staged, TaskWriter};
use crate::basics::supervise::catch_panic;
use crate::error::{BoxError, Error, Kind, Result, chain};
use crate::proto::{JsonText, TaskState};
use crate::store::{Head, Scope, Version};
use crate::task::{Input, StopReason};

/// How long an agent has to call off work that goes on elsewhere.
const ABANDON_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Cancel,
    Damage,
    /// A purge cancels tasks. This is for a message that its agent has not yet decided on.
    #[cfg(feature = "admin")]
    Purge,
}

impl Cause {
    fn input(self) -> Input {
        match self {
            Self::Cancel => Input::Cancel,
            Self::Damage => Input::Fail(StopReason::Failed, DAMAGED.into()),
            #[cfg(feature = "admin")]
            Self::Purge => {
                Input::Fail(StopReason::Canceled, "An operator erased the message.".into())
            }
        }
    }

    fn version(self) -> Version {
        if self == Self::Damage { Version::random() } else { Version::for_cancel() }
    }
}

impl AgentRunner {
    /// Returns the head of the canceled task.
    pub(crate) async fn cancel(self: &Arc<Self>, scope: Scope, task: Uuid) -> Result<Head> {
        self.reader.health.check_writable()?;
        // It runs in a task of its own, so that a client who leaves cannot stop it half way.
        let runner = self.clone();
        let ending = async move { runner.end(&scope, task, Cause::Cancel).await };
        let ended = self.reader.health.unless_down(self.turns.tracker.spawn(ending)).await?;
        let head = ended.map_err(Error::internal)??;
        if head.at.state != TaskState::Canceled {
            let state = head.at.state.as_str_name();
            return Err(
                Kind::TaskNotCancelable.because(format!("the task has already ended in {state}"))
            );
        }
        // The head may be that of an earlier try through another replica, which was never acknowledged.
        if let Some(shared) = self.writer.store.shared() {
            shared.confirm(task).await?;
        }
        Ok(head)
    }

    pub(super) async fn fail_damaged(self: &Arc<Self>, head: &Head) -> Result<Head> {
        self.end(&head.scope, head.id, Cause::Damage).await
    }

    /// Stops the turn of a message that has not become a task, so that it can save nothing.
    #[cfg(feature = "admin")]
    pub(crate) async fn stop_for_purge(self: &Arc<Self>, head: &Head) -> Result<()> {
        self.reader.health.check_writable()?;
        self.reader
            .health
            .unless_down(self.end(&head.scope, head.id, Cause::Purge))
            .await?
            .map(drop)
    }

    /// Applies the cause's input until the stored task or message has ended, whoever ended it, and
    /// returns its head.
    async fn end(self: &Arc<Self>, scope: &Scope, task: Uuid, cause: Cause) -> Result<Head> {
        for tries in 0..=RACE_RETRIES {
            let mut head = match cause {
                #[cfg(feature = "admin")]
                Cause::Purge => {
                    self.reader.store.head(task).await?.ok_or_else(Error::task_not_found)?
                }
                _ => self.reader.head(scope, task).await?,
            };
            if head.has_ended() {
                return Ok(head);
            }
            // A replica that writes without pause would win every race, so its task is seized first.
            let store = &self.writer.store;
            let elsewhere = head.owner.is_some_and(|owner| owner != store.replica());
            if let Some(shared) = store.shared().filter(|_| tries > 0 && elsewhere) {
                let seized = shared.seize(task, cause.version()).await;
                let Some(seized) = seized.inspect_err(|_| self.writer.request_rescan())? else {
                    continue;
                };
                head = seized;
            }
            // If the input is refused, another ending is on its way to the store. Either is awaited.
            let writer = self.writer.writer_for(head);
            let _ = self.apply(&writer, None, cause.input(), Staged::default());
            self.writer.active(task).unwrap_or(writer).flushed().await;
        }
        Err(contended())
    }

    /// Tells the agent that the server has ended a task, if and when that ending is committed.
    pub(super) fn abandon(self: &Arc<Self>, writer: Arc<TaskWriter>) {
        // An operator cancels a task whose agent is no longer served through any other runner.
        if writer.scope.tenant != self.tenant {
            return;
        }
        let runner = self.clone();
        let told = async move {
            if let Some(Err(error)) =
                runner.writer.halt.run_until_cancelled(runner.tell_agent(&writer)).await
            {
                let task = writer.id;
                let cause = chain(&*error);
                tracing::warn!(%task, cause, "the agent could not call its work off");
            }
        };
        // The runtime is named, since an agent can fail its task from a thread of its own.
        self.turns.tracker.spawn_on(told, &self.turns.runtime);
    }

    async fn tell_agent(&self, writer: &TaskWriter) -> Result<(), BoxError> {
        if !writer.flushed().await {
            return Ok(());
        }
        let checkpoint = self.reader.checkpoint(writer.id).await?;
        let checkpoint = checkpoint.as_ref().map(JsonText::to_value);
        let task = Abandoned { task_id: writer.id.to_string(), checkpoint };
        timeout(ABANDON_TIMEOUT, catch_panic(self.agent.abandon(task))).await??
    }
}
