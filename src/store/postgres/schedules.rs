//! How far each schedule has come.

use tokio_postgres::Row;
use tonic::async_trait;

use super::Postgres;
use super::pool::{Value, column};
use crate::store::{ScheduleRow, ScheduleStore, StoreResult};

const SELECT: &str =
    "SELECT name, version, timing, is_paused, position, last_tick, last_task FROM a2ad_schedules";

#[async_trait]
impl ScheduleStore for Postgres {
    async fn get(&self, name: &str) -> StoreResult<Option<ScheduleRow>> {
        let sql = format!("{SELECT} WHERE name = $1");
        Ok(self.calls.query(&sql, &[&name]).await?.first().map(to_schedule))
    }

    async fn all(&self) -> StoreResult<Vec<ScheduleRow>> {
        Ok(column(&self.calls.query(SELECT, &[]).await?, to_schedule))
    }

    async fn put(&self, row: ScheduleRow) -> StoreResult<bool> {
        let sql = "INSERT INTO a2ad_schedules AS s (name, version, timing, is_paused, position) VALUES ($1, $2 + 1, $3, $4, $5)
                   ON CONFLICT (name) DO UPDATE SET version = $2 + 1, timing = $3, is_paused = $4, position = $5
                   WHERE s.version = $2 RETURNING name";
        let values: [&dyn Value; _] =
            [&&*row.name, &row.version, &&*row.timing, &row.is_paused, &row.position];
        Ok(!self.calls.query(sql, &values).await?.is_empty())
    }
}

fn to_schedule(row: &Row) -> ScheduleRow {
    ScheduleRow {
        name: row.get("name"),
        version: row.get("version"),
        timing: row.get("timing"),
        is_paused: row.get("is_paused"),
        position: row.get("position"),
        last_tick: row.get("last_tick"),
        last_task: row.get("last_task"),
    }
}
