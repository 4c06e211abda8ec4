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
    held: Mutex<HashMap<Arc<str>, usize>>,
}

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
        let held =
            *self.held.lock().entry(caller.clone()).and_modify(|held| *held += 1).or_insert(1);
        (QuotaPermit(Some((self.clone(), caller.clone()))), held)
    }
}

impl Drop for QuotaPermit {
    fn drop(&mut self) {
        let Some((quota, caller)) = &self.0 else { return };
        let mut held = quota.held.lock();
        match held.get_mut(caller) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(held.remove(caller)),
        }
    }
}
