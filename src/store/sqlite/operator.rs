//! What operators read and change.

use std::collections::HashSet;

use rusqlite::{Connection, OptionalExtension, Result, Row, params};
use tokio::task::spawn_blocking;
use tonic::async_trait;
use uuid::Uuid;

use super::keys::key;
use super::read::{self, to_webhook};
use super::sql::{all, comma_separated, run};
use super::{Sqlite, links, search, usage, write};
use crate::proto::TaskState;
use crate::store::*;
use crate::task::Ancestry;

/// The caller in a row's scope.
const CALLER: &str = "substr(scope, instr(scope, '/') + 1)";

/// The condition that `caller` is a user of the back end ?1.
fn is_user(caller: &str) -> String {
    format!(
        "(instr({caller}, 'user:' || ?1 || '/') = 1 AND instr(substr({caller}, length(?1) + 7), '/') = 0)"
    )
}

#[async_trait]
impl OperatorStore for Sqlite {
    async fn search(
        &self,
        search: &Search,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Vec<Head>> {
        let search = search.clone();
        self.read_in_pool(move |db| {
            search::search(&*db.unchecked_transaction()?, &search, after, limit)
        })
        .await
    }

    async fn heads(&self, tasks: &[Uuid]) -> StoreResult<Vec<Head>> {
        let tasks = distinct(tasks);
        self.read_in_pool(move |db| {
            let snapshot = db.unchecked_transaction()?;
            tasks.into_iter().filter_map(|task| whole_head(&snapshot, task).transpose()).collect()
        })
        .await
    }

    async fn count_by_agent(&self) -> StoreResult<Vec<(String, TaskState, i64)>> {
        let sql = "SELECT substr(scope, 1, instr(scope, '/') - 1), state, sum(n) FROM counts
                   WHERE n > 0 GROUP BY 1, 2 ORDER BY 1, 2";
        let count = |row: &Row<'_>| Ok((row.get(0)?, state_from(row.get(1)?), row.get(2)?));
        self.read_in_pool(move |db| all(db, sql, [], count)).await
    }

    async fn delete_tasks(&self, tasks: &[Uuid]) -> StoreResult<Vec<Uuid>> {
        let tasks = tasks.to_vec();
        self.write(move |db| delete_tasks(db, &tasks)).await
    }

    async fn is_needed_by_parent(&self, task: Uuid) -> StoreResult<bool> {
        let sql = "SELECT 1 FROM links WHERE child = ?1 AND is_needed";
        self.read_inline(|db| db.prepare_cached(sql)?.exists([key(task)]))
    }

    async fn ancestries(&self, after: Uuid, limit: i64) -> StoreResult<Vec<(Uuid, Ancestry)>> {
        let sql = "SELECT child_id, ancestry FROM links WHERE child > ?1 ORDER BY child LIMIT +?2";
        let link = |row: &Row<'_>| {
            let child = Uuid::from_bytes(row.get("child_id")?);
            Ok((child, ancestry_or_empty(child, links::to_ancestry(row))))
        };
        self.read_in_pool(move |db| all(db, sql, [key(after), limit], link)).await
    }

    async fn count_attached(&self, tasks: &[Uuid]) -> StoreResult<(i64, i64)> {
        let tasks = distinct(tasks);
        // No index leads from a task to its dedupe keys, so one scan serves all the tasks.
        let count = move |db: &Connection, sql| -> Result<i64> {
            let belongs = |row: &Row<'_>| Ok(tasks.contains(&Uuid::from_bytes(row.get(0)?)));
            db.prepare_cached(sql)?.query_map([], belongs)?.map(|it| it.map(i64::from)).sum()
        };
        self.read_in_pool(move |db| {
            Ok((
                count(db, "SELECT task FROM webhooks")?,
                count(db, "SELECT task FROM dedupe_keys")?,
            ))
        })
        .await
    }

