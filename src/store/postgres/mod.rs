//! PostgreSQL: the store that replicas share, and their only coordinator.

mod acquire;
mod address;
mod call;
mod cancel;
mod commit;
mod connect;
mod conversations;
mod functions;
mod inspect;
mod limits;
mod list;
mod migrate;
mod old_formats;
#[cfg(feature = "admin")]
mod operator;
mod pool;
mod primary;
mod read;
mod replicas;
mod rows;
#[cfg(feature = "schedules")]
mod schedules;
mod status;
mod steps;

use std::collections::HashMap;
use std::ops::Range;

use parking_lot::Mutex;
use tonic::async_trait;
use uuid::Uuid;

pub(super) use address::Address;
pub(super) use inspect::inspect;
pub(super) use migrate::MIGRATIONS;
use pool::{Pool, column};
use rows::{HEAD, has_head, to_dedupe_key, to_head, to_wait_state, to_webhook_key};

use super::*;

pub(super) struct Postgres {
    /// The pool that serves clients' calls.
    calls: Pool,
    /// The pool for commits, the poll, lease renewal and acquiring work, which must not queue behind calls.
    background: Pool,
    replica: ReplicaId,
    reads: &'static read::Reads,
    row_types: Mutex<Option<call::RowTypes>>,
    /// The next poll reports what has changed since this.
    snapshot: Mutex<Option<replicas::Snapshot>>,
}

impl Postgres {
    pub(super) async fn open(address: &Address, migrations: &[&str]) -> StoreResult<Self> {
        let store = Self::unopened(address).await?;
        migrate::check_settings(&store.background).await?;
        migrate::migrate(&store.background, migrations).await?;
        store.row_types().await?;
        store.changes(&[]).await?;
        Ok(store)
    }

