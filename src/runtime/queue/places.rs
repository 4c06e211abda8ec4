//! Counts the queued messages that this replica has accepted, in order to limit them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use uuid::Uuid;

use crate::runtime::QuotaPermit;
use crate::runtime::quota::CallerCounts;

#[derive(Default)]
pub(super) struct Places {
    by_task: HashMap<Uuid, Holder>,
    by_caller: CallerCounts,
}

struct Holder {
    caller: Arc<str>,
    since: Instant,
    /// A queued turn counts against its caller's limit, as a running one does.
    _quota: QuotaPermit,
}

impl Places {
    pub(super) fn len(&self) -> usize {
        self.by_task.len()
    }

    /// A caller that has less than an equal share of a full queue still gets a place, so no caller
    /// can shut others out.
    pub(super) fn has_room(&self, caller: &str, limit: usize) -> bool {
        let own = self.by_caller.of(caller);
        self.len() < limit || own < limit / (self.by_caller.callers().len() + usize::from(own == 0))
    }

    /// Returns false, and changes nothing, if the task already has a place.
    pub(super) fn insert(&mut self, task: Uuid, caller: &Arc<str>, quota: QuotaPermit) -> bool {
        if self.by_task.contains_key(&task) {
            return false;
        }
        let holder = Holder { caller: caller.clone(), since: Instant::now(), _quota: quota };
        self.by_task.insert(task, holder);
        self.by_caller.add(caller);
        true
    }

    pub(super) fn remove(&mut self, task: Uuid) {
        if let Some(holder) = self.by_task.remove(&task) {
            self.by_caller.remove(&holder.caller);
        }
    }

    pub(super) fn remove_older_than(&mut self, age: Duration) {
        let old = self.by_task.iter().filter(|(_, holder)| holder.since.elapsed() > age);
        for task in Vec::from_iter(old.map(|(task, _)| *task)) {
            self.remove(task);
        }
    }
}
