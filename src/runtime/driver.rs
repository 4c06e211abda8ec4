//! Takes a turn that has a slot to its agent: a new one, one from the queue, or one that was taken over.

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;

use super::attempt::{Attempt, PriorState};
use super::queue::{Admission, Permit, admit_accepted};
use super::{
    DAMAGED, Read, Refused, Replica, ServedAgent, Staged, StopSignal, TaskWriter, WriteId, clock,
    end, worker_slots,
};
use crate::basics::backoff::Backoff;
use crate::basics::budget::Reservation;
use crate::basics::offload::offload_if;
use crate::basics::supervise::catch_panic;
use crate::error::{Error, Kind, Result};
use crate::store::{Head, LineEntry, Version};
use crate::task::{
    Artifacts, Input, Phase, Rerun, StopReason, TurnRequest, TurnState, View, WaitChange,
};

/// A turn that holds this much memory runs off the runtime's threads.
const HEAVY_TURN_BYTES: usize = 4 << 20;

/// One turn on this replica. Once it is stopped, its inputs are refused.
#[derive(Clone)]
pub(super) struct TurnDriver {
    pub(super) agent: Arc<ServedAgent>,
    pub(super) writer: Arc<TaskWriter>,
    pub(super) stop: StopSignal,
}

/// Stores a first message or an answer that follows event `after`, if the turn's state allows it.
/// A turn that was admitted to start then runs in a tokio task of its own, whatever becomes of the caller.
pub(super) fn start_new(
    agent: &Arc<ServedAgent>,
    writer: &Arc<TaskWriter>,
    request: Arc<TurnRequest>,
    admission: Admission,
    line_entry: Option<LineEntry>,
) -> Result<WriteId, Refused> {
    let (permit, place) = match admission {
        Admission::Start(permit) => (Some(permit), None),
        Admission::Queue(place) => (None, place),
    };
    let after = request.after;
    let input = Input::Message { request: request.clone(), after, has_slot: permit.is_some() };
    let is_resumable = agent.code.is_resumable();
    let (write, _) = writer.apply(
        None,
        input,
        Staged { line_entry, place, is_resumable, ..Staged::default() },
    )?;
    if let Some(permit) = permit {
        let turn = TurnDriver::new(agent.clone(), writer.clone());
        spawn_for(writer.clone(), turn.run_new(request, permit));
    }
    Ok(write)
}

/// Starts a turn that this replica has acquired from the queue. Without a permit, it is put back.
pub(super) fn start_acquired(replica: &Arc<Replica>, head: Head, permit: Option<Permit>) {
    let Some(agent) = replica.agents.get(&head.scope.agent) else { return };
    let version = head.version;
    let turn = TurnDriver::new(agent, TaskWriter::continuing(replica, head));
    spawn_for(turn.writer.clone(), async move {
        // The writer that queued or parked the turn may not have heard of its own commit yet.
        if let Some(earlier) = turn.replica().writer.active(turn.writer.id) {
            earlier.flushed().await;
        }
        turn.register(version).then_some(())?;
        let Some(permit) = permit else { return turn.apply(Input::PutBack) };
        if !worker_slots::has_place_for(&turn) {
            return turn.apply(Input::Postpone);
        }
        turn.run_acquired(permit).await
    });
}

/// Recovers a turn that the store says this replica owns. Returns false if it is running here already.
pub(super) fn take_over(replica: &Arc<Replica>, head: Head) -> bool {
    let Some(agent) = replica.agents.get(&head.scope.agent) else { return false };
    let version = head.version;
    let is_undecided = head.at.seq == 0;
    let is_canceling = head.turn.is_some_and(|turn| turn.phase == Phase::Canceling);
    let turn = TurnDriver::new(agent, TaskWriter::continuing(replica, head));
    if !turn.register(version) {
        return false;
    }
    if is_canceling && turn.apply(Input::Cancel).is_some() {
        return true;
    }
    // The head may be stale, and then this writer must not stand in the way of an answer.
    turn.writer.verify_ownership();
    turn.writer.client_left.notify_one();
    let tracked = replica.shutdown.tracker.token();
    spawn_for(turn.writer.clone(), async move {
        let _tracked = tracked;
        if is_undecided { turn.recover_undecided().await } else { turn.recover().await }
    });
    true
}

