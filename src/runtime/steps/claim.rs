//! Gives a call its step. One that is in doubt first waits for the turn's other calls to claim theirs.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::{State, StepChange};
use crate::basics::backoff::Backoff;
use crate::error::Error;
use crate::proto::new_id;
use crate::runtime::attempt::Attempt;
use crate::runtime::{Stopped, clock};
use crate::task::StepStatus::{Failed, Reopened, Running};
use crate::task::{Input, Match, StepBody, StepCall, StepHeader, StopReason};

/// A call in doubt waits for as long as the step in question first took to be reached, within these bounds.
const PATIENCE: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(60)];

/// A call's place among those that have no step yet.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub(super) group: u128,
    pub(super) number: u64,
    pub(super) since: Instant,
}

impl Attempt {
    /// Returns the number of the call's step, or `None` if the call has to wait.
    pub(super) fn claim_step(
        &self,
        state: &mut State,
        call: &StepCall,
        ticket: Ticket,
        has_looked: bool,
    ) -> Result<Option<u32>, Stopped> {
        // Equal calls take their steps in order.
        let earlier = (ticket.group, 0)..(ticket.group, ticket.number);
        let is_first = state.waiting.range(earlier).next().is_none();
        if !is_first && has_looked {
            return Ok(None);
        }
        let found = state.ledger.find(call);
        let number = match found {
            Match::New => return self.add_step(state, call).map(Some),
            // The step's last call is still open, and may yet bring its outcome.
            Match::Same(number) | Match::Unkeyed(number) | Match::Likely(number)
                if state.held.contains(&number) =>
            {
                return Ok(None);
            }
            Match::Same(number) | Match::Unkeyed(number) => number,
            Match::Likely(_) if !is_first => return Ok(None),
            Match::Likely(number) if call.is_alone || state.has_guessed => number,
            Match::Likely(number) | Match::Doubtful(number)
                if !call.is_alone && state.may_yet_be_claimed(number, ticket.since) =>
            {
                return Ok(None);
            }
            Match::Likely(number) => {
                state.has_guessed = true;
                number
            }
            Match::Doubtful(number) => {
                let had_key = state.ledger.get(number).is_some_and(|it| !it.key.is_empty());
                let problem = match (had_key, call.key.is_empty()) {
                    (true, _) => "had a key",
                    (false, false) => "had other arguments and no key",
                    (false, true) => "had other arguments",
                };
                return Err(self.fail_in_doubt(call, number, problem));
            }
            Match::Taken(number) => {
                let problem = "was taken for an earlier call with the same arguments";
                return Err(self.fail_in_doubt(call, number, problem));
            }
        };
        state.ledger.claim(number, call);
        state.last_claim = Instant::now();
        if let (Match::Unkeyed(_), Some(step)) = (found, state.ledger.get(number)) {
            let header = StepHeader {
                key: call.key.clone(),
                fingerprint: call.fingerprint.clone(),
                hints: Vec::new(),
                ..step.clone()
            };
            let change = StepChange { number, header, body: None, usage: None };
            self.write_step(&mut state.ledger, Input::Accept, change)?;
        }
        Ok(Some(number))
    }

    /// Holds back a call that the agent gave up in an earlier run, as after a timeout of its own, before it
    /// went on. It is expected to do so again. Making the call now could add its effect to that of its fallback.
    pub(super) async fn hold_if_passed(&self, call: &StepCall, number: u32) -> Result<(), Stopped> {
        let began = Instant::now();
        let mut backoff = Backoff::short();
        loop {
            {
                let state = self.step_state();
                if !state.ledger.was_passed(number) {
                    return Ok(());
                }
                let waited =
                    Duration::from_micros(state.ledger.get(number).map_or(0, |it| it.waited));
                if began.elapsed() > waited && !state.may_yet_be_claimed(number, began + waited) {
                    break;
                }
            }
            backoff.wait().await;
        }
        Err(self.fail_for_step(format!(
            "An earlier run gave the step {:?} up and went on, and this run still waits for it. It was \
             not run. Give the step a timeout of its own, whose error is stored.",
            call.name
        )))
    }

    /// The step is stored at once, so that the stored numbers have no gap.
    fn add_step(&self, state: &mut State, call: &StepCall) -> Result<u32, Stopped> {
        self.check_room_for_step(&state.ledger).map_err(|error| self.refuse_step(call, error))?;
        let header = StepHeader {
            started: clock(),
            lead: self.began.elapsed().as_micros() as u64,
            ..call.header(new_id())
        };
        let number = state.ledger.add(header.clone());
        let body = StepBody { input: call.input.clone(), ..StepBody::default() };
        self.start_try(state, number, header, call, Some(&body))?;
        Ok(number)
    }

    /// Queues the beginning of a try.
    pub(super) fn start_try(
        &self,
        state: &mut State,
        number: u32,
        mut header: StepHeader,
        call: &StepCall,
        body: Option<&StepBody>,
    ) -> Result<(), Stopped> {
        if header.status() == Reopened {
            header.started = clock();
            header.usage.clear();
        }
        if matches!(header.status(), Failed | Reopened) {
            header.forgiven_errors = header.errors;
        }
        header.set_status(Running);
        header.is_inherited = false;
        header.abandoned_after = 0;
        header.wakes = self.request.wakes;
        header.attempt = self.number;
        header.checkpoint_mark = self.checkpoint_mark.load(Ordering::Relaxed);
        header.tries = header.tries.saturating_add(1);
        header.parent_errors = state.ledger.errors_of(header.parent);
        header.limit.clone_from(&call.limit);
        state.ledger.release_children(number);
        state.working.insert(number);
        let change = StepChange { number, header, body, usage: None };
        self.write_step(&mut state.ledger, Input::Accept, change)
    }

    fn fail_in_doubt(&self, call: &StepCall, number: u32, problem: &str) -> Stopped {
        self.fail_for_step(format!(
            "The step {:?} cannot be told from step {number} of an earlier run, which {problem}. It was \
             not run. Give the step a key that says which call it is, or move whatever changes between \
             runs, such as the time, inside the step.",
            call.name
        ))
    }

    fn fail_for_step(&self, text: String) -> Stopped {
        self.turn.writer.blame_step(0);
        self.turn.fail(StopReason::Failed, text);
        self.stopped()
    }

    pub(super) fn refuse_step(&self, call: &StepCall, error: Error) -> Stopped {
        self.refuse(&format!("step {:?}", format!("{:.300}", call.name)), error)
    }
}

impl State {
    fn may_yet_be_claimed(&self, number: u32, since: Instant) -> bool {
        let [least, most] = PATIENCE;
        let lead = Duration::from_micros(self.ledger.get(number).map_or(0, |it| it.lead));
        self.last_claim.max(since).elapsed() < least.saturating_add(lead).min(most)
    }
}
