//! How replicas renew their leases, poll for each other's writes and take turns from each other.

use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use tokio_postgres::error::SqlState;
use tonic::async_trait;
use uuid::Uuid;

use super::Postgres;
use super::migrate::has_code;
use super::pool::{Value, column};
use super::read::READ_ROWS;
use super::rows::{HEAD, to_head, to_turn};
use crate::proto::TaskState;
use crate::store::*;
use crate::task::Phase;

/// The poll doubles as the health check, so it gives up sooner than other statements.
const POLL_TIMEOUT: Duration = Duration::from_secs(2);

/// The most logs that one statement reads.
const RANGES_AT_ONCE: usize = 500;

/// What a poll saw.
#[derive(Clone)]
pub(super) struct Snapshot {
    transactions: String,
    /// When the server started. Another server may give the same ids to other transactions.
    server: SystemTime,
}

impl Postgres {
    /// The search for stalled connections needs `pg_stat_activity`.
    async fn renew_lease(&self, lease: Duration, ends_stalled: bool) -> StoreResult<()> {
        let sql = "SELECT a2ad_renew_lease(
            me => $1, lease => $2 * interval '1 millisecond', my_format => $3, ends_stalled => $4)";
        let millis = i64::try_from(lease.as_millis())?;
        let values: [&dyn Value; _] = [&self.replica.0, &millis, &format::FORMAT, &ends_stalled];
        self.background.confirm_within(POLL_TIMEOUT, sql, &values).await.map(drop)
    }
}

#[async_trait]
impl SharedStore for Postgres {
    async fn renew(&self, lease: Duration) -> StoreResult<()> {
        let hides_activity = &self.background.primary.hides_activity;
        if !hides_activity.load(Ordering::Relaxed) {
            match self.renew_lease(lease, true).await {
                Err(cause) if has_code(&cause, &SqlState::INSUFFICIENT_PRIVILEGE) => {}
                renewed => return renewed,
            }
        }
        self.renew_lease(lease, false).await?;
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
        let sql = "SELECT (head).id FROM a2ad_heads(tasks => $1) WHERE (head).state = $2 OR (turn).phase = $3";
        let values: [&dyn Value; _] =
            [&tasks.to_vec(), &(TaskState::Canceled as i32), &(Phase::Canceling as i32)];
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
        let sql = "SELECT pg_current_snapshot()::text, pg_postmaster_start_time(), NULL::uuid, NULL::bigint,
                          NULL::integer AS phase, NULL::bigint AS due, NULL::bigint AS owner,
                          NULL::integer AS losses, NULL::boolean AS is_suspect, NULL::boolean AS is_resumable,
                          false AS waits_in_line
                   UNION ALL SELECT NULL, NULL, changed, last_seq, (turn).phase, (turn).due, (turn).owner,
                          (turn).losses, (turn).is_suspect, (turn).is_resumable,
                          (turn).phase = 3 AND (SELECT is_waiting FROM a2ad_conversation_turns WHERE task = changed) IS TRUE
                   FROM a2ad_changes(seen => $1::pg_snapshot, also => $2)";
        let seen = self.snapshot.lock().clone();
        let values: [&dyn Value; _] = [&seen.as_ref().map(|it| &*it.transactions), &also.to_vec()];
        let rows = self.background.query_within(POLL_TIMEOUT, sql, &values).await?;
        let now = rows.iter().find_map(|row| {
            Some(Snapshot { transactions: row.get::<_, Option<_>>(0)?, server: row.get(1) })
        });
        self.snapshot.lock().clone_from(&now);
        if seen.zip(now).is_some_and(|(seen, now)| seen.server != now.server) {
            return Err("the database has restarted or moved since the last poll".into());
        }
        // A damaged turn is reported by the read of its head.
        let changed = |row: &tokio_postgres::Row| {
            let task = row.get::<_, Option<Uuid>>(2)?;
            let turn = to_turn(row).unwrap_or_default();
            let waits_in_line = row.get::<_, Option<bool>>("waits_in_line").unwrap_or_default();
            Some(Changed { task, seq: row.get(3), turn, waits_in_line })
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
        let sql = "SELECT place, body FROM a2ad_read_many(
            tasks => $1, afters => $2, untils => $3, most_rows => $4, most_bytes => $5)";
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

    async fn seize(&self, task: Uuid, is_cancel: bool) -> StoreResult<Option<Head>> {
        let sql = format!(
            "SELECT {HEAD} FROM a2ad_seize(of_task => $1, me => $2, new_version => $3, new_phase => $4)"
        );
        let phase = is_cancel.then_some(Phase::Canceling as i32);
        let values: [&dyn Value; _] = [&task, &self.replica.0, &Version::random().0, &phase];
        self.calls.query(&sql, &values).await?.first().map(to_head).transpose()
    }
}
