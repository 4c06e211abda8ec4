//! Starts every turn, and takes it from the queue to its agent.

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;

use super::admission::Admission;
use super::attempt::{Attempt, PriorState};
use super::capacity::Slot;
use super::{AgentRunner, DAMAGED, Read, Refused, Staged, StopSignal, TaskWriter, WriteId};
use crate::basics::backoff::Backoff;
use crate::basics::budget::Reservation;
use crate::basics::offload::offload_if;
use crate::basics::supervise::catch_panic;
use crate::error::{Kind, Result};
use crate::store::Head;
use crate::task::{Artifacts, Input, StopReason, TurnRequest, TurnState, View, WokenBy};

/// A turn that holds this much memory runs off the runtime's threads.
const HEAVY_TURN_BYTES: usize = 4 << 20;

/// One turn on this replica. Once it is stopped, its inputs are refused.
#[derive(Clone)]
pub(super) struct TurnDriver {
    pub(super) runner: Arc<AgentRunner>,
    pub(super) writer: Arc<TaskWriter>,
    pub(super) stop: StopSignal,
}

impl AgentRunner {
    /// Starts a turn for a first message, an answer, a wake or a takeover, if the turn's state allows it.
    /// The turn then runs in a tokio task of its own, whatever becomes of the caller.
    pub(super) fn start_turn(
        self: &Arc<Self>,
        writer: &Arc<TaskWriter>,
        taken_over: Option<&StopSignal>,
        input: Input,
        admission: Admission,
    ) -> Result<WriteId, Refused> {
        let request = match &input {
            Input::Message { request, .. } => Some(request.clone()),
            Input::Takeover { undecided, .. } => undecided.clone(),
            _ => None,
        };
        let write = self.apply(writer, taken_over, input, Staged::default())?;
        let (stop, queued) =
            writer.read(|it| (it.stop.clone(), matches!(it.turn, TurnState::Queued { .. })));
        // A queued turn reads its request back later, so that a long queue takes little memory.
        let stop = taken_over.cloned().unwrap_or(stop);
        let request = request.filter(|_| !queued);
        let turn = TurnDriver { runner: self.clone(), writer: writer.clone(), stop };
        spawn_for(writer.clone(), turn.drive(request, admission));
        Ok(write)
    }

    /// Recovers a task that the store has given to this replica, unless it is running here already.
    pub(super) fn take_over(self: &Arc<Self>, head: Head, slot: Option<Slot>) {
        self.resume(head, slot, self.rules.has_workers);
    }

    /// Starts the turn of a task that the store has woken for this replica.
    pub(super) async fn wake(self: &Arc<Self>, head: Head) {
        // The writer that parked the task may not have heard of its own commit yet.
        if let Some(earlier) = self.writer.active(head.id) {
            earlier.flushed().await;
        }
        self.resume(head, None, false);
    }

    /// If the turn `shows_waiting` and gets no slot, clients see its task as submitted again.
    fn resume(self: &Arc<Self>, head: Head, slot: Option<Slot>, shows_waiting: bool) {
        let version = head.version;
        let is_undecided = head.at.seq == 0;
        let writer = TaskWriter::continuing(&self.writer, head);
        let stop = writer.read(|task| task.stop.clone());
        if !self.writer.register(&writer) {
            // The task may have left this replica and come back, unnoticed by the writer that is here.
            // That writer then loses its next commit, and the rescan that follows recovers the task.
            if let Some(earlier) = self.writer.active(writer.id) {
                earlier.verify_unless_at(version);
            }
            return;
        }
        // The head may be stale, and then this writer must not stand in the way of an answer.
        writer.verify_ownership();
        writer.client_left.notify_one();
        let mut admission = self.readmit(&writer.scope.caller, slot);
        let turn = TurnDriver { runner: self.clone(), writer: writer.clone(), stop };
        spawn_for(writer, async move {
            let TurnDriver { runner, writer, stop } = &turn;
            let undecided = match is_undecided {
                true => {
                    let read = || runner.reader.request(&writer.scope, writer.id);
                    let (request, reserved) = turn.retry_or_fail(read).await?;
                    admission.reserved = Some(reserved.into());
                    Some(request)
                }
                false => None,
            };
            let rejoins = runner.agent.rejoins()
                && turn.retry_or_fail(|| runner.reader.checkpoint(writer.id)).await?.is_some();
            let max_attempts = runner.rules.max_attempts;
            let has_slot = admission.slot.is_taken();
            let input = Input::Takeover { undecided, max_attempts, rejoins, has_slot };
            // It is refused only if the task has been canceled, answered or lost meanwhile.
            turn.span()
                .in_scope(|| runner.start_turn(writer, Some(stop), input, admission).ok())?;
            (shows_waiting && !has_slot).then(|| turn.apply(Input::AwaitWorker))
        });
    }

