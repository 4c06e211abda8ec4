//! One attempt at a turn: running the agent, and making sure that the turn gets an ending.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::{maybe_done, poll_immediate};
use prost::Message as _;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;

use super::api::Ending;
use super::children::Children;
use super::clock::clock_after;
use super::driver::TurnDriver;
use super::memory::TurnMemory;
use super::steps::Steps;
use super::{
    Incoming, Outcome, QuotaPermit, Read, Refused, Staged, StepError, Stopped, Turn, clock,
};
use crate::basics::allowance::Allowance;
use crate::basics::budget::Reservation;
use crate::basics::supervise::catch_panic;
use crate::basics::trace::Trace;
use crate::error::{BoxError, Error, Kind, Result, chain};
use crate::proto::{JsonText, Message, Task, TaskState};
use crate::task::{
    Awaited, Input, LastWait, StopReason, TurnRequest, View, Wait, WaitState, WokenBy, check,
    checkpoint_mark,
};

/// How long a stopped agent may take to tidy up before its future is dropped.
pub(crate) const GRACE: Duration = Duration::from_secs(3);

/// How long an agent may always take to reply without a task, whatever its client does.
const DECISION_TIME: Duration = Duration::from_secs(1);

/// A memory that is read counts as used this far ahead, so that a busy conversation costs few writes.
const MEMORY_USE: Duration = Duration::from_secs(1);

pub(super) struct Attempt {
    pub(super) turn: TurnDriver,
    pub(super) request: Arc<TurnRequest>,
    pub(super) task_id: String,
    pub(super) number: u32,
    pub(super) began: Instant,
    /// The context for work under the turn's span.
    pub(super) trace: Trace,
    /// An earlier turn or attempt of the task has run.
    pub(super) has_past: bool,
    /// The attempt began in the drain delay.
    began_while_stopping: bool,
    pub(super) children: Mutex<Option<Children>>,
    pub(super) steps: OnceCell<Box<Steps>>,
    /// The mark of the task's checkpoint as it is now.
    pub(super) checkpoint_mark: AtomicU64,
    /// The counts of the task's children when the attempt began, and how many it has made since.
    waits: WaitState,
    pub(super) new_children: AtomicI64,
    /// The agent has read its conversation's memory, and has not replaced it.
    pub(super) only_reads_memory: AtomicBool,
    pub(super) memory: TurnMemory,
    /// The memory of the last result that the agent looked up. Nobody knows when it drops one.
    looked_up: parking_lot::Mutex<Option<Reservation>>,
    /// Most turns need none, so these are made on first use.
    allowances: OnceLock<Allowances>,
}

/// What a turn holds of the private JSON that its agent has read. The agent's own allowances share an
/// account with these.
pub(super) struct Allowances {
    pub(super) memory: Allowance,
    /// The last checkpoint that the agent looked up.
    pub(super) checkpoint: Allowance,
}

/// What earlier turns and attempts left.
#[derive(Default)]
pub(super) struct PriorState {
    /// This is boxed, since each of an agent's futures holds a copy of the turn.
    pub(super) task: Option<Box<Task>>,
    pub(super) checkpoint: Option<JsonText>,
    pub(super) woken_by: Option<WokenBy>,
    pub(super) waits: WaitState,
    /// The memory of the task, and of a request that was read from the store.
    pub(super) reserved: Option<Reservation>,
}

impl Attempt {
    pub(super) async fn run(
        turn: TurnDriver,
        request: Arc<TurnRequest>,
        prior: PriorState,
        quota: QuotaPermit,
    ) {
        let (task_id, number) = turn.writer.read(|it| (it.progress.task_id.clone(), it.attempts));
        if turn.agent.rules.joins_text {
            turn.writer.join_text();
        }
        let span = turn.span();
        let trace = request.trace.through(&span);
        let has_past = prior.task.is_some();
        let began_while_stopping = turn.replica().shutdown.stopping.is_cancelled();
        let children = Mutex::default();
        let attempt = Arc::new(Self {
            turn,
            request,
            task_id,
            number,
            began: Instant::now(),
            trace,
            has_past,
            began_while_stopping,
            children,
            steps: OnceCell::new(),
            checkpoint_mark: checkpoint_mark(
                prior.checkpoint.as_ref().map(|it| it.as_str().as_bytes()),
            )
            .into(),
            waits: prior.waits,
            new_children: 0.into(),
            only_reads_memory: false.into(),
            memory: TurnMemory::new(),
            looked_up: None.into(),
            allowances: OnceLock::new(),
        });
        let incoming = Incoming {
            attempt: attempt.clone(),
            prior,
            extensions: None,
            staged: Default::default(),
            unfinished_files: Default::default(),
        };
        attempt.run_agent(Turn(incoming), quota).instrument(span).await;
        attempt.finish_saving().await;
        // A turn that was stopped or has failed may not have come to its use of the memory.
        if attempt.turn.stop.reason() == Some(StopReason::Ended)
            && attempt.turn.writer.read(|it| it.progress.at.state != TaskState::Failed)
        {
            attempt.turn.agent.habits.note_memory_use(false);
        }
        if attempt.only_reads_memory.load(Ordering::Relaxed)
            && !attempt.turn.writer.read(|it| it.progress.has_task())
        {
            Box::pin(attempt.keep_memory()).await;
        }
    }

