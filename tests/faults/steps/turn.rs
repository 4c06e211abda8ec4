//! One run of a turn that takes steps on a worker.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep;

use super::plan::{PlannedCall, Stage, StepPlan};
use super::{Entry, Fact, Outcome, Run};
use crate::support::worker::protocol::report::Action;
use crate::support::worker::protocol::step_reply::Reply;
use crate::support::worker::protocol::{
    BeginStep, EndStep, Report, StepError, Turn, Wait, end_step,
};
use crate::support::worker::{Order, action};
use crate::trees::Journal;

pub struct StepTurn<'a, R> {
    pub turn: &'a Turn,
    pub report: R,
    pub inbox: UnboundedReceiver<Order>,
    pub journal: &'a Journal,
}

impl<R: Fn(Report)> StepTurn<'_, R> {
    /// Takes the plan's steps from the top. It breaks if the turn has parked or has been stopped.
    pub async fn play(mut self, plan: &StepPlan) -> ControlFlow<()> {
        let mut waits = 0;
        for stage in &plan.stages {
            match stage {
                Stage::Loop(calls) => {
                    for call in calls {
                        self.take(vec![call]).await?;
                    }
                }
                Stage::Parallel(calls) => {
                    let mut calls = Vec::from_iter(calls);
                    let shift = (self.turn.attempt + self.turn.wakes) as usize % calls.len();
                    calls.rotate_left(shift);
                    self.take(calls).await?;
                }
                Stage::Wait(_) if waits < self.turn.wakes => waits += 1,
                Stage::Wait(millis) => {
                    let wait = Wait { seconds: Some(*millis as f64 / 1000.0), ..Wait::default() };
                    (self.report)(action(Action::Wait(wait)));
                    return ControlFlow::Break(());
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// Makes these calls at once, and waits until each has its outcome.
    async fn take(&mut self, calls: Vec<&PlannedCall>) -> ControlFlow<()> {
        for call in &calls {
            self.begin(call, calls.len() == 1);
        }
        let mut open: HashMap<_, _> = calls.iter().map(|it| (it.place as u64, *it)).collect();
        let mut last_outcomes = HashMap::new();
        let mut tries = FuturesUnordered::new();
        while !open.is_empty() {
            let order = tokio::select! {
                order = self.inbox.recv() => order,
                Some(end) = tries.next() => {
                    (self.report)(action(Action::EndStep(end)));
                    continue;
                }
            };
            let Some(Order::StepReply(reply)) = order else { return ControlFlow::Break(()) };
            let call = open[&reply.call];
            let fact = match reply.reply.unwrap() {
                Reply::Run(run) => {
                    let mark = format!("\"{:032x}\"", rand::random::<u128>());
                    let outcome = if run.number <= call.errors { Err(mark) } else { Ok(mark) };
                    last_outcomes.insert(reply.call, outcome.clone());
                    tries.push(make_try(call, outcome.clone()));
                    self.note(call, Fact::Tried { key: run.idempotency_key, outcome });
                    continue;
                }
                Reply::Recorded(_) => Fact::Recorded(last_outcomes[&reply.call].clone()),
                Reply::Output(output) => Fact::Replayed(Ok(output)),
                Reply::Error(error) => Fact::Replayed(Err(error.message)),
            };
            self.note(call, fact);
            open.remove(&reply.call);
        }
        ControlFlow::Continue(())
    }

    fn begin(&self, call: &PlannedCall, is_alone: bool) {
        self.note(call, Fact::Asked);
        (self.report)(action(Action::BeginStep(BeginStep {
            call: call.place as u64,
            name: call.name.clone(),
            input: call.input.clone(),
            is_alone,
            attempts: call.attempts,
            backoff_seconds: Some(0.03),
            ..BeginStep::default()
        })));
    }

    fn note(&self, call: &PlannedCall, fact: Fact) {
        let entry = Entry {
            task: self.turn.task_id.clone(),
            call: call.place,
            name: call.name.clone(),
            input: call.input.clone(),
            run: Run { wakes: self.turn.wakes, attempt: self.turn.attempt },
            fact,
        };
        let message_id = self.turn.message.as_ref().unwrap().message_id.clone();
        self.journal.steps.lock().entry(message_id).or_default().push(entry);
    }
}

async fn make_try(call: &PlannedCall, outcome: Outcome) -> EndStep {
    sleep(Duration::from_millis(call.millis)).await;
    let outcome = Some(match outcome {
        Ok(output) => end_step::Outcome::Output(output),
        Err(message) => end_step::Outcome::Error(StepError { message, ..StepError::default() }),
    });
    EndStep { call: call.place as u64, outcome, is_retryable: true, ..EndStep::default() }
}
