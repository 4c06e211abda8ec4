//! What a store does for operators, across all callers and agents.

use tonic::async_trait;
use uuid::Uuid;

#[cfg(feature = "admin")]
use super::{Head, ListPosition, ReplicaId, UsageQuery, UsageSum, Webhook};
use super::{StoreResult, WebhookKey};
#[cfg(feature = "admin")]
use crate::proto::TaskState;
#[cfg(feature = "admin")]
use crate::task::Ancestry;

/// The operations that every replica needs, whether or not it has an admin port.
#[async_trait]
pub(crate) trait StatusStore: Send + Sync {
    /// Stores what this replica says about itself, if other replicas could read it, and returns the
    /// agents that are paused.
    async fn report(&self, status: Vec<u8>) -> StoreResult<Vec<String>>;

    /// Records a failed delivery, unless the stored webhook has another version than the key's. It is
    /// forgotten once the webhook's cursor reaches `failure.seq`, or the webhook is replaced. A
    /// later failure of the same event keeps the earlier `since`. Returns the `since` that is stored.
    async fn record_webhook_failure(
        &self,
        key: &WebhookKey,
        failure: WebhookFailure,
    ) -> StoreResult<Option<i64>>;

    /// The card that an agent's workers last declared on any replica, as it was given to `put_card`.
    async fn card(&self, agent: &str) -> StoreResult<Option<Vec<u8>>>;

    async fn put_card(&self, agent: &str, body: Vec<u8>) -> StoreResult<()>;

    /// Up to `limit` of an agent's submitted tasks that are queued and are no children, with their callers.
    async fn queued_messages(&self, agent: &str, limit: i64) -> StoreResult<Vec<(Uuid, String)>>;

    /// The cost follows the number of turns that wait, and of webhooks that are delivering.
    async fn backlog(&self) -> StoreResult<Backlog>;
}

