//! One call to a step, from its claim through its tries to its outcome.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::StepChange;
use super::claim::Ticket;
use super::running::{RunningTry, TryEnd};
use crate::basics::backoff::Backoff;
use crate::basics::budget::Reservation;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::Error;
use crate::runtime::attempt::Attempt;
use crate::runtime::{Staged, Stopped, clock};
use crate::task::{Input, StepCall, StepFailure, StepHeader, StepStatus};

/// A turn is parked if all its steps will be between tries for at least this long.
const LONG_PAUSE: Duration = Duration::from_secs(3);

/// A turn that has done nothing for this long is taken to be waiting for its steps.
const QUIET: Duration = Duration::from_millis(500);

/// A call that the agent waits for. If this is dropped, its step stays unfinished, and the next equal call goes on with it.
pub(crate) struct OpenStep {
    attempt: Arc<Attempt>,
    call: Arc<StepCall>,
    ticket: Ticket,
    /// This is 0 until the call has its step.
    number: u32,
    /// Hears how the try that the agent was given has ended.
    try_end: Option<oneshot::Receiver<TryEnd>>,
    due: Option<i64>,
}

/// What the agent is to do next.
pub(crate) enum Next {
    Run(RunningTry),
    Finish(StepOutcome),
}

pub(crate) enum StepOutcome {
    /// The outcome of the last try is on disk, and is the step's.
    Recorded,
    /// An earlier run has left this result or error. The reservation is for its memory.
    Replayed(Result<String, StepFailure>, Reservation),
}

impl Attempt {
    /// Opens a call. Equal calls get their steps in the order in which this is called for them.
    pub(in crate::runtime) async fn open_step(
        self: &Arc<Self>,
        mut call: StepCall,
    ) -> Result<OpenStep, Stopped> {
        let checked = call.check().and_then(|()| self.turn.replica().limits.check(&call.limit));
        checked.map_err(|error| self.refuse_step(&call, error))?;
        let ids = self.request.retried_task_ids.iter().chain([&self.task_id]);
        let ids = Vec::from_iter(ids.map(String::as_str));
        compute_if(call.arguments.len() > HEAVY_BYTES, || call.identify(&ids)).await;
        let mut state = self.steps_with_room().await?.state.lock();
        if call.parent != 0 && state.ledger.get(call.parent).is_none() {
            return Err(self.refuse_step(&call, Error::invalid("parent", "names no step")));
        }
        state.calls += 1;
        state.last_change = Instant::now();
        *state.open_inside.entry(call.parent).or_default() += 1;
        let ticket = Ticket { group: call.group(), number: state.calls, since: Instant::now() };
        state.waiting.insert((ticket.group, ticket.number));
        drop(state);
        let attempt = self.clone();
        let mut step =
            OpenStep { attempt, call: call.into(), ticket, number: 0, try_end: None, due: None };
        step.claim(false)?;
        Ok(step)
    }
}

impl OpenStep {
    /// The step's number in its task, once [`next`](Self::next) has returned.
    pub(crate) fn number(&self) -> u32 {
        self.number
    }

    pub(crate) async fn turn_stopped(&self) {
        self.attempt.turn.stop.stopped().await;
    }

    /// Waits until the last try has ended, if there is one, and then until there is more to do.
    pub(crate) async fn next(&mut self) -> Result<Next, Stopped> {
        let attempt = self.attempt.clone();
        tokio::select! {
            biased;
            () = attempt.turn.stop.stopped() => Err(attempt.stopped()),
            next = self.advance() => next,
        }
    }

    async fn advance(&mut self) -> Result<Next, Stopped> {
        let mut backoff = Backoff::short();
        while !self.claim(true)? {
            backoff.wait().await;
        }
        if let Some(try_end) = self.try_end.take() {
            // The sender is dropped unused only if the turn is over, or the agent has abandoned the call.
            if try_end.await.map_err(|_| self.attempt.stopped())? == TryEnd::Last {
                return self.attempt.flush().await.map(|()| Next::Finish(StepOutcome::Recorded));
            }
        }
        let (header, is_finished, has_begun) = {
            let state = self.attempt.step_state();
            let header = state.ledger.get(self.number).cloned().unwrap_or_default();
            let is_finished = state.ledger.is_finished(&header);
            (header, is_finished, state.working.contains(&self.number))
        };
        if is_finished {
            return self.replay(&header).await.map(Next::Finish);
        }
        if header.abandoned_after > 0 {
            self.attempt.hold_if_passed(&self.call, self.number).await?;
        }
        if header.status() == StepStatus::Pausing {
            self.pause_until(header.due, header.keeps_turn).await?;
        }
        if !has_begun {
            let mut state = self.attempt.step_state();
            let header = state.ledger.get(self.number).cloned().unwrap_or(header);
            self.attempt.start_try(&mut state, self.number, header, &self.call, None)?;
        }
        self.attempt.flush().await?;
        let permit = self.attempt.pass_limit(&self.call, self.number).await?;
        let (running, try_end) = RunningTry::new(&self.attempt, &self.call, self.number, permit);
        self.try_end = Some(try_end);
        Ok(Next::Run(running))
    }

