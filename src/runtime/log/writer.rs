//! The writers of the tasks that are changing on this replica, and their queue for the commit loop.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use super::TaskWriter;
use super::commit_queue::CommitQueue;
use crate::error::{Kind, Result};
use crate::store::Cursor;
use crate::task::StopReason;

pub(crate) struct LogWriter {
    pub(crate) task_size_limit: usize,
    pub(super) queue: CommitQueue,
    /// The one writer that each task may have here, from its first write until its last commit.
    active: Mutex<HashMap<Uuid, Arc<TaskWriter>>>,
}

impl LogWriter {
    pub(crate) fn new(task_size_limit: usize) -> Self {
        Self { task_size_limit, queue: CommitQueue::default(), active: Mutex::default() }
    }

    /// Refuses a large message while too much is waiting for the store.
    pub(crate) fn check_room(&self, is_small: bool) -> Result<()> {
        let full = "the limit of 128 MiB waiting to be stored is reached; try again";
        if self.queue.is_full() && !is_small { Err(Kind::TooMany.because(full)) } else { Ok(()) }
    }

    /// Whether so much is waiting for the store that agents must wait.
    pub(crate) fn is_crowded(&self) -> bool {
        self.queue.is_crowded()
    }

    pub(crate) fn active(&self, task: Uuid) -> Option<Arc<TaskWriter>> {
        self.active.lock().get(&task).cloned()
    }

    pub(crate) fn active_tasks(&self) -> Vec<Uuid> {
        self.active.lock().keys().copied().collect()
    }

    pub(in crate::runtime) fn active_writers(&self) -> Vec<Arc<TaskWriter>> {
        self.active.lock().values().cloned().collect()
    }

    /// Makes `writer` its task's active one. Returns false if the task has another.
    pub(crate) fn register(&self, writer: &Arc<TaskWriter>) -> bool {
        Arc::ptr_eq(self.active.lock().entry(writer.id).or_insert_with(|| writer.clone()), writer)
    }

    pub(super) fn unregister(&self, writer: &TaskWriter) {
        if let Entry::Occupied(known) = self.active.lock().entry(writer.id)
            && std::ptr::eq(&**known.get(), writer)
        {
            known.remove();
        }
    }

    /// Stores a webhook's progress with the next commit.
    pub(crate) fn save_cursor(&self, cursor: Cursor) {
        self.queue.push_cursor(cursor);
    }

    /// Aborts every writer, and takes no more writes.
    pub(in crate::runtime) fn close(&self) {
        for writer in self.active_writers().iter().chain(&self.queue.close()) {
            writer.abort(StopReason::Draining);
        }
    }
}
