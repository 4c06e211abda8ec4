//! SQLite: one writing connection, and readers that never wait for it.

mod acquire;
mod approvers;
mod checkpoint;
mod conversations;
mod database;
mod file;
mod identity;
mod inspect;
mod keys;
mod last_page;
mod limits;
mod links;
mod lock;
mod memory;
mod migrate;
mod old_formats;
#[cfg(feature = "admin")]
mod operator;
mod packing;
mod read;
mod room;
#[cfg(feature = "schedules")]
mod schedules;
#[cfg(feature = "admin")]
mod search;
mod sql;
mod stat;
mod status;
mod steps;
mod turns;
#[cfg(feature = "admin")]
mod usage;
mod waits;
mod write;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rusqlite::Connection;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tonic::async_trait;
use uuid::Uuid;

use database::Database;
pub(super) use file::{backup, restore};
pub(super) use identity::FileLost;
pub(super) use inspect::inspect;
pub(super) use keys::Keys;

use super::*;

/// How many long reads may run at once, each on its own thread and connection.
const LONG_READS: usize = 4;

pub(super) struct Sqlite {
    database: Arc<Database>,
    long_reads: Arc<Semaphore>,
    replica: ReplicaId,
    keys: Keys,
}

impl Sqlite {
    pub(super) fn open(path: &Path) -> StoreResult<Self> {
        Self::new(Database::open(path)?)
    }

    pub(super) fn in_memory() -> StoreResult<Self> {
        let mut connection = Connection::open_in_memory()?;
        migrate::migrate(&mut connection, &migrate::MIGRATIONS)?;
        Self::new(Database::of(connection))
    }

    fn new(database: Database) -> StoreResult<Self> {
        let keys = Keys::after(database.read(read::last_key)?);
        let long_reads = Arc::new(Semaphore::new(LONG_READS));
        Ok(Self { database: Arc::new(database), long_reads, replica: ReplicaId::random(), keys })
    }

    /// Runs a short read on the caller's thread, which is quicker than handing it to another
    /// thread.
    fn read_inline<T>(
        &self,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> StoreResult<T> {
        self.database.read(query)
    }

    async fn read_in_pool<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> StoreResult<T> {
        let permit = self.long_reads.clone().acquire_owned().await?;
        let database = self.database.clone();
        spawn_blocking(move || (database.read(query), permit).0).await?
    }

    async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> StoreResult<T> {
        let database = self.database.clone();
        spawn_blocking(move || database.write(change)).await?
    }
}

/// Whether an error means that the file, or a value in it, is damaged.
pub(super) fn is_permanent(error: &rusqlite::Error) -> bool {
    use rusqlite::Error::{
        FromSqlConversionFailure, IntegralValueOutOfRange, InvalidColumnType, Utf8Error,
    };
    use rusqlite::ErrorCode::{ConstraintViolation, DatabaseCorrupt, NotADatabase};
    matches!(
        error,
        FromSqlConversionFailure(..)
            | IntegralValueOutOfRange(..)
            | InvalidColumnType(..)
            | Utf8Error(..)
    ) || matches!(
        error.sqlite_error_code(),
        Some(ConstraintViolation | DatabaseCorrupt | NotADatabase)
    )
}

#[async_trait]
impl Store for Sqlite {
    fn replica(&self) -> ReplicaId {
        self.replica
    }

    fn new_task_id(&self) -> Uuid {
        self.keys.next_id()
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
        let (lost, bytes) = self.database.write(|db| write::commit(db, batch))?;
        if self.database.is_checkpoint_due_after(bytes) {
            let database = self.database.clone();
            spawn_blocking(move || database.checkpoint());
        }
        Ok(lost)
    }

    async fn probe_write(&self) -> StoreResult<()> {
        let sql = "INSERT OR REPLACE INTO write_probe (id, filler) VALUES (1, randomblob(?1))";
        self.write(|db| db.execute(sql, [PROBE_BYTES])).await?;
        // The pages are freed, so that the next probe needs room again.
        self.write(|db| db.execute("DELETE FROM write_probe", []).map(drop)).await
    }

    fn commit_blocks(&self) -> bool {
        true
    }

    async fn head(&self, task: Uuid) -> StoreResult<Option<Head>> {
        self.read_inline(|db| read::head(db, task))
    }

    async fn head_and_short_log(&self, task: Uuid) -> StoreResult<Option<(Head, Option<Rows>)>> {
        self.read_inline(|db| read::head_and_short_log(db, task))
    }

    async fn read(&self, range: LogRange) -> StoreResult<Rows> {
        let query = move |db: &Connection| read::rows(db, range);
        if range.short { self.read_inline(query) } else { self.read_in_pool(query).await }
    }

    async fn read_ahead(
        &self,
        heads: &[Head],
        with_artifacts: bool,
    ) -> StoreResult<HashMap<Uuid, Rows>> {
        let ranges = heads.iter().map(|head| LogRange::whole(head, with_artifacts));
        let ranges: Vec<_> = ranges.filter(|range| range.short).collect();
        if ranges.is_empty() {
            return Ok(HashMap::new());
        }
        self.read_in_pool(move |db| {
            // An inspector's connection is in a transaction already.
            let _snapshot = db.is_autocommit().then(|| db.unchecked_transaction()).transpose()?;
            // A damaged log is left out, so that it fails only its own read.
            let read = |range: LogRange| Some((range.task, read::rows(db, range).ok()?));
            Ok(ranges.into_iter().filter_map(read).collect())
        })
        .await
    }

