//! The one loop that takes work from the store: queued and woken turns, the turns and webhooks of
//! replicas that are gone, and children that must be canceled.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use metrics::counter;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::Permit;
use crate::error::Kind;
use crate::runtime::clock::clock_after;
use crate::runtime::end::cancel_undecided;
use crate::runtime::{LeaseRenewer, Replica, ServedAgent, Standing, cancel, clock, driver};
use crate::store::{AgentWork, Demand, Head, StoreError, Work};

/// How late a timer may be noticed, or any work of which nothing has told this replica.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// An orphan that has not ended after this long is handed out again.
const CANCEL_RETRY: Duration = Duration::from_secs(5);

/// Cancels share the store's connections with clients' calls, which must not wait behind thousands.
const CANCELS_AT_ONCE: usize = 64;

pub(crate) struct Dispatcher {
    replica: Arc<Replica>,
    lease: Arc<LeaseRenewer>,
    /// When to look next for work that has no live owner.
    next_takeover: Instant,
    rescan: Option<Rescan>,
    canceling: JoinSet<()>,
}

/// When a rescan of this replica's own work was last requested, and when one was last made.
struct Rescan {
    requested: Instant,
    made: Instant,
}

impl Dispatcher {
    pub(crate) fn new(replica: Arc<Replica>, lease: Arc<LeaseRenewer>) -> Self {
        Self {
            replica,
            lease,
            next_takeover: Instant::now(),
            rescan: None,
            canceling: JoinSet::new(),
        }
    }

    pub(crate) async fn run(mut self) {
        let replica = self.replica.clone();
        while !replica.shutdown.draining.is_cancelled() {
            if replica.health().check_writable().is_ok() && self.dispatch().await {
                continue;
            }
            tokio::select! {
                () = sleep(POLL_INTERVAL.min(self.lease.interval())) => {}
                () = replica.look_for_work.notified() => {}
                Some(_) = self.canceling.join_next() => {}
            }
        }
        self.canceling.detach_all();
    }

    /// Acquires what this replica has room for, and starts it. Returns whether more may be ready.
    async fn dispatch(&mut self) -> bool {
        let _tracked = self.replica.shutdown.tracker.token();
        let mut agents = self.replica.agents.all();
        agents.retain(|agent| agent.standing() != Standing::Retired);
        let demand = self.demand(&agents);
        let Work { agents: queued, lost, orphans, webhooks, mut has_more } =
            match self.replica.store.acquire(&demand).await {
                Ok(work) => work,
                Err(cause) => {
                    self.note_failure(&cause);
                    return false;
                }
            };
        if has_more && demand.takes_over {
            self.next_takeover = Instant::now();
        }
        self.recover(lost, webhooks.len(), demand.lists_own);
        for webhook in webhooks {
            self.replica.start_webhook(webhook, None);
        }
        for ((agent, asked), work) in agents.iter().zip(&demand.agents).zip(queued) {
            // If slots were offered and none was used, the queue has nothing for them.
            let may_take_more = asked.slots == 0 || !work.turns.is_empty();
            has_more |= self.start(agent, work) && may_take_more;
        }
        self.cancel_orphans(orphans);
        has_more
    }

    fn demand(&mut self, agents: &[Arc<ServedAgent>]) -> Demand {
        while self.canceling.try_join_next().is_some() {}
        let now = Instant::now();
        let seeks_lost_work = now >= self.next_takeover;
        if seeks_lost_work {
            self.next_takeover = now + self.lease.interval();
        }
        Demand {
            now: clock(),
            agents: agents.iter().map(|agent| agent.capacity.demand()).collect(),
            takes_over: seeks_lost_work && !self.lease.is_in_grace_period(),
            lists_own: seeks_lost_work && self.take_rescan(),
            orphans_retry_at: self.canceling.is_empty().then(|| clock_after(CANCEL_RETRY)),
        }
    }

    /// Whether to look for this replica's own work. A statement that timed out may still arrive,
    /// however late, and give it some. So a rescan is repeated, at ever longer intervals.
    fn take_rescan(&mut self) -> bool {
        let now = Instant::now();
        if self.replica.take_rescan_request() {
            self.rescan = Some(Rescan { requested: now, made: now });
            return true;
        }
        let Some(Rescan { requested, made }) = &mut self.rescan else { return false };
        let is_due = made.elapsed() > self.lease.lease.max(*made - *requested);
        if is_due {
            *made = now;
        }
        is_due
    }

    fn note_failure(&self, cause: &StoreError) {
        if cause.is_file_lost() {
            // This is the only write of an idle server, so its readiness depends on it.
            self.replica.health().set_writable(false);
        } else if cause.is_permanent() {
            tracing::error!(%cause, "cannot look for work");
        } else {
            tracing::debug!(%cause, "cannot look for work");
        }
        // The call may still have given work to this replica.
        self.replica.request_rescan();
    }

    /// Starts an agent's acquired turns. Returns whether it has both a free slot and a queue left.
    fn start(&self, agent: &Arc<ServedAgent>, AgentWork { turns, waiting }: AgentWork) -> bool {
        let is_draining = self.replica.shutdown.draining.is_cancelled();
        for head in turns {
            let caller = &head.scope.caller;
            let slot = agent.capacity.slot_for_acquired_turn(caller).filter(|_| !is_draining);
            let permit = slot.map(|slot| Permit::accepted(&self.replica, caller, slot));
            if permit.is_some() {
                agent.capacity.leave_queue(head.id);
            }
            driver::start_acquired(&self.replica, head, permit);
        }
        agent.capacity.set_queued(waiting)
    }

    fn recover(&self, mut lost: Vec<Head>, webhooks: usize, has_own_work: bool) {
        lost.sort_by_key(|head| head.at.stamp);
        let mut tasks = 0;
        for head in lost {
            tasks += u64::from(driver::take_over(&self.replica, head));
        }
        if tasks > 0 || (webhooks > 0 && !has_own_work) {
            tracing::info!(tasks, webhooks, "taking over work that has no live owner");
            counter!("a2ad_takeovers_total").increment(tasks);
        }
    }

    fn cancel_orphans(&mut self, orphans: Vec<Head>) {
        if orphans.is_empty() {
            return;
        }
        let replica = self.replica.clone();
        let cancel = move |head| cancel_orphan(replica.clone(), head);
        self.canceling.spawn(stream::iter(orphans).for_each_concurrent(CANCELS_AT_ONCE, cancel));
    }
}

async fn cancel_orphan(replica: Arc<Replica>, head: Head) {
    let id = head.id;
    let canceled = match head.is_task() {
        true => cancel(&replica, head.scope, id).await,
        false => cancel_undecided(&replica, &head).await,
    };
    if let Err(cause) = canceled
        && cause.kind != Kind::TaskNotCancelable
    {
        tracing::warn!(task = %id, %cause, "cannot yet cancel a task that was interrupted or whose parent has ended");
    }
}
