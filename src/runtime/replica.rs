//! What all the parts of one server process share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::clock::Stamps;
use super::limits::Limits;
use super::{AgentTable, Followers, LogReader, LogWriter, Quota, QuotaPermit};
use crate::store::{Store, StoreHealth, WebhookKey};

/// A webhook that this replica now owns. A new one already counts against its caller's quota.
pub(crate) type DueWebhook = (WebhookKey, Option<QuotaPermit>);

pub(crate) struct Replica {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) reader: Arc<LogReader>,
    pub(crate) writer: LogWriter,
    pub(crate) followers: Arc<Followers>,
    pub(crate) agents: AgentTable,
    pub(crate) limits: Limits,
    /// The prefixes of the names that the server gives to callers.
    pub(crate) schemes: OnceLock<Vec<&'static str>>,
    pub(crate) stamps: Stamps,
    pub(crate) shutdown: Shutdown,
    pub(crate) turn_quota: Arc<Quota>,
    pub(crate) webhook_quota: Arc<Quota>,
    /// Makes the dispatcher look for work now. Without it, the next poll finds the same work.
    pub(crate) look_for_work: Arc<Notify>,
    /// Signals that something new is known of an agent, which the other replicas need to hear.
    pub(super) habits_changed: Arc<Notify>,
    pub(super) runtime: Handle,
    /// The store bounds how many webhooks there can be.
    due_webhooks: mpsc::UnboundedSender<DueWebhook>,
    needs_rescan: AtomicBool,
}

pub(crate) struct ReplicaLimits {
    pub(crate) task_size: usize,
    pub(crate) caller_turns: Option<usize>,
    pub(crate) caller_webhooks: Option<usize>,
}

/// The stages by which a replica stops, in their order.
pub(crate) struct Shutdown {
    /// The server has been told to stop. That is when the drain begins, or the drain delay before it.
    pub(crate) stopping: CancellationToken,
    /// No more turns start.
    pub(crate) draining: CancellationToken,
    /// Tracks everything that a drain waits for.
    pub(crate) tracker: TaskTracker,
    /// Every turn that is left is stopped.
    pub(crate) halt: CancellationToken,
}

impl Replica {
    pub(crate) fn new(
        reader: Arc<LogReader>,
        limits: ReplicaLimits,
        due_webhooks: mpsc::UnboundedSender<DueWebhook>,
    ) -> Arc<Self> {
        let draining = CancellationToken::new();
        let shutdown = Shutdown {
            stopping: draining.child_token(),
            draining,
            tracker: TaskTracker::new(),
            halt: CancellationToken::new(),
        };
        Arc::new(Self {
            store: reader.store.clone(),
            writer: LogWriter::new(limits.task_size),
            followers: Followers::new(reader.clone()),
            reader,
            agents: AgentTable::default(),
            limits: Limits::default(),
            schemes: OnceLock::new(),
            stamps: Stamps::default(),
            shutdown,
            turn_quota: Quota::new("running tasks", limits.caller_turns),
            webhook_quota: Quota::new("webhooks", limits.caller_webhooks),
            look_for_work: Arc::default(),
            habits_changed: Arc::default(),
            runtime: Handle::current(),
            due_webhooks,
            needs_rescan: AtomicBool::new(false),
        })
    }

    pub(crate) fn health(&self) -> &StoreHealth {
        &self.reader.health
    }

    /// Makes the dispatcher look for work that the store says this replica owns, but nothing here runs.
    pub(crate) fn request_rescan(&self) {
        self.needs_rescan.store(true, Ordering::Relaxed);
    }

    pub(super) fn take_rescan_request(&self) -> bool {
        self.needs_rescan.swap(false, Ordering::Relaxed)
    }

    /// Starts a stored webhook's deliveries.
    pub(crate) fn start_webhook(&self, key: WebhookKey, permit: Option<QuotaPermit>) {
        // Nobody listens during shutdown, and then the next owner delivers it.
        let _ = self.due_webhooks.send((key, permit));
    }

    /// Fails every follower and writer that is left, so that nothing more is committed.
    pub(crate) fn close(&self) {
        self.followers.close();
        self.writer.close();
    }
}
