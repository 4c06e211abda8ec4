//! Paused agents, cards, failed deliveries and the backlog.

use rusqlite::{Connection, OptionalExtension, Result, Row, params};
use tonic::async_trait;
use uuid::Uuid;

use super::Sqlite;
use super::keys::key;
use super::sql::{all, run};
use crate::proto::TaskState;
use crate::store::*;

#[async_trait]
impl StatusStore for Sqlite {
    async fn report(&self, _status: Vec<u8>) -> StoreResult<Vec<String>> {
        let sql = "SELECT agent FROM paused_agents ORDER BY agent";
        self.read_inline(|db| all(db, sql, [], |row| row.get(0)))
    }

    async fn record_webhook_failure(
        &self,
        key: &WebhookKey,
        failure: WebhookFailure,
    ) -> StoreResult<Option<i64>> {
        let sql = "INSERT INTO webhook_failures (task, id, seq, attempts, since, error)
                   SELECT task, id, ?4, ?5, ?6, ?7 FROM webhooks WHERE task = ?1 AND id = ?2 AND version = ?3
                   ON CONFLICT DO UPDATE SET seq = ?4, attempts = ?5, error = ?7, since = iif(seq = ?4, min(since, ?6), ?6)
                   RETURNING since";
        let WebhookKey { task, id, version } = key.clone();
        let WebhookFailure { seq, attempts, since, error } = failure;
        self.write(move |db| {
            let values = params![task.as_bytes(), id, version.0, seq, attempts, since, error];
            Ok(all(db, sql, values, |row| row.get(0))?.pop())
        })
        .await
    }

    async fn card(&self, agent: &str) -> StoreResult<Option<Vec<u8>>> {
        let sql = "SELECT body FROM cards WHERE agent = ?1";
        self.read_inline(|db| Ok(all(db, sql, [agent], |row| row.get(0))?.pop()))
    }

    async fn put_card(&self, agent: &str, body: Vec<u8>) -> StoreResult<()> {
        let sql = "INSERT OR REPLACE INTO cards (agent, body) VALUES (?1, ?2)";
        let agent = agent.to_owned();
        self.write(move |db| run(db, sql, (agent, body)).map(drop)).await
    }

    async fn queued_messages(&self, agent: &str, limit: i64) -> StoreResult<Vec<(Uuid, String)>> {
        let sql = "SELECT id, caller FROM turns CROSS JOIN tasks ON key = task
                   WHERE phase = 1 AND owner IS NULL AND agent = ?1 AND NOT is_child AND state = ?2 LIMIT +?3";
        let values = (agent.to_owned(), TaskState::Submitted as i32, limit);
        let message = |row: &Row<'_>| Ok((Uuid::from_bytes(row.get("id")?), row.get("caller")?));
        self.read_in_pool(move |db| all(db, sql, values, message)).await
    }

    async fn backlog(&self) -> StoreResult<Backlog> {
        self.read_in_pool(|db| backlog(&*db.unchecked_transaction()?)).await
    }
}

fn backlog(db: &Connection) -> Result<Backlog> {
    let sql = "SELECT agent, sum(phase = 1), min(due) FILTER (WHERE phase = 1), sum(phase = 3),
                      sum(losses > 0 OR is_suspect)
               FROM turns WHERE owner IS NULL GROUP BY agent ORDER BY agent";
    let agents = all(db, sql, [], |row| {
        let (agent, queued, queued_since, parked, reruns) = row.try_into()?;
        Ok(AgentBacklog { agent, queued, queued_since, parked, reruns })
    })?;
    let mut backlog = Backlog { agents, ..Backlog::default() };
    let sql = "SELECT h.task, cursor, since FROM webhooks h INDEXED BY webhooks_by_owner
               LEFT JOIN webhook_failures f ON f.task = h.task AND f.id = h.id AND seq > cursor
               WHERE owner IS NOT NULL";
    let webhooks: Vec<([u8; 16], i64, Option<i64>)> = all(db, sql, [], |row| row.try_into())?;
    let mut events = db.prepare_cached("SELECT max(seq - ?2, 0) FROM tasks WHERE key = ?1")?;
    for (task, cursor, _) in &webhooks {
        let due = events.query_row([key(Uuid::from_bytes(*task)), *cursor], |row| row.get(0));
        backlog.webhook_events += due.optional()?.unwrap_or(0i64);
    }
    backlog.webhook_failing_since = webhooks.iter().filter_map(|(.., since)| *since).min();
    Ok(backlog)
}