    /// Gives an input to the task's writer, and tells the agent if the server ends the task with it.
    pub(super) fn apply(
        self: &Arc<Self>,
        writer: &Arc<TaskWriter>,
        from: Option<&StopSignal>,
        input: Input,
        staged: Staged,
    ) -> Result<WriteId, Refused> {
        let (write, abandoned) = writer.apply(from, input, staged)?;
        if abandoned {
            self.abandon(writer.clone());
        }
        Ok(write)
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
    /// Runs the turn. It has no `request` in memory if it is queued.
    async fn drive(
        mut self,
        request: Option<Arc<TurnRequest>>,
        admission: Admission,
    ) -> Option<()> {
        let Admission { mut slot, quota, mut reserved, tracked: _tracked, batches_output } =
            admission;
        reserved.take_if(|_| request.is_none());
        if !slot.is_taken() {
            tokio::select! {
                biased;
                () = self.stop.stopped() => return None,
                () = self.runner.turns.draining.cancelled() => return self.apply(Input::Drain),
                () = slot.taken() => {}
            }
        }
        // A reload may have changed the agent while the turn was queued.
        if request.is_none()
            && let Some(agents) = self.runner.turns.agents.upgrade()
            && let Some(newest) = agents.runner(&self.writer.scope.tenant)
        {
            self.runner = newest;
        }
        let (request, prior) = self.prepare(request, &mut reserved).await?;
        if self.stop.reason().is_none() {
            let held =
                reserved.as_deref().into_iter().chain(&prior.reserved).map(Reservation::bytes);
            let is_heavy = held.sum::<usize>() > HEAVY_TURN_BYTES;
            self.writer.cork(batches_output);
            offload_if(is_heavy, pin!(Attempt::run(self, request, prior, quota))).await;
        }
        Some(())
    }

    /// Waits until the attempt is counted on disk, and reads what the agent is to be given.
    async fn prepare(
        &self,
        request: Option<Arc<TurnRequest>>,
        reserved: &mut Option<Arc<Reservation>>,
    ) -> Option<(Arc<TurnRequest>, PriorState)> {
        if request.is_none() {
            if self.runner.turns.draining.is_cancelled() {
                return self.apply(Input::Drain).and(None);
            }
            self.apply(Input::Slot { rejoins: self.runner.agent.rejoins() })?;
        }
        self.writer.flushed().await.then_some(())?;
        if let Some(request) = request.as_ref().filter(|it| self.has_no_past(it)) {
            return Some((request.clone(), PriorState::default()));
        }
        // The reads are boxed, so that the common first message does not carry the space for them.
        if request.is_some()
            && let Ok(read) = Box::pin(self.read_prior(request)).await
        {
            return Some(read);
        }
        // A turn that waits for memory holds none, so that two cannot keep it from each other.
        *reserved = None;
        Box::pin(self.retry_or_fail(|| self.read_prior(None))).await
    }

    /// Whether no earlier turn or attempt can have left anything for this one to read.
    fn has_no_past(&self, request: &TurnRequest) -> bool {
        request.is_first_message()
            && self.writer.read(|it| it.attempts == 1 || !it.progress.has_task())
    }

    async fn read_prior(
        &self,
        request: Option<Arc<TurnRequest>>,
    ) -> Result<(Arc<TurnRequest>, PriorState)> {
        let Self { runner, writer, .. } = self;
        let reader = &runner.reader;
        let (request, mut reserved) = match request {
            Some(request) => (request, reader.budget.open(&writer.scope.caller)),
            None => reader.request(&writer.scope, writer.id).await?,
        };
        if self.has_no_past(&request) {
            return Ok((request, PriorState { reserved: Some(reserved), ..PriorState::default() }));
        }
        let woken_by = async {
            Ok(match request.wakes {
                0 => None,
                _ if reader.store.wait_summary(writer.id).await?.was_woken_by_children => {
                    Some(WokenBy::Children)
                }
                _ => Some(WokenBy::Timer),
            })
        };
        let found = reader.find(&writer.scope, writer.id);
        let ((head, rows), checkpoint, woken_by) =
            tokio::try_join!(found, reader.checkpoint(writer.id), woken_by)?;
        // If the task has gone on without this replica, the request that was read may be a later turn's.
        // This write then loses, which stops the turn.
        writer.verify_unless_at(head.version);
        writer.flushed().await;
        let view = if runner.agent.reads_past() { runner.rules.input() } else { View::BRIEF };
        let task = reader.decoded(Read { rows, ..Read::of(&head, &view) }, &mut reserved).await?;
        let artifact_ids: Vec<_> = match view.artifacts {
            Artifacts::All => task.artifacts.iter().map(|it| it.artifact_id.clone()).collect(),
            _ => {
                let index = reader.artifact_index(&head).await?;
                index.entries.into_iter().map(|entry| entry.header.id).collect()
            }
        };
        let task = Some(Box::new(task));
        let first_artifact_id = artifact_ids.first().cloned();
        writer.add_artifact_ids(artifact_ids.into_iter());
        let reserved = Some(reserved);
        Ok((request, PriorState { task, checkpoint, woken_by, first_artifact_id, reserved }))
    }

    /// Retries a call to the store through an outage or a lack of memory, so that neither costs an
    /// attempt. A permanent error fails the task. Returns `None` once the turn is over.
    pub(super) async fn retry_or_fail<T, F>(&self, call: impl Fn() -> F) -> Option<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut backoff = Backoff::short();
        while self.stop.reason().is_none() {
            match call().await {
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

    /// Applies an input from the server. If the task has no room for its event, the task fails.
    pub(super) fn apply(&self, input: Input) -> Option<()> {
        match self.runner.apply(&self.writer, Some(&self.stop), input, Staged::default()) {
            Ok(_) => return Some(()),
            Err(Refused::NotAllowed) => {}
            Err(Refused::Invalid(error)) => {
                self.fail(StopReason::OverLimit, format!("The task cannot go on: {error}."));
            }
        }
        None
    }

    /// Fails the task, unless the turn is already over.
    pub(super) fn fail(&self, why: StopReason, text: impl Into<String>) {
        let _ = self.runner.apply(
            &self.writer,
            Some(&self.stop),
            Input::Fail(why, text.into()),
            Staged::default(),
        );
    }

    pub(super) fn span(&self) -> tracing::Span {
        self.writer.read(|it| {
            let task = &*it.progress.task_id;
            let context = &*it.progress.context_id;
            tracing::info_span!(parent: None, "turn", task, context, caller = &*self.writer.scope.caller)
        })
    }
}
