//! Group commit: whatever is queued, across tasks, in one transaction, without a timer.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use metrics::histogram;
use prost::Message as _;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::pen::Taken;
use super::{Log, Pen, Ticket};
use crate::error::{Kind, Result};
use crate::store::{Batch, Cursor, Row, Write};
use crate::task::{Event, Run};

const BATCH_TASKS: usize = 1024;
const BATCH_BYTES: usize = 8 << 20;

/// A run up to this size is one row. A larger one is split, so that a list can skip its artifacts.
const MIXED_ROW_BYTES: usize = 4 << 10;

/// How long an idle writer keeps its thread. It cannot do so for good, since a runtime waits for
/// such threads before it shuts down or advances a paused clock.
const LINGER: Duration = Duration::from_millis(10);

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// What to do for a pen once its write is committed.
struct Promise {
    pen: Arc<Pen>,
    ticket: Ticket,
    run: Run,
}

impl Log {
    pub(crate) fn check_room(&self) -> Result<()> {
        if !self.queue.is_full() {
            return Ok(());
        }
        Err(Kind::TooMany
            .because("the limit of 128 MiB waiting to be stored is reached; try again"))
    }

    /// Stores a webhook's progress with the next commit.
    pub(crate) fn save_cursor(&self, cursor: Cursor) {
        self.queue.push_cursor(cursor);
    }

    /// Commits until `stop`, and then until nothing is queued. A batch that a reachable store
    /// refuses for all of `patience` is dropped, so that it cannot block the server for good.
    pub(crate) async fn write(self: Arc<Self>, patience: Duration, stop: CancellationToken) {
        loop {
            tokio::select! {
                biased;
                () = self.queue.filled() => {}
                () = stop.cancelled() => return,
            }
            if self.store.commit_blocks() {
                let log = self.clone();
                on_own_thread(async move {
                    while log.queue.fills_within(LINGER) {
                        log.empty_queue(patience).await;
                    }
                })
                .await;
            } else {
                self.empty_queue(patience).await;
            }
        }
    }

    async fn empty_queue(&self, patience: Duration) {
        loop {
            let (batch, promises) = self.gather();
            if batch.writes.is_empty() && batch.cursors.is_empty() {
                return;
            }
            let started = Instant::now();
            let Some(lost) = self.commit(&batch, patience).await else {
                promises.iter().for_each(|promise| promise.pen.lose());
                self.doubt();
                continue;
            };
            histogram!("a2ad_commit_seconds").record(started.elapsed());
            histogram!("a2ad_commit_batch_size").record(batch.writes.len() as f64);
            for (write, promise) in batch.writes.iter().zip(promises) {
                if lost.contains(&write.head.id) {
                    promise.pen.lose()
                } else {
                    self.keep(write, promise)
                }
            }
        }
    }

    fn gather(&self) -> (Batch, Vec<Promise>) {
        let (mut writes, mut promises, mut bytes) = (Vec::new(), Vec::new(), 0);
        // Taken at once, since a pen that is edited meanwhile rejoins the queue, and a batch may
        // hold only one write for each task.
        let (mut pens, cursors) = self.queue.take();
        while writes.len() < BATCH_TASKS
            && bytes < BATCH_BYTES
            && let Some(pen) = pens.pop_front()
        {
            let Some(Taken { head, base, pending, ticket }) = pen.take() else { continue };
            bytes += pending.bytes;
            let run = Run {
                first: head.at.seq + 1 - pending.events.len() as i64,
                events: pending.events,
            };
            writes.push(Write {
                rows: rows(&run, pending.bytes),
                assignment: head.owner.and(pending.assignment).map(|it| it.encode_to_vec()),
                checkpoint: pending.checkpoint,
                receipt: pending.receipt,
                hook: pending.hook,
                head,
                base,
            });
            promises.push(Promise { pen, ticket, run });
        }
        self.queue.put_back(pens);
        (Batch { writes, cursors }, promises)
    }

    async fn commit(&self, batch: &Batch, patience: Duration) -> Option<Vec<Uuid>> {
        let mut refused_since = None;
        let outcome = loop {
            // A panic must not leave the batch's pens waiting for good.
            let attempt = AssertUnwindSafe(self.store.commit(batch)).catch_unwind().await;
            let cause = match attempt.unwrap_or_else(|_| Err("the store panicked".into())) {
                Ok(lost) => break Some(lost),
                Err(cause) => cause,
            };
            // The first failure is often just a connection that has gone stale.
            let Some(since) = &mut refused_since else {
                refused_since = Some(Instant::now());
                continue;
            };
            if self.set_health(|health| health.writable = false) {
                tracing::error!(%cause, "the store refuses writes");
            }
            if !self.health.borrow().reachable {
                *since = Instant::now();
            } else if since.elapsed() > patience {
                tracing::error!(%cause, tasks = batch.writes.len(), "giving up on a commit");
                break None;
            }
            sleep(RETRY_PAUSE).await;
        };
        if self.set_health(|health| health.writable = true) && outcome.is_some() {
            tracing::info!("the store takes writes again");
        }
        outcome
    }

    /// The pen hears first, so that a client who sees a question finds the task free to answer.
    fn keep(&self, write: &Write, Promise { pen, ticket, run }: Promise) {
        pen.confirm(ticket);
        if !run.events.is_empty() {
            self.feeds.publish(pen.id, run);
        }
        if let Some(hook) = &write.hook {
            // Nobody listens during shutdown, and then the next owner delivers it.
            let _ = self.hooks_due.send(hook.key.clone());
        }
    }
}

/// Runs `work` where it may block, so that one commit follows another without waiting for a turn
/// on the runtime's busy threads. Dropping this future drops `work` when it next waits.
async fn on_own_thread(work: impl Future<Output = ()> + Send + 'static) {
    let (runtime, dropped) = (Handle::current(), CancellationToken::new());
    let _guard = dropped.clone().drop_guard();
    let thread = spawn_blocking(move || runtime.block_on(dropped.run_until_cancelled(work)));
    if let Err(cause) = thread.await {
        tracing::error!(%cause, "the writer's thread failed");
    }
}

fn rows(run: &Run, bytes: usize) -> Vec<Row> {
    let together =
        |a: &Event, b: &Event| bytes <= MIXED_ROW_BYTES || a.is_artifact() == b.is_artifact();
    let mut next = run.first;
    let row = |events: &[Event]| {
        let body = Run::encode_slice(next, events);
        next += events.len() as i64;
        Row { seq: next - 1, bulk: events.iter().all(Event::is_artifact), body }
    };
    run.events.chunk_by(together).map(row).collect()
}
