//! Group commit: whatever is queued, across tasks, in one transaction, without a timer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use metrics::histogram;
use prost::Message as _;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::commit_queue::SMALL_WRITE;
use super::token_metric::count_tokens;
use super::{NewChild, TaskWriter, WriteId};
use crate::basics::backoff::Backoff;
use crate::basics::supervise::catch_panic;
use crate::error::Error;
use crate::proto::TaskState;
use crate::runtime::Replica;
use crate::runtime::queue::{self, Place};
use crate::store::{Batch, Note, Row, StoreError, StoreResult, Subject, Write};
use crate::task::{Event, Run, StopReason};

const BATCH_TASKS: usize = 1024;
const BATCH_BYTES: usize = 8 << 20;

/// A run up to this size is one row. A larger one is split, so that a list can skip its artifacts.
const MIXED_ROW_BYTES: usize = 4 << 10;

/// How long an idle commit loop keeps its thread. It cannot do so for good, since a runtime waits
/// for such threads before it shuts down or advances a paused clock.
const LINGER: Duration = Duration::from_millis(10);

/// A write that is being committed. If a panic drops it, nobody is left waiting.
struct InFlight {
    writer: Option<Arc<TaskWriter>>,
    id: WriteId,
    run: Run,
    children: Vec<InFlight>,
    place: Option<Place>,
}

impl InFlight {
    /// Takes what a writer has pending, with the children that it makes, and adds its size to `bytes`.
    fn take(writer: Arc<TaskWriter>, bytes: &mut usize) -> Option<(Write, Self)> {
        let (head, base, pending, id) = writer.take()?;
        *bytes += pending.bytes;
        let take_child = |child: NewChild| {
            let (link, writer) = child.take()?;
            // A child's size is part of its parent's.
            Self::take(writer, &mut 0).map(|(write, in_flight)| ((link, write), in_flight))
        };
        let (child_writes, children) = pending.children.into_iter().filter_map(take_child).unzip();
        let first = head.at.seq + 1 - pending.events.len() as i64;
        let run = Run { first, events: pending.events };
        let note = |note, content: Vec<u8>| Subject::Note(head.id, note).with_checksum(&content);
        let request = pending.request.filter(|_| head.turn.is_some() || head.has_ended_badly());
        let terms = run.events.last().and_then(|event| event.terms.as_ref());
        let write = Write {
            rows: log_rows(head.id, &run, pending.bytes),
            request: request.map(|it| note(Note::TurnRequest, it.encode_to_vec())),
            checkpoint: pending.checkpoint.map(|json| note(Note::Checkpoint, json)),
            memory: pending.memory,
            dedupe_key: pending.dedupe_key,
            freed_key: pending.freed_key,
            tick: pending.tick,
            webhook: pending.webhook,
            wait: pending.wait,
            approvers: terms.map(|it| it.approvers.clone()).unwrap_or_default(),
            steps: pending.steps.into_values().collect(),
            usage: pending.usage,
            children: child_writes,
            adopted: pending.adopted,
            head,
            base,
            line_entry: pending.line_entry,
            may_be_in_line: pending.may_be_in_line,
        };
        Some((write, Self { writer: Some(writer), id, run, children, place: pending.place }))
    }

    /// This write, and then those of its children.
    fn with_children(mut self) -> impl Iterator<Item = Self> {
        let children = std::mem::take(&mut self.children);
        std::iter::once(self).chain(children)
    }

    fn abort(mut self, reason: StopReason) -> Option<Arc<TaskWriter>> {
        for child in self.children.drain(..) {
            child.abort(reason);
        }
        let writer = self.writer.take()?;
        writer.abort(reason);
        Some(writer)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if let Some(writer) = self.writer.take() {
            writer.abort_after_panic();
        }
    }
}

#[derive(Clone)]
pub(crate) struct CommitLoop {
    pub(crate) replica: Arc<Replica>,
    /// A batch that a reachable store refuses for this long is dropped, so that it cannot block all others.
    pub(crate) retry_limit: Duration,
}

