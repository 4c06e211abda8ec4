//! Reading a task's steps, within the memory budget.

use futures_util::Stream;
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

    /// The numbers and headers of a task's steps in order: all of them, or those at one position.
    pub(crate) fn step_headers(
        &self,
        task: Uuid,
        position: Option<i64>,
    ) -> impl Stream<Item = Result<(u32, StepHeader)>> {
        async_stream::try_stream! {
            let mut next = Some(0);
            while let Some(after) = next {
                let rows = self.store.steps(StepRange { task, position, after, limit: PAGE }).await?;
                next = rows.get(PAGE as usize - 1).map(|last| last.number);
                for row in rows {
                    yield (row.number, row.decode_header(task)?);
                }
            }
        }
    }

    /// All of a task's steps in order, without their bodies.
    pub(crate) async fn placed_steps(&self, task: Uuid) -> Result<Vec<PlacedStep>> {
        let mut steps = Vec::new();
        let mut next = Some(0);
        while let Some(after) = next {
            let rows =
                self.store.steps(StepRange { task, position: None, after, limit: PAGE }).await?;
            next = rows.get(PAGE as usize - 1).map(|last| last.number);
            for row in rows {
                let header = row.decode_header(task)?;
                steps.push(PlacedStep { number: row.number, position: row.position, header });
            }
        }
        Ok(steps)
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