    async fn note(&self, task: Uuid, note: Note) -> StoreResult<Option<Vec<u8>>> {
        self.read_in_pool(move |db| read::note(db, task, note)).await
    }

    async fn put_note(&self, task: Uuid, note: Note, body: Vec<u8>) -> StoreResult<()> {
        self.write(move |db| write::put_note(db, task, note, &body)).await
    }

    async fn count_steps(&self, task: Uuid) -> StoreResult<StepCounts> {
        self.read_in_pool(move |db| steps::count(db, task)).await
    }

    async fn steps(&self, range: StepRange) -> StoreResult<Vec<StepRow>> {
        self.read_in_pool(move |db| steps::list(db, range)).await
    }

    async fn step_body(&self, task: Uuid, number: u32) -> StoreResult<Option<Vec<u8>>> {
        self.read_in_pool(move |db| steps::body(db, task, number)).await
    }

    async fn memory(&self, scope: &Scope, context_id: &str) -> StoreResult<Option<StoredMemory>> {
        let scope = scope.clone();
        let context_id = context_id.to_owned();
        self.read_in_pool(move |db| {
            memory::read(&*db.unchecked_transaction()?, &scope, &context_id)
        })
        .await
    }

    async fn touch_memory(
        &self,
        scope: &Scope,
        context_id: &str,
        used: Range<i64>,
    ) -> StoreResult<()> {
        let sql = "UPDATE memories SET stamp = ?4 WHERE context = ?1 AND scope = ?2 AND stamp < ?3";
        let values = (context_id.to_owned(), scope.clone(), used.start, used.end);
        self.write(move |db| sql::run(db, sql, values).map(drop)).await
    }

    async fn list(&self, filter: &Filter, after: ListPosition, limit: i64) -> StoreResult<Listing> {
        let filter = filter.clone();
        self.read_in_pool(move |db| {
            let snapshot = db.unchecked_transaction()?;
            let mut logs = HashMap::with_capacity(limit as usize);
            let heads = read::list(&snapshot, &filter, after, limit, |head, row| {
                logs.extend(read::log_in_row(head, row).map(|rows| (head.id, rows)));
            })?;
            let mut listing = Listing { heads, total: read::count(&snapshot, &filter)?, logs };
            approvers::add_to(&snapshot, &mut listing, &filter, after, limit)?;
            Ok(listing)
        })
        .await
    }

    async fn page(
        &self,
        filter: &Filter,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Vec<Head>> {
        let filter = filter.clone();
        self.read_in_pool(move |db| read::list(db, &filter, after, limit, |_, _| ())).await
    }

    async fn count_by_state(&self) -> StoreResult<Vec<(TaskState, i64)>> {
        self.read_in_pool(read::count_by_state).await
    }

    async fn dedupe_key(&self, key: &[u8]) -> StoreResult<Option<DedupeKey>> {
        self.read_inline(|db| read::dedupe_key(db, key))
    }

    async fn delete_dedupe_key(&self, key: &[u8], stamp: i64) -> StoreResult<()> {
        let key = key.to_vec();
        self.write(move |db| write::delete_dedupe_key(db, &key, stamp)).await
    }

    async fn webhooks(&self, task: Uuid) -> StoreResult<Vec<Webhook>> {
        self.read_inline(|db| read::webhooks(db, task))
    }

    async fn put_webhook(&self, webhook: Webhook) -> StoreResult<bool> {
        self.write(move |db| {
            let fits = read::webhook_fits(db, &webhook.key)?;
            fits.then(|| write::put_webhook(db, &webhook)).transpose().map(|_| fits)
        })
        .await
    }

    async fn delete_webhook(&self, task: Uuid, id: &str) -> StoreResult<()> {
        let id = id.to_owned();
        self.write(move |db| write::delete_webhook(db, task, &id)).await
    }

    async fn acquire(&self, demand: &Demand) -> StoreResult<Work> {
        // A takeover always uses the writing connection. That is how an idle server notices a lost file.
        if !demand.takes_over
            && !demand.lists_own
            && let Some(work) = self.read_inline(|db| acquire::if_idle(db, demand))?
        {
            return Ok(work);
        }
        let me = self.replica;
        let demand = demand.clone();
        self.write(move |db| acquire::acquire(db, me, &demand)).await
    }

    async fn children(&self, parent: Uuid) -> StoreResult<Vec<StoredChild>> {
        self.read_in_pool(move |db| links::children(db, parent)).await
    }

    async fn wait_state(&self, task: Uuid) -> StoreResult<WaitState> {
        self.read_inline(|db| waits::state(db, task))
    }

    async fn sweep(&self, what: Sweep, stamp: i64, limit: i64) -> StoreResult<i64> {
        self.write(move |db| write::sweep(db, what, stamp, limit)).await
    }
}
