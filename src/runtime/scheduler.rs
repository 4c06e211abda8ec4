//! Wakes the parked tasks whose wait is over, and cancels the children of tasks that have ended.
//!
//! The store alone knows what is due, so a parked task takes no memory here and any replica may wake it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{AgentTable, LogWriter, clock};
use crate::error::Kind;
use crate::store::{CLAIM_LIMIT, DueQuery, DueWork, Head, Scope};

/// How late a timer, or another replica's commit, may be noticed.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// No more tasks are woken for an agent, or for one of its callers, that has this many waiting for a slot.
const AGENT_BACKLOG: usize = 10_000;
const CALLER_BACKLOG: usize = 250;

/// An orphan that has not ended after this long is handed out again.
const CANCEL_RETRY: Duration = Duration::from_secs(5);

/// Cancels share the store's connections with clients' calls, which must not wait behind thousands.
const CANCELS_AT_ONCE: usize = 64;

pub(crate) struct Scheduler {
    pub(crate) writer: Arc<LogWriter>,
    pub(crate) agents: Arc<AgentTable>,
    pub(crate) draining: CancellationToken,
}

impl Scheduler {
    pub(crate) async fn run(self: Arc<Self>) {
        let mut canceling = JoinSet::new();
        while !self.draining.is_cancelled() {
            while canceling.try_join_next().is_some() {}
            let query = self.query(canceling.is_empty());
            if self.writer.health().check_writable().is_ok()
                && self.take_due(&query, &mut canceling).await
            {
                continue;
            }
            let has_children = self.agents.current().runners().any(|it| !it.1.callees.is_empty());
            // A poll reads past every due task of a busy caller, so it must not follow each commit.
            let is_cheap = query.busy.is_empty();
            tokio::select! {
                () = sleep(POLL_INTERVAL) => {}
                () = self.writer.parked.notified(), if is_cheap => {}
                () = self.writer.settled.notified(), if is_cheap && has_children => {}
                Some(_) = canceling.join_next(), if is_cheap => {}
            }
        }
        canceling.detach_all();
    }

    fn query(&self, wants_orphans: bool) -> DueQuery {
        // What an agent has no room for stays in the store, where another replica can take it.
        let mut ready = Vec::new();
        let mut busy = Vec::new();
        let agents = self.agents.current();
        for (name, runner) in agents.runners() {
            let (waiting, callers) = runner.capacity.backlog(CALLER_BACKLOG);
            ready.extend(
                (runner.capacity.size() > 0 && waiting < AGENT_BACKLOG).then(|| name.clone()),
            );
            busy.extend(
                callers.into_iter().map(|caller| Scope { tenant: name.as_str().into(), caller }),
            );
        }
        let now = clock();
        let served = if wants_orphans { agents.names() } else { Vec::new() };
        DueQuery { now, ready, busy, served, retry_at: now + CANCEL_RETRY.as_micros() as i64 }
    }

    /// Returns whether more tasks may be due to wake.
    async fn take_due(&self, query: &DueQuery, canceling: &mut JoinSet<()>) -> bool {
        let DueWork { mut woken, orphans } =
            self.writer.store.take_due(query).await.unwrap_or_else(|cause| {
                match cause.is_permanent() {
                    true => tracing::error!(%cause, "cannot wake parked tasks"),
                    false => tracing::debug!(%cause, "cannot wake parked tasks"),
                }
                // The call may still have given tasks to this replica.
                self.writer.request_rescan();
                DueWork::default()
            });
        let is_full = woken.len() >= CLAIM_LIMIT as usize;
        woken.sort_by_key(|head| head.at.stamp);
        for head in woken {
            if let Some(runner) = self.agents.runner(&head.scope.tenant) {
                runner.wake(head).await;
            }
        }
        if !orphans.is_empty() {
            let agents = self.agents.clone();
            let cancel = move |head| cancel_orphan(agents.clone(), head);
            canceling.spawn(stream::iter(orphans).for_each_concurrent(CANCELS_AT_ONCE, cancel));
        }
        is_full
    }
}

async fn cancel_orphan(agents: Arc<AgentTable>, Head { id, scope, .. }: Head) {
    if let Some(runner) = agents.runner(&scope.tenant)
        && let Err(cause) = runner.cancel(scope, id).await
        && cause.kind != Kind::TaskNotCancelable
    {
        tracing::warn!(task = %id, %cause, "cannot yet cancel a child whose parent has ended");
    }
}
