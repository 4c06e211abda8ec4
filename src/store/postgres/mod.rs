//! PostgreSQL: the store that replicas share, and their only coordinator.

mod address;
mod cancel;
mod commit;
mod connect;
mod inspect;
mod list;
mod migrate;
#[cfg(feature = "admin")]
mod operator;
mod pool;
mod primary;
mod read;
mod replicas;
mod status;

use std::collections::HashMap;
use std::ops::Range;

use parking_lot::Mutex;
use tonic::async_trait;
use uuid::Uuid;

pub(super) use address::Address;
pub(super) use inspect::inspect;
pub(super) use migrate::MIGRATIONS;
use pool::{Pool, column};

use super::*;
use crate::task::Position;

pub(super) struct Postgres {
    /// The pool that serves clients' calls.
    calls: Pool,
    /// The pool for commits, the poll, lease renewal, takeovers and wakes, which must not queue
    /// behind calls.
    background: Pool,
    replica: Replica,
    /// The next poll reports what has changed since this.
    snapshot: Mutex<Option<replicas::Snapshot>>,
}

impl Postgres {
    pub(super) async fn open(address: &Address, migrations: &[&str]) -> StoreResult<Self> {
        let store = Self::unopened(address).await?;
        migrate::check_settings(&store.background).await?;
        migrate::migrate(&store.background, migrations).await?;
        store.changes(&[]).await?;
        Ok(store)
    }

    /// A store that has not yet looked at its database.
    async fn unopened(address: &Address) -> StoreResult<Self> {
        let primary = primary::Primary::find(address).await?;
        Ok(Self {
            calls: Pool::new(&primary, 8)?,
            background: Pool::new(&primary, 5)?,
            replica: Replica::random(),
            snapshot: Mutex::default(),
        })
    }

    /// The cursor that each webhook of a commit starts from. The commit's own statement lets a
    /// replacement inherit only from a webhook that has not been given up.
    async fn first_cursors(&self, webhooks: &[&Webhook]) -> StoreResult<Vec<i64>> {
        let cursors = column(webhooks, |webhook| webhook.cursor);
        if cursors.iter().all(|cursor| *cursor == 0) {
            return Ok(cursors);
        }
        let sql = "SELECT least(cursor, (SELECT cursor FROM a2ad_hooks WHERE (task, id) = (new.task, new.id)))
                   FROM unnest($1, $2, $3) WITH ORDINALITY AS new (task, id, cursor, place) ORDER BY place";
        let values: [&dyn pool::Value; _] = [
            &column(webhooks, |webhook| webhook.key.task),
            &column(webhooks, |webhook| &*webhook.key.id),
            &cursors,
        ];
        Ok(column(&self.background.query(sql, &values).await?, |row| row.get(0)))
    }

    /// The slot of `a2ad_counts` that this replica updates.
    fn slot(&self) -> i32 {
        (self.replica.0 % 16) as i32
    }
}

/// Whether an error means that stored data is damaged, or conflicts with what is being written.
pub(super) fn is_permanent(error: &tokio_postgres::Error) -> bool {
    // Classes 22 and 23 are bad values and violated constraints. XX001 and XX002 mean corruption.
    let code = error.code().map_or("", |state| state.code());
    ["22", "23", "XX001", "XX002"].iter().any(|prefix| code.starts_with(prefix))
}

/// Reads a whole row of `a2ad_tasks`.
fn to_head(row: &tokio_postgres::Row) -> Head {
    Head {
        id: row.get(0),
        scope: Scope { tenant: row.get::<_, &str>(1).into(), caller: row.get::<_, &str>(2).into() },
        context_id: row.get(3),
        at: Position {
            state: state_from(row.get(4)),
            stamp: row.get(5),
            seq: row.get(6),
            size: row.get(7),
        },
        attempt: row.get(8),
        owner: row.get::<_, Option<i64>>(9).map(Replica),
        version: Version(row.get(10)),
    }
}

/// Reads the first three columns of `a2ad_hooks`.
fn to_webhook_key(row: &tokio_postgres::Row) -> WebhookKey {
    WebhookKey { task: row.get(0), id: row.get(1), version: Version(row.get(2)) }
}

#[async_trait]
impl Store for Postgres {
    fn replica(&self) -> Replica {
        self.replica
    }

    fn shared(&self) -> Option<&dyn SharedStore> {
        Some(self)
    }

    fn status(&self) -> &dyn StatusStore {
        self
    }

    #[cfg(feature = "admin")]
    fn operator(&self) -> &dyn OperatorStore {
        self
    }

    async fn commit(&self, batch: &Batch) -> StoreResult<Vec<Uuid>> {
        self.commit_cursors(&batch.cursors).await?;
        self.commit_writes(&batch.writes).await
    }