    /// Returns whether the call has its step.
    fn claim(&mut self, has_looked: bool) -> Result<bool, Stopped> {
        if self.number == 0 {
            let mut state = self.attempt.step_state();
            let claimed =
                self.attempt.claim_step(&mut state, &self.call, self.ticket, has_looked)?;
            let Some(number) = claimed else { return Ok(false) };
            state.waiting.remove(&(self.ticket.group, self.ticket.number));
            state.held.insert(number);
            self.number = number;
        }
        Ok(true)
    }

    async fn replay(&self, header: &StepHeader) -> Result<StepOutcome, Stopped> {
        let writer = &self.attempt.turn.writer;
        let reader = &writer.replica.reader;
        // A wake that finds its first step done has said where its side effects are, too.
        self.attempt.write(Input::Accept, Staged { is_resumable: true, ..Staged::default() })?;
        // The outcome may be this attempt's own, from an earlier call.
        self.attempt.flush().await?;
        let read = || async {
            let mut reserved = reader.budget.open(&writer.scope.caller);
            let body = reader.step_body(writer.id, self.number, header, &mut reserved).await?;
            Ok((body, reserved))
        };
        let read = self.attempt.read_within_budget(read).await;
        let (body, reserved) = read.ok_or_else(|| self.attempt.stopped())?;
        let outcome = match header.status() {
            StepStatus::Done => Ok(body.output),
            _ => Err(body.error.unwrap_or_default()),
        };
        Ok(StepOutcome::Replayed(outcome, reserved))
    }

    /// Waits for the next try. If the whole turn would only wait for long, it is parked instead, unless the
    /// agent `keeps_turn`. A turn that stays lends its slot.
    async fn pause_until(&mut self, due: i64, keeps_turn: bool) -> Result<(), Stopped> {
        let attempt = self.attempt.clone();
        let writer = &attempt.turn.writer;
        let may_park = !keeps_turn && attempt.turn.agent.rules.max_attempts != Some(1);
        attempt.step_state().pauses.insert((due, self.number));
        self.due = Some(due);
        let is_long = time_until(due) > LONG_PAUSE;
        let _loan = if is_long { Some(attempt.lend_slot().await) } else { None };
        // Parking stops any silent work outside steps, so each run gives that more time than the last.
        let runs = if self.call.is_alone { 0 } else { attempt.number.saturating_sub(1).min(5) };
        let quiet = QUIET * 4_u32.pow(runs);
        while may_park && time_until(due) > LONG_PAUSE + quiet {
            let events = writer.read(|it| it.progress.at.seq);
            sleep(quiet).await;
            if let Some(pause) = self.long_pause(quiet)
                && events == writer.read(|it| it.progress.at.seq)
            {
                let staged = Staged { is_resumable: true, ..Staged::default() };
                attempt.write(Input::Pause(pause), staged)?;
                return Err(attempt.stopped());
            }
        }
        sleep(time_until(due)).await;
        attempt.step_state().pauses.remove(&(due, self.number));
        Ok(())
    }

    /// How long it is until any step has something to do, if that is long.
    fn long_pause(&self, quiet: Duration) -> Option<Duration> {
        let state = self.attempt.step_state();
        // A step with an open call inside it is waiting for that call.
        let is_idle = state.waiting.is_empty()
            && state.working.iter().all(|number| state.open_inside.contains_key(number));
        let pause = time_until(state.pauses.first()?.0);
        (is_idle && state.last_change.elapsed() >= quiet && pause >= LONG_PAUSE).then_some(pause)
    }
}

fn time_until(due: i64) -> Duration {
    Duration::from_micros(due.saturating_sub(clock()).max(0).unsigned_abs())
}

impl Drop for OpenStep {
    fn drop(&mut self) {
        let mut state = self.attempt.step_state();
        state.last_change = Instant::now();
        state.waiting.remove(&(self.ticket.group, self.ticket.number));
        state.held.remove(&self.number);
        state.working.remove(&self.number);
        if let Some(step) = state.ledger.get(self.number).filter(|it| !state.ledger.is_finished(it))
        {
            let header = StepHeader {
                abandoned_after: state.ledger.last_number(),
                waited: self.ticket.since.elapsed().as_micros() as u64,
                ..step.clone()
            };
            let is_first_time = step.abandoned_after == 0;
            state.ledger.offer_to_equals(self.number);
            if is_first_time {
                let change = StepChange { number: self.number, header, body: None, usage: None };
                // A turn that is over stores nothing more.
                let _ = self.attempt.write_step(&mut state.ledger, Input::Record, change);
            }
        }
        state.permits.remove(&self.number);
        if let Some(due) = self.due {
            state.pauses.remove(&(due, self.number));
        }
        if let Some(open) = state.open_inside.get_mut(&self.call.parent) {
            *open -= 1;
            if *open == 0 {
                state.open_inside.remove(&self.call.parent);
            }
        }
    }
}
