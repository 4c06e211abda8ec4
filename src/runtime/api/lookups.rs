//! How an agent looks up its caller's tasks. What it is given counts against that caller's share of the
//! memory budget until its next lookup.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::Value as Json;
use tokio::time::Instant;

use super::Incoming;
use crate::basics::backoff::Backoff;
use crate::basics::budget::Reservation;
use crate::error::{BoxError, Kind, Result};
use crate::proto::{Artifact, JsonText, Message, Part, Task};
use crate::runtime::{Read, parse_task_id};
use crate::store::{Filter, Head, ListPosition};
use crate::task::{Artifacts, View};

/// How many of a context's tasks are looked up at a time.
const PAGE: i64 = 100;

/// How long a lookup waits for room in the budget, which its own turn may hold, or for a local store,
/// which is unlikely to recover.
const RETRY_LIMIT: Duration = Duration::from_secs(30);

impl Incoming {
    /// One of the caller's tasks.
    pub async fn find_task(&self, task_id: &str) -> Result<Option<Task>, BoxError> {
        Ok(self.tasks(&[task_id], &View::default()).await?.pop())
    }

    /// The last `limit` messages of this task, oldest first. A first message has none yet.
    pub async fn history(&self, limit: usize) -> Result<Vec<Message>, BoxError> {
        let view = View { history: Some(limit), ..View::BRIEF };
        Ok(self.tasks(&[self.task_id()], &view).await?.pop().unwrap_or_default().history)
    }

    /// The task as it is now, with the history and artifacts that an agent which
    /// [reads the past](crate::Agent::reads_past) is given. It is for an agent that needs them in only
    /// some turns, and is `None` whenever [`task`](Self::task) is.
    pub async fn task_with_past(&self) -> Result<Option<Task>, BoxError> {
        let view = self.attempt.turn.agent.rules.input();
        Ok(self.tasks(&Vec::from_iter(self.task().map(|it| &*it.id)), &view).await?.pop())
    }

    /// As [`task_with_past`](Self::task_with_past), but as the task was just before the turn's message.
    /// It is `None` for a first message.
    pub async fn task_before_message(&self) -> Result<Option<Task>, BoxError> {
        Ok(self.view_before_message(&self.attempt.turn.agent.rules.input()).await?)
    }

    /// As [`task_before_message`](Self::task_before_message), without history and artifacts.
    pub async fn brief_task_before_message(&self) -> Result<Option<Task>, BoxError> {
        Ok(self.view_before_message(&View::BRIEF).await?)
    }

    /// The ids of the artifacts that have been written since the turn's message, by any attempt.
    pub async fn written_artifact_ids(&self) -> Result<Vec<String>, BoxError> {
        if !self.has_task() {
            return Ok(Vec::new());
        }
        self.attempt.turn.writer.flushed().await;
        let index = self.retry(|| async {
            let Some(head) = self.head(self.task_id()).await? else { return Ok(Vec::new()) };
            Ok(self.reader().artifact_index(&head).await?.entries)
        });
        let after = self.attempt.request.after;
        let changed = index.await?.into_iter().filter(|entry| entry.last_seq > after);
        Ok(changed.map(|entry| entry.header.id).collect())
    }

    /// Whether an earlier attempt, or the task that this one retries, may have run this turn.
    pub(crate) fn is_rerun(&self) -> bool {
        self.attempt() > 1 || !self.attempt.request.first_task_id.is_empty()
    }

    /// Whether the message belongs to a task by now. It does once it is accepted, and also if it is a
    /// follow-up, if it had to queue, or if its client has stopped waiting for a reply.
    pub fn has_task(&self) -> bool {
        self.attempt.turn.writer.read(|it| it.progress.has_task())
    }

    pub(super) async fn view_before_message(&self, view: &View) -> Result<Option<Task>> {
        let seq = self.attempt.request.after;
        if seq == 0 {
            return Ok(None);
        }
        let read = || async {
            let mut reserved = self.attempt.reserve();
            let Some(head) = self.head(self.task_id()).await? else {
                return Ok((Vec::new(), reserved));
            };
            let read = Read { seq, ..Read::of(&head, view) };
            let task = self.reader().decoded(read, &mut reserved).await?;
            Ok((vec![task], reserved))
        };
        Ok(self.within_budget(read).await?.pop())
    }