impl CommitLoop {
    /// Commits until `stop`, and then until nothing is queued.
    pub(crate) async fn run(self, stop: CancellationToken) {
        loop {
            tokio::select! {
                biased;
                () = self.replica.writer.queue.filled() => {}
                () = stop.cancelled() => return,
                () = self.probe_until_writable(), if !self.replica.health().0.borrow().writable => continue,
            }
            if self.replica.store.commit_blocks() {
                let commits = self.clone();
                on_own_thread(async move {
                    while commits.replica.writer.queue.fills_within(LINGER) {
                        commits.commit_queued().await;
                    }
                })
                .await;
            } else {
                self.commit_queued().await;
            }
        }
    }

    async fn commit_queued(&self) {
        while let Some(batch) = self.next_batch() {
            let mut batches = vec![batch];
            while let Some((mut batch, mut in_flight)) = batches.pop() {
                match self.commit(&batch).await {
                    Ok(lost) => self.finish(&batch, in_flight, &lost).await,
                    Err(cause) if !cause.is_permanent() => {
                        for write in in_flight {
                            write.abort(StopReason::Superseded);
                        }
                        self.replica.request_rescan();
                    }
                    // One task's damaged data must not fail the others, so each is tried alone.
                    Err(_) if batch.writes.len() + batch.cursors.len().min(1) > 1 => {
                        let writes = std::mem::take(&mut batch.writes).into_iter().zip(in_flight);
                        batches.extend(writes.map(|(write, it)| (write.into(), vec![it])));
                        batches.push((batch, Vec::new()));
                    }
                    Err(cause) => match batch.writes.pop().zip(in_flight.pop()) {
                        Some((write, it)) => self.fail_in_head(write, it, cause).await,
                        None => tracing::error!(%cause, "cannot store the progress of webhooks"),
                    },
                }
            }
        }
    }

    fn next_batch(&self) -> Option<(Batch, Vec<InFlight>)> {
        let mut writes = Vec::new();
        let mut in_flight = Vec::new();
        let mut bytes = 0;
        // The queue is taken at once, since a writer that writes meanwhile joins it again, and a
        // batch may hold only one write for each task.
        let (mut writers, cursors) = self.replica.writer.queue.take();
        let mut deferred = VecDeque::new();
        while writes.len() < BATCH_TASKS
            && let Some(writer) = writers.pop_front()
        {
            if bytes >= BATCH_BYTES && writer.pending_bytes() > SMALL_WRITE {
                deferred.push_back(writer);
                continue;
            }
            let Some((write, taken)) = InFlight::take(writer, &mut bytes) else { continue };
            writes.push(write);
            in_flight.push(taken);
        }
        deferred.append(&mut writers);
        self.replica.writer.queue.put_back(deferred);
        (writes.len() + cursors.len() > 0).then_some((Batch { writes, cursors }, in_flight))
    }

    /// Commits a batch through transient errors, and returns the tasks whose writes lost a race.
    async fn commit(&self, batch: &Batch) -> StoreResult<Vec<Uuid>> {
        let started = Instant::now();
        let mut retrying = None;
        loop {
            let cause = match catch_panic(self.replica.store.commit(batch)).await {
                Ok(Ok(lost)) => {
                    histogram!("a2ad_commit_seconds").record(started.elapsed());
                    histogram!("a2ad_commit_batch_size").record(batch.writes.len() as f64);
                    return Ok(lost);
                }
                Ok(Err(cause)) if cause.is_permanent() => return Err(cause),
                Ok(Err(cause)) => cause,
                Err(panic) => panic.into(),
            };
            // The first failure is often just a connection that has gone stale.
            let Some((since, backoff)) = &mut retrying else {
                retrying = Some((Instant::now(), Backoff::short()));
                continue;
            };
            if self.replica.health().set_writable(false) {
                tracing::error!(%cause, "the store refuses writes");
            }
            if self.replica.health().check_reachable().is_err() {
                *since = Instant::now();
            } else if since.elapsed() > self.retry_limit {
                tracing::error!(%cause, tasks = batch.writes.len(), "giving up on a commit");
                return Err(cause);
            }
            backoff.wait().await;
        }
    }

