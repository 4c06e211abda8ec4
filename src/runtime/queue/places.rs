//! Counts the queued messages that this replica has accepted, in order to limit them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use uuid::Uuid;

use crate::runtime::QuotaPermit;
use crate::runtime::quota::CallerCounts;

#[derive(Default)]
pub(super) struct Places {
    by_task: HashMap<Uuid, Holder>,
    by_caller: CallerCounts,
    /// Those of the tasks that wait for their conversation.
    in_line: HashSet<Uuid>,
    /// A turn that another replica has started goes on counting against its caller's limit here.
    elsewhere: HashMap<Uuid, QuotaPermit>,
}

struct Holder {
    caller: Arc<str>,
    since: Instant,
    /// A queued turn counts against its caller's limit, as a running one does.
    quota: QuotaPermit,
}

impl Places {
    pub(super) fn len(&self) -> usize {
        self.by_task.len()
    }

    pub(super) fn needing_slots(&self) -> usize {
        self.len() - self.in_line.len()
    }

    /// The task must have a place.
    pub(super) fn put_in_line(&mut self, task: Uuid) {
        self.in_line.insert(task);
    }

    pub(super) fn is_in_line(&self, task: Uuid) -> bool {
        self.in_line.contains(&task)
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
        let holder = Holder { caller: caller.clone(), since: Instant::now(), quota };
        self.by_task.insert(task, holder);
        self.by_caller.add(caller);
        true
    }

    /// Stops counting a task against any limit.
    pub(super) fn remove(&mut self, task: Uuid) {
        self.take(task);
        self.elsewhere.remove(&task);
    }

    /// Gives back the place of a task that another replica now runs.
    pub(super) fn move_elsewhere(&mut self, task: Uuid) {
        if let Some(holder) = self.take(task).filter(|holder| holder.quota.is_counted()) {
            self.elsewhere.insert(task, holder.quota);
        }
    }

    pub(super) fn elsewhere(&self) -> Vec<Uuid> {
        self.elsewhere.keys().chain(&self.in_line).copied().collect()
    }

    fn take(&mut self, task: Uuid) -> Option<Holder> {
        let holder = self.by_task.remove(&task)?;
        self.in_line.remove(&task);
        self.by_caller.remove(&holder.caller);
        Some(holder)
    }

    pub(super) fn remove_older_than(&mut self, age: Duration) {
        if self.needing_slots() == 0 {
            return;
        }
        let old = self
            .by_task
            .iter()
            .filter(|(task, holder)| holder.since.elapsed() > age && !self.is_in_line(**task));
        for task in Vec::from_iter(old.map(|(task, _)| *task)) {
            self.remove(task);
        }
    }
}
