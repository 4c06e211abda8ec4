//! Records the tokens that a turn uses, and counts each call to a model once.

use super::{State, StepChange};
use crate::error::{Error, Result};
use crate::proto::new_id;
use crate::runtime::attempt::Attempt;
use crate::runtime::{Stopped, clock};
use crate::store::UsageRow;
use crate::task::{Input, Match, StepBody, StepCall, StepStatus, Usage, check_name};

/// No call to a model comes near this, and sums of such numbers still fit the store.
const MOST_TOKENS: u64 = 1 << 32;

/// How many models one step may use.
const MOST_MODELS: usize = 64;

impl Attempt {
    /// Adds usage to the step of this number, or with 0 to the turn itself.
    pub(in crate::runtime) async fn add_usage(
        &self,
        usage: Usage,
        step: u32,
    ) -> Result<(), Stopped> {
        let refuse = |error| self.refuse("usage", error);
        check(&usage).map_err(refuse)?;
        let mut state = self.steps_with_room().await?.state.lock();
        // Code inside a step runs only for a real call, so its usage always counts.
        let (number, body) = match step {
            0 => match self.record_outside_steps(&mut state, &usage).map_err(refuse)? {
                Some(number) => (number, Some(StepBody::default())),
                None => return Ok(()),
            },
            number => (number, None),
        };
        let header = state.ledger.get(number).cloned();
        let mut header = header.ok_or_else(|| refuse(Error::invalid("step", "names no step")))?;
        if header.is_only_usage {
            header.set_status(StepStatus::Done);
            header.is_inherited = false;
            header.started = clock();
            header.ended = header.started;
            header.usage.clear();
        }
        header.add_usage(&usage);
        if header.usage.len() > MOST_MODELS {
            return Err(refuse(Error::invalid("step", format!("uses over {MOST_MODELS} models"))));
        }
        let stamp = self.turn.replica().stamps.next();
        let usage = Some(UsageRow { stamp, usage });
        let change = StepChange { number, header, body: body.as_ref(), usage };
        self.write_step(&mut state.ledger, Input::Record, change)
    }

    /// Returns the number of the usage's record, or `None` if an earlier run has counted it.
    fn record_outside_steps(&self, state: &mut State, usage: &Usage) -> Result<Option<u32>> {
        // After a step, the numbers may be from its stored result, which each wake gets again. Before any
        // step they are from a call that each wake makes anew.
        let wake = (state.calls == 0).then_some(self.request.wakes);
        let call = StepCall::for_usage(usage, wake);
        let Match::Same(number) = state.ledger.find(&call) else {
            self.check_room_for_step(&state.ledger)?;
            return Ok(Some(state.ledger.add(call.header(new_id()))));
        };
        state.ledger.claim(number, &call);
        let is_counted = state.ledger.get(number).is_some_and(|it| state.ledger.is_finished(it));
        Ok((!is_counted).then_some(number))
    }
}

fn check(usage: &Usage) -> Result<()> {
    check_name("model", &usage.model)?;
    if usage.input_tokens.max(usage.output_tokens) > MOST_TOKENS {
        return Err(Error::invalid("tokens", format!("must be at most {MOST_TOKENS}")));
    }
    Ok(())
}