    /// A store that has not yet looked at its database.
    async fn unopened(address: &Address) -> StoreResult<Self> {
        let primary = primary::Primary::find(address).await?;
        Ok(Self {
            calls: Pool::new(&primary, 8)?,
            background: Pool::new(&primary, 5)?,
            replica: ReplicaId::random(),
            reads: &read::READS,
            row_types: Mutex::default(),
            snapshot: Mutex::default(),
        })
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

#[async_trait]
impl Store for Postgres {
    fn replica(&self) -> ReplicaId {
        self.replica
    }

    fn shared(&self) -> Option<&dyn SharedStore> {
        Some(self)
    }

    fn conversations(&self) -> &dyn ConversationStore {
        self
    }

    fn status(&self) -> &dyn StatusStore {
        self
    }

    #[cfg(feature = "schedules")]
    fn schedules(&self) -> &dyn ScheduleStore {
        self
    }

    async fn share_limit(&self, demand: &LimitDemand) -> StoreResult<LimitGrant> {
        self.grant_under_limit(demand).await
    }

    #[cfg(feature = "admin")]
    fn operator(&self) -> &dyn OperatorStore {
        self
    }

    async fn commit(&self, batch: &Batch) -> StoreResult<Vec<Uuid>> {
        self.commit_batch(batch).await
    }

    async fn probe_write(&self) -> StoreResult<()> {
        let sql = "INSERT INTO a2ad_write_probe VALUES (1, repeat('x', $1::integer))
                   ON CONFLICT (id) DO UPDATE SET filler = excluded.filler";
        self.background.query(sql, &[&PROBE_BYTES]).await.map(drop)
    }

    async fn head(&self, task: Uuid) -> StoreResult<Option<Head>> {
        self.calls.query(self.reads.head, &[&task]).await?.first().map(to_head).transpose()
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

    async fn count_steps(&self, task: Uuid) -> StoreResult<StepCounts> {
        self.step_counts(task).await
    }

    async fn steps(&self, range: StepRange) -> StoreResult<Vec<StepRow>> {
        self.list_steps(range).await
    }

    async fn step_body(&self, task: Uuid, number: u32) -> StoreResult<Option<Vec<u8>>> {
        let sql = "SELECT body FROM a2ad_steps WHERE task = $1 AND number = $2";
        Ok(self.calls.query(sql, &[&task, &i64::from(number)]).await?.first().map(|row| row.get(0)))
    }

    async fn memory(&self, scope: &Scope, context_id: &str) -> StoreResult<Option<StoredMemory>> {
        let sql = format!(
            "SELECT {} FROM a2ad_memories m WHERE (context, agent, caller) = ($1, $2, $3)",
            rows::MEMORY
        );
        let rows = self.calls.query(&sql, &[&context_id, &&*scope.agent, &&*scope.caller]).await?;
        Ok(rows.first().map(rows::to_memory))
    }

    async fn touch_memory(
        &self,
        scope: &Scope,
        context_id: &str,
        used: Range<i64>,
    ) -> StoreResult<()> {
        let sql = "UPDATE a2ad_memories SET stamp = $5
                   WHERE (context, agent, caller) = ($1, $2, $3) AND stamp < $4";
        let values: [&dyn pool::Value; _] =
            [&context_id, &&*scope.agent, &&*scope.caller, &used.start, &used.end];
        self.calls.query(sql, &values).await.map(drop)
    }

    async fn list(&self, filter: &Filter, after: ListPosition, limit: i64) -> StoreResult<Listing> {
        self.listing(filter, after, limit).await
    }

    async fn page(
        &self,
        filter: &Filter,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Vec<Head>> {
        self.page_of_heads(filter, after, limit).await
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
        let sql = "SELECT * FROM a2ad_dedupe_keys WHERE key = $1 FOR KEY SHARE";
        self.calls.query(sql, &[&key]).await?.first().map(to_dedupe_key).transpose()
    }

    async fn delete_dedupe_key(&self, key: &[u8], stamp: i64) -> StoreResult<()> {
        let sql = "DELETE FROM a2ad_dedupe_keys WHERE key = $1 AND stamp <= $2";
        self.calls.query(sql, &[&key, &stamp]).await.map(drop)
    }

    async fn webhooks(&self, task: Uuid) -> StoreResult<Vec<Webhook>> {
        let rows = self
            .calls
            .query("SELECT * FROM a2ad_webhooks WHERE task = $1 ORDER BY id", &[&task])
            .await?;
        Ok(column(&rows, |row| {
            let owner = row.get::<_, Option<i64>>(4).map(ReplicaId);
            Webhook { key: to_webhook_key(row), cursor: row.get(3), owner, body: row.get(5) }
        }))
    }

    async fn put_webhook(&self, webhook: Webhook) -> StoreResult<bool> {
        let sql = "SELECT a2ad_put_webhook(webhook => ROW($1, $2, $3, $4, $5, $6)::a2ad_webhooks, most => $7)";
        let Webhook { key, body, cursor, owner } = webhook;
        let owner = owner.map(|owner| owner.0);
        let values: [&dyn pool::Value; _] =
            [&key.task, &&*key.id, &key.version.0, &cursor, &owner, &&*body, &WEBHOOKS_PER_TASK];
        Ok(self.calls.query(sql, &values).await?.iter().all(|row| row.get(0)))
    }

    async fn delete_webhook(&self, task: Uuid, id: &str) -> StoreResult<()> {
        let sql = "SELECT a2ad_delete_webhook(of_task => $1, webhook => $2)";
        self.calls.query(sql, &[&task, &id]).await.map(drop)
    }

    async fn acquire(&self, demand: &Demand) -> StoreResult<Work> {
        self.acquire_work(demand).await
    }

    async fn children(&self, parent: Uuid) -> StoreResult<Vec<StoredChild>> {
        let sql = format!(
            "SELECT {HEAD}, (link).key, (link).child, (link).agent AS child_agent, (link).fingerprint, (link).is_detached
             FROM a2ad_children(of_parent => $1)"
        );
        let to_child = |row: &tokio_postgres::Row| {
            Ok(StoredChild {
                key: row.get("key"),
                id: row.get("child"),
                agent: row.get::<_, &str>("child_agent").into(),
                fingerprint: row.get("fingerprint"),
                detached: row.get("is_detached"),
                head: if has_head(row) { Some(to_head(row)?) } else { None },
            })
        };
        self.calls.query(&sql, &[&parent]).await?.iter().map(to_child).collect()
    }

    async fn wait_state(&self, task: Uuid) -> StoreResult<WaitState> {
        let rows = self.calls.query("SELECT * FROM a2ad_waits WHERE task = $1", &[&task]).await?;
        rows.first().map_or(Ok(WaitState::default()), to_wait_state)
    }

    async fn sweep(&self, what: Sweep, stamp: i64, limit: i64) -> StoreResult<i64> {
        self.remove(what, stamp, limit).await
    }
}