/// Queues the turns that have outlasted the drain, once their agents have been stopped. A takeover
/// could not tell them from those of a server that has crashed.
pub(crate) fn queue_drained_turns(replica: &Replica) {
    for writer in replica.writer.active_writers() {
        let Some(agent) = replica.agents.get(&writer.scope.agent) else { continue };
        let max_attempts = agent.rules.max_attempts;
        let rerun = Rerun { max_attempts, rejoins: false, awaits_worker: agent.workers.is_some() };
        // A turn that is refused has ended, or is left for a takeover.
        let _ = writer.apply(None, Input::Drained(rerun), Staged::default());
    }
}

/// Spawns a turn's work. If that panics, the task is recovered as after a crash.
fn spawn_for<T>(writer: Arc<TaskWriter>, work: impl Future<Output = T> + Send + 'static) {
    tokio::spawn(catch_panic(work).map(move |ended| {
        if let Err(cause) = ended {
            tracing::error!(%cause, task = %writer.id, "recovering a turn that broke");
            writer.abort_after_panic();
        }
    }));
}

impl TurnDriver {
    pub(super) fn new(agent: Arc<ServedAgent>, writer: Arc<TaskWriter>) -> Self {
        let stop = writer.read(|task| task.stop.clone());
        Self { agent, writer, stop }
    }

    pub(super) fn replica(&self) -> &Arc<Replica> {
        &self.writer.replica
    }

    /// Makes this turn's writer its task's active one, given the version that the store has.
    ///
    /// If a stale writer is still registered, this returns false and makes that one commit. Its
    /// version check fails, and the rescan that follows recovers the task.
    fn register(&self, version: Version) -> bool {
        let writers = &self.replica().writer;
        while !writers.register(&self.writer) {
            if let Some(earlier) = writers.active(self.writer.id) {
                earlier.verify_unless_at(version);
                return false;
            }
        }
        true
    }

    /// Queues a task's turn again, or ends it if it may not run again.
    async fn recover(&self) -> Option<()> {
        let checkpoint = || self.replica().reader.checkpoint(self.writer.id);
        let rejoins = self.agent.code.rejoins() && self.retry_or_fail(checkpoint).await?.is_some();
        let rerun = Rerun { rejoins, ..self.announce_rerun(false) };
        self.span()
            .in_scope(|| self.apply(Input::Takeover { undecided: None, has_slot: false, rerun }))
    }

    /// Recovers a first message that has not become a task. It stays undecided only if it runs at once.
    async fn recover_undecided(self) -> Option<()> {
        let read = || self.replica().reader.request(&self.writer.scope, self.writer.id);
        let (request, reserved) = self.retry_or_fail(read).await?;
        let admission = admit_accepted(&self.agent, &self.writer, false);
        let has_slot = matches!(admission, Admission::Start(_));
        let max_attempts = self.agent.rules.max_attempts;
        let rerun = Rerun { max_attempts, rejoins: false, awaits_worker: false };
        let input = Input::Takeover { undecided: Some(request.clone()), has_slot, rerun };
        self.span().in_scope(|| self.apply(input))?;
        let Admission::Start(permit) = admission else { return None };
        self.run_new(request, Permit { reserved: Some(reserved.into()), ..permit }).await
    }

    /// Counts this turn as about to be queued again, and returns the terms on which it may be. If it
    /// `holds_slot`, it is about to free that.
    pub(super) fn announce_rerun(&self, holds_slot: bool) -> Rerun {
        let ServedAgent { rules, capacity, workers, .. } = &*self.agent;
        let awaits_worker = workers.is_some() && !capacity.expect_rerun(holds_slot);
        Rerun { max_attempts: rules.max_attempts, rejoins: false, awaits_worker }
    }