    /// Retention keeps a memory for as long as its context has a task. A direct reply leaves none, so
    /// the memory itself has to show that it is in use.
    async fn keep_memory(&self) {
        let writer = &self.turn.writer;
        let context_id = &self.request.message.context_id;
        let now = clock();
        let used = now..now + MEMORY_USE.as_micros() as i64;
        if let Err(cause) = writer.replica.store.touch_memory(&writer.scope, context_id, used).await
        {
            tracing::warn!(%cause, "cannot record that a memory is in use");
        }
    }

    async fn run_agent(self: &Arc<Self>, input: Turn, quota: QuotaPermit) {
        let TurnDriver { agent: served, writer, stop } = &self.turn;
        let mut agent = pin!(maybe_done(catch_panic(served.code.run(input))));
        // An agent that never waits has queued its whole task after one poll.
        let finished = poll_immediate(agent.as_mut()).await.is_some();
        if !finished {
            writer.hold_back(false);
            let limit = served.rules.timeout.unwrap_or_default();
            let end_indecision = async {
                sleep(DECISION_TIME).await;
                writer.client_left.notified().await;
                self.turn.apply(Input::DecisionOverdue);
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = agent.as_mut() => {}
                () = stop.stopped() => {}
                () = end_indecision, if !writer.read(|it| it.progress.has_task()) => {}
                () = async { sleep(limit).await }, if !limit.is_zero() => {
                    let text = format!("The agent ran past its timeout of {limit:?}.");
                    self.turn.fail(StopReason::TimedOut, text);
                }
            }
        }
        drop(quota);
        writer.hold_back(false);
        if !finished && timeout(GRACE, agent.as_mut()).await.is_err() {
            tracing::warn!("dropping an agent that did not stop");
        }
        self.finish_saving().await;
        let cause = match agent.take_output() {
            None => return,
            Some(Ok(Ok(Outcome(Ending::Unavailable(reason))))) => {
                return Box::pin(self.decline(reason)).await;
            }
            Some(Ok(Ok(Outcome(Ending::Refused { refusal, then })))) => {
                let question = Box::pin(self.answered_question()).await;
                let input = Input::Refuse { refusal, then, question };
                // A turn that was stopped already has its ending.
                let _ = self.write(Box::pin(self.on_same_terms(input)).await, Staged::default());
                return;
            }
            Some(Ok(Ok(Outcome(Ending::Ask { question, checkpoint })))) => {
                let staged = Staged { checkpoint, ..Staged::default() };
                return Box::pin(self.ask(*question, staged)).await;
            }
            Some(Ok(Ok(Outcome(Ending::Park { wait, checkpoint })))) => {
                return self.park(wait, Staged { checkpoint, ..Staged::default() });
            }
            Some(Ok(Ok(_))) if stop.reason().is_some() => return tracing::debug!("the turn ended"),
            Some(Ok(Ok(_))) => "it returned without ending its turn".to_owned(),
            Some(Ok(Err(error))) if is_stop(&error) && stop.reason().is_some() => return,
            Some(Ok(Err(error)) | Err(error)) => {
                if let Some(number) = failed_step(&error) {
                    writer.blame_step(number);
                }
                chain(&*error)
            }
        };
        tracing::error!(cause, "the agent failed");
        writer.add_diagnostics(cause.as_bytes());
        self.turn.fail(StopReason::Failed, "The agent failed. The server's log has the cause.");
    }

    /// Applies an input from the agent. If that breaks a rule or a limit, the task fails.
    pub(super) fn write(&self, input: Input, staged: Staged) -> Result<(), Stopped> {
        self.write_by(input, staged, |input, staged| self.turn.write(input, staged))
    }

    /// As [`write`](Self::write), with another way to give the input to the task's writer.
    pub(super) fn write_by(
        &self,
        input: Input,
        mut staged: Staged,
        apply: impl FnOnce(Input, Staged) -> Result<(), Refused>,
    ) -> Result<(), Stopped> {
        // The checkpoint of an agent that rejoins only names work elsewhere, which a rerun would repeat.
        staged.is_resumable |= staged.checkpoint.is_some() && !self.turn.agent.code.rejoins();
        if let Some(checkpoint) = &staged.checkpoint {
            self.checkpoint_mark.store(checkpoint_mark(Some(checkpoint)), Ordering::Relaxed);
        }
        let checked = self.check(&input, &staged).map_err(Refused::Invalid);
        match checked.and_then(|()| apply(input, staged)) {
            Ok(()) => Ok(()),
            Err(Refused::NotAllowed) => Err(self.stopped()),
            Err(Refused::Invalid(error)) => Err(self.refuse("output", error)),
        }
    }

