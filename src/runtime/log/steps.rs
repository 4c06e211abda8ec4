//! Reading a task's steps, within the memory budget.

use futures_util::{Stream, TryStreamExt};
use uuid::Uuid;

use super::LogReader;
use crate::basics::budget::Reservation;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Error, Result};
use crate::store::{StepCounts, StepRange, StepRow};
use crate::task::{PlacedStep, StepBody, StepHeader};

/// How many headers are read at a time.
const PAGE: u32 = 500;

/// A body exists as it was stored, and decoded.
const COPIES: usize = 2;

impl LogReader {
    /// Fails if rows have been lost, since a step that is not found would run again.
    pub(crate) async fn count_steps(&self, task: Uuid) -> Result<StepCounts> {
        let counts = self.store.count_steps(task).await?;
        if counts.stored != counts.last {
            return Err(Error::damaged(format!("task {task} lacks some of its steps")));
        }
        Ok(counts)
    }

    /// As [`steps`](Self::steps), with only their numbers and headers.
    pub(crate) fn step_headers(
        &self,
        task: Uuid,
        position: Option<i64>,
    ) -> impl Stream<Item = Result<(u32, StepHeader)>> {
        self.steps(task, position).map_ok(|step| (step.number, step.header))
    }

    /// A task's steps in order: all of them, or those at one position.
    pub(crate) fn steps(
        &self,
        task: Uuid,
        position: Option<i64>,
    ) -> impl Stream<Item = Result<PlacedStep>> {
        async_stream::try_stream! {
            let mut next = Some(0);
            while let Some(after) = next {
                let rows = self.store.steps(StepRange { task, position, after, limit: PAGE }).await?;
                next = rows.get(PAGE as usize - 1).map(|last| last.number);
                for row in rows {
                    let header = row.decode_header(task)?;
                    yield PlacedStep { number: row.number, position: row.position, header };
                }
            }
        }
    }

    /// All of a task's steps in order, without their bodies.
    pub(crate) async fn placed_steps(&self, task: Uuid) -> Result<Vec<PlacedStep>> {
        self.steps(task, None).try_collect().await
    }

    /// Reads a step's body, and adds its memory to `reserved` first.
    pub(crate) async fn step_body(
        &self,
        task: Uuid,
        number: u32,
        header: &StepHeader,
        reserved: &mut Reservation,
    ) -> Result<StepBody> {
        let need = reserved.bytes() + COPIES * header.body_size as usize;
        reserved.try_resize(need.min(self.budget.largest_buffer()))?;
        let body = self.store.step_body(task, number).await?.ok_or_else(Error::task_not_found)?;
        compute_if(body.len() > HEAVY_BYTES, || StepRow::decode_body(header, &body)).await
    }
}
