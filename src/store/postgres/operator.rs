//! What operators read and change, mostly through the functions in `migrations/2/operator.sql`.

use std::time::Duration;

use tonic::async_trait;
use uuid::Uuid;

use super::pool::{Value, column};
use super::{Postgres, to_head};
use crate::proto::TaskState;
use crate::store::*;

/// The time limit of a statement that reads a whole table, or that may remove very long logs.
const BULK_TIMEOUT: Duration = Duration::from_secs(300);

#[async_trait]
impl OperatorStore for Postgres {
    async fn search(
        &self,
        search: &Search,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Vec<Head>> {
        let sql = "SELECT * FROM a2ad_search($1, $2, $3, $4, $5, $6, $7, $8)";
        let values: [&dyn Value; _] = [
            &search.tenant.as_deref(),
            &search.caller.as_deref(),
            &search.context_id.as_deref(),
            &states(|state| search.states.contains(&state)),
            &search.since,
            &after.stamp,
            &after.id,
            &limit,
        ];
        Ok(column(&self.calls.query(sql, &values).await?, to_head))
    }

    async fn heads(&self, tasks: &[Uuid]) -> StoreResult<Vec<Head>> {
        let sql = "SELECT * FROM a2ad_tasks WHERE id = ANY ($1)";
        Ok(column(&self.calls.query(sql, &[&tasks.to_vec()]).await?, to_head))
    }

    async fn count_by_agent(&self) -> StoreResult<Vec<(String, TaskState, i64)>> {
        let sql = "SELECT tenant, state, sum(n)::bigint FROM a2ad_counts
                   GROUP BY 1, 2 HAVING sum(n) > 0 ORDER BY 1, 2";
        let rows = self.calls.query(sql, &[]).await?;
        Ok(column(&rows, |row| (row.get(0), state_from(row.get(1)), row.get(2))))
    }

    async fn delete_tasks(&self, tasks: &[Uuid]) -> StoreResult<Vec<Uuid>> {
        // A row that is locked is about to go anyway, because its parent is ending.
        let release = "DELETE FROM a2ad_children WHERE child = ANY (ARRAY (
                           SELECT child FROM a2ad_children c
                           WHERE child = ANY ($1) AND detached
                             AND (SELECT state = ANY ($2) FROM a2ad_tasks WHERE id = c.child)
                           FOR UPDATE SKIP LOCKED))";
        self.calls.query(release, &[&tasks.to_vec(), &deletable_states()]).await?;
        let sql = "SELECT a2ad_delete_tasks($1, $2, $3)";
        let values: [&dyn Value; _] = [&tasks.to_vec(), &deletable_states(), &self.slot()];
        Ok(column(&self.calls.query_within(BULK_TIMEOUT, sql, &values).await?, |row| row.get(0)))
    }

    async fn is_needed_by_parent(&self, task: Uuid) -> StoreResult<bool> {
        let sql = "SELECT FROM a2ad_children WHERE child = $1 AND NOT detached";
        Ok(!self.calls.query(sql, &[&task]).await?.is_empty())
    }

    async fn ancestries(&self, after: Uuid, limit: i64) -> StoreResult<Vec<(Uuid, Vec<u8>)>> {
        let sql = "SELECT task, body FROM a2ad_notes WHERE task > $1 AND kind = $2 ORDER BY task LIMIT $3";
        let values: [&dyn Value; _] = [&after, &(Note::Ancestry as i32), &limit];
        let rows = self.calls.query_within(BULK_TIMEOUT, sql, &values).await?;
        Ok(column(&rows, |row| (row.get(0), row.get(1))))
    }

    async fn count_attached(&self, tasks: &[Uuid]) -> StoreResult<(i64, i64)> {
        let sql = "SELECT (SELECT count(*) FROM a2ad_hooks WHERE task IN (SELECT unnest($1))),
                          (SELECT count(*) FROM a2ad_receipts WHERE task IN (SELECT unnest($1)))";
        let rows = self.calls.query_within(BULK_TIMEOUT, sql, &[&tasks.to_vec()]).await?;
        Ok(rows.first().map_or((0, 0), |row| (row.get(0), row.get(1))))
    }

    async fn purge_memories(&self, subject: &PurgeSubject, is_dry_run: bool) -> StoreResult<i64> {
        let condition = match subject {
            PurgeSubject::Caller(_) => "caller = $1 AND $2 IS NULL",
            PurgeSubject::Context { .. } => "caller = coalesce($1, caller) AND context = $2",
        };
        let (caller, context_id) = subject.clone().caller_and_context();
        // The rows are locked in the order in which a commit locks them.
        let sql = match is_dry_run {
            true => format!("SELECT count(*) FROM a2ad_memories WHERE {condition}"),
            false => format!(
                "WITH gone AS (
                     DELETE FROM a2ad_memories WHERE (context, tenant, caller) IN (
                         SELECT context, tenant, caller FROM a2ad_memories WHERE {condition} ORDER BY 1, 2, 3 FOR UPDATE)
                     RETURNING 1)
                 SELECT count(*) FROM gone"
            ),
        };
        let values: [&dyn Value; _] = [&caller.as_deref(), &context_id.as_deref()];
        let rows = self.calls.query_within(BULK_TIMEOUT, &sql, &values).await?;
        Ok(rows.first().map_or(0, |row| row.get(0)))
    }

    async fn finish_purge(&self) -> StoreResult<()> {
        self.calls.query_within(BULK_TIMEOUT, "SELECT a2ad_finish_purge()", &[]).await.map(drop)
    }

    async fn search_webhooks(
        &self,
        which: Webhooks,
        (task, id): (Uuid, &str),
        limit: i64,
    ) -> StoreResult<Vec<WebhookStatus>> {
        let sql = "SELECT (head).*, (hook).id AS hook_id, (hook).version AS hook_version, (hook).cursor,
                          (hook).owner AS hook_owner, (hook).body,
                          (failure).seq AS failed_seq, (failure).attempts, (failure).since, (failure).error
                   FROM a2ad_search_hooks($1, $2, $3, $4, $5) WHERE (head).id IS NOT NULL";
        let of_task = if let Webhooks::OfTask(task) = which { Some(task) } else { None };
        let with_owned = matches!(which, Webhooks::Unfinished);
        let rows = self.calls.query(sql, &[&of_task, &with_owned, &task, &id, &limit]).await?;
        Ok(column(&rows, to_webhook_status))
    }

    /// This updates the task's `xid`, so that the replica that is delivering notices in its next poll.
    async fn retry_webhooks(&self, task: Uuid, id: Option<&str>) -> StoreResult<Vec<String>> {
        let sql = "WITH touched AS (UPDATE a2ad_tasks SET xid = pg_current_xact_id() WHERE id = $1 RETURNING id, seq),
                   retried AS (
                       UPDATE a2ad_hooks h SET owner = $3, version = $4
                       WHERE task = (SELECT id FROM touched) AND id = coalesce($2, id)
                         AND cursor < CASE WHEN owner IS NULL THEN (SELECT seq FROM touched)
                             ELSE (SELECT seq FROM a2ad_hook_failures WHERE (task, id) = (h.task, h.id)) END
                       RETURNING id)
                   SELECT id FROM retried ORDER BY id";
        let values: [&dyn Value; _] = [&task, &id, &Replica::NOBODY.0, &Version::random().0];
        Ok(column(&self.calls.query(sql, &values).await?, |row| row.get(0)))
    }

    async fn set_paused(&self, agent: &str, is_paused: bool) -> StoreResult<()> {
        // Updating an existing row is a write, so a repeated call also waits for a synchronous standby.
        let sql = match is_paused {
            true => {
                "INSERT INTO a2ad_paused_agents VALUES ($1) ON CONFLICT (tenant) DO UPDATE SET tenant = $1"
            }
            false => "DELETE FROM a2ad_paused_agents WHERE tenant = $1",
        };
        self.calls.query(sql, &[&agent]).await.map(drop)
    }

    async fn other_replicas(&self) -> StoreResult<Vec<(Replica, Option<Vec<u8>>)>> {
        let sql = "SELECT id, status FROM a2ad_replicas LEFT JOIN a2ad_reports ON replica = id
                   WHERE id <> $1 AND expires > now() ORDER BY id";
        let rows = self.calls.query(sql, &[&self.replica.0]).await?;
        Ok(column(&rows, |row| (Replica(row.get(0)), row.get(1))))
    }
}

fn to_webhook_status(row: &tokio_postgres::Row) -> WebhookStatus {
    let head = to_head(row);
    let version = Version(row.get("hook_version"));
    let webhook = Webhook {
        key: WebhookKey { task: head.id, id: row.get("hook_id"), version },
        body: row.get("body"),
        cursor: row.get("cursor"),
        owner: row.get::<_, Option<i64>>("hook_owner").map(Replica),
    };
    let failure = row.get::<_, Option<i64>>("failed_seq").map(|seq| WebhookFailure {
        seq,
        attempts: row.get("attempts"),
        since: row.get("since"),
        error: row.get("error"),
    });
    WebhookStatus { webhook, head, failure }
}