    /// Runs a turn whose request is in memory, once its attempt is counted on disk.
    async fn run_new(self, request: Arc<TurnRequest>, mut permit: Permit) -> Option<()> {
        if !self.writer.flushed().await {
            return None;
        }
        if self.has_no_past(&request) {
            return self.run(request, PriorState::default(), permit).await;
        }
        // The reads are boxed, so that the common first message does not carry the space for them.
        let (request, prior) = match Box::pin(self.read_prior(Some(request))).await {
            Ok(read) => read,
            Err(_) => {
                // A turn that waits for memory holds none, so that two cannot keep it from each other.
                permit.reserved = None;
                Box::pin(self.retry_or_fail(|| self.read_prior(None))).await?
            }
        };
        self.run(request, prior, permit).await
    }

    /// Runs a turn from the queue. Reading it back may wait for memory, so its attempt is counted only
    /// after that. A crash or a drain meanwhile costs it nothing.
    async fn run_acquired(self, permit: Permit) -> Option<()> {
        let line_entry = self.pass_line().await?;
        let draining = &self.replica().shutdown.draining;
        let read = draining.run_until_cancelled(self.retry_or_fail(|| self.read_prior(None))).await;
        let Some(read) = read else { return self.apply(Input::PutBack) };
        let (request, mut prior) = read?;
        let wait = prior.waits.look(clock());
        let start = Input::Start { wait, rejoins: self.agent.code.rejoins() };
        let is_resumable = self.agent.code.is_resumable();
        self.apply_with(start, Staged { line_entry, is_resumable, ..Staged::default() })?;
        if let Some(WaitChange::End { woken_by, seen }) = wait {
            prior.woken_by = Some(woken_by);
            prior.waits.seen = seen;
        }
        let started = self.writer.read(|it| it.progress.at);
        if let Some(task) = prior.task.as_mut().filter(|task| task.state() != started.state) {
            task.status = Some(started.status(None));
        }
        if !self.writer.flushed().await {
            return None;
        }
        self.run(request, prior, permit).await
    }

    async fn run(self, request: Arc<TurnRequest>, prior: PriorState, permit: Permit) -> Option<()> {
        let Permit { slot: _slot, quota, reserved, tracked: _tracked, batches_output } = permit;
        if self.stop.reason().is_some() {
            return None;
        }
        let held = reserved.as_deref().into_iter().chain(&prior.reserved).map(Reservation::bytes);
        let is_heavy = held.sum::<usize>() > HEAVY_TURN_BYTES;
        self.writer.hold_back(batches_output);
        let writer = self.writer.clone();
        offload_if(is_heavy, pin!(Attempt::run(self, request, prior, quota))).await;
        // A large ending keeps the slot until the store takes it, so that endings cannot pile up.
        writer.wait_for_room().await;
        Some(())
    }

    /// Whether no earlier turn or attempt can have left anything for this one to read.
    fn has_no_past(&self, request: &TurnRequest) -> bool {
        let is_first_attempt = |state: &TurnState| {
            matches!(
                state,
                TurnState::Undecided { .. }
                    | TurnState::Acquired { attempts: 0 }
                    | TurnState::Running { attempt: 1 }
            )
        };
        request.is_first_message() && self.writer.read(|it| is_first_attempt(&it.turn))
    }

