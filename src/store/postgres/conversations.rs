//! The lines of conversations, and agents' habits.

use tonic::async_trait;
use uuid::Uuid;

use super::Postgres;
use super::call::RowArray;
use super::pool::{Value, column};
use crate::proto::TaskState;
use crate::store::*;

/// The kind of change by which a turn leaves its line.
const LEAVE: i32 = 0;

pub(super) fn push_line_change(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    let entry = write.enters_line();
    if entry.is_none() && !write.leaves_line() {
        return Ok(());
    }
    let head = &write.head;
    rows.push(&[
        &head.id,
        &&*head.context_id,
        &&*head.scope.agent,
        &&*head.scope.caller,
        &entry.map_or(LEAVE, |it| it.kind as i32),
        &entry.map(|it| it.depth.cast_signed()),
        &head.turn.and_then(|turn| turn.due),
        &entry.and_then(|it| it.until),
    ])
}

#[async_trait]
impl ConversationStore for Postgres {
    async fn line(&self, scope: &Scope, context_id: &str, task: Uuid) -> StoreResult<LineView> {
        let sql = "SELECT first_task, waits FROM a2ad_line($1, $2, $3, $4, 0)";
        let values: [&dyn Value; _] = [&task, &context_id, &&*scope.agent, &&*scope.caller];
        let rows = self.calls.query(sql, &values).await?;
        let row = rows.first().ok_or("the database did not describe a conversation's line")?;
        Ok(LineView { first: row.get(0), is_waiting: row.get(1) })
    }

    async fn waiting_messages(&self, agent: &str, limit: i64) -> StoreResult<Vec<(Uuid, String)>> {
        let sql = "SELECT task, caller FROM a2ad_conversation_turns
                   WHERE is_waiting AND depth = 0 AND agent = $1
                     AND (SELECT state FROM a2ad_tasks WHERE id = task) = $2 LIMIT $3";
        let rows = self.calls.query(sql, &[&agent, &(TaskState::Submitted as i32), &limit]).await?;
        Ok(column(&rows, |row| (row.get("task"), row.get("caller"))))
    }

    async fn habits(&self, agent: &str) -> StoreResult<StoredHabits> {
        let sql = "SELECT memory_use, overlap FROM a2ad_habits WHERE agent = $1";
        let rows = self.calls.query(sql, &[&agent]).await?;
        let Some(row) = rows.first() else { return Ok(StoredHabits::default()) };
        Ok(StoredHabits { memory_use: row.get(0), overlap: row.get(1) })
    }

    async fn put_habits(
        &self,
        agent: &str,
        memory_use: i32,
        overlap: Option<i32>,
    ) -> StoreResult<()> {
        let sql = "INSERT INTO a2ad_habits AS h VALUES ($1, $2, coalesce($3, 0)) ON CONFLICT (agent)
                   DO UPDATE SET memory_use = greatest(h.memory_use, $2), overlap = coalesce($3, h.overlap)";
        self.calls.query(sql, &[&agent, &memory_use, &overlap]).await.map(drop)
    }
}
