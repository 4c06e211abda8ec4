//! Gives a call its step. One that is in doubt first waits for the turn's other calls to claim theirs.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::{State, StepChange};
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
    ) -> Result<Option<u32>, Stopped> {
        let number = match state.ledger.find(call) {
            Match::New => return self.add_step(state, call).map(Some),
            Match::Same(number) => number,
            Match::Likely(number) | Match::Doubtful(number)
                if !call.is_alone && state.may_yet_be_claimed(number, ticket) =>
            {
                return Ok(None);
            }
            Match::Likely(number) => {
                // Equal calls take their steps in order.
                if state
                    .waiting
                    .range((ticket.group, 0)..(ticket.group, ticket.number))
                    .next()
                    .is_some()
                {
                    return Ok(None);
                }
                state.ledger.claim(number, call);
                return Ok(Some(number));
            }
            Match::Doubtful(number) => {
                return Err(self.fail_in_doubt(call, number, "had other arguments"));
            }
            Match::Taken(number) => {
                let problem = "was taken for an earlier call with the same arguments";
                return Err(self.fail_in_doubt(call, number, problem));
            }
        };
        state.ledger.claim(number, call);
        state.last_claim = Instant::now();
        Ok(Some(number))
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
        header.wakes = self.request.wakes;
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
        let text = format!(
            "The step {:?} cannot be told from step {number} of an earlier run, which {problem}. It was \
             not run. Give the step a key that says which call it is, or move whatever changes between \
             runs, such as the time, inside the step.",
            call.name
        );
        self.turn.writer.blame_step(0);
        self.turn.fail(StopReason::Failed, text);
        self.stopped()
    }

    pub(super) fn refuse_step(&self, call: &StepCall, error: Error) -> Stopped {
        self.refuse(&format!("step {:?}", format!("{:.300}", call.name)), error)
    }
}

impl State {
    fn may_yet_be_claimed(&self, number: u32, ticket: Ticket) -> bool {
        let [least, most] = PATIENCE;
        let lead = Duration::from_micros(self.ledger.get(number).map_or(0, |it| it.lead));
        self.last_claim.max(ticket.since).elapsed() < least.saturating_add(lead).min(most)
    }
}
