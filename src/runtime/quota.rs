//! How many of something each caller holds at once on this replica.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::error::{Kind, Result};

const NO_LIMIT: usize = usize::MAX;

pub(crate) struct Quota {
    what: &'static str,
    limit: AtomicUsize,
    held: Mutex<CallerCounts>,
}

/// A count for each caller. It takes no memory for a caller whose count is zero.
#[derive(Default)]
pub(super) struct CallerCounts(HashMap<Arc<str>, usize>);

/// One unit of a quota, which is given back when this is dropped.
pub(crate) struct QuotaPermit(Option<(Arc<Quota>, Arc<str>)>);

impl Quota {
    pub(crate) fn new(what: &'static str, limit: Option<usize>) -> Arc<Self> {
        Arc::new(Self { what, limit: limit.unwrap_or(NO_LIMIT).into(), held: Mutex::default() })
    }

    /// Returns whether the limit has changed. What was taken while there was none is not counted.
    pub(crate) fn set_limit(&self, limit: Option<usize>) -> bool {
        let limit = limit.unwrap_or(NO_LIMIT);
        self.limit.swap(limit, Ordering::Relaxed) != limit
    }

    pub(crate) fn take(self: &Arc<Self>, caller: &Arc<str>) -> Result<QuotaPermit> {
        let (permit, held) = self.count(caller);
        let limit = self.limit.load(Ordering::Relaxed);
        if held > limit {
            return Err(Kind::TooMany
                .because(format!("the limit of {limit} {} per caller is reached", self.what)));
        }
        Ok(permit)
    }

    /// Counts work that was accepted earlier, and so cannot be refused.
    pub(crate) fn force(self: &Arc<Self>, caller: &Arc<str>) -> QuotaPermit {
        self.count(caller).0
    }

    fn count(self: &Arc<Self>, caller: &Arc<str>) -> (QuotaPermit, usize) {
        if self.limit.load(Ordering::Relaxed) == NO_LIMIT {
            return (QuotaPermit(None), 0);
        }
        let held = self.held.lock().add(caller);
        (QuotaPermit(Some((self.clone(), caller.clone()))), held)
    }
}

impl QuotaPermit {
    /// Whether its quota had a limit when it was taken.
    pub(super) fn is_counted(&self) -> bool {
        self.0.is_some()
    }
}

impl Drop for QuotaPermit {
    fn drop(&mut self) {
        if let Some((quota, caller)) = &self.0 {
            quota.held.lock().remove(caller);
        }
    }
}

impl CallerCounts {
    pub(super) fn of(&self, caller: &str) -> usize {
        self.0.get(caller).copied().unwrap_or_default()
    }

    pub(super) fn callers(&self) -> impl ExactSizeIterator<Item = &Arc<str>> {
        self.0.keys()
    }

    /// Adds one, and returns the new count.
    pub(super) fn add(&mut self, caller: &Arc<str>) -> usize {
        *self.0.entry(caller.clone()).and_modify(|count| *count += 1).or_insert(1)
    }

    pub(super) fn remove(&mut self, caller: &str) {
        match self.0.get_mut(caller) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.0.remove(caller)),
        }
    }
}
