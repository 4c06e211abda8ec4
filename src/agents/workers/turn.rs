//! One turn on a worker: finding the worker, handing the turn over, and passing on what each side says.

use std::io::Write;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use prost::Message as _;
use tokio::time::timeout;
use tonic::async_trait;

use super::connection::{Received, Worker};
use super::pool::{Assignment, WorkerPool};
use super::{frames, step_frames};
use crate::agents::reports::{
    self, Action, Found, Recipient, Report, Reporter, StepReply, TurnEnd, TurnInput,
};
use crate::agents::stop::unless_stopped;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::proto::Task;
use crate::proto::worker::{FromServer, SettledChild};
use crate::runtime::worker_slots;
use crate::task::Interruption;
use crate::{AgentResult, BoxError, Incoming, StopReason, Stopped, Turn};

const SLOW_PONG: Duration = Duration::from_millis(500);
const LOST: &str = "The agent's worker stopped while the task was running.";
const STRANDED: &str = "The worker has lost its access, and no other can run the turn's child.";

pub(super) async fn run(pool: &WorkerPool, turn: Turn) -> AgentResult {
    // The turn has a slot, so it finds no room only if a worker has just left or taken another suspect.
    let Some(assignment) = hand_over(pool, &turn).await? else {
        return Ok(worker_slots::requeue(turn));
    };
    let outbox = TurnOutbox {
        worker: assignment.worker.clone(),
        turn: assignment.id,
        awaited_children: AtomicUsize::new(0),
    };
    let mut running = RunningTurn { assignment, outbox: outbox.into() };
    let result = reports::apply(turn, &mut running).await;
    if let Err(error) = &result {
        let reason = error.downcast_ref::<Stopped>().map_or(StopReason::Failed, Stopped::reason);
        running.outbox.stop(reason);
    }
    result
}

/// Sends the turn to a worker that is alive. Returns `None` if no worker has room.
async fn hand_over<'a>(
    pool: &'a WorkerPool,
    turn: &Turn,
) -> Result<Option<Assignment<'a>>, BoxError> {
    let input = TurnInput::read(turn).await?;
    let assignment = loop {
        let Some(assignment) = pool.assign(turn) else { return Ok(None) };
        if unless_stopped(turn, confirm(pool, &assignment.worker)).await? {
            break assignment;
        }
    };
    let worker = &assignment.worker;
    if worker.is_resumable {
        turn.declare_resumable().await?;
    }
    let is_rerun = turn.is_rerun();
    let mut frame = frames::encode_turn(input);
    frame.id = assignment.id;
    frame.retried_task_ids = turn.retried_task_ids().into();
    frame.trace = turn.trace_headers().map(|(name, value)| (name.into(), value.into())).collect();
    // The reads are boxed, so that a first message does not carry the space for them.
    if turn.task().is_some() && worker.starts_afresh && turn.wakes() == 0 {
        if is_rerun {
            Box::pin(turn.undo_artifacts()).await?;
        }
        frame.task = match worker.omits_past {
            true => Box::pin(turn.brief_task_before_message()).await?,
            false => Box::pin(turn.task_before_message()).await?,
        };
    } else if turn.task().is_some() && !worker.omits_past {
        frame.task = Box::pin(turn.task_with_past()).await?;
    }
    if is_rerun {
        frame.written_artifact_ids = Box::pin(turn.written_artifact_ids()).await?;
    }
    worker.send(FromServer { turns: vec![frame], ..Default::default() });
    Ok(Some(assignment))
}

/// Returns false if the worker is lost, or if it is slow to answer and another has room.
async fn confirm(pool: &WorkerPool, worker: &Worker) -> bool {
    let mut confirmed = pin!(worker.confirm());
    loop {
        if let Ok(is_alive) = timeout(SLOW_PONG, &mut confirmed).await {
            return is_alive;
        }
        worker.is_slow.store(true, Ordering::Relaxed);
        if pool.has_prompt_worker() {
            return false;
        }
    }
}

/// A turn that its worker has been sent.
struct RunningTurn<'a> {
    assignment: Assignment<'a>,
    outbox: Arc<TurnOutbox>,
}