    /// The last checkpoint of one of the caller's tasks.
    pub async fn checkpoint_of(&self, task_id: &str) -> Result<Option<Json>, BoxError> {
        let Some(text) = self.checkpoint_text_of(task_id).await? else { return Ok(None) };
        Ok(Some(self.reader().parse(text, &self.attempt.allowances().checkpoint).await?))
    }

    /// As [`checkpoint_of`](Self::checkpoint_of), but as it was written.
    pub async fn checkpoint_text_of(&self, task_id: &str) -> Result<Option<JsonText>, BoxError> {
        let read = || async {
            let Some(head) = self.head(task_id).await? else { return Ok(None) };
            let allowance = &self.attempt.allowances().checkpoint;
            self.reader().private_json(allowance, || self.reader().checkpoint(head.id)).await
        };
        Ok(self.retry(read).await?)
    }

    /// The tasks that the message refers to, in its order. Unknown ones are left out.
    pub async fn referenced_tasks(&self) -> Result<Vec<Task>, BoxError> {
        let ids = self.message().reference_task_ids.iter();
        let mut seen = HashSet::new();
        let ids = Vec::from_iter(ids.map(String::as_str).filter(|id| seen.insert(*id)));
        Ok(self.tasks(&ids, &View::default()).await?)
    }

    /// Up to `limit` other tasks of this context, newest status first.
    pub async fn context_tasks(&self, limit: usize) -> Result<Vec<Task>, BoxError> {
        let view = View::default();
        Ok(self.within_budget(|| self.others_in_context(&view, limit)).await?)
    }

    /// The artifacts with this name in the context's other tasks, newest first, each after the id
    /// of its task.
    pub async fn artifacts_named(&self, name: &str) -> Result<Vec<(String, Artifact)>, BoxError> {
        let view = View { artifacts: Artifacts::Named(name.into()), ..View::BRIEF };
        let tasks = self.within_budget(|| self.others_in_context(&view, usize::MAX)).await?;
        let named =
            |Task { id, artifacts, .. }| artifacts.into_iter().map(move |it| (id.clone(), it));
        Ok(tasks.into_iter().flat_map(named).collect())
    }

    /// The artifact that a part's metadata names by `taskId` and `artifactId`.
    pub async fn artifact_for(&self, part: &Part) -> Result<Option<Artifact>, BoxError> {
        let named = |key| part.metadata.as_ref()?.get_str(key);
        let Some((task_id, id)) = named("taskId").zip(named("artifactId")) else { return Ok(None) };
        let view = View { artifacts: Artifacts::WithId(id.into()), ..View::BRIEF };
        Ok(self.tasks(&[task_id], &view).await?.pop().and_then(|mut task| task.artifacts.pop()))
    }

    async fn head(&self, task_id: &str) -> Result<Option<Head>> {
        let Ok(id) = parse_task_id(task_id) else { return Ok(None) };
        found(self.reader().head(&self.attempt.turn.writer.scope, id).await)
    }

    async fn tasks(&self, ids: &[&str], view: &View) -> Result<Vec<Task>> {
        // An agent that reads its own task must find what it has just written.
        if ids.contains(&self.task_id()) && self.has_task() {
            self.attempt.turn.writer.flushed().await;
        }
        let read = || async {
            let mut tasks = Vec::new();
            let mut reserved = self.attempt.reserve();
            for id in ids {
                if let Some(head) = self.head(id).await? {
                    tasks.extend(found(
                        self.reader().decoded(Read::of(&head, view), &mut reserved).await,
                    )?);
                }
            }
            Ok((tasks, reserved))
        };
        self.within_budget(read).await
    }