    async fn users_with_tasks(&self, back_end: &str) -> StoreResult<Vec<String>> {
        let back_end = back_end.to_owned();
        let sql =
            format!("SELECT DISTINCT {CALLER} FROM counts WHERE n > 0 AND {}", is_user(CALLER));
        self.read_in_pool(move |db| all(db, &sql, [back_end], |row| row.get(0))).await
    }

    async fn purge_memories(&self, subject: &PurgeSubject, is_dry_run: bool) -> StoreResult<i64> {
        let is_covered = format!("({CALLER} = ?1 OR {})", is_user(CALLER));
        let condition = match subject {
            PurgeSubject::Caller(_) => format!("{is_covered} AND ?2 IS NULL"),
            PurgeSubject::Context { .. } => {
                format!("(?1 IS NULL OR {is_covered}) AND context = ?2")
            }
        };
        let names = subject.clone().caller_and_context();
        if is_dry_run {
            let sql = format!("SELECT count(*) FROM memories WHERE {condition}");
            return self.read_in_pool(move |db| db.query_row(&sql, names, |row| row.get(0))).await;
        }
        let sql = format!("DELETE FROM memories WHERE {condition}");
        Ok(self.write(move |db| run(db, &sql, names)).await? as i64)
    }

    async fn usage(&self, query: &UsageQuery) -> StoreResult<Vec<UsageSum>> {
        let query = query.clone();
        self.read_in_pool(move |db| usage::sum(db, &query)).await
    }

    async fn usage_of_task(
        &self,
        task: Uuid,
        with_descendants: bool,
    ) -> StoreResult<Vec<UsageSum>> {
        self.read_in_pool(move |db| usage::of_task(db, task, with_descendants)).await
    }

    async fn purge_usage(&self, caller: &str) -> StoreResult<()> {
        let caller = caller.to_owned();
        let sql = format!("DELETE FROM usage_totals WHERE caller = ?1 OR {}", is_user("caller"));
        self.write(move |db| run(db, &sql, [caller]).map(drop)).await
    }

    async fn finish_purge(&self) -> StoreResult<()> {
        // A webhook has no task if it was registered just as that was deleted.
        let sql = "DELETE FROM dedupe_keys WHERE task NOT IN (SELECT id FROM tasks);
                   DELETE FROM webhooks WHERE task NOT IN (SELECT id FROM tasks);
                   DELETE FROM links WHERE child NOT IN (SELECT key FROM tasks) AND parent NOT IN (SELECT key FROM tasks);
                   DELETE FROM counts WHERE n = 0";
        self.write(|db| db.execute_batch(sql)).await?;
        let database = self.database.clone();
        spawn_blocking(move || database.vacuum()).await?
    }

    async fn search_webhooks(
        &self,
        which: Webhooks,
        (task, id): (Uuid, &str),
        limit: i64,
    ) -> StoreResult<Vec<WebhookStatus>> {
        let id = id.to_owned();
        self.read_in_pool(move |db| {
            search_webhooks(&*db.unchecked_transaction()?, which, (task, &id), limit)
        })
        .await
    }

    async fn retry_webhooks(&self, task: Uuid, id: Option<&str>) -> StoreResult<Vec<String>> {
        let sql = "UPDATE webhooks SET owner = ?3, version = ?4
                   WHERE task = ?1 AND (?2 IS NULL OR id = ?2)
                     AND cursor < coalesce(
                         (SELECT seq FROM tasks WHERE key = ?5 AND webhooks.owner IS NULL),
                         (SELECT seq FROM webhook_failures f WHERE f.task = ?1 AND f.id = webhooks.id))
                   RETURNING id";
        let values = (
            *task.as_bytes(),
            id.map(String::from),
            ReplicaId::NOBODY.0,
            Version::random().0,
            key(task),
        );
        let mut ids = self.write(move |db| all(db, sql, values, |row| row.get(0))).await?;
        ids.sort();
        Ok(ids)
    }

