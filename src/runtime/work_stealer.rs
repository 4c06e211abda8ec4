//! Takes an agent's turns out of other replicas' queues, whenever its workers have room here.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{AgentRunner, AgentTable, LeaseRenewer, LogWriter};

pub(crate) struct WorkStealer {
    pub(crate) writer: Arc<LogWriter>,
    pub(crate) lease: Arc<LeaseRenewer>,
    pub(crate) agents: Arc<AgentTable>,
    pub(crate) draining: CancellationToken,
}

impl WorkStealer {
    pub(crate) async fn run(self: Arc<Self>) {
        while self.writer.store.shared().is_some() && !self.draining.is_cancelled() {
            let agents = self.agents.current();
            let stop = self.draining.child_token();
            let stop_at_reload = async {
                stop.run_until_cancelled(agents.replaced.cancelled()).await;
                stop.cancel();
            };
            let mut loops = Vec::new();
            for (tenant, runner) in agents.runners() {
                if runner.rules.has_workers {
                    loops.push(self.steal_for(tenant, runner, &stop));
                }
            }
            tokio::join!(join_all(loops), stop_at_reload);
        }
    }

    /// `stop` never interrupts a call to the store, which may have given turns to this replica.
    async fn steal_for(&self, tenant: &str, runner: &Arc<AgentRunner>, stop: &CancellationToken) {
        let Some(shared) = self.writer.store.shared() else { return };
        let mut others_wrote = self.writer.others_wrote.subscribe();
        while !stop.is_cancelled() {
            // Without a free slot, this waits in line as a turn does, and then has room for one.
            let mut slot =
                (runner.capacity.free() == 0).then(|| runner.capacity.take_placeholder());
            if let Some(place) = &mut slot
                && stop.run_until_cancelled(place.taken()).await.is_none()
            {
                return;
            }
            let room = runner.capacity.free().max(1);
            others_wrote.mark_unchanged();
            let taken = shared.take_queued(tenant, room as i64).await.map(|mut heads| {
                heads.sort_by_key(|head| head.at.stamp);
                let count = heads.len();
                heads.into_iter().for_each(|head| runner.take_over(head, slot.take()));
                count
            });
            drop(slot);
            match taken {
                Ok(0) => {
                    stop.run_until_cancelled(timeout(self.lease.lease, others_wrote.changed()))
                        .await;
                }
                Ok(_) => {}
                Err(cause) => {
                    tracing::debug!(%cause, "cannot look for queued turns");
                    self.writer.request_rescan();
                    sleep(self.lease.interval()).await;
                }
            }
        }
    }
}
