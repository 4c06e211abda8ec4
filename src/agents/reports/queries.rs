//! Answers an outside agent's queries, from what the turn's caller may see.
//!
//! A query may wait for its caller's share of memory. The turn's later reports are applied meanwhile,
//! since unread ones would fill the connection that its worker's other turns share.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Recipient;
use crate::proto::Task;
use crate::{BoxError, Incoming, JsonText};

/// A turn's reports are not read while this many bytes of its queries wait.
const WAITING_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(in crate::agents) enum Query {
    /// Its answer only shows that the reports before it have been applied.
    Nothing,
    /// The task with this id, and its checkpoint.
    Task(String),
    ReferencedTasks,
    ContextTasks {
        limit: usize,
    },
    ArtifactsNamed(String),
    Children,
    /// The turn's own task, with its last messages and no artifacts.
    History {
        limit: usize,
    },
}

/// The answer to a query.
#[derive(Default)]
pub(in crate::agents) struct Found {
    pub(in crate::agents) tasks: Vec<Task>,
    pub(in crate::agents) checkpoint: Option<JsonText>,
    pub(in crate::agents) children: BTreeMap<String, Task>,
}

/// A turn's unanswered queries.
#[derive(Default)]
pub(super) struct QueryQueue {
    waiting: Mutex<Waiting>,
    changed: Notify,
}

#[derive(Default)]
struct Waiting {
    queries: VecDeque<Query>,
    bytes: usize,
}

impl QueryQueue {
    /// Adds a query, once there is room for it.
    pub(super) async fn push(&self, query: Query) {
        self.until(|waiting| (waiting.bytes < WAITING_BYTES).then_some(())).await;
        self.change(|waiting| {
            waiting.bytes += query.size();
            waiting.queries.push_back(query);
        });
    }

    /// Answers the queries in order, until it is dropped. A query leaves the queue only once its answer
    /// is sent, so the next call goes on with one that was interrupted.
    pub(super) async fn answer(&self, turn: &Incoming, to: Option<&dyn Recipient>) -> Infallible {
        let Some(recipient) = to else { return std::future::pending().await };
        loop {
            let query = self.until(|waiting| waiting.queries.front().cloned()).await;
            // This is boxed, so that a turn without queries does not carry the space for one.
            let found = Box::pin(query.look_up(turn)).await;
            recipient.answer(found).await;
            self.change(|waiting| {
                waiting.bytes -= query.size();
                waiting.queries.pop_front();
            });
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.lock().queries.is_empty()
    }

    /// Waits until every query has had its answer.
    pub(super) async fn emptied(&self) {
        self.until(|waiting| waiting.queries.is_empty().then_some(())).await;
    }

    fn change(&self, change: impl FnOnce(&mut Waiting)) {
        change(&mut self.waiting.lock());
        self.changed.notify_waiters();
    }

    async fn until<T>(&self, find: impl Fn(&Waiting) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = find(&self.waiting.lock()) {
                return found;
            }
            changed.await;
        }
    }
}

impl Query {
    fn size(&self) -> usize {
        match self {
            Self::Task(text) | Self::ArtifactsNamed(text) => size_of::<Self>() + text.len(),
            _ => size_of::<Self>(),
        }
    }

    async fn look_up(&self, turn: &Incoming) -> Result<Found, BoxError> {
        let mut found = Found::default();
        match self {
            Self::Nothing => {}
            Self::Task(id) => {
                found.checkpoint = turn.checkpoint_text_of(id).await?;
                found.tasks.extend(turn.find_task(id).await?);
            }
            Self::ReferencedTasks => found.tasks = turn.referenced_tasks().await?,
            Self::ContextTasks { limit } => found.tasks = turn.context_tasks(*limit).await?,
            Self::ArtifactsNamed(name) => {
                for (id, artifact) in turn.artifacts_named(name).await? {
                    found.tasks.push(Task { id, artifacts: vec![artifact], ..Task::default() });
                }
            }
            Self::Children => found.children = turn.children().await?,
            Self::History { limit } => {
                let id = turn.task_id().into();
                let context_id = turn.context_id().into();
                let new_task = Task { id, context_id, ..Task::default() };
                let history = turn.history(*limit).await?;
                found.tasks.push(Task { history, ..turn.task().cloned().unwrap_or(new_task) });
            }
        }
        Ok(found)
    }
}
