//! How replicas renew their leases, poll for each other's writes and take over orphaned work.

use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use tokio_postgres::error::SqlState;
use tonic::async_trait;
use uuid::Uuid;

use super::migrate::has_code;
use super::pool::{Value, column};
use super::read::READ_ROWS;
use super::{Postgres, to_head, to_webhook_key};
use crate::proto::TaskState;
use crate::store::*;

/// The poll doubles as the health check, so it gives up sooner than other statements.
const POLL_TIMEOUT: Duration = Duration::from_secs(2);

/// The most logs that one statement reads.
const RANGES_AT_ONCE: usize = 500;

/// Renews a lease without the search for stalled connections, which needs `pg_stat_activity`. The
/// deletion runs last and skips locked rows, so two replicas cannot deadlock.
const RENEW_PLAINLY: &str = "WITH gone AS (
        DELETE FROM a2ad_replicas WHERE id IN (
            SELECT id FROM a2ad_replicas WHERE expires < now() AND id <> $1 FOR UPDATE SKIP LOCKED))
    INSERT INTO a2ad_replicas (id, expires, format) VALUES ($1, now() + $2 * interval '1 millisecond', $3)
    ON CONFLICT (id) DO UPDATE SET expires = excluded.expires";

/// What a poll saw.
#[derive(Clone)]
pub(super) struct Snapshot {
    transactions: String,
    /// When the server started. Another server may give the same ids to other transactions.
    server: SystemTime,
}

impl Postgres {
    pub(super) async fn claim_unowned(&self, tenants: &[String]) -> StoreResult<OwnedWork> {
        let tasks = "SELECT * FROM a2ad_claim_tasks($1, $2, $3, $4)";
        let webhooks = "SELECT task, id, version FROM a2ad_claim_hooks($1, $2, $3)";
        let me = self.replica.0;
        let version = Version::random().0;
        let tenants = column(tenants, String::as_str);
        let tasks = self.background.query(tasks, &[&me, &version, &CLAIM_LIMIT, &tenants]).await?;
        let webhooks = self.background.query(webhooks, &[&me, &version, &CLAIM_LIMIT]).await?;
        Ok(OwnedWork {
            tasks: column(&tasks, to_head),
            webhooks: column(&webhooks, to_webhook_key),
        })
    }
}

