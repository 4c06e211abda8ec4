//! The log and its index. A back end stores opaque rows; the rules live above it.

#[cfg(feature = "postgres")]
mod postgres;
mod records;
mod sqlite;
mod storage;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::Duration;

use tonic::async_trait;
use uuid::Uuid;

pub(crate) use records::*;
pub use storage::Storage;

use crate::error::{BoxError, Error, chain};
use crate::proto::TaskState;

/// The version of the schema. A store with a higher one is refused untouched.
const FORMAT: i32 = 1;

/// How much one [`Store::read`] returns, short of a single larger row.
const READ_BYTES: usize = 1 << 20;

/// How many tasks, and how many webhooks, one [`Store::claim`] takes.
const CLAIM_LIMIT: i64 = 500;

#[derive(Debug)]
pub(crate) struct StoreError(BoxError);

pub(crate) type StoreResult<T> = Result<T, StoreError>;

impl<E: Into<BoxError>> From<E> for StoreError {
    fn from(cause: E) -> Self {
        Self(cause.into())
    }
}

impl std::fmt::Display for StoreError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&chain(&*self.0))
    }
}

impl From<StoreError> for Error {
    fn from(cause: StoreError) -> Self {
        tracing::warn!(%cause, "a call to the store failed");
        Self::store_down()
    }
}

/// Every method is atomic, and one that fails may still have taken effect.
#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// Who this process is, as the owner of tasks and webhooks.
    fn replica(&self) -> Replica;

    /// A UUIDv7. A store takes no task under an id from elsewhere.
    fn new_task_id(&self) -> Uuid {
        Uuid::now_v7()
    }

    /// What a store needs only when several replicas share it.
    fn shared(&self) -> Option<&dyn Shared> {
        None
    }

    /// Makes a batch durable, and returns the tasks whose writes lost to another: their base is
    /// stale, or their receipt is taken. Committing the same batch again changes nothing.
    async fn commit(&self, batch: &Batch) -> StoreResult<Vec<Uuid>>;

    /// Whether [`commit`](Self::commit) holds up its caller's thread until it is done.
    fn commit_blocks(&self) -> bool {
        false
    }

    async fn head(&self, task: Uuid) -> StoreResult<Option<Head>>;

    /// The head, and with it a short log where that is cheaper than a read of its own.
    async fn head_and_short_log(&self, task: Uuid) -> StoreResult<Option<(Head, Option<Rows>)>> {
        Ok(self.head(task).await?.map(|head| (head, None)))
    }

    /// The first rows of `span`, in order.
    async fn read(&self, span: Span) -> StoreResult<Rows>;

    /// The whole logs of those `heads` that are small, which is cheaper than a read each.
    async fn read_ahead(&self, heads: &[Head], with_bulk: bool)
    -> StoreResult<HashMap<Uuid, Rows>>;

    async fn note(&self, task: Uuid, note: Note) -> StoreResult<Option<Vec<u8>>>;

    /// The tasks that match and come after `place`, newest first, and how many match in all.
    async fn list(
        &self,
        filter: &Filter,
        place: Place,
        limit: i64,
    ) -> StoreResult<(Vec<Head>, i64)>;

    /// How many tasks there are in each state.
    async fn census(&self) -> StoreResult<Vec<(TaskState, i64)>>;

    async fn receipt(&self, key: &[u8]) -> StoreResult<Option<Receipt>>;

    /// Removes the receipt if it is no newer than `stamp`.
    async fn forget_receipt(&self, key: &[u8], stamp: i64) -> StoreResult<()>;

    /// A task's webhooks, in order of id.
    async fn hooks(&self, task: Uuid) -> StoreResult<Vec<Hook>>;

    /// Adds or replaces a webhook. A replacement inherits the deliveries that are still due.
    async fn put_hook(&self, hook: Hook) -> StoreResult<()>;

    async fn delete_hook(&self, task: Uuid, id: &str) -> StoreResult<()>;

    /// Takes over some of the tasks and webhooks of `tenants` whose owner is gone.
    async fn claim(&self, tenants: &[String]) -> StoreResult<Work>;

    /// All that the store believes this replica to be working on.
    async fn owned(&self) -> StoreResult<Work>;

    /// Removes up to `limit` things older than `stamp`, and returns how many.
    async fn sweep(&self, what: Sweep, stamp: i64, limit: i64) -> StoreResult<i64>;
}

#[async_trait]
pub(crate) trait Shared: Send + Sync {
    /// Keeps this replica's work its own for `lease`, by the database's clock.
    async fn renew(&self, lease: Duration) -> StoreResult<()>;

    /// Gives up the lease, so that others take over at once.
    async fn leave(&self) -> StoreResult<()>;

    /// The tasks that anyone changed since the last call that succeeded, and those in `also`.
    async fn changes(&self, also: &[Uuid]) -> StoreResult<Vec<Changed>>;

    /// Takes a running task from its owner, whose later writes then lose.
    async fn seize(&self, task: Uuid) -> StoreResult<Option<Head>>;
}

fn refuse_newer(format: i32) -> StoreResult<()> {
    if format <= FORMAT {
        return Ok(());
    }
    Err(format!("it has format {format}, and this a2ad reads up to {FORMAT}; upgrade a2ad").into())
}

fn state_from(number: i32) -> TaskState {
    TaskState::try_from(number).unwrap_or_default()
}
