//! What an agent is told of a task that the server has ended.

use std::collections::VecDeque;
use std::fmt;
use std::pin::pin;
use std::sync::Arc;

use futures_util::TryStreamExt;
use serde_json::Value as Json;

use crate::basics::allowance::Allowance;
use crate::error::BoxError;
use crate::proto::JsonText;
use crate::runtime::TaskWriter;
use crate::task::StepStatus;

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

impl Abandoned {
    /// The names and results of the steps for the latest message that had any, oldest first. If they are
    /// larger than one event may be, the oldest are left out.
    pub async fn steps(&self) -> Result<Vec<(String, JsonText)>, BoxError> {
        let task = self.writer.id;
        let reader = &self.writer.replica.reader;
        let counts = reader.count_steps(task).await?;
        if counts.last == 0 {
            return Ok(Vec::new());
        }
        let mut latest = VecDeque::new();
        let mut size = 0;
        let mut headers = pin!(reader.step_headers(task, Some(counts.last_position)));
        while let Some((number, step)) = headers.try_next().await? {
            if step.status() != StepStatus::Done || step.is_only_usage {
                continue;
            }
            size += step.body_size as usize + step.name.len();
            latest.push_back((number, step));
            while size > reader.event_size_limit
                && let Some((_, oldest)) = latest.pop_front()
            {
                size -= oldest.body_size as usize + oldest.name.len();
            }
        }
        self.allowance.wait_for(size).await?;
        let mut results = Vec::new();
        for (number, step) in latest {
            let mut reserved = reader.budget.open(&self.writer.scope.caller);
            let body = reader.step_body(task, number, &step, &mut reserved).await?;
            results.push((step.name, JsonText::stored(body.output.as_bytes())?));
        }
        Ok(results)
    }
}

impl fmt::Debug for Abandoned {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Abandoned").field("task_id", &self.task_id).finish_non_exhaustive()
    }
}
