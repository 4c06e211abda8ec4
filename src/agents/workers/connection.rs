//! One worker's connection: passing its reports to their turns, batching what it is sent, and
//! noticing when it is gone.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::FutureExt;
use parking_lot::Mutex;
use prost::Message as _;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::codegen::BoxStream;
use tonic::{Status, Streaming};
use tracing::Instrument;

use super::loss::{LocalProcess, Loss};
use super::pool::{Membership, WorkerPool};
use super::suspects::Suspects;
use crate::error::Error;
use crate::proto::worker::{FromServer, FromWorker, Report, Welcome};
use crate::runtime::{NewWorker, Revoked};

/// A worker is not read from while this many bytes of its reports wait for their turns.
const BACKLOG_BYTES: usize = 4 << 20;
/// How many answers may wait to be sent to one worker.
const UNSENT_ANSWERS: usize = 16;
/// Nothing more is added to a batch of this size.
const BATCH_BYTES: usize = 1 << 20;
/// A worker that was heard from this recently is given a turn without being pinged first.
const RECENTLY: Duration = Duration::from_millis(10);

/// After a batch of turns, the next turns wait this long at most for the worker to say something. A
/// busy worker thus gets fewer and larger batches, which cost it less, and a lone turn never waits.
const BATCHING_TIME: Duration = Duration::from_millis(5);

/// The cause of a worker's loss if its connection is closed before any error has been read from it.
const BROKEN: &str = "its stream broke";

/// A report, with its batch's share of the worker's backlog.
pub(super) type Received = (Report, Arc<OwnedSemaphorePermit>);

type Unsent = (FromServer, Option<OwnedSemaphorePermit>);

pub(super) struct Worker {
    pub(super) name: String,
    /// The worker's slots and `answers` bound what can wait here.
    outbox: mpsc::UnboundedSender<Unsent>,
    answers: Arc<Semaphore>,
    turns: Mutex<HashMap<u64, mpsc::UnboundedSender<Received>>>,
    became_idle: Notify,
    last_heard: watch::Sender<Instant>,
    /// It has kept a turn waiting for a pong, and has not been heard from since.
    pub(super) is_slow: AtomicBool,
    pub(super) omits_past: bool,
    pub(super) starts_afresh: bool,
    pub(super) is_resumable: bool,
    last_ping: AtomicU64,
    last_pong: watch::Sender<u64>,
    pub(super) suspects: Suspects,
    pub(super) process: Option<LocalProcess>,
    /// This is set before the worker's turns are cut short. It holds `None` if the worker has drained.
    ending: OnceLock<Option<Loss>>,
    lost: CancellationToken,
}

/// Adds a worker to the pool, and returns the stream of what it is sent.
pub(super) fn open(
    pool: &Arc<WorkerPool>,
    NewWorker { hello, messages }: NewWorker,
    revoked: Revoked,
    process: Option<LocalProcess>,
) -> Result<BoxStream<FromServer>, Status> {
    let context = &pool.context;
    if context.draining.is_cancelled() {
        return Err(Error::draining().into());
    }
    context.habits.hear(&hello);
    let (outbox, mut unsent) = mpsc::unbounded_channel();
    let worker = Arc::new(Worker {
        name: format!("{:.100}", hello.name),
        outbox,
        answers: Arc::new(Semaphore::new(UNSENT_ANSWERS)),
        turns: Mutex::default(),
        became_idle: Notify::new(),
        last_heard: watch::Sender::new(Instant::now()),
        is_slow: AtomicBool::new(false),
        omits_past: hello.omit_past,
        starts_afresh: hello.start_afresh,
        is_resumable: hello.resumable,
        last_ping: AtomicU64::new(0),
        last_pong: watch::Sender::new(0),
        suspects: Suspects::new(context.lease),
        process,
        ending: OnceLock::new(),
        lost: CancellationToken::new(),
    });
    let welcome = Welcome {
        lease_millis: context.lease.as_millis() as u64,
        size_limit: context.size_limit as u64,
        server_version: env!("CARGO_PKG_VERSION").into(),
        has_steps: true,
    };
    let welcome = FromServer { welcome: Some(welcome), ..Default::default() };
    let agent = &*context.agent;
    let name = &*worker.name;
    let span = tracing::info_span!(parent: None, "worker", tenant = agent, name);
    span.in_scope(|| tracing::info!(slots = hello.slots, "a worker has connected"));
    let mut heard = worker.last_heard.subscribe();
    let mut hold_until = Instant::now();
    let membership = pool.join(worker, hello.slots as usize, hello.card.unwrap_or_default());
    // This is spawned, since the stream is not polled while a frozen worker reads nothing.
    let served = tokio::spawn(serve(membership, messages, revoked).instrument(span));
    let mut served = AbortOnDropHandle::new(served);
    Ok(Box::pin(async_stream::stream! {
        yield Ok(welcome);
        let ending = loop {
            let first = tokio::select! {
                biased;
                Some((first, _)) = unsent.recv() => first,
                ending = &mut served => break ending,
            };
            if !first.turns.is_empty() && Instant::now() < hold_until {
                let _ = timeout_at(hold_until, heard.changed()).await;
            }
            let batch = fill_batch(first, &mut unsent);
            if !batch.turns.is_empty() {
                heard.mark_unchanged();
                hold_until = Instant::now() + BATCHING_TIME;
            }
            yield Ok(batch);
        };
        if let Err(status) = ending.unwrap_or_else(|_| Err(Status::internal("the connection broke"))) {
            yield Err(status);
        }
    }))
}