#[async_trait]
impl SharedStore for Postgres {
    async fn renew(&self, lease: Duration) -> StoreResult<()> {
        let sql = "SELECT a2ad_renew_lease($1, $2 * interval '1 millisecond', $3)";
        let millis = i64::try_from(lease.as_millis())?;
        let values: [&dyn Value; _] = [&self.replica.0, &millis, &format::FORMAT];
        let hides_activity = &self.background.primary.hides_activity;
        if !hides_activity.load(Ordering::Relaxed) {
            match self.background.confirm_within(POLL_TIMEOUT, sql, &values).await {
                Err(cause) if has_code(&cause, &SqlState::INSUFFICIENT_PRIVILEGE) => {}
                renewed => return renewed.map(drop),
            }
        }
        self.background.confirm_within(POLL_TIMEOUT, RENEW_PLAINLY, &values).await?;
        if !hides_activity.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "this role may not read pg_stat_activity, so it cannot end the statement of a frozen replica"
            );
        }
        Ok(())
    }

    /// Locking the head is a write, so the statement waits for a synchronous standby.
    async fn confirm(&self, task: Uuid) -> StoreResult<()> {
        let sql = "SELECT FROM a2ad_tasks WHERE id = $1 FOR KEY SHARE";
        self.calls.query(sql, &[&task]).await.map(drop)
    }

    async fn fail_over(&self) {
        self.background.primary.move_to_another().await;
    }

    async fn canceled_among(&self, tasks: &[Uuid]) -> StoreResult<Vec<Uuid>> {
        // A negative version comes from `Version::for_cancel`.
        let sql = "SELECT id FROM a2ad_tasks WHERE id = ANY ($1) AND (state = $2 OR version < 0)";
        let values: [&dyn Value; _] = [&tasks.to_vec(), &(TaskState::Canceled as i32)];
        Ok(column(&self.background.query_within(POLL_TIMEOUT, sql, &values).await?, |row| {
            row.get(0)
        }))
    }

    async fn leave(&self) -> StoreResult<()> {
        self.background
            .query("DELETE FROM a2ad_replicas WHERE id = $1", &[&self.replica.0])
            .await
            .map(drop)
    }

    async fn changes(&self, also: &[Uuid]) -> StoreResult<Vec<Changed>> {
        // The function is stable, so it sees exactly the snapshot that is returned with it.
        let sql = "SELECT pg_current_snapshot()::text, NULL::uuid, NULL::bigint, NULL::bigint,
                          pg_postmaster_start_time()
                   UNION ALL SELECT NULL, id, seq, owner, NULL FROM a2ad_changes($1::pg_snapshot, $2)";
        let seen = self.snapshot.lock().clone();
        let values: [&dyn Value; _] = [&seen.as_ref().map(|it| &*it.transactions), &also.to_vec()];
        let rows = self.background.query_within(POLL_TIMEOUT, sql, &values).await?;
        let now = rows.iter().find_map(|row| {
            Some(Snapshot { transactions: row.get::<_, Option<_>>(0)?, server: row.get(4) })
        });
        self.snapshot.lock().clone_from(&now);
        if seen.zip(now).is_some_and(|(seen, now)| seen.server != now.server) {
            return Err("the database has restarted or moved since the last poll".into());
        }
        let changed = |row: &tokio_postgres::Row| {
            let owner = row.get::<_, Option<i64>>(3).map(Replica);
            Some(Changed { task: row.get::<_, Option<Uuid>>(1)?, seq: row.get(2), owner })
        };
        Ok(rows.iter().filter_map(changed).collect())
    }

    async fn missing_among(&self, tasks: &[Uuid]) -> StoreResult<Vec<Uuid>> {
        let sql = "SELECT id FROM unnest($1) AS wanted (id)
                   WHERE (SELECT 1 FROM a2ad_tasks WHERE id = wanted.id) IS NULL";
        let rows = self.background.query_within(POLL_TIMEOUT, sql, &[&tasks.to_vec()]).await?;
        Ok(column(&rows, |row| row.get(0)))
    }

    async fn read_many(&self, ranges: &[LogRange]) -> StoreResult<Vec<Vec<Vec<u8>>>> {
        let sql = "SELECT place, body FROM a2ad_read_many($1, $2, $3, $4, $5)";
        let ranges = &ranges[..ranges.len().min(RANGES_AT_ONCE)];
        let values: [&dyn Value; _] = [
            &column(ranges, |range| range.task),
            &column(ranges, |range| range.after),
            &column(ranges, |range| range.until),
            &READ_ROWS,
            &(READ_BYTES as i64),
        ];
        let mut logs = Vec::<Vec<_>>::new();
        let mut bytes = 0;
        // One large event may take longer to arrive than a poll is given.
        for row in self.background.query(sql, &values).await? {
            let (place, body): (i32, Vec<u8>) = (row.get(0), row.get(1));
            bytes += body.len();
            logs.resize_with(usize::try_from(place)?, Vec::new);
            logs.last_mut().ok_or("a row has no range")?.push(body);
        }
        if bytes < READ_BYTES {
            logs.resize_with(ranges.len(), Vec::new);
        }
        Ok(logs)
    }

    async fn take_queued(&self, tenant: &str, limit: i64) -> StoreResult<Vec<Head>> {
        let sql = "SELECT * FROM a2ad_take_queued($1, $2, $3, $4, $5)";
        let version = Version::random().0;
        let state = TaskState::Submitted as i32;
        let values: [&dyn Value; _] =
            [&self.replica.0, &version, &limit.min(CLAIM_LIMIT), &tenant, &state];
        Ok(column(&self.background.query(sql, &values).await?, to_head))
    }

    async fn seize(&self, task: Uuid, version: Version) -> StoreResult<Option<Head>> {
        let sql = "UPDATE a2ad_tasks SET owner = $2, version = $3, xid = pg_current_xact_id()
                   WHERE id = $1 AND owner IS NOT NULL RETURNING *";
        let rows = self.calls.query(sql, &[&task, &self.replica.0, &version.0]).await?;
        Ok(rows.first().map(to_head))
    }
}