    /// Tells writers how their writes fared, and only then publishes the committed events.
    async fn finish(&self, batch: &Batch, in_flight: Vec<InFlight>, lost: &[Uuid]) {
        if batch.writes.iter().any(|write| !lost.contains(&write.head.id)) {
            self.mark_writable();
        }
        let mut losers = Vec::new();
        let writes = batch.writes.iter().flat_map(Write::with_children);
        let in_flight = in_flight.into_iter().flat_map(InFlight::with_children);
        for (write, mut in_flight) in writes.zip(in_flight) {
            if lost.contains(&write.head.id) {
                if in_flight.writer.take_if(|it| it.withdraw_proposal()).is_none() {
                    losers.push((write.head.id, in_flight));
                }
                continue;
            }
            if let Some(webhook) = &write.webhook {
                let permit = self.replica.webhook_quota.force(&write.head.scope.caller);
                self.replica.start_webhook(webhook.key.clone(), Some(permit));
            }
            count_tokens(write);
            queue::after_commit(&self.replica, write, in_flight.place.take());
            // The writer is told first, so that a client who sees a question can answer it at once.
            if let Some(writer) = in_flight.writer.take() {
                writer.confirm(in_flight.id);
            }
            if !in_flight.run.events.is_empty() {
                self.replica.followers.publish(write.head.id, std::mem::take(&mut in_flight.run));
            }
        }
        // An agent is told whether its write lost to a cancel on another replica.
        let canceled = match self.replica.store.shared().filter(|_| !lost.is_empty()) {
            Some(shared) => shared.canceled_among(lost).await.unwrap_or_default(),
            None => Vec::new(),
        };
        for (task, it) in losers {
            it.abort(if canceled.contains(&task) {
                StopReason::Canceled
            } else {
                StopReason::Superseded
            });
        }
    }

    /// Fails a task whose log takes no more events, by changing only its head. The head then counts
    /// an event that the log lacks, so every reader finds the damage.
    async fn fail_in_head(
        &self,
        Write { mut head, base, .. }: Write,
        in_flight: InFlight,
        cause: StoreError,
    ) {
        head.at.state = TaskState::Failed;
        head.at.seq += 1;
        head.turn = None;
        self.replica.followers.fail(head.id, Error::damaged(cause));
        let failed = self.replica.store.commit(&Write::of_head(head, base).into()).await;
        if let Err(cause) = &failed {
            tracing::error!(%cause, "cannot fail a damaged task");
        }
        let writer = in_flight.abort(StopReason::Failed);
        // If not even the head can be written, the aborted writer stays, so that nothing retries.
        if base.is_some()
            && failed.is_err_and(|cause| cause.is_permanent())
            && let Some(writer) = writer
        {
            self.replica.writer.register(&writer);
        }
    }

    /// No message is accepted while the store refuses writes, so only a probe can see it recover.
    async fn probe_until_writable(&self) {
        let mut backoff = Backoff::short();
        while self.replica.store.probe_write().await.is_err() {
            backoff.wait().await;
        }
        self.mark_writable();
    }

    fn mark_writable(&self) {
        if self.replica.health().set_writable(true) {
            tracing::info!("the store takes writes again");
        }
    }
}

/// Runs `work` where it may block, so that one commit follows another without waiting for a turn
/// on the runtime's busy threads. Dropping this future drops `work` when it next waits.
async fn on_own_thread(work: impl Future<Output = ()> + Send + 'static) {
    let runtime = Handle::current();
    let dropped = CancellationToken::new();
    let _guard = dropped.clone().drop_guard();
    let thread = spawn_blocking(move || runtime.block_on(dropped.run_until_cancelled(work)));
    if let Err(cause) = thread.await {
        tracing::error!(%cause, "the commit loop's thread failed");
    }
}

pub(crate) fn log_rows(task: Uuid, run: &Run, bytes: usize) -> Vec<Row> {
    let together =
        |a: &Event, b: &Event| bytes <= MIXED_ROW_BYTES || a.is_artifact() == b.is_artifact();
    let mut next = run.first;
    let row = |events: &[Event]| {
        let body = Subject::Log(task).with_checksum(&Run::encode_slice(next, events));
        next += events.len() as i64;
        Row { seq: next - 1, only_chunks: events.iter().all(Event::is_artifact), body }
    };
    run.events.chunk_by(together).map(row).collect()
}
