//! Running a turn from what is on disk: one that had to queue, or one whose owner is gone.

use std::sync::Arc;
use std::time::Duration;

use prost::Message as _;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::host::{Admission, Entry};
use super::job::{Job, Past};
use super::log::{Draft, Pen, Refused};
use super::{Assignment, Host};
use crate::error::{Error, Kind, Result};
use crate::proto::TaskState;
use crate::store::{Head, Note, Replica};
use crate::task::{Change, Status};

const RETRY_PAUSE: Duration = Duration::from_millis(200);

impl Host {
    /// Carries on with a task that the store has given to this replica, or fails it.
    pub(super) fn adopt(self: &Arc<Self>, head: Head) {
        let (attempts, state) = (head.attempt.unsigned_abs(), head.at.state);
        let pen = Pen::continuing(&self.log, head);
        if !pen.register() {
            return;
        }
        // The head may be stale, and then the pen must not stand in the way of a follow-up.
        pen.probe();
        let (host, stop) = (self.clone(), pen.look(Draft::turn));
        if attempts < self.rules.max_attempts {
            return host.resume(self.readmit(&pen.scope.caller), pen, stop);
        }
        self.turns.tracker.spawn(async move {
            let Some(checkpoint) = patiently(&pen, &stop, || host.checkpoint(pen.id)).await else { return };
            if checkpoint.is_some() && host.agent.rejoins() {
                return host.clone().resume(host.readmit(&pen.scope.caller), pen, stop);
            }
            if state.is_interrupted() {
                // The client's next message carries it on.
                return release(&pen, &stop, None);
            }
            let Some(assignment) = patiently(&pen, &stop, || host.assignment(&pen)).await else { return };
            let reason = format!(
                "The server stopped while the task was running, and no attempts are left ({attempts} of {} used).",
                host.rules.max_attempts
            );
            let job = Job::new(host, pen, assignment, stop);
            job.span().in_scope(|| job.fail(reason));
        });
    }

    /// Waits for a seat, counts the attempt on disk, and runs the turn.
    pub(super) fn resume(
        self: Arc<Self>,
        admission: Admission,
        pen: Arc<Pen>,
        stop: CancellationToken,
    ) {
        tokio::spawn(async move {
            let Admission { entry, share, tracked: _tracked } = admission;
            let _seat = match entry {
                Entry::Now(seat) => Some(seat),
                Entry::Later(seat) => tokio::select! {
                    biased;
                    () = stop.cancelled() => return,
                    () = self.turns.draining.cancelled() => return release(&pen, &stop, Some(Replica::NOBODY)),
                    seat = seat => seat,
                },
            };
            if let Some(job) = Box::pin(self.next_attempt(pen, stop)).await
                && let Some(past) = Box::pin(job.recall()).await
            {
                Box::pin(job.run(past, share)).await;
            }
        });
    }

    async fn next_attempt(
        self: Arc<Self>,
        pen: Arc<Pen>,
        stop: CancellationToken,
    ) -> Option<Arc<Job>> {
        pen.flushed().await.then_some(())?;
        let assignment = patiently(&pen, &stop, || self.assignment(&pen)).await?;
        let counted = pen.edit(|draft| {
            if stop.is_cancelled() {
                return Err(Refused::Over);
            }
            let unchanged = match draft.progress.at.state {
                TaskState::Unspecified | TaskState::Working => true,
                // Work that went on elsewhere still waits for its credentials.
                TaskState::AuthRequired => self.agent.rejoins(),
                _ => false,
            };
            if !unchanged {
                draft.push(Change::Status(Status::new(TaskState::Working, None)))?;
            }
            draft.count_attempt();
            Ok(())
        });
        let job = Job::new(self, pen, assignment, stop);
        match counted {
            Ok(ticket) => return job.pen.durable(ticket).await.then_some(job),
            Err(Refused::Invalid(error)) => job.fail(format!("The task cannot go on: {error}.")),
            Err(Refused::Over) => {}
        }
        None
    }

    async fn assignment(&self, pen: &Pen) -> Result<Arc<Assignment>> {
        let stored = self
            .log
            .store
            .note(pen.id, Note::Assignment)
            .await?
            .ok_or_else(Error::task_not_found)?;
        Ok(Arc::new(Assignment::decode(&*stored)?))
    }
}

impl Job {
    /// Reads what earlier turns and attempts left. `None` if the turn has been stopped.
    pub(super) async fn recall(&self) -> Option<Past> {
        let first = self.attempt == 1 && self.assignment.answers() == TaskState::Unspecified;
        if first || !self.has_task() {
            return (!self.stop.is_cancelled()).then(Past::default);
        }
        let (log, pen) = (&self.host.log, &self.pen);
        let read = || async {
            let task = log.task(&log.head(&pen.scope, pen.id).await?, true).await?;
            Ok((task, self.host.checkpoint(pen.id).await?))
        };
        let (task, checkpoint) = patiently(pen, &self.stop, read).await?;
        let known = pen.edit(|draft| {
            draft
                .progress
                .artifact_ids
                .extend(task.artifacts.iter().map(|it| it.artifact_id.clone()));
            Ok(())
        });
        (known.is_ok() && !self.stop.is_cancelled())
            .then_some(Past { task: Some(Box::new(task)), checkpoint })
    }
}

/// Lets go of the task without an event, unless the turn is already over.
fn release(pen: &Arc<Pen>, stop: &CancellationToken, heir: Option<Replica>) {
    let _ = pen.edit(|draft| {
        if !stop.is_cancelled() {
            draft.release(heir);
        }
        Ok(())
    });
}

/// Reads through an outage, so that it costs the task no attempt.
async fn patiently<T, F>(
    pen: &Arc<Pen>,
    stop: &CancellationToken,
    read: impl Fn() -> F,
) -> Option<T>
where
    F: Future<Output = Result<T>>,
{
    while !stop.is_cancelled() {
        match read().await {
            Ok(found) => return Some(found),
            Err(error) if error.kind == Kind::Unavailable => sleep(RETRY_PAUSE).await,
            // Another replica has ended the task, and then this write loses; or its data is damaged.
            Err(_) => {
                let status = Status::new(
                    TaskState::Failed,
                    Some("The task's stored data cannot be read.".into()),
                );
                if let Err(Refused::Invalid(_)) =
                    pen.edit(|draft| Ok(draft.push(Change::Status(status))?))
                {
                    release(pen, stop, None);
                }
                break;
            }
        }
    }
    None
}