    async fn read_prior(
        &self,
        request: Option<Arc<TurnRequest>>,
    ) -> Result<(Arc<TurnRequest>, PriorState)> {
        let Self { agent, writer, .. } = self;
        let reader = &writer.replica.reader;
        let (request, mut reserved) = match request {
            Some(request) => (request, reader.budget.open(&writer.scope.caller)),
            None => reader.request(&writer.scope, writer.id).await?,
        };
        if let Some(answer) = request.answer.as_ref().filter(|_| reserved.bytes() == 0) {
            // The sender's reservation covers only what it sent.
            reserved.try_resize(answer.on_timeout.len())?;
        }
        if self.has_no_past(&request) {
            return Ok((request, PriorState { reserved: Some(reserved), ..PriorState::default() }));
        }
        let waits = async { Ok::<_, Error>(reader.store.wait_state(writer.id).await?) };
        let found = reader.find(&writer.scope, writer.id);
        let ((head, rows), checkpoint, waits) =
            tokio::try_join!(found, reader.checkpoint(writer.id), waits)?;
        if let Some(checkpoint) = &checkpoint {
            let need = reserved.bytes() + reader.charge_for(checkpoint);
            reserved.try_resize(need.min(reader.budget.largest_estimate()))?;
        }
        // If the task has gone on without this replica, the request that was read may be a later turn's.
        // This write then loses, which stops the turn.
        writer.verify_unless_at(head.version);
        writer.flushed().await;
        let view = if agent.code.reads_past() { agent.rules.input() } else { View::BRIEF };
        let task = reader.decoded(Read { rows, ..Read::of(&head, &view) }, &mut reserved).await?;
        let artifact_ids: Vec<_> = match view.artifacts {
            Artifacts::All => task.artifacts.iter().map(|it| it.artifact_id.clone()).collect(),
            _ => {
                let index = reader.artifact_index(&head).await?;
                index.entries.into_iter().map(|entry| entry.header.id).collect()
            }
        };
        let task = Some(Box::new(task));
        writer.add_artifact_ids(artifact_ids.into_iter());
        let reserved = Some(reserved);
        let woken_by = waits.woken_by.filter(|_| request.wakes > 0);
        Ok((request, PriorState { task, checkpoint, woken_by, waits, reserved }))
    }

    /// Retries a call to the store through an outage or a lack of memory, so that neither costs an
    /// attempt. A permanent error fails the task. Returns `None` once the turn is over.
    pub(super) async fn retry_or_fail<T, F>(&self, call: impl Fn() -> F) -> Option<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut backoff = Backoff::short();
        loop {
            let result = tokio::select! {
                biased;
                () = self.stop.stopped() => break,
                result = call() => result,
            };
            match result {
                Ok(found) => return Some(found),
                Err(error) if error.is_transient() => backoff.wait().await,
                Err(error) if error.kind == Kind::TooLarge => {
                    let text = format!("The task cannot go on: {error}.");
                    self.span().in_scope(|| self.fail(StopReason::OverLimit, text));
                    break;
                }
                Err(error) => {
                    // Missing data is no damage if another replica has ended the task.
                    if error.kind == Kind::TaskNotFound {
                        self.writer.verify_ownership();
                        self.writer.flushed().await.then_some(())?;
                    }
                    self.span().in_scope(|| self.fail(StopReason::Failed, DAMAGED));
                    break;
                }
            }
        }
        None
    }

    /// Gives an input to the task's writer, and tells the agent if the server ends the task with it.
    pub(super) fn write(&self, input: Input, staged: Staged) -> Result<(), Refused> {
        let (_, is_abandoned) = self.writer.apply(Some(&self.stop), input, staged)?;
        if is_abandoned {
            end::abandon(self.agent.clone(), self.writer.clone());
        }
        Ok(())
    }

    /// Applies an input from the server. If the task has no room for its event, the task fails.
    pub(super) fn apply(&self, input: Input) -> Option<()> {
        self.apply_with(input, Staged::default())
    }

    pub(super) fn apply_with(&self, input: Input, staged: Staged) -> Option<()> {
        match self.write(input, staged) {
            Ok(()) => return Some(()),
            Err(Refused::NotAllowed) => {}
            Err(Refused::Invalid(error)) => {
                self.fail(StopReason::OverLimit, format!("The task cannot go on: {error}."));
            }
        }
        None
    }

    /// Fails the task, unless the turn is already over.
    pub(super) fn fail(&self, why: StopReason, text: impl Into<String>) {
        let _ = self.write(Input::Fail(why, text.into()), Staged::default());
    }

    pub(super) fn span(&self) -> tracing::Span {
        self.writer.read(|it| {
            let task = &*it.progress.task_id;
            let context = &*it.progress.context_id;
            tracing::info_span!(parent: None, "turn", task, context, caller = &*self.writer.scope.caller)
        })
    }
}