    async fn probe_write(&self) -> StoreResult<()> {
        let sql = "INSERT INTO a2ad_write_probe VALUES (1, repeat('x', $1::integer))
                   ON CONFLICT (id) DO UPDATE SET filler = excluded.filler";
        self.background.query(sql, &[&PROBE_BYTES]).await.map(drop)
    }

    async fn head(&self, task: Uuid) -> StoreResult<Option<Head>> {
        Ok(self
            .calls
            .query("SELECT * FROM a2ad_tasks WHERE id = $1", &[&task])
            .await?
            .first()
            .map(to_head))
    }

    async fn read(&self, range: LogRange) -> StoreResult<Rows> {
        self.first_rows(range).await
    }

    async fn read_ahead(
        &self,
        heads: &[Head],
        with_artifacts: bool,
    ) -> StoreResult<HashMap<Uuid, Rows>> {
        self.small_logs(heads, with_artifacts).await
    }

    async fn note(&self, task: Uuid, note: Note) -> StoreResult<Option<Vec<u8>>> {
        let sql = "SELECT body FROM a2ad_notes WHERE task = $1 AND kind = $2";
        Ok(self.calls.query(sql, &[&task, &(note as i32)]).await?.first().map(|row| row.get(0)))
    }

    /// The lock keeps a sweep from removing the task before it can see the note.
    async fn put_note(&self, task: Uuid, note: Note, body: Vec<u8>) -> StoreResult<()> {
        let sql = "INSERT INTO a2ad_notes
                   SELECT id, $2::integer, $3::bytea FROM a2ad_tasks WHERE id = $1 FOR KEY SHARE
                   ON CONFLICT (task, kind) DO UPDATE SET body = excluded.body";
        self.calls.query(sql, &[&task, &(note as i32), &&*body]).await.map(drop)
    }

    async fn memory(&self, scope: &Scope, context_id: &str) -> StoreResult<Option<Vec<u8>>> {
        let sql = "SELECT body FROM a2ad_memories WHERE (context, tenant, caller) = ($1, $2, $3)";
        let rows = self.calls.query(sql, &[&context_id, &&*scope.tenant, &&*scope.caller]).await?;
        Ok(rows.first().map(|row| row.get(0)))
    }

    async fn touch_memory(
        &self,
        scope: &Scope,
        context_id: &str,
        used: Range<i64>,
    ) -> StoreResult<()> {
        let sql = "UPDATE a2ad_memories SET stamp = $5
                   WHERE (context, tenant, caller) = ($1, $2, $3) AND stamp < $4";
        let values: [&dyn pool::Value; _] =
            [&context_id, &&*scope.tenant, &&*scope.caller, &used.start, &used.end];
        self.calls.query(sql, &values).await.map(drop)
    }

    async fn list(&self, filter: &Filter, after: ListPosition, limit: i64) -> StoreResult<Listing> {
        let sql = "SELECT (task).*, total FROM a2ad_list($1, $2, $3, $4, $5, $6, $7, $8)";
        let mut rows = self.query_page(sql, filter, after, limit).await?;
        let total = rows.first().map_or(0, |row| row.get("total"));
        rows.retain(|row| row.get::<_, Option<Uuid>>(0).is_some());
        Ok(Listing { heads: column(&rows, to_head), total, logs: HashMap::new() })
    }