/// The operations behind the admin port.
#[cfg(feature = "admin")]
#[async_trait]
pub(crate) trait OperatorStore: Send + Sync {
    /// Lists the matching tasks that follow `after`, newest first. The cost follows the number of
    /// callers, and does not grow with the number of tasks.
    async fn search(
        &self,
        search: &Search,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Vec<Head>>;

    /// Reads those of `tasks` that exist, in any order.
    async fn heads(&self, tasks: &[Uuid]) -> StoreResult<Vec<Head>>;

    /// How many tasks each agent has in each state, leaving out the counts that are zero.
    async fn count_by_agent(&self) -> StoreResult<Vec<(String, TaskState, i64)>>;

    /// Removes those of `tasks` that have ended or are direct replies, and that no unfinished parent
    /// needs, with all their rows apart from dedupe keys. No parent needs a detached child. Returns the
    /// tasks that it removed.
    async fn delete_tasks(&self, tasks: &[Uuid]) -> StoreResult<Vec<Uuid>>;

    /// Whether the task is a child that is not detached, and whose parent has not ended.
    async fn is_needed_by_parent(&self, task: Uuid) -> StoreResult<bool>;

    /// The links that follow the child `after` in order of id, each with the child's ancestry. The
    /// child may have been removed. A link from format 2 has an empty ancestry.
    async fn ancestries(&self, after: Uuid, limit: i64) -> StoreResult<Vec<(Uuid, Ancestry)>>;

    /// How many webhooks and how many dedupe keys belong to `tasks`, which may be very many.
    async fn count_attached(&self, tasks: &[Uuid]) -> StoreResult<(i64, i64)>;

    /// The names of a back end's users that have a task or a direct reply.
    async fn users_with_tasks(&self, back_end: &str) -> StoreResult<Vec<String>>;

    /// Counts the memories of a caller and its users, or of a context, and removes them unless this is a dry run.
    async fn purge_memories(&self, subject: &PurgeSubject, is_dry_run: bool) -> StoreResult<i64>;

    /// Sums usage, in order of time, caller, agent and model. It reads every row of the period, and locks none.
    async fn usage(&self, query: &UsageQuery) -> StoreResult<Vec<UsageSum>>;

    /// Sums a task's usage for each model, in order of name. Its descendants are those that links lead to.
    async fn usage_of_task(&self, task: Uuid, with_descendants: bool)
    -> StoreResult<Vec<UsageSum>>;

    /// Removes the usage that is left of the removed tasks of a caller and its users.
    async fn purge_usage(&self, caller: &str) -> StoreResult<()>;

    /// Removes what deleted tasks leave behind: their dedupe keys, the counts that are zero, which
    /// name callers, and on SQLite every trace in the files.
    async fn finish_purge(&self) -> StoreResult<()>;

    /// Lists the webhooks that follow `after`, in order of task and id.
    async fn search_webhooks(
        &self,
        which: Webhooks,
        after: (Uuid, &str),
        limit: i64,
    ) -> StoreResult<Vec<WebhookStatus>>;

    /// Gives a task's failing and given-up webhooks, or the one with `id`, a new version and the
    /// owner [`ReplicaId::NOBODY`], so that a replica claims them. Returns their ids.
    async fn retry_webhooks(&self, task: Uuid, id: Option<&str>) -> StoreResult<Vec<String>>;

    async fn set_paused(&self, agent: &str, is_paused: bool) -> StoreResult<()>;

    /// The other replicas that hold a lease, each with its last [report](StatusStore::report), if any.
    async fn other_replicas(&self) -> StoreResult<Vec<(ReplicaId, Option<Vec<u8>>)>>;
}

/// The states in which an operator may delete a task that has no turn.
#[cfg(feature = "admin")]
pub(super) fn deletable_states() -> Vec<i32> {
    super::states(|state| state.is_terminal() || state == TaskState::Unspecified)
}

/// Logs an ancestry that cannot be read, since one damaged link must not keep every purge from running.
#[cfg(feature = "admin")]
pub(super) fn ancestry_or_empty(
    child: Uuid,
    read: Result<Ancestry, impl std::fmt::Display>,
) -> Ancestry {
    read.unwrap_or_else(|cause| {
        tracing::error!(%cause, %child, "a child's list of ancestors is damaged");
        Ancestry::default()
    })
}

/// The failed deliveries of one event.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WebhookFailure {
    pub(crate) seq: i64,
    pub(crate) attempts: i32,
    /// The time of the first one, in microseconds.
    pub(crate) since: i64,
    pub(crate) error: String,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Backlog {
    /// The agents that have a turn waiting, in order of name.
    pub(crate) agents: Vec<AgentBacklog>,
    /// The events that webhooks have still to deliver. Those that were given up do not count.
    pub(crate) webhook_events: i64,
    /// The earliest [`WebhookFailure::since`] among those same webhooks.
    pub(crate) webhook_failing_since: Option<i64>,
}

/// One agent's turns that have no owner.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct AgentBacklog {
    pub(crate) agent: String,
    pub(crate) queued: i64,
    /// The earliest due time among the queued turns.
    pub(crate) queued_since: Option<i64>,
    pub(crate) parked: i64,
    /// How many of the queued and parked turns have lost an attempt, and wait to run again.
    pub(crate) reruns: i64,
}

/// A task matches if it meets every condition that is set.
#[cfg(feature = "admin")]
#[derive(Clone, Debug, Default)]
pub(crate) struct Search {
    /// These are all the states that match. The unspecified one matches direct replies.
    pub(crate) states: Vec<TaskState>,
    pub(crate) agent: Option<String>,
    pub(crate) caller: Option<String>,
    pub(crate) context_id: Option<String>,
    /// The earliest stamp that matches. A list position gives the latest.
    pub(crate) since: Option<i64>,
}

#[cfg(feature = "admin")]
#[derive(Clone, Debug)]
pub(crate) enum PurgeSubject {
    Caller(String),
    /// A context of any agent, and of any caller unless one is named.
    Context {
        id: String,
        caller: Option<String>,
    },
}

#[cfg(feature = "admin")]
impl PurgeSubject {
    pub(crate) fn caller_and_context(self) -> (Option<String>, Option<String>) {
        match self {
            Self::Caller(caller) => (Some(caller), None),
            Self::Context { id, caller } => (caller, Some(id)),
        }
    }
}

#[cfg(feature = "admin")]
#[derive(Clone, Copy)]
pub(crate) enum Webhooks {
    OfTask(Uuid),
    /// Those that have an owner or a failure.
    Unfinished,
    /// Those that have a failure. One that has no owner was given up.
    Failing,
}

#[cfg(feature = "admin")]
pub(crate) struct WebhookStatus {
    pub(crate) webhook: Webhook,
    pub(crate) head: Head,
    pub(crate) failure: Option<WebhookFailure>,
}
