//! Stores the tasks' logs and their index. A back end keeps opaque rows, and knows no task rules.

mod checksum;
mod conversations;
mod error;
mod format;
mod health;
mod inspect;
mod limits;
mod links;
mod memory;
mod operator;
#[cfg(feature = "postgres")]
mod postgres;
mod records;
#[cfg(feature = "schedules")]
mod schedules;
mod sqlite;
mod steps;
mod storage;
#[cfg(test)]
mod tests;
mod turns;
#[cfg(feature = "admin")]
mod usage;

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use tonic::async_trait;
use uuid::Uuid;

pub(crate) use checksum::Subject;
pub(crate) use conversations::*;
pub(crate) use error::{StoreError, StoreResult};
pub(crate) use health::StoreHealth;
pub(crate) use inspect::*;
pub(crate) use limits::*;
pub(crate) use links::*;
pub(crate) use memory::*;
pub(crate) use operator::*;
pub(crate) use records::*;
#[cfg(feature = "schedules")]
pub(crate) use schedules::*;
pub(crate) use steps::*;
pub use storage::Storage;
pub(crate) use turns::*;
#[cfg(feature = "admin")]
pub(crate) use usage::*;

use crate::proto::TaskState;
use crate::task::WaitState;

/// The most webhooks that one task may have.
pub(crate) const WEBHOOKS_PER_TASK: i64 = 16;

/// How much [`Store::probe_write`] stores. A nearly full disk often still takes a page or two.
const PROBE_BYTES: i64 = 256 << 10;

/// The most bytes that one [`Store::read`] returns, unless a single row is larger.
pub(crate) const READ_BYTES: usize = 1 << 20;

/// A log of up to this many bytes is small, and may be read ahead.
pub(crate) const READ_AHEAD_BYTES: i64 = 32 << 10;

/// A log of up to this many bytes may come with its head in a list.
pub(crate) const LISTED_LOG_BYTES: i64 = 2 << 10;