    /// Whether what cuts the attempt short now is put down to the server's stopping.
    ///
    /// Turns still start during the drain delay. If those were free too, one that keeps failing would go
    /// round without a pause or a limit until the delay is over.
    pub(super) fn is_drained(&self) -> bool {
        let shutdown = &self.turn.replica().shutdown;
        shutdown.draining.is_cancelled()
            || (shutdown.stopping.is_cancelled() && !self.began_while_stopping)
    }

    /// Fails the task because of something that its agent did.
    pub(super) fn refuse(&self, what: &str, error: Error) -> Stopped {
        let too_large = error.kind == Kind::TooLarge;
        let why = if too_large { StopReason::OverLimit } else { StopReason::Failed };
        self.turn.fail(why, format!("The agent's {what} was refused: {error}."));
        self.stopped()
    }

    /// An empty reservation for a lookup, which takes the place of the last one.
    pub(super) fn reserve(&self) -> Reservation {
        self.looked_up.lock().take();
        self.turn.replica().reader.budget.open(&self.turn.writer.scope.caller)
    }

    /// Holds a lookup's reservation until the next lookup, or until the turn ends.
    pub(super) fn hold(&self, reserved: Reservation) {
        *self.looked_up.lock() = Some(reserved);
    }

    pub(super) fn allowances(&self) -> &Allowances {
        self.allowances.get_or_init(|| {
            let writer = &self.turn.writer;
            let memory = Allowance::new(writer.replica.reader.budget.open(&writer.scope.caller));
            Allowances { checkpoint: memory.another(), memory }
        })
    }

    pub(super) fn stopped(&self) -> Stopped {
        Stopped::by(&self.turn.stop)
    }

    /// Waits until all that the agent has done is on disk.
    pub(super) async fn flush(&self) -> Result<(), Stopped> {
        let is_running = self.turn.writer.flushed().await && self.turn.stop.reason().is_none();
        if is_running { Ok(()) } else { Err(self.stopped()) }
    }

    fn park(self: &Arc<Self>, wait: Wait, staged: Staged) {
        let wakes = self.request.wakes;
        if wakes >= 1024 && wakes.is_power_of_two() && wait.time.is_none() {
            tracing::warn!(
                wakes,
                "a task keeps waiting; a wait ends at once if no child is unfinished"
            );
        }
        let mut waits = self.waits;
        waits.children.working += self.new_children.load(Ordering::Relaxed);
        let awaited = Awaited { children: wait.children, until: wait.time.map(clock_after) };
        let wait = waits.begin(awaited);
        let last_wait = Some(LastWait::new(awaited, clock()).into());
        let request = TurnRequest { wait: last_wait, ..self.request.for_wake() }.into();
        let has_steps = self.steps.get().is_some_and(|steps| steps.has_calls());
        self.end(Input::Park { request, wait, has_steps }, staged);
    }

    fn check(&self, input: &Input, staged: &Staged) -> Result<()> {
        let size = match input {
            Input::Reply(message) => check::message(message).map(|()| message.encoded_len())?,
            Input::Output(change) => change.checked_size()?,
            Input::Ask(input, _) => return self.check(input, staged),
            _ => 0,
        };
        let limit = self.turn.replica().reader.event_size_limit;
        if size > limit {
            return Err(Error::too_large("request", limit));
        }
        match &staged.checkpoint {
            Some(json) if json.len() > limit => Err(Error::too_large("request", limit)),
            // What cannot be read back must not be stored.
            Some(json) if !JsonText::is_readable(json) => {
                Err(Error::invalid("checkpoint", "is nested beyond the limit of 127 levels"))
            }
            _ => Ok(()),
        }
    }

    async fn decline(&self, reason: String) {
        let question = self.answered_question().await;
        if self.turn.stop.reason().is_none() {
            tracing::warn!(reason, "the agent is unavailable");
            let input = Input::Unavailable { reason, request: self.request.clone(), question };
            let _ = self.write(self.on_same_terms(input).await, Staged::default());
        }
    }

    /// Reads the status message that the turn's message answers, if there is one.
    async fn answered_question(&self) -> Option<Box<Message>> {
        let seq = self.request.after;
        if seq == 0 || !self.request.answers().is_interrupted() {
            return None;
        }
        let writer = &self.turn.writer;
        let reader = &writer.replica.reader;
        let view = View::BRIEF;
        let read = || async {
            let head = reader.head(&writer.scope, writer.id).await?;
            reader.decoded(Read { seq, ..Read::of(&head, &view) }, &mut self.reserve()).await
        };
        self.read_within_budget(read).await?.status?.message.map(Box::new)
    }
}

fn is_stop(error: &BoxError) -> bool {
    error.is::<Stopped>() || matches!(error.downcast_ref(), Some(StepError::Stopped(_)))
}

/// The number of the step whose error this is, or has caused this.
fn failed_step(error: &BoxError) -> Option<u32> {
    let error: &(dyn std::error::Error + 'static) = &**error;
    std::iter::successors(Some(error), |it| it.source()).find_map(|it| match it.downcast_ref()? {
        StepError::Failed { number, .. } => Some(*number),
        StepError::Stopped(_) => None,
    })
}
