//! One attempt at one turn: running the agent, and seeing that the task gets an ending.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{maybe_done, poll_immediate};
use prost::Message as _;
use serde_json::Value as Json;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::api::Ending;
use super::log::{Pen, Refused};
use super::{Assignment, Host, Incoming, Outcome, Share, Stopped, Turn};
use crate::error::{Error, Result, chain};
use crate::proto::{Task, TaskState};
use crate::task::{Change, Status, check};

/// How long a stopped agent may take to tidy up before its future is dropped.
pub(crate) const GRACE: Duration = Duration::from_secs(3);

pub(super) struct Job {
    pub(super) host: Arc<Host>,
    pub(super) pen: Arc<Pen>,
    pub(super) assignment: Arc<Assignment>,
    pub(super) task_id: String,
    pub(super) attempt: i32,
    /// Cancelled once this turn may no longer write.
    pub(super) stop: CancellationToken,
}

/// What an earlier turn or attempt left.
#[derive(Default)]
pub(super) struct Past {
    pub(super) task: Option<Box<Task>>,
    pub(super) checkpoint: Option<Json>,
}

impl Job {
    pub(super) fn new(
        host: Arc<Host>,
        pen: Arc<Pen>,
        assignment: Arc<Assignment>,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let (task_id, attempt) =
            pen.look(|draft| (draft.progress.task_id.clone(), draft.attempt()));
        Arc::new(Self { host, pen, assignment, task_id, attempt, stop })
    }

    pub(super) fn span(&self) -> tracing::Span {
        let (task, context) = (&*self.task_id, &*self.assignment.message.context_id);
        tracing::info_span!(parent: None, "turn", task, context, caller = &*self.pen.scope.caller)
    }

    pub(super) async fn run(self: Arc<Self>, past: Past, share: Share) {
        let span = self.span();
        let turn = Turn(Incoming {
            job: self.clone(),
            task: past.task,
            checkpoint: past.checkpoint,
            trace: self.assignment.trace.through(&span),
            next_checkpoint: Default::default(),
        });
        self.supervise(turn, share).instrument(span).await;
    }

