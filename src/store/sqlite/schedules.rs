//! How far each schedule has come.

use rusqlite::{Result, Row};
use tonic::async_trait;
use uuid::Uuid;

use super::Sqlite;
use super::sql::{all, run};
use crate::store::{ScheduleRow, ScheduleStore, StoreResult};

const SELECT: &str =
    "SELECT name, version, timing, is_paused, position, last_tick, last_task FROM schedules";

#[async_trait]
impl ScheduleStore for Sqlite {
    async fn get(&self, name: &str) -> StoreResult<Option<ScheduleRow>> {
        let sql = format!("{SELECT} WHERE name = ?1");
        self.read_inline(|db| Ok(all(db, &sql, [name], to_schedule)?.pop()))
    }

    async fn all(&self) -> StoreResult<Vec<ScheduleRow>> {
        self.read_in_pool(|db| all(db, SELECT, [], to_schedule)).await
    }

    async fn put(&self, row: ScheduleRow) -> StoreResult<bool> {
        let sql = "INSERT INTO schedules (name, version, timing, is_paused, position) VALUES (?1, ?2 + 1, ?3, ?4, ?5)
                   ON CONFLICT DO UPDATE SET version = ?2 + 1, timing = ?3, is_paused = ?4, position = ?5
                   WHERE version = ?2";
        let values = (row.name, row.version, row.timing, row.is_paused, row.position);
        self.write(move |db| Ok(run(db, sql, values)? == 1)).await
    }
}

fn to_schedule(row: &Row<'_>) -> Result<ScheduleRow> {
    Ok(ScheduleRow {
        name: row.get("name")?,
        version: row.get("version")?,
        timing: row.get("timing")?,
        is_paused: row.get("is_paused")?,
        position: row.get("position")?,
        last_tick: row.get("last_tick")?,
        last_task: row.get::<_, Option<[u8; 16]>>("last_task")?.map(Uuid::from_bytes),
    })
}