/// Every method is atomic, and one that fails may still have taken effect.
#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// Identifies this process as the owner of tasks and webhooks.
    fn replica(&self) -> ReplicaId;

    /// Makes a UUIDv7 for a new task. Every task in a store must have an id from this method.
    fn new_task_id(&self) -> Uuid {
        Uuid::now_v7()
    }

    /// Returns the operations that coordinate replicas, if several can share this store.
    fn shared(&self) -> Option<&dyn SharedStore> {
        None
    }

    fn conversations(&self) -> &dyn ConversationStore;

    fn status(&self) -> &dyn StatusStore;

    #[cfg(feature = "schedules")]
    fn schedules(&self) -> &dyn ScheduleStore;

    #[cfg(feature = "admin")]
    fn operator(&self) -> &dyn OperatorStore;

    /// Makes a batch durable, and returns the tasks whose writes lost a race: their base is stale,
    /// their dedupe key, tick or conversation is taken, or their webhook no longer fits. Committing the
    /// same batch again changes nothing.
    async fn commit(&self, batch: &Batch) -> StoreResult<Vec<Uuid>>;

    /// Stores some meaningless bytes, to find out whether a store that refused writes takes them again.
    async fn probe_write(&self) -> StoreResult<()>;

    /// Whether [`commit`](Self::commit) holds up its caller's thread until it is done.
    fn commit_blocks(&self) -> bool {
        false
    }

    async fn head(&self, task: Uuid) -> StoreResult<Option<Head>>;

    /// Reads the head, and also the log if it is short and that is cheaper than a separate read.
    async fn head_and_short_log(&self, task: Uuid) -> StoreResult<Option<(Head, Option<Rows>)>> {
        Ok(self.head(task).await?.map(|head| (head, None)))
    }

    /// Reads the first rows of `range`, in order.
    async fn read(&self, range: LogRange) -> StoreResult<Rows>;

    /// Reads the small logs among `heads` together, which is cheaper than a read for each. A log
    /// that is missing from the result has to be read on its own.
    async fn read_ahead(
        &self,
        heads: &[Head],
        with_artifacts: bool,
    ) -> StoreResult<HashMap<Uuid, Rows>>;

    async fn note(&self, task: Uuid, note: Note) -> StoreResult<Option<Vec<u8>>>;

    /// Adds or replaces a note without changing the head. It does nothing if there is no such task.
    async fn put_note(&self, task: Uuid, note: Note, body: Vec<u8>) -> StoreResult<()>;

    async fn count_steps(&self, task: Uuid) -> StoreResult<StepCounts>;

    /// Lists steps in the order of their numbers, without their bodies.
    async fn steps(&self, range: StepRange) -> StoreResult<Vec<StepRow>>;

    async fn step_body(&self, task: Uuid, number: u32) -> StoreResult<Option<Vec<u8>>>;

    /// What an agent has remembered of one caller's conversation.
    async fn memory(&self, scope: &Scope, context_id: &str) -> StoreResult<Option<StoredMemory>>;

    /// Records that a memory is in use: a stamp from before `used` is moved to its end.
    async fn touch_memory(
        &self,
        scope: &Scope,
        context_id: &str,
        used: Range<i64>,
    ) -> StoreResult<()>;

    /// Lists the matching tasks that follow `after`, newest first, and counts all the matches.
    async fn list(&self, filter: &Filter, after: ListPosition, limit: i64) -> StoreResult<Listing>;

    /// Lists the scope's own tasks as [`list`](Self::list) does, at a cost that does not grow with the matches.
    async fn page(
        &self,
        filter: &Filter,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Vec<Head>>;

    /// How many tasks there are in each state.
    async fn count_by_state(&self) -> StoreResult<Vec<(TaskState, i64)>>;

    async fn dedupe_key(&self, key: &[u8]) -> StoreResult<Option<DedupeKey>>;

    /// Removes the dedupe key if it is no newer than `stamp`.
    async fn delete_dedupe_key(&self, key: &[u8], stamp: i64) -> StoreResult<()>;

    /// A task's webhooks, in order of id.
    async fn webhooks(&self, task: Uuid) -> StoreResult<Vec<Webhook>>;

    /// Adds or replaces a webhook. A replacement inherits the deliveries that are still due, also
    /// from a webhook that was given up.
    /// Returns false, and stores nothing, if the task has [`WEBHOOKS_PER_TASK`] others.
    async fn put_webhook(&self, webhook: Webhook) -> StoreResult<bool>;

    async fn delete_webhook(&self, task: Uuid, id: &str) -> StoreResult<()>;

    /// The one way in which stored work comes to a replica. It first queues some parked turns of any
    /// agent, whose time has come or whose children's news have reached their mark. Then it takes
    /// what `demand` asks for. Its cost does not grow with the turns that it leaves.
    async fn acquire(&self, demand: &Demand) -> StoreResult<Work>;

    /// Records what this replica holds and wants of a shared limit, and gives it what is its due.
    async fn share_limit(&self, demand: &LimitDemand) -> StoreResult<LimitGrant>;

    /// Every child that the task has made, in any order.
    async fn children(&self, parent: Uuid) -> StoreResult<Vec<StoredChild>>;

    /// The last wait of an unfinished task, and the counts of its children.
    async fn wait_state(&self, task: Uuid) -> StoreResult<WaitState>;

    /// Removes up to `limit` records older than `stamp`, and returns how many it removed.
    async fn sweep(&self, what: Sweep, stamp: i64, limit: i64) -> StoreResult<i64>;
}

#[async_trait]
pub(crate) trait SharedStore: Send + Sync {
    /// Extends this replica's ownership of its work for `lease`, by the database's clock.
    async fn renew(&self, lease: Duration) -> StoreResult<()>;

    /// Waits until another of the database's hosts takes writes, and uses that one from then on.
    async fn fail_over(&self);

    /// Gives up the lease, so that others take over at once.
    async fn leave(&self) -> StoreResult<()>;

    /// The tasks that anyone changed since the last call that succeeded, and those in `also`.
    async fn changes(&self, also: &[Uuid]) -> StoreResult<Vec<Changed>>;

    /// Returns those of `tasks` that are not stored.
    async fn missing_among(&self, tasks: &[Uuid]) -> StoreResult<Vec<Uuid>>;

    /// Reads the first rows of each range, artifacts included, without waiting behind clients' calls.
    /// To limit its size, the answer may stop at any range after the first.
    async fn read_many(&self, ranges: &[LogRange]) -> StoreResult<Vec<Vec<Vec<u8>>>>;

    /// Waits until the task's head, as it has been read, would survive a failover.
    async fn confirm(&self, task: Uuid) -> StoreResult<()>;

    /// Returns those of `tasks` that are canceled, or whose turn is being canceled.
    async fn canceled_among(&self, tasks: &[Uuid]) -> StoreResult<Vec<Uuid>>;

    /// Takes a turn that has an owner, and gives its task a new version, so that the old owner's later
    /// writes lose. For a cancel, the turn's phase becomes [`Canceling`](crate::task::Phase::Canceling).
    async fn seize(&self, task: Uuid, is_cancel: bool) -> StoreResult<Option<Head>>;
}

fn state_from(number: i32) -> TaskState {
    TaskState::try_from(number).unwrap_or_default()
}
