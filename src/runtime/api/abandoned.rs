//! What an agent is told of a task that the server has ended.

use std::collections::VecDeque;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::pin;
use std::sync::Arc;

use futures_util::TryStreamExt;
use serde_json::Value as Json;

use crate::basics::allowance::Allowance;
use crate::error::BoxError;
use crate::proto::JsonText;
use crate::runtime::TaskWriter;
use crate::task::{PlacedStep, StepHeader, StepStatus};

/// A task that the server has ended, whether a turn was running or not.
#[non_exhaustive]
pub struct Abandoned {
    /// The task's id.
    pub task_id: String,
    /// The last checkpoint that was saved for it.
    pub checkpoint: Option<Json>,
    pub(in crate::runtime) writer: Arc<TaskWriter>,
    /// The memory of the results that have been read.
    pub(in crate::runtime) allowance: Allowance,
}

// The private fields are only used to read the store, so a panic cannot leave them half changed.
impl UnwindSafe for Abandoned {}
impl RefUnwindSafe for Abandoned {}

/// A step of an abandoned task that has had its effect, or may have.
#[derive(Debug)]
#[non_exhaustive]
pub struct AbandonedStep {
    /// The step's name.
    pub name: String,
    /// The key that its tries were given.
    pub idempotency_key: String,
    /// Its result, or `None` if it was cut short.
    pub output: Option<JsonText>,
}

impl Abandoned {
    /// The steps of the latest message that had any, oldest first and without those that failed. If they
    /// are larger than one event may be, the oldest are left out.
    pub async fn steps(&self) -> Result<Vec<AbandonedStep>, BoxError> {
        let task = self.writer.id;
        let reader = &self.writer.replica.reader;
        let size_of = |step: &StepHeader| step.body_size as usize + step.name.len();
        let mut latest = VecDeque::new();
        let mut latest_position = 0;
        let mut size = 0;
        let mut steps = pin!(reader.steps(task, None));
        while let Some(PlacedStep { number, position, header }) = steps.try_next().await? {
            let is_over = matches!(header.status(), StepStatus::Failed | StepStatus::Reopened);
            if is_over || header.is_only_usage || position < latest_position {
                continue;
            }
            if position > latest_position {
                latest_position = position;
                latest.clear();
                size = 0;
            }
            size += size_of(&header);
            latest.push_back((number, header));
            while size > reader.event_size_limit
                && let Some((_, oldest)) = latest.pop_front()
            {
                size -= size_of(&oldest);
            }
        }
        self.allowance.wait_for(size).await?;
        let mut found = Vec::new();
        for (number, step) in latest {
            let mut output = None;
            if step.status() == StepStatus::Done {
                let mut reserved = reader.budget.open(&self.writer.scope.caller);
                let body = reader.step_body(task, number, &step, &mut reserved).await?;
                output = Some(JsonText::stored(body.output.as_bytes())?);
            }
            found.push(AbandonedStep {
                name: step.name,
                idempotency_key: step.idempotency_key,
                output,
            });
        }
        Ok(found)
    }
}

impl fmt::Debug for Abandoned {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Abandoned").field("task_id", &self.task_id).finish_non_exhaustive()
    }
}
