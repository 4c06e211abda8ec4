//! PostgreSQL: the store that replicas share, and their only coordinator.

mod address;
mod commit;
mod list;
mod pool;
mod read;
mod replicas;
mod setup;

use std::collections::HashMap;

use parking_lot::Mutex;
use tonic::async_trait;
use uuid::Uuid;

pub(super) use address::Address;
use pool::{Pool, column};

use super::*;
use crate::task::Position;

pub(super) struct Postgres {
    /// For clients' calls.
    calls: Pool,
    /// For the writer, the poll, the lease and takeovers, which must not queue behind calls.
    upkeep: Pool,
    replica: Replica,
    /// What the last poll could see.
    snapshot: Mutex<Option<String>>,
}

impl Postgres {
    pub(super) async fn open(address: &Address) -> StoreResult<Self> {
        let (calls, upkeep) = (Pool::new(address, 8)?, Pool::new(address, 4)?);
        setup::prepare(&upkeep).await?;
        let store = Self { calls, upkeep, replica: Replica::random(), snapshot: Mutex::default() };
        store.changes(&[]).await?;
        Ok(store)
    }

    /// This replica's share of `a2ad_counts`.
    fn slot(&self) -> i32 {
        (self.replica.0 % 16) as i32
    }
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
fn to_hook_key(row: &tokio_postgres::Row) -> HookKey {
    HookKey { task: row.get(0), id: row.get(1), version: Version(row.get(2)) }
}

#[async_trait]
impl Store for Postgres {
    fn replica(&self) -> Replica {
        self.replica
    }

    fn shared(&self) -> Option<&dyn Shared> {
        Some(self)
    }

    async fn commit(&self, batch: &Batch) -> StoreResult<Vec<Uuid>> {
        self.commit_cursors(&batch.cursors).await?;
        self.commit_writes(&batch.writes).await
    }

    async fn head(&self, task: Uuid) -> StoreResult<Option<Head>> {
        Ok(self
            .calls
            .query("SELECT * FROM a2ad_tasks WHERE id = $1", &[&task])
            .await?
            .first()
            .map(to_head))
    }

    async fn read(&self, span: Span) -> StoreResult<Rows> {
        self.first_rows(span).await
    }

    async fn read_ahead(
        &self,
        heads: &[Head],
        with_bulk: bool,
    ) -> StoreResult<HashMap<Uuid, Rows>> {
        self.small_logs(heads, with_bulk).await
    }

    async fn note(&self, task: Uuid, note: Note) -> StoreResult<Option<Vec<u8>>> {
        let sql = "SELECT body FROM a2ad_notes WHERE task = $1 AND kind = $2";
        Ok(self.calls.query(sql, &[&task, &(note as i32)]).await?.first().map(|row| row.get(0)))
    }

    async fn list(
        &self,
        filter: &Filter,
        place: Place,
        limit: i64,
    ) -> StoreResult<(Vec<Head>, i64)> {
        self.page(filter, place, limit).await
    }

    async fn census(&self) -> StoreResult<Vec<(TaskState, i64)>> {
        let rows = self
            .calls
            .query("SELECT state, sum(n)::bigint FROM a2ad_counts GROUP BY state", &[])
            .await?;
        Ok(column(&rows, |row| (state_from(row.get(0)), row.get(1))))
    }

    async fn receipt(&self, key: &[u8]) -> StoreResult<Option<Receipt>> {
        let rows = self.calls.query("SELECT * FROM a2ad_receipts WHERE key = $1", &[&key]).await?;
        Ok(rows.first().map(|row| Receipt {
            key: row.get(0),
            task: row.get(1),
            after: row.get(2),
            stamp: row.get(3),
        }))
    }

    async fn forget_receipt(&self, key: &[u8], stamp: i64) -> StoreResult<()> {
        let sql = "DELETE FROM a2ad_receipts WHERE key = $1 AND stamp <= $2";
        self.calls.query(sql, &[&key, &stamp]).await.map(drop)
    }

    async fn hooks(&self, task: Uuid) -> StoreResult<Vec<Hook>> {
        let rows = self
            .calls
            .query("SELECT * FROM a2ad_hooks WHERE task = $1 ORDER BY id", &[&task])
            .await?;
        Ok(column(&rows, |row| {
            let owner = row.get::<_, Option<i64>>(4).map(Replica);
            Hook { key: to_hook_key(row), cursor: row.get(3), owner, body: row.get(5) }
        }))
    }

    /// Touching the task, here and on deletion, wakes the replica that delivers the old webhook.
    async fn put_hook(&self, hook: Hook) -> StoreResult<()> {
        let sql = "WITH touched AS (UPDATE a2ad_tasks SET xid = pg_current_xact_id() WHERE id = $1 RETURNING id)
                   INSERT INTO a2ad_hooks AS h SELECT id, $2, $3, $4, $5, $6 FROM touched
                   ON CONFLICT (task, id) DO UPDATE
                   SET version = $3, body = $6,
                       cursor = CASE WHEN h.owner IS NULL THEN $4 ELSE h.cursor END,
                       owner = CASE WHEN h.owner IS NULL THEN $5 ELSE coalesce($5, 0) END";
        let Hook { key, body, cursor, owner } = hook;
        let owner = owner.map(|owner| owner.0);
        self.calls
            .query(sql, &[&key.task, &&*key.id, &key.version.0, &cursor, &owner, &&*body])
            .await
            .map(drop)
    }

    async fn delete_hook(&self, task: Uuid, id: &str) -> StoreResult<()> {
        let sql = "WITH touched AS (UPDATE a2ad_tasks SET xid = pg_current_xact_id() WHERE id = $1 RETURNING id)
                   DELETE FROM a2ad_hooks WHERE task = (SELECT id FROM touched) AND id = $2";
        self.calls.query(sql, &[&task, &id]).await.map(drop)
    }

    async fn claim(&self, tenants: &[String]) -> StoreResult<Work> {
        self.claim_orphans(tenants).await
    }

    async fn owned(&self) -> StoreResult<Work> {
        let me = self.replica.0;
        let tasks = self.upkeep.query("SELECT * FROM a2ad_tasks WHERE owner = $1", &[&me]).await?;
        let hooks = self
            .upkeep
            .query("SELECT task, id, version FROM a2ad_hooks WHERE owner = $1", &[&me])
            .await?;
        Ok(Work { tasks: column(&tasks, to_head), hooks: column(&hooks, to_hook_key) })
    }

    async fn sweep(&self, what: Sweep, stamp: i64, limit: i64) -> StoreResult<i64> {
        self.remove(what, stamp, limit).await
    }
}