fn fill_batch(mut batch: FromServer, unsent: &mut mpsc::UnboundedReceiver<Unsent>) -> FromServer {
    let mut bytes = batch.encoded_len();
    while bytes < BATCH_BYTES
        && let Ok((more, _)) = unsent.try_recv()
    {
        bytes += more.encoded_len();
        batch.ping = batch.ping.max(more.ping);
        batch.turns.extend(more.turns);
        batch.answers.extend(more.answers);
        batch.stops.extend(more.stops);
        batch.abandoned.extend(more.abandoned);
        batch.settled_children.extend(more.settled_children);
        batch.step_replies.extend(more.step_replies);
    }
    batch
}

/// Keeps the worker in the pool until it is lost, or until it has drained.
async fn serve(
    membership: Membership,
    messages: Streaming<FromWorker>,
    revoked: Revoked,
) -> Result<(), Status> {
    let worker = &membership.worker;
    let context = &membership.pool.context;
    let leaving = CancellationToken::new();
    let drain = async {
        let revoked = async {
            let ending = revoked.await;
            if ending.is_err() {
                membership.revoke();
            }
            ending
        };
        let mut revoked = pin!(revoked.fuse());
        let ending = tokio::select! {
            () = leaving.cancelled() => Ok(()),
            () = context.draining.cancelled() => Err(Error::draining().into()),
            ending = &mut revoked => ending,
        };
        // A worker that is draining already can still lose its access.
        let mut drained = pin!(membership.drain());
        tokio::select! {
            () = &mut drained => {}
            _ = revoked => drained.await,
        }
        if leaving.is_cancelled() { Ok(()) } else { ending }
    };
    let keep_alive = async {
        loop {
            sleep(context.lease / 4).await;
            worker.ping();
        }
    };
    let lost = tokio::select! {
        ending = drain => {
            worker.ending.get_or_init(|| None);
            tracing::info!(reason = ending.as_ref().err().map(Status::message), "a worker has drained");
            return ending;
        }
        lost = worker.read(messages, context.lease, &leaving) => lost,
        never = keep_alive => never,
    };
    if let Some(status) = lost {
        worker.note_loss(&format!("{BROKEN} ({:.300})", status.message()));
        return Err(status);
    }
    worker.note_loss(&format!(
        "it was silent for most of the lease of {:?}, as when it is frozen or cut off, or a native call holds its interpreter's lock",
        context.lease
    ));
    if let Some(process) = &worker.process {
        process.silent.cancel();
    }
    Err(Status::unavailable("the worker was silent for too long"))
}

/// Waits for most of a lease, so that the worker's turns are cut short within it. The time is counted
/// in steps, so that a pause of the server itself does not count as the worker's silence.
async fn unless_silent(
    messages: &mut Streaming<FromWorker>,
    lease: Duration,
) -> Option<Result<Option<FromWorker>, Status>> {
    for _ in 0..7 {
        if let Ok(received) = timeout(lease / 8, messages.message()).await {
            return Some(received);
        }
    }
    None
}

