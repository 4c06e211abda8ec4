//! The steps of an outside agent, which makes each try itself when the server says so.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::Recipient;
use crate::basics::trace::Trace;
use crate::runtime::{Next, OpenStep, RunningTry, StepOutcome, TryPlace};
use crate::task::{StepCall, StepFailure, TryOutcome};
use crate::{BoxError, TaskHandle};

/// How many calls one turn may have open.
const MOST_OPEN: usize = 10_000;

/// What the agent says of a call that it has opened.
pub(in crate::agents) enum StepEnd {
    /// A try has ended. The call's hints are now these.
    Tried {
        outcome: TryOutcome,
        hints: Vec<u64>,
        /// The try has timed out and cannot be stopped, so it keeps its place under its limit.
        is_still_running: bool,
        /// The turn is not to be parked during the pause that follows.
        keeps_turn: bool,
    },
    /// A try that was still running has stopped.
    Stopped,
    /// The agent no longer waits for the try, but will end it.
    Left,
    /// The agent no longer waits for the call.
    Abandoned,
}

/// What the agent is told of a call.
pub(in crate::agents) enum StepReply {
    Run {
        idempotency_key: String,
        try_number: u32,
        trace: Trace,
    },
    /// The outcome of the last try is on disk, and is the step's.
    Recorded,
    /// An earlier run has left this result or error.
    Replayed(Result<String, StepFailure>),
}

/// The calls that the agent has opened, by the ids that it gave them.
#[derive(Default)]
pub(super) struct OpenCalls {
    calls: Arc<Mutex<HashMap<u64, OpenCall>>>,
    /// The places of tries that have ended and still run.
    lingering: Mutex<HashMap<u64, Vec<TryPlace>>>,
}

struct OpenCall {
    running: Option<RunningTry>,
    replies: AbortOnDropHandle<()>,
}

impl OpenCalls {
    pub(super) async fn begin(
        &self,
        task: &TaskHandle,
        id: u64,
        call: StepCall,
        recipient: Arc<dyn Recipient>,
    ) -> Result<(), BoxError> {
        let problem = match &*self.calls.lock() {
            calls if calls.contains_key(&id) => Some("has the id of an open one".into()),
            calls if calls.len() >= MOST_OPEN => {
                Some(format!("passes the limit of {MOST_OPEN} at once"))
            }
            _ => None,
        };
        if let Some(problem) = problem {
            return Err(format!("the call to the step {:?} {problem}", call.name).into());
        }
        let step = task.open_step(call).await?;
        // The lock keeps the replies from starting before their call is known.
        let mut calls = self.calls.lock();
        let replies = tokio::spawn(reply(self.calls.clone(), id, step, recipient));
        calls.insert(id, OpenCall { running: None, replies: AbortOnDropHandle::new(replies) });
        Ok(())
    }

    /// The outcome is queued for the store when this returns, so the turn may end at once.
    pub(super) async fn end(&self, id: u64, end: StepEnd) -> Result<(), BoxError> {
        match end {
            StepEnd::Abandoned => {
                let call = self.calls.lock().remove(&id);
                // The call must be closed before the agent's next one looks for its step.
                if let Some(OpenCall { replies, running: _running }) = call {
                    replies.abort();
                    let _ = replies.await;
                }
            }
            StepEnd::Left => {
                if let Some(running) = self.calls.lock().get(&id).and_then(|it| it.running.as_ref())
                {
                    running.leave();
                }
            }
            StepEnd::Stopped => drop(self.lingering.lock().get_mut(&id).and_then(Vec::pop)),
            StepEnd::Tried { outcome, hints, is_still_running, keeps_turn } => {
                let running = self.calls.lock().get_mut(&id).and_then(|call| call.running.take());
                let mut running =
                    running.ok_or_else(|| format!("the step's call {id} has no try to end"))?;
                if is_still_running {
                    self.lingering.lock().entry(id).or_default().push(running.place());
                }
                running.keeps_turn = keeps_turn;
                running.end(outcome, &hints)?;
            }
        }
        Ok(())
    }
}

impl Drop for OpenCalls {
    /// The calls' tasks share the map, so it has to be emptied in order to stop them.
    fn drop(&mut self) {
        self.calls.lock().clear();
    }
}

/// Tells the agent of each try of a call, and then of its outcome. If the turn is stopped instead, the
/// agent is told that.
async fn reply(
    calls: Arc<Mutex<HashMap<u64, OpenCall>>>,
    id: u64,
    mut step: OpenStep,
    recipient: Arc<dyn Recipient>,
) {
    let outcome = loop {
        let running = match step.next().await {
            Ok(Next::Run(running)) => running,
            Ok(Next::Finish(outcome)) => break outcome,
            Err(_) => return,
        };
        let run = StepReply::Run {
            idempotency_key: running.idempotency_key.clone(),
            try_number: running.number,
            trace: running.trace.clone(),
        };
        match calls.lock().get_mut(&id) {
            Some(call) => call.running = Some(running),
            None => return,
        }
        recipient.step_reply(id, step.number(), run).await;
    };
    let (last, _reserved) = match outcome {
        StepOutcome::Recorded => (StepReply::Recorded, None),
        StepOutcome::Replayed(outcome, reserved) => (StepReply::Replayed(outcome), Some(reserved)),
    };
    // The agent may use the id again as soon as it has the outcome. The call must outlive the sending,
    // since dropping it stops this task.
    let _call = calls.lock().remove(&id);
    let number = step.number();
    tokio::select! {
        () = recipient.step_reply(id, number, last) => {}
        () = step.turn_stopped() => {}
    }
}