    async fn set_paused(&self, agent: &str, is_paused: bool) -> StoreResult<()> {
        let sql = match is_paused {
            true => "INSERT OR IGNORE INTO paused_agents (agent) VALUES (?1)",
            false => "DELETE FROM paused_agents WHERE agent = ?1",
        };
        let agent = agent.to_owned();
        self.write(move |db| run(db, sql, [agent]).map(drop)).await
    }

    async fn other_replicas(&self) -> StoreResult<Vec<(ReplicaId, Option<Vec<u8>>)>> {
        Ok(Vec::new())
    }
}

fn distinct(tasks: &[Uuid]) -> HashSet<Uuid> {
    tasks.iter().copied().collect()
}

/// Reads a head, unless it is missing or damaged.
fn whole_head(db: &Connection, task: Uuid) -> Result<Option<Head>> {
    Ok(read::whole_head(db, key(task))?.filter(|head| head.id == task))
}

fn delete_tasks(db: &Connection, tasks: &[Uuid]) -> Result<Vec<Uuid>> {
    let mut removable = db.prepare_cached(&format!(
        "SELECT key, id, scope, state FROM tasks
         WHERE key = ?1 AND id = ?2 AND state IN ({})
           AND NOT EXISTS (SELECT 1 FROM turns WHERE task = ?1)
           AND NOT EXISTS (SELECT 1 FROM links WHERE child = ?1 AND is_needed)",
        comma_separated(&deletable_states())
    ))?;
    let mut removed = Vec::new();
    for task in tasks {
        let found = removable.query_row(params![key(*task), task.as_bytes()], |row| row.try_into());
        if let Some(found) = found.optional()? {
            write::remove(db, &[found])?;
            removed.push(*task);
        }
    }
    Ok(removed)
}

fn search_webhooks(
    db: &Connection,
    which: Webhooks,
    (task, id): (Uuid, &str),
    limit: i64,
) -> Result<Vec<WebhookStatus>> {
    let select = |tables: &str, condition: &str| {
        format!(
            "SELECT h.task, h.id, version, cursor, owner, body, seq, attempts, since, error FROM {tables}
             ON f.task = h.task AND f.id = h.id AND seq > cursor WHERE {condition}"
        )
    };
    let failed = "webhook_failures f CROSS JOIN webhooks h";
    let follows = "(h.task, h.id) > (?2, ?3)";
    let failing = select(failed, "(f.task, f.id) > (?2, ?3)");
    let (sql, of_task) = match which {
        Webhooks::OfTask(task) => {
            let condition = format!("h.task = ?1 AND {follows} ORDER BY h.id");
            (select("webhooks h LEFT JOIN webhook_failures f", &condition), Some(task.into_bytes()))
        }
        Webhooks::Failing => (format!("{failing} ORDER BY f.task, f.id"), None),
        Webhooks::Unfinished => {
            let owned = select(
                "webhooks h INDEXED BY webhooks_by_owner LEFT JOIN webhook_failures f",
                &format!("owner IS NOT NULL AND {follows}"),
            );
            (format!("{owned} UNION ALL {failing} AND owner IS NULL ORDER BY 1, 2"), None)
        }
    };
    let status = |row: &Row<'_>| {
        let webhook = to_webhook(row)?;
        let failure = match row.get("seq")? {
            Some(seq) => {
                let attempts = row.get("attempts")?;
                let since = row.get("since")?;
                let error = row.get("error")?;
                Some(WebhookFailure { seq, attempts, since, error })
            }
            None => None,
        };
        Ok(whole_head(db, webhook.key.task)?.map(|head| WebhookStatus { webhook, head, failure }))
    };
    let mut statement = db.prepare_cached(&sql)?;
    let found = statement.query_map(params![of_task, task.as_bytes(), id], status)?;
    found.filter_map(Result::transpose).take(limit as usize).collect()
}
