//! What operators read and change.

use std::time::Duration;

use tonic::async_trait;
use uuid::Uuid;

use super::Postgres;
use super::list::PAGE_ARGUMENTS;
use super::pool::{Value, column};
use super::rows::{HEAD, to_ancestry, to_whole_head, to_whole_heads};
use crate::proto::TaskState;
use crate::store::*;
use crate::task::Ancestry;

/// The time limit of a statement that reads a whole table, or that may remove very long logs.
const BULK_TIMEOUT: Duration = Duration::from_secs(300);

/// The condition that a row's caller is a user of the back end $1.
const IS_USER: &str = "(starts_with(caller, 'user:' || $1 || '/') AND strpos(substr(caller, length($1) + 7), '/') = 0)";

#[async_trait]
impl OperatorStore for Postgres {
    async fn search(
        &self,
        search: &Search,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Vec<Head>> {
        let sql = format!("SELECT {HEAD} FROM a2ad_search({PAGE_ARGUMENTS})");
        let values: [&dyn Value; _] = [
            &search.agent.as_deref(),
            &search.caller.as_deref(),
            &search.context_id.as_deref(),
            &states(|state| search.states.contains(&state)),
            &search.since,
            &after.stamp,
            &after.id,
            &limit,
        ];
        Ok(to_whole_heads(&self.calls.query(&sql, &values).await?))
    }

    async fn heads(&self, tasks: &[Uuid]) -> StoreResult<Vec<Head>> {
        let sql =
            format!("SELECT {HEAD} FROM a2ad_heads(tasks => ARRAY (SELECT DISTINCT unnest($1)))");
        Ok(to_whole_heads(&self.calls.query(&sql, &[&tasks.to_vec()]).await?))
    }

    async fn count_by_agent(&self) -> StoreResult<Vec<(String, TaskState, i64)>> {
        let sql = "SELECT agent, state, sum(n)::bigint FROM a2ad_counts
                   GROUP BY 1, 2 HAVING sum(n) > 0 ORDER BY 1, 2";
        let rows = self.calls.query(sql, &[]).await?;
        Ok(column(&rows, |row| (row.get(0), state_from(row.get(1)), row.get(2))))
    }

    async fn delete_tasks(&self, tasks: &[Uuid]) -> StoreResult<Vec<Uuid>> {
        let sql = "SELECT a2ad_delete_tasks(tasks => $1, states => $2, count_slot => $3)";
        let values: [&dyn Value; _] = [&tasks.to_vec(), &deletable_states(), &self.slot()];
        Ok(column(&self.calls.query_within(BULK_TIMEOUT, sql, &values).await?, |row| row.get(0)))
    }

    async fn is_needed_by_parent(&self, task: Uuid) -> StoreResult<bool> {
        let sql = "SELECT FROM a2ad_links WHERE child = $1 AND is_needed";
        Ok(!self.calls.query(sql, &[&task]).await?.is_empty())
    }

    async fn ancestries(&self, after: Uuid, limit: i64) -> StoreResult<Vec<(Uuid, Ancestry)>> {
        let sql = "SELECT child, ancestry FROM a2ad_links WHERE child > $1 ORDER BY child LIMIT $2";
        let rows = self.calls.query_within(BULK_TIMEOUT, sql, &[&after, &limit]).await?;
        Ok(column(&rows, |row| {
            let child = row.get("child");
            (child, ancestry_or_empty(child, to_ancestry(row)))
        }))
    }

    async fn count_attached(&self, tasks: &[Uuid]) -> StoreResult<(i64, i64)> {
        let sql = "SELECT (SELECT count(*) FROM a2ad_webhooks WHERE task IN (SELECT unnest($1))),
                          (SELECT count(*) FROM a2ad_dedupe_keys WHERE task IN (SELECT unnest($1)))";
        let rows = self.calls.query_within(BULK_TIMEOUT, sql, &[&tasks.to_vec()]).await?;
        Ok(rows.first().map_or((0, 0), |row| (row.get(0), row.get(1))))
    }

    async fn users_with_tasks(&self, back_end: &str) -> StoreResult<Vec<String>> {
        let sql =
            format!("SELECT caller FROM a2ad_counts WHERE {IS_USER} GROUP BY 1 HAVING sum(n) > 0");
        let rows = self.calls.query_within(BULK_TIMEOUT, &sql, &[&back_end]).await?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    async fn purge_memories(&self, subject: &PurgeSubject, is_dry_run: bool) -> StoreResult<i64> {
        let condition = match subject {
            PurgeSubject::Caller(_) => format!("(caller = $1 OR {IS_USER}) AND $2 IS NULL"),
            PurgeSubject::Context { .. } => {
                format!("(caller = coalesce($1, caller) OR {IS_USER}) AND context = $2")
            }
        };
        let (caller, context_id) = subject.clone().caller_and_context();
        // The rows are locked in the order in which a commit locks them.
        let sql = match is_dry_run {
            true => format!("SELECT count(*) FROM a2ad_memories WHERE {condition}"),
            false => format!(
                "WITH gone AS (
                     DELETE FROM a2ad_memories WHERE (context, agent, caller) IN (
                         SELECT context, agent, caller FROM a2ad_memories WHERE {condition} ORDER BY 1, 2, 3 FOR UPDATE)
                     RETURNING 1)
                 SELECT count(*) FROM gone"
            ),
        };
        let values: [&dyn Value; _] = [&caller.as_deref(), &context_id.as_deref()];
        let rows = self.calls.query_within(BULK_TIMEOUT, &sql, &values).await?;
        Ok(rows.first().map_or(0, |row| row.get(0)))
    }

    async fn usage(&self, query: &UsageQuery) -> StoreResult<Vec<UsageSum>> {
        let sql = "SELECT stamp - stamp % $5, CASE WHEN $6 THEN caller END, CASE WHEN $7 THEN agent END,
                          CASE WHEN $8 THEN model END,
                          sum(calls)::bigint, sum(input_tokens)::bigint, sum(output_tokens)::bigint
                   FROM (SELECT stamp, agent, caller, model, 1::bigint AS calls, input_tokens, output_tokens FROM a2ad_usage
                         UNION ALL
                         SELECT stamp, agent, caller, model, calls, input_tokens, output_tokens FROM a2ad_usage_totals) u
                   WHERE stamp >= $1 AND stamp < $2 AND ($3 IS NULL OR agent = $3) AND ($4 IS NULL OR caller = $4)
                   GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4 LIMIT $9";
        let values: [&dyn Value; _] = [
            &query.period.start,
            &query.period.end,
            &query.agent.as_deref(),
            &query.caller.as_deref(),
            &query.interval,
            &query.by_caller,
            &query.by_agent,
            &query.by_model,
            &query.limit,
        ];
        Ok(column(&self.calls.query_within(BULK_TIMEOUT, sql, &values).await?, to_usage_sum))
    }

    async fn usage_of_task(
        &self,
        task: Uuid,
        with_descendants: bool,
    ) -> StoreResult<Vec<UsageSum>> {
        let sql = "SELECT NULL::bigint, NULL::text, NULL::text, *
                   FROM a2ad_usage_of_task(of_task => $1, with_descendants => $2)";
        let rows = self.calls.query_within(BULK_TIMEOUT, sql, &[&task, &with_descendants]).await?;
        Ok(column(&rows, to_usage_sum))
    }

    async fn purge_usage(&self, caller: &str) -> StoreResult<()> {
        // The rows are locked in the order in which a removal locks them.
        let sql = format!("DELETE FROM a2ad_usage_totals WHERE (stamp, agent, caller, model) IN (
                       SELECT stamp, agent, caller, model FROM a2ad_usage_totals WHERE caller = $1 OR {IS_USER}
                       ORDER BY 1, 2, 3, 4 FOR UPDATE)");
        self.calls.query_within(BULK_TIMEOUT, &sql, &[&caller]).await.map(drop)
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
        let sql = format!(
            "SELECT {HEAD}, (webhook).id AS webhook_id, (webhook).version AS webhook_version,
                    (webhook).cursor, (webhook).owner AS webhook_owner, (webhook).body,
                    (failure).seq AS failed_seq, (failure).attempts AS failed_attempts, (failure).since, (failure).error
             FROM a2ad_search_webhooks(of_task => $1, with_owned => $2, place_task => $3, place_id => $4, most => $5)
             WHERE (head).id IS NOT NULL"
        );
        let of_task = if let Webhooks::OfTask(task) = which { Some(task) } else { None };
        let with_owned = matches!(which, Webhooks::Unfinished);
        let rows = self.calls.query(&sql, &[&of_task, &with_owned, &task, &id, &limit]).await?;
        Ok(rows.iter().filter_map(to_webhook_status).collect())
    }

    /// This updates the task's `xid`, so that the replica that is delivering notices in its next poll.
    async fn retry_webhooks(&self, task: Uuid, id: Option<&str>) -> StoreResult<Vec<String>> {
        let sql = "WITH touched AS (UPDATE a2ad_tasks SET xid = pg_current_xact_id() WHERE id = $1 RETURNING id, seq),
                   retried AS (
                       UPDATE a2ad_webhooks h SET owner = $3, version = $4
                       WHERE task = (SELECT id FROM touched) AND id = coalesce($2, id)
                         AND cursor < CASE WHEN owner IS NULL THEN (SELECT seq FROM touched)
                             ELSE (SELECT seq FROM a2ad_webhook_failures WHERE (task, id) = (h.task, h.id)) END
                       RETURNING id)
                   SELECT id FROM retried ORDER BY id";
        let values: [&dyn Value; _] = [&task, &id, &ReplicaId::NOBODY.0, &Version::random().0];
        Ok(column(&self.calls.query(sql, &values).await?, |row| row.get(0)))
    }

    async fn set_paused(&self, agent: &str, is_paused: bool) -> StoreResult<()> {
        // Updating an existing row is a write, so a repeated call also waits for a synchronous standby.
        let sql = match is_paused {
            true => {
                "INSERT INTO a2ad_paused_agents VALUES ($1) ON CONFLICT (agent) DO UPDATE SET agent = $1"
            }
            false => "DELETE FROM a2ad_paused_agents WHERE agent = $1",
        };
        self.calls.query(sql, &[&agent]).await.map(drop)
    }

    async fn other_replicas(&self) -> StoreResult<Vec<(ReplicaId, Option<Vec<u8>>)>> {
        let sql = "SELECT id, status FROM a2ad_replicas LEFT JOIN a2ad_reports ON replica = id
                   WHERE id <> $1 AND expires > now() ORDER BY id";
        let rows = self.calls.query(sql, &[&self.replica.0]).await?;
        Ok(column(&rows, |row| (ReplicaId(row.get(0)), row.get(1))))
    }
}

fn to_webhook_status(row: &tokio_postgres::Row) -> Option<WebhookStatus> {
    let head = to_whole_head(row)?;
    let version = Version(row.get("webhook_version"));
    let webhook = Webhook {
        key: WebhookKey { task: head.id, id: row.get("webhook_id"), version },
        body: row.get("body"),
        cursor: row.get("cursor"),
        owner: row.get::<_, Option<i64>>("webhook_owner").map(ReplicaId),
    };
    let failure = row.get::<_, Option<i64>>("failed_seq").map(|seq| WebhookFailure {
        seq,
        attempts: row.get("failed_attempts"),
        since: row.get("since"),
        error: row.get("error"),
    });
    Some(WebhookStatus { webhook, head, failure })
}

fn to_usage_sum(row: &tokio_postgres::Row) -> UsageSum {
    UsageSum {
        stamp: row.get(0),
        caller: row.get(1),
        agent: row.get(2),
        model: row.get(3),
        calls: row.get(4),
        input_tokens: row.get(5),
        output_tokens: row.get(6),
    }
}
