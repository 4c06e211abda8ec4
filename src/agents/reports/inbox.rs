//! A turn's reports, in the order in which they are applied.
//!
//! That is the order in which they came, with one exception. A call or an answer to a child may wait for
//! its caller's share of memory. Chunks of artifacts then go ahead of it, since unread ones would fill
//! the connection that a worker's other turns share.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use tokio::time::sleep;

use super::{Action, Report};
use crate::proto::TaskState;
use crate::proto::stream_response::Payload;
use crate::{BoxError, Stopped, TaskHandle};

/// How long a call or an answer may take before chunks go ahead of it.
const PATIENCE: Duration = Duration::from_millis(250);

/// No more is read ahead once the reports that were passed over take this many bytes.
const HELD_BYTES: usize = 4 << 20;

pub(super) struct Inbox<S> {
    unread: S,
    /// The reports that have been read ahead, and are still to be applied.
    held: VecDeque<Report>,
    held_bytes: usize,
}

impl<S: Stream<Item = Result<Report, BoxError>> + Unpin> Inbox<S> {
    pub(super) fn new(unread: S) -> Self {
        Self { unread, held: VecDeque::new(), held_bytes: 0 }
    }

    pub(super) async fn next(&mut self) -> Result<Report, BoxError> {
        let Some(report) = self.held.pop_front() else { return self.read().await };
        self.held_bytes -= memory_of(&report);
        Ok(report)
    }

    /// Runs `work`. If that is slow, the chunks that come meanwhile are applied.
    pub(super) async fn apply_chunks_during(
        &mut self,
        task: &TaskHandle,
        work: impl Future<Output = Result<(), Stopped>>,
    ) -> Result<(), BoxError> {
        tokio::select! {
            biased;
            done = work => Ok(done?),
            Err(error) = self.apply_chunks(task) => Err(error),
        }
    }

    /// Dropping this loses nothing, since a chunk is queued before its update first waits.
    async fn apply_chunks(&mut self, task: &TaskHandle) -> Result<Infallible, BoxError> {
        sleep(PATIENCE).await;
        while self.held_bytes < HELD_BYTES && self.held.back().is_none_or(can_be_passed) {
            match self.read().await? {
                Report {
                    action: Some(Action::Event(Payload::ArtifactUpdate(chunk))),
                    checkpoint: None,
                    ..
                } => task.update_artifact(chunk).await?,
                report => {
                    self.held_bytes += memory_of(&report);
                    self.held.push_back(report);
                }
            }
        }
        std::future::pending().await
    }

    async fn read(&mut self) -> Result<Report, BoxError> {
        self.unread.next().await.ok_or("the agent's reports have ended")?
    }
}

fn memory_of(report: &Report) -> usize {
    size_of::<Report>() + report.size
}

/// Whether a later chunk may be applied before this report. It never passes a checkpoint, other
/// artifacts, or anything that could end the turn.
fn can_be_passed(report: &Report) -> bool {
    let goes_on = match &report.action {
        Some(Action::Event(Payload::StatusUpdate(update))) => {
            update.status.as_ref().is_some_and(|it| it.state() == TaskState::Working)
        }
        Some(Action::Event(_) | Action::End(_)) => false,
        Some(Action::Call(_) | Action::AnswerChild { .. } | Action::AwaitChild(_)) => true,
        Some(Action::Query(_)) | None => true,
    };
    goes_on && report.checkpoint.is_none()
}