impl Reporter for RunningTurn<'_> {
    async fn next(&mut self, turn: &Incoming) -> Result<Report, BoxError> {
        let received = match self.outbox.awaits_children() {
            true => Box::pin(self.receive_unless_stranded(turn)).await,
            false => self.assignment.reports.recv().await,
        };
        let Some((frame, _share)) = received else {
            return Box::pin(self.cut_short(turn)).await;
        };
        // A suspect that has finished a step is past whatever may have killed its last worker.
        if self.assignment.is_suspect && worker_slots::suspect(turn).is_none() {
            self.assignment.is_suspect = false;
            self.assignment.worker.suspects.remove(self.assignment.id);
        }
        if frame.reads_memory {
            turn.note_memory_use();
        }
        let size = frame.encoded_len();
        if size > HEAVY_BYTES {
            // The report keeps its share of the backlog meanwhile, so the worker is not read from.
            Box::pin(worker_slots::until_store_has_room(turn)).await;
        }
        let report = compute_if(size > HEAVY_BYTES, || frames::decode_report(frame)).await?;
        if let Some(Action::AwaitChild(_)) = report.action {
            self.assignment.lend();
            self.assignment.worker.suspects.begin_await(self.assignment.id);
            self.outbox.awaited_children.fetch_add(1, Ordering::Relaxed);
        }
        if matches!(&report.action, Some(Action::BeginStep(_, call)) if call.may_wait_long()) {
            self.assignment.lend();
        }
        Ok(report)
    }

    fn recipient(&self) -> Option<Arc<dyn Recipient>> {
        Some(self.outbox.clone())
    }
}

impl RunningTurn<'_> {
    /// Ends a turn whose worker will report no more, and tells operators why.
    async fn cut_short(&self, turn: &Incoming) -> Result<Report, BoxError> {
        let Assignment { worker, id, .. } = &self.assignment;
        let (cause, interruption) = match worker.loss() {
            Some(loss) => (
                loss.explain(&worker.name, worker.process.clone()).await,
                loss.interruption_of(*id),
            ),
            None => (STRANDED.into(), Interruption::Crash),
        };
        tracing::warn!(cause, "the turn was cut short");
        turn.diagnostics().write_all(cause.as_bytes())?;
        Ok(TurnEnd::CutShort(LOST.into(), interruption).into())
    }

    /// Waits for the next report of a turn that awaits children, or gives the turn up as lost.
    ///
    /// A worker that has lost its access is refused only once its turns have ended, and only then can it
    /// connect anew. If no other worker is there, a turn that awaits a child of its own agent never would end.
    async fn receive_unless_stranded(&mut self, turn: &Incoming) -> Option<Received> {
        let lease = self.assignment.pool.context.lease;
        loop {
            if let Ok(received) = timeout(lease, self.assignment.reports.recv()).await {
                return received;
            }
            if self.outbox.awaits_children()
                && self.assignment.is_revoked_with_no_successor()
                && worker_slots::has_queued_child(turn).await
            {
                self.outbox.stop(StopReason::Superseded);
                return None;
            }
        }
    }
}

/// Sends a worker what concerns one of its turns.
struct TurnOutbox {
    worker: Arc<Worker>,
    turn: u64,
    /// How many children the worker has asked for, and has not yet been sent.
    awaited_children: AtomicUsize,
}

impl TurnOutbox {
    fn awaits_children(&self) -> bool {
        self.awaited_children.load(Ordering::Relaxed) > 0
    }

    fn stop(&self, reason: StopReason) {
        let stops = vec![frames::encode_stop(self.turn, reason)];
        self.worker.send(FromServer { stops, ..Default::default() });
    }
}

#[async_trait]
impl Recipient for TurnOutbox {
    async fn answer(&self, found: Result<Found, BoxError>) {
        let answers = vec![frames::encode_answer(self.turn, found)];
        self.worker.answer(FromServer { answers, ..Default::default() }).await;
    }

    async fn step_reply(&self, call: u64, number: u32, reply: StepReply) {
        let step_replies = vec![step_frames::encode_reply(self.turn, call, number, reply)];
        self.worker.answer(FromServer { step_replies, ..Default::default() }).await;
    }

    async fn child_settled(&self, key: String, child: Task) {
        self.worker.suspects.end_await(self.turn).await;
        let settled_children = vec![SettledChild { turn: self.turn, key, task: Some(child) }];
        self.worker.answer(FromServer { settled_children, ..Default::default() }).await;
        self.awaited_children.fetch_sub(1, Ordering::Relaxed);
    }
}