    async fn page(
        &self,
        filter: &Filter,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Vec<Head>> {
        let sql = "SELECT * FROM a2ad_page($1, $2, $3, $4, $5, $6, $7, $8)";
        Ok(column(&self.query_page(sql, filter, after, limit).await?, to_head))
    }

    async fn count_by_state(&self) -> StoreResult<Vec<(TaskState, i64)>> {
        let rows = self
            .calls
            .query("SELECT state, sum(n)::bigint FROM a2ad_counts GROUP BY state", &[])
            .await?;
        Ok(column(&rows, |row| (state_from(row.get(0)), row.get(1))))
    }

    /// A key that is found acknowledges its message. Locking it is a write, so the statement waits
    /// until a synchronous standby has the key.
    async fn dedupe_key(&self, key: &[u8]) -> StoreResult<Option<DedupeKey>> {
        let sql = "SELECT * FROM a2ad_receipts WHERE key = $1 FOR KEY SHARE";
        let rows = self.calls.query(sql, &[&key]).await?;
        Ok(rows.first().map(|row| DedupeKey {
            key: row.get(0),
            task: row.get(1),
            after: row.get(2),
            stamp: row.get(3),
        }))
    }

    async fn delete_dedupe_key(&self, key: &[u8], stamp: i64) -> StoreResult<()> {
        let sql = "DELETE FROM a2ad_receipts WHERE key = $1 AND stamp <= $2";
        self.calls.query(sql, &[&key, &stamp]).await.map(drop)
    }

    async fn webhooks(&self, task: Uuid) -> StoreResult<Vec<Webhook>> {
        let rows = self
            .calls
            .query("SELECT * FROM a2ad_hooks WHERE task = $1 ORDER BY id", &[&task])
            .await?;
        Ok(column(&rows, |row| {
            let owner = row.get::<_, Option<i64>>(4).map(Replica);
            Webhook { key: to_webhook_key(row), cursor: row.get(3), owner, body: row.get(5) }
        }))
    }

    /// This and deletion update the task's `xid`, so that the replica that delivers the old webhook
    /// notices the change in its next poll.
    async fn put_webhook(&self, webhook: Webhook) -> StoreResult<bool> {
        let sql = "WITH touched AS (UPDATE a2ad_tasks SET xid = pg_current_xact_id() WHERE id = $1 RETURNING id),
                   fits AS (SELECT id, a2ad_webhook_fits(id, $2, $7) AS fits FROM touched),
                   stored AS (
                       INSERT INTO a2ad_hooks AS h SELECT id, $2, $3, $4, $5, $6 FROM fits WHERE fits
                       ON CONFLICT (task, id) DO UPDATE
                       SET version = $3, body = $6,
                           owner = CASE WHEN h.owner IS NULL AND h.cursor >= $4 THEN $5 ELSE coalesce($5, 0) END)
                   SELECT FROM fits WHERE NOT fits";
        let Webhook { key, body, cursor, owner } = webhook;
        let owner = owner.map(|owner| owner.0);
        let values: [&dyn pool::Value; _] =
            [&key.task, &&*key.id, &key.version.0, &cursor, &owner, &&*body, &WEBHOOKS_PER_TASK];
        Ok(self.calls.query(sql, &values).await?.is_empty())
    }

    async fn delete_webhook(&self, task: Uuid, id: &str) -> StoreResult<()> {
        let sql = "WITH touched AS (UPDATE a2ad_tasks SET xid = pg_current_xact_id() WHERE id = $1 RETURNING id)
                   DELETE FROM a2ad_hooks WHERE task = (SELECT id FROM touched) AND id = $2";
        self.calls.query(sql, &[&task, &id]).await.map(drop)
    }

    async fn claim(&self, tenants: &[String]) -> StoreResult<OwnedWork> {
        self.claim_unowned(tenants).await
    }

    async fn owned(&self) -> StoreResult<OwnedWork> {
        let me = self.replica.0;
        let tasks =
            self.background.query("SELECT * FROM a2ad_tasks WHERE owner = $1", &[&me]).await?;
        let webhooks = self
            .background
            .query("SELECT task, id, version FROM a2ad_hooks WHERE owner = $1", &[&me])
            .await?;
        Ok(OwnedWork {
            tasks: column(&tasks, to_head),
            webhooks: column(&webhooks, to_webhook_key),
        })
    }

    async fn take_due(&self, query: &DueQuery) -> StoreResult<DueWork> {
        let sql =
            "SELECT (head).*, is_orphan FROM a2ad_take_due($1, $2, $3, $4, $5, $6, $7, $8, $9)";
        let busy = query.busy_names();
        let values: [&dyn pool::Value; _] = [
            &self.replica.0,
            &Version::random().0,
            &CLAIM_LIMIT,
            &query.now,
            &column(&query.ready, String::as_str),
            &column(&query.served, String::as_str),
            &query.retry_at,
            &states(TaskState::is_terminal),
            &column(&busy, String::as_str),
        ];
        let rows = self.background.query(sql, &values).await?;
        let (orphans, woken): (Vec<_>, _) = rows.into_iter().partition(|row| row.get("is_orphan"));
        Ok(DueWork { woken: column(&woken, to_head), orphans: column(&orphans, to_head) })
    }

    async fn children(&self, parent: Uuid) -> StoreResult<Vec<(String, Head)>> {
        let sql = "SELECT (head).*, key FROM a2ad_children_of($1) WHERE (head).id IS NOT NULL";
        Ok(column(&self.calls.query(sql, &[&parent]).await?, |row| (row.get("key"), to_head(row))))
    }

    async fn wait_summary(&self, task: Uuid) -> StoreResult<WaitSummary> {
        let sql =
            "SELECT was_woken_by_children, descendants::bigint FROM a2ad_waits WHERE task = $1";
        let rows = self.calls.query(sql, &[&task]).await?;
        Ok(rows.first().map_or_else(WaitSummary::default, |row| WaitSummary {
            was_woken_by_children: row.get(0),
            descendants: row.get(1),
        }))
    }

    async fn sweep(&self, what: Sweep, stamp: i64, limit: i64) -> StoreResult<i64> {
        self.remove(what, stamp, limit).await
    }
}