    /// Reads up to `limit` tasks. If the view names artifacts, tasks that lack them are left out.
    async fn others_in_context(
        &self,
        view: &View,
        limit: usize,
    ) -> Result<(Vec<Task>, Reservation)> {
        let reader = self.reader();
        let writer = &self.attempt.turn.writer;
        let context_id = Some(self.context_id().to_owned());
        let filter = Filter {
            scope: writer.scope.clone(),
            context_id,
            state: None,
            since: None,
            approves_as: Vec::new(),
        };
        let mut tasks = Vec::new();
        let mut reserved = self.attempt.reserve();
        let mut place = Some(ListPosition::START);
        while let Some(after) = place.filter(|_| tasks.len() < limit) {
            let heads = reader.store.page(&filter, after, PAGE).await?;
            place = heads.get(PAGE as usize - 1).map(ListPosition::of);
            let mut ahead = reader.read_ahead(&heads[..heads.len().min(limit)], true).await?;
            for head in heads.iter().filter(|head| head.id != writer.id) {
                let read = Read { rows: ahead.remove(&head.id), ..Read::of(head, view) };
                let held = reserved.bytes();
                match reader.decoded(read, &mut reserved).await {
                    // A damaged task must not fail the other tasks of its context.
                    Err(error) if matches!(error.kind, Kind::TaskNotFound | Kind::Damaged) => {}
                    Ok(task) if task.artifacts.is_empty() && view.artifacts != Artifacts::All => {
                        reserved.force(held);
                    }
                    task => tasks.push(task?),
                }
                if tasks.len() == limit {
                    break;
                }
            }
        }
        Ok((tasks, reserved))
    }

    /// Runs a lookup, and holds the memory of its result. Each retry starts with nothing held.
    async fn within_budget<F>(&self, look_up: impl Fn() -> F) -> Result<Vec<Task>>
    where
        F: Future<Output = Result<(Vec<Task>, Reservation)>>,
    {
        let (tasks, reserved) = self.retry(look_up).await?;
        self.attempt.hold(reserved);
        Ok(tasks)
    }

    async fn retry<T, F: Future<Output = Result<T>>>(&self, look_up: impl Fn() -> F) -> Result<T> {
        let is_shared = self.reader().store.shared().is_some();
        with_retries(look_up, is_shared, || self.attempt.turn.stop.reason().is_some()).await
    }
}

/// Retries a lookup until its turn is stopped: through any outage of a store that `is_shared`, and
/// otherwise for a while.
async fn with_retries<T, F>(
    look_up: impl Fn() -> F,
    is_shared: bool,
    is_stopped: impl Fn() -> bool,
) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut waiting_since = Instant::now();
    let mut backoff = Backoff::short();
    loop {
        match Box::pin(look_up()).await {
            result if is_stopped() => return result,
            Err(error) if is_shared && error.kind == Kind::Unavailable => {
                waiting_since = Instant::now()
            }
            Err(error) if error.is_transient() && waiting_since.elapsed() < RETRY_LIMIT => {}
            result => return result,
        }
        backoff.wait().await;
    }
}

/// Turns a missing task into `None`, since a reference to an unknown task is not an error.
fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind == Kind::TaskNotFound => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Retries a lookup that fails with `kind` for an hour, in a turn that is stopped after `seconds`.
    async fn look_up(kind: Kind, is_shared: bool, seconds: u64) -> (bool, u64) {
        let began = Instant::now();
        let elapsed = || began.elapsed().as_secs();
        let read =
            || async { if elapsed() < 3600 { Err(kind.because("not now")) } else { Ok(()) } };
        (with_retries(read, is_shared, || elapsed() >= seconds).await.is_ok(), elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_lookup_outlasts_an_outage_but_not_its_turn_or_a_long_lack_of_memory() {
        assert_eq!(look_up(Kind::Unavailable, true, u64::MAX).await, (true, 3600));
        assert_eq!(look_up(Kind::Unavailable, false, u64::MAX).await, (false, 30));
        assert_eq!(look_up(Kind::Unavailable, true, 5).await, (false, 5));
        assert_eq!(look_up(Kind::TooMany, true, u64::MAX).await, (false, 30));
        assert_eq!(look_up(Kind::Damaged, true, u64::MAX).await, (false, 0));
    }
}
