//! The server's background tasks, and the order in which they stop.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::server::NamedService;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::basics::supervise::supervise;
use crate::protocols::GrpcService;
use crate::runtime::{
    ChangePoller, CommitLoop, DamageHandler, Dispatcher, LeaseRenewer, LimitBroker, Replica,
    StatusReporter, Sweeper,
};
use crate::transport::RequestHandler;

/// How long each of the last two store calls may delay the exit when the store is down.
const SHUTDOWN_CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// Each task is restarted if it panics. Dropping this aborts them all.
pub(super) struct BackgroundTasks {
    pub(super) health: HealthReporter,
    replica: Arc<Replica>,
    /// The commit loop is kept apart, because it stops last.
    commit_loop: JoinSet<()>,
    stop_commits: CancellationToken,
    others: JoinSet<()>,
}

impl BackgroundTasks {
    /// A commit that the store refuses is tried again for `retry_limit`.
    pub(super) async fn start(
        handler: Arc<RequestHandler>,
        reporter: Arc<StatusReporter>,
        lease: Arc<LeaseRenewer>,
        damage_handler: DamageHandler,
        sweeper: Sweeper,
        retry_limit: Duration,
    ) -> Self {
        let health = HealthReporter::new();
        let stop_commits = CancellationToken::new();
        for name in ["liveness", GrpcService::NAME] {
            health.set_service_status(name, ServingStatus::Serving).await;
        }
        let replica = handler.tasks.replica.clone();
        let poller = ChangePoller { replica: replica.clone(), lease: lease.clone() };
        let broker = LimitBroker { replica: replica.clone(), lease: lease.clone() };
        let mut commit_loop = JoinSet::new();
        let mut others = JoinSet::new();

        let commits = (CommitLoop { replica: replica.clone(), retry_limit }, stop_commits.clone());
        spawn(&mut commit_loop, "commit loop", commits, |(commits, stop)| commits.run(stop));
        spawn(&mut others, "lease renewer", lease.clone(), LeaseRenewer::run);
        spawn(&mut others, "change poller", Arc::new(poller), ChangePoller::run);
        spawn(&mut others, "dispatcher", (replica.clone(), lease), |(replica, lease)| {
            Dispatcher::new(replica, lease).run()
        });
        spawn(&mut others, "limit broker", Arc::new(broker), LimitBroker::run);
        spawn(&mut others, "damage handler", Arc::new(damage_handler), DamageHandler::run);
        spawn(&mut others, "status reporter", reporter, StatusReporter::run);
        spawn(&mut others, "sweeper", Arc::new(sweeper), Sweeper::run);
        spawn(&mut others, "webhook dispatcher", handler.tasks.push.clone(), |it| it.run());
        spawn(&mut others, "stall watcher", handler.outgoing.clone(), |it| {
            it.cut_off_stalled_readers()
        });
        spawn(&mut others, "rate limit cleaner", handler.clone(), forget_idle_callers);
        spawn(&mut others, "health reporter", (handler, health.clone()), report_health);
        Self { health, replica, commit_loop, stop_commits, others }
    }

    /// Commits what is queued, and then hands this replica's work to the other replicas.
    pub(super) async fn stop(&mut self) {
        self.others.shutdown().await;
        self.stop_commits.cancel();
        if timeout(SHUTDOWN_CALL_TIMEOUT, self.commit_loop.join_next()).await.is_err() {
            tracing::warn!("the store did not take the last writes; none of them was acknowledged");
        }
        self.commit_loop.shutdown().await;
        if let Some(shared) = self.replica.store.shared()
            && !matches!(timeout(SHUTDOWN_CALL_TIMEOUT, shared.leave()).await, Ok(Ok(())))
        {
            tracing::warn!("cannot give up the lease; others will take over when it runs out");
        }
        self.replica.close();
    }
}

impl Drop for BackgroundTasks {
    fn drop(&mut self) {
        self.replica.shutdown.halt.cancel();
        self.replica.close();
    }
}

/// Spawns `run(state)`, and runs it again with a clone of `state` whenever it panics.
fn spawn<S, F>(
    tasks: &mut JoinSet<()>,
    name: &'static str,
    state: S,
    run: impl Fn(S) -> F + Send + Sync + 'static,
) where
    S: Clone + Send + Sync + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    tasks.spawn(supervise(name, move || run(state.clone())));
}

async fn report_health((handler, reporter): (Arc<RequestHandler>, HealthReporter)) {
    let tasks = &handler.tasks;
    let mut store = tasks.replica.health().0.subscribe();
    let mut reported = true;
    loop {
        let stopping = tasks.replica.shutdown.stopping.is_cancelled();
        let ready = tasks.is_ready();
        if std::mem::replace(&mut reported, ready) != ready {
            let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
            for name in ["", GrpcService::NAME] {
                reporter.set_service_status(name, status).await;
            }
        }
        if stopping {
            return;
        }
        tasks.replica.shutdown.stopping.run_until_cancelled(store.changed()).await;
    }
}

async fn forget_idle_callers(handler: Arc<RequestHandler>) {
    loop {
        sleep(Duration::from_secs(60)).await;
        if let Some((_, limiter)) = handler.tasks.rate.load().as_deref() {
            limiter.retain_recent();
            limiter.shrink_to_fit();
        }
    }
}
