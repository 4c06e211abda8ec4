//! The schedules that this replica has, and how a new list of them takes their place.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::ticker::Ticker;
use super::{Plan, now};
use crate::basics::backoff::Backoff;
use crate::basics::supervise::supervise;
use crate::store::{ScheduleRow, ScheduleStore, StoreResult};
use crate::transport::RequestHandler;

/// How many calls to the store all schedules make at once.
const STORE_CALLS: usize = 4;

pub(crate) struct Scheduler {
    handler: Arc<RequestHandler>,
    store_calls: Arc<Semaphore>,
    running: Mutex<Running>,
}

#[derive(Default)]
struct Running {
    tickers: BTreeMap<String, (Arc<Ticker>, AbortOnDropHandle<()>)>,
    /// The task that marks the rows of removed schedules.
    cleanup: Option<AbortOnDropHandle<()>>,
}

impl Scheduler {
    pub(crate) fn new(handler: Arc<RequestHandler>) -> Arc<Self> {
        let store_calls = Arc::new(Semaphore::new(STORE_CALLS));
        Arc::new(Self { handler, store_calls, running: Mutex::default() })
    }

    /// Runs these schedules from now on, and returns the names of those that are new, changed or gone.
    pub(crate) fn configure(&self, plans: Vec<Plan>) -> Vec<String> {
        let mut running = self.running.lock();
        let mut earlier = std::mem::take(&mut running.tickers);
        let mut changed = Vec::new();
        for plan in plans {
            let name = plan.name.clone();
            let kept = earlier.remove(&name).filter(|it| it.0.plan.schedule == plan.schedule);
            if kept.is_none() {
                changed.push(name.clone());
            }
            running.tickers.insert(name, kept.unwrap_or_else(|| self.start(plan)));
        }
        changed.extend(earlier.into_keys());

        let names = BTreeSet::from_iter(running.tickers.keys().cloned());
        let store = self.handler.tasks.replica.store.clone();
        running.cleanup = Some(self.spawn(async move {
            let mut backoff = Backoff::short();
            while mark_removed(store.schedules(), &names).await.is_err() {
                backoff.wait().await;
            }
        }));
        changed
    }

    /// In order of name.
    #[cfg(feature = "admin")]
    pub(crate) fn tickers(&self) -> Vec<Arc<Ticker>> {
        self.running.lock().tickers.values().map(|it| it.0.clone()).collect()
    }

    fn start(&self, plan: Plan) -> (Arc<Ticker>, AbortOnDropHandle<()>) {
        let handler = self.handler.clone();
        let store_calls = self.store_calls.clone();
        let ticker = Arc::new(Ticker { plan, handler, since: now(), store_calls });
        let supervised = ticker.clone();
        let run = move || {
            let ticker = supervised.clone();
            async move { ticker.run().await }
        };
        (ticker, self.spawn(supervise("schedule", run)))
    }

    /// The work ends as soon as the server begins to stop.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
        let replica = self.handler.tasks.replica.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::select! {
                biased;
                () = replica.shutdown.stopping.cancelled() => {}
                () = replica.shutdown.halt.cancelled() => {}
                () = work => {}
            }
        }))
    }
}

/// Makes a removed schedule start from now if it comes back. Its row stays, since other replicas may
/// still have the schedule.
async fn mark_removed(store: &dyn ScheduleStore, kept: &BTreeSet<String>) -> StoreResult<()> {
    for mut row in store.all().await?.into_iter().filter(|it| !kept.contains(&it.name)) {
        while !row.timing.is_empty()
            && !store.put(ScheduleRow { timing: String::new(), ..row.clone() }).await?
        {
            row = store.get(&row.name).await?.unwrap_or_default();
        }
    }
    Ok(())
}
