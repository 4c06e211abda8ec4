//! Reading a task's steps.

use tokio_postgres::Row;
use uuid::Uuid;

use super::Postgres;
use super::pool::{Value, column};
use crate::store::*;

impl Postgres {
    pub(super) async fn step_counts(&self, task: Uuid) -> StoreResult<StepCounts> {
        let sql = "SELECT count(*), greatest(max(number), (SELECT last_step FROM a2ad_tasks WHERE id = $1), 0)
                   FROM a2ad_steps WHERE task = $1";
        let counts = |row: &Row| StepCounts { stored: number(row, 0), last: number(row, 1) };
        Ok(self.calls.query(sql, &[&task]).await?.first().map(counts).unwrap_or_default())
    }

    pub(super) async fn list_steps(&self, range: StepRange) -> StoreResult<Vec<StepRow>> {
        let sql = "SELECT * FROM a2ad_list_steps(of_task => $1, at_position => $2, after => $3, most => $4)";
        let values: [&dyn Value; _] =
            [&range.task, &range.position, &i64::from(range.after), &i64::from(range.limit)];
        Ok(column(&self.calls.query(sql, &values).await?, |row| StepRow {
            number: number(row, 0),
            position: row.get(1),
            header: row.get(2),
            body: None,
        }))
    }
}

/// A number that does not fit is damaged, which its row's checksum or the counts then show.
fn number(row: &Row, column: usize) -> u32 {
    row.get::<_, i64>(column).try_into().unwrap_or(u32::MAX)
}
