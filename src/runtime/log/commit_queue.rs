//! The writes that wait to be committed, and the limits on them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::TaskWriter;
use crate::store::{Cursor, WebhookKey};

/// A write of up to this size does not wait for larger ones.
pub(super) const SMALL_WRITE: usize = 16 << 10;
/// With this much queued, agents wait once they have more than a small write pending.
const CROWDED_BYTES: usize = 32 << 20;
/// With this much queued, new messages are refused unless they are small.
const FULL_BYTES: usize = 128 << 20;

#[derive(Default)]
pub(super) struct CommitQueue {
    waiting: Mutex<Waiting>,
    bytes: AtomicUsize,
    /// The commit loop waits on one of these two, as a task or as a thread.
    for_task: Notify,
    for_thread: Condvar,
}

#[derive(Default)]
struct Waiting {
    writers: VecDeque<Arc<TaskWriter>>,
    cursors: HashMap<WebhookKey, Cursor>,
    closed: bool,
}

impl Waiting {
    fn is_empty(&self) -> bool {
        self.writers.is_empty() && self.cursors.is_empty()
    }
}

impl CommitQueue {
    /// Returns false once the queue is closed.
    pub(super) fn push(&self, writer: &Arc<TaskWriter>) -> bool {
        self.add(|waiting| waiting.writers.push_back(writer.clone()))
    }

    pub(super) fn push_cursor(&self, cursor: Cursor) {
        self.add(|waiting| drop(waiting.cursors.insert(cursor.key.clone(), cursor)));
    }

    fn add(&self, insert: impl FnOnce(&mut Waiting)) -> bool {
        let mut waiting = self.waiting.lock();
        if waiting.closed {
            return false;
        }
        insert(&mut waiting);
        drop(waiting);
        self.for_thread.notify_one();
        self.for_task.notify_one();
        true
    }

    pub(super) async fn filled(&self) {
        while self.waiting.lock().is_empty() {
            self.for_task.notified().await;
        }
    }

    /// Blocks the thread until something is queued, or `time` has passed.
    pub(super) fn fills_within(&self, time: Duration) -> bool {
        let mut waiting = self.waiting.lock();
        self.for_thread.wait_while_for(&mut waiting, |it| it.is_empty() && !it.closed, time);
        !waiting.is_empty()
    }

    pub(super) fn take(&self) -> (VecDeque<Arc<TaskWriter>>, Vec<Cursor>) {
        let mut waiting = self.waiting.lock();
        let cursors = waiting.cursors.drain().map(|(_, cursor)| cursor).collect();
        (std::mem::take(&mut waiting.writers), cursors)
    }

    /// Returns writers that were taken to the front of the line.
    pub(super) fn put_back(&self, mut writers: VecDeque<Arc<TaskWriter>>) {
        let mut waiting = self.waiting.lock();
        writers.append(&mut waiting.writers);
        waiting.writers = writers;
    }

    pub(super) fn close(&self) -> Vec<Arc<TaskWriter>> {
        let mut waiting = self.waiting.lock();
        waiting.closed = true;
        waiting.cursors.clear();
        self.for_thread.notify_one();
        waiting.writers.drain(..).collect()
    }

    pub(super) fn grow(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    pub(super) fn shrink(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes, Ordering::Relaxed);
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.bytes.load(Ordering::Relaxed) > CROWDED_BYTES
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes.load(Ordering::Relaxed) >= FULL_BYTES
    }
}