    async fn supervise(&self, turn: Turn, share: Share) {
        let mut agent =
            pin!(maybe_done(AssertUnwindSafe(self.host.agent.run(turn)).catch_unwind()));
        // An agent that needs no waiting has queued its whole task after one poll.
        let finished = poll_immediate(agent.as_mut()).await.is_some();
        if !finished {
            self.pen.cork(false);
            let limit = self.host.rules.timeout;
            tokio::select! {
                biased;
                () = agent.as_mut() => {}
                () = self.stop.cancelled() => {}
                () = async { sleep(limit.unwrap_or_default()).await }, if limit.is_some() => {
                    self.fail(format!("The agent ran past its timeout of {:?}.", limit.unwrap_or_default()));
                }
            }
        }
        drop(share);
        self.pen.cork(false);
        if !finished && timeout(GRACE, agent.as_mut()).await.is_err() {
            tracing::warn!("dropping an agent that did not stop");
        }
        let cause = match agent.take_output() {
            None => return,
            Some(Ok(Ok(Outcome(Ending::Declined(reason))))) => return self.decline(reason).await,
            Some(Ok(Ok(_))) if self.stop.is_cancelled() => {
                return tracing::debug!("the turn ended");
            }
            Some(Ok(Ok(_))) => "it returned without ending its turn".to_owned(),
            Some(Ok(Err(error))) if error.is::<Stopped>() && self.stop.is_cancelled() => return,
            Some(Ok(Err(error))) => chain(&*error),
            Some(Err(panic)) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                format!(
                    "it panicked: {}",
                    text.or(panic.downcast_ref().copied()).unwrap_or_default()
                )
            }
        };
        tracing::error!(cause, "the agent failed");
        self.fail("The agent failed. The server's log has the cause.");
    }

    pub(super) fn has_task(&self) -> bool {
        self.pen.look(|draft| draft.progress.at.seq > 0)
    }

    /// Queues what the agent did, with the task itself if there is none yet. If that breaks a
    /// rule, the task fails.
    pub(super) fn write(
        &self,
        change: Option<Change>,
        checkpoint: Option<Vec<u8>>,
    ) -> Result<(), Stopped> {
        let checked = self.check(change.as_ref(), checkpoint.as_deref()).map_err(Refused::from);
        let queued = checked.and_then(|()| self.queue(change, checkpoint));
        if let Err(Refused::Invalid(error)) = &queued {
            self.fail(format!("The agent's output was refused: {error}."));
        }
        queued.map_err(|_| Stopped)
    }

    fn check(&self, change: Option<&Change>, checkpoint: Option<&[u8]>) -> Result<()> {
        let size = match change {
            Some(Change::Reply(message)) => {
                check::message(message).map(|()| message.encoded_len())?
            }
            Some(Change::Status(Status { message, metadata, .. })) => {
                message
                    .as_deref()
                    .map_or(Ok(()), check::message)
                    .map_err(|error| error.within("message"))?;
                check::metadata(metadata)?;
                message.as_ref().map_or(0, |it| it.encoded_len())
                    + metadata.as_ref().map_or(0, |it| it.encoded_len())
            }
            Some(Change::Artifact(update)) => {
                let artifact = update
                    .artifact
                    .as_ref()
                    .ok_or_else(|| Error::invalid("artifact", "is required"))?;
                check::artifact(artifact).map_err(|error| error.within("artifact"))?;
                check::metadata(&update.metadata).map(|()| update.encoded_len())?
            }
            _ => 0,
        };
        if size.max(checkpoint.map_or(0, <[u8]>::len)) > self.host.size_limit {
            return Err(Error::too_large("request", self.host.size_limit));
        }
        // What cannot be read back must not be stored.
        let readable = checkpoint.is_none_or(|text| serde_json::from_slice::<Json>(text).is_ok());
        if readable {
            Ok(())
        } else {
            Err(Error::invalid("checkpoint", "is nested beyond the limit of 127 levels"))
        }
    }

    fn queue(&self, change: Option<Change>, checkpoint: Option<Vec<u8>>) -> Result<(), Refused> {
        let direct = matches!(change, Some(Change::Reply(_) | Change::Decline(_)));
        let edit = self.pen.edit(|draft| {
            if self.stop.is_cancelled() {
                return Err(Refused::Over);
            }
            if !direct && draft.progress.at.seq == 0 {
                self.assignment.ensure_task(draft)?;
                if change.is_none() {
                    draft.push(Change::Status(Status::new(TaskState::Working, None)))?;
                }
            }
            change.map_or(Ok(()), |change| draft.push(change))?;
            checkpoint.filter(|_| !direct).into_iter().for_each(|it| draft.set_checkpoint(it));
            Ok(())
        });
        edit.map(drop)
    }

    /// Fails the task, unless the turn is already over.
    pub(super) fn fail(&self, reason: impl Into<String>) {
        let reason = reason.into();
        let status = Status::new(TaskState::Failed, Some(reason.as_str().into()));
        if self.finish(Change::Status(status)) {
            tracing::warn!(reason, "the task failed");
            self.host.abandon(self.pen.clone());
        }
    }

    async fn decline(&self, reason: String) {
        if self.stop.is_cancelled() {
            return;
        }
        tracing::warn!(reason, "the agent is unavailable");
        let change = match self.assignment.answers() {
            _ if !self.has_task() => Change::Decline(reason),
            TaskState::Unspecified => return self.fail(reason),
            waiting => {
                let status = Status::new(waiting, Some(reason.as_str().into()));
                Change::Status(Status { declined: Some(reason), ..status })
            }
        };
        // The client will send the same message again, and that must count as new.
        if let Some(key) = &self.assignment.receipt
            && let Err(cause) = self.host.log.store.forget_receipt(key, i64::MAX).await
        {
            tracing::warn!(%cause, "cannot forget a declined message");
            return self.fail("The agent is unavailable.");
        }
        if !self.finish(change) {
            self.fail("The agent is unavailable.");
        }
    }

    fn finish(&self, change: Change) -> bool {
        self.queue(Some(change), None).is_ok()
    }
}