impl Worker {
    /// Reads until the connection fails, and returns why. `None` means that the worker fell silent.
    async fn read(
        &self,
        mut messages: Streaming<FromWorker>,
        lease: Duration,
        leaving: &CancellationToken,
    ) -> Option<Status> {
        let backlog = Arc::new(Semaphore::new(BACKLOG_BYTES));
        loop {
            let batch = match unless_silent(&mut messages, lease).await? {
                Ok(Some(batch)) => batch,
                Ok(None) => return Some(Status::aborted("the worker ended its stream")),
                Err(cause) => return Some(cause),
            };
            self.last_heard.send_replace(Instant::now());
            self.is_slow.store(false, Ordering::Relaxed);
            self.last_pong.send_if_modified(|pong| {
                std::mem::replace(pong, batch.pong.max(*pong)) < batch.pong
            });
            if batch.draining {
                leaving.cancel();
                if let Some(process) = &self.process {
                    process.leaving.cancel();
                }
            }
            let bytes = batch.encoded_len() + size_of_val(&*batch.reports);
            let mut share =
                pin!(backlog.clone().acquire_many_owned(bytes.min(BACKLOG_BYTES) as u32));
            let share = loop {
                match timeout(lease * 7 / 8, &mut share).await {
                    Ok(share) => break share,
                    // Its turns wait for it to read their answers, rather than for the store.
                    Err(_) if self.answers.available_permits() == 0 => return None,
                    Err(_) => {}
                }
            };
            let share = Arc::new(share.ok()?);
            let turns = self.turns.lock();
            for report in batch.reports {
                // A turn that is over takes no more reports.
                if let Some(turn) = turns.get(&report.turn) {
                    let _ = turn.send((report, share.clone()));
                }
            }
        }
    }

    pub(super) fn send(&self, batch: FromServer) {
        // If the connection is gone, each turn learns that from the end of its reports.
        let _ = self.outbox.send((batch, None));
    }

    /// Waits while the worker is not reading its answers.
    pub(super) async fn answer(&self, batch: FromServer) {
        if let Some(Ok(permit)) =
            self.lost.run_until_cancelled(self.answers.clone().acquire_owned()).await
        {
            let _ = self.outbox.send((batch, Some(permit)));
        }
    }

    fn ping(&self) -> u64 {
        let ping = self.last_ping.fetch_add(1, Ordering::Relaxed) + 1;
        self.send(FromServer { ping, ..Default::default() });
        ping
    }

    /// Waits until the worker shows that it is alive now. Returns false if it is lost instead.
    pub(super) async fn confirm(&self) -> bool {
        if self.last_heard.borrow().elapsed() > RECENTLY {
            let ping = self.ping();
            let mut pongs = self.last_pong.subscribe();
            drop(self.lost.run_until_cancelled(pongs.wait_for(|pong| *pong >= ping)).await);
        }
        !self.lost.is_cancelled()
    }

    pub(super) fn add_turn(&self, id: u64) -> mpsc::UnboundedReceiver<Received> {
        let (sender, reports) = mpsc::unbounded_channel();
        self.turns.lock().insert(id, sender);
        reports
    }

    pub(super) fn remove_turn(&self, id: u64) {
        let mut turns = self.turns.lock();
        turns.remove(&id);
        if turns.is_empty() {
            self.became_idle.notify_one();
        }
    }

    pub(super) async fn idle(&self) {
        while !self.turns.lock().is_empty() {
            self.became_idle.notified().await;
        }
    }

    /// Records and logs why the worker is lost, unless its ending is known already.
    fn note_loss(&self, cause: &str) {
        self.ending.get_or_init(|| {
            tracing::warn!(cause, turns = self.turns.lock().len(), "a worker is lost");
            Some(Loss { cause: cause.into(), suspects: self.suspects.at_work() })
        });
    }

    pub(super) fn loss(&self) -> Option<&Loss> {
        self.ending.get()?.as_ref()
    }

    /// Cuts short any turns that the worker still has.
    pub(super) fn leave(&self) {
        self.note_loss(BROKEN);
        self.lost.cancel();
        self.turns.lock().clear();
    }
}
