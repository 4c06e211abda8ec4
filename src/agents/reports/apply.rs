//! Applies an outside agent's reports to its turn, in order, until one ends it.

use std::io::Write;
use std::pin::{Pin, pin};
use std::sync::Arc;

use tokio::task::JoinSet;

use super::queries::QueryQueue;
use super::steps::OpenCalls;
use super::{Action, Recipient, Report, Reporter, TurnEnd};
use crate::agents::forwarder::EventForwarder;
use crate::agents::stop::unless_stopped;
use crate::proto::TaskStatus;
use crate::proto::stream_response::Payload;
use crate::{AgentResult, BoxError, Incoming, JsonText, Question, Stopped, TaskHandle, Turn};

/// How many children one turn may await at once.
const MAX_AWAITS: usize = 10_000;

/// Runs a turn on the agent that has been given its input.
pub(in crate::agents) async fn apply(turn: Turn, reporter: &mut impl Reporter) -> AgentResult {
    let requests = Requests { recipient: reporter.recipient(), queries: QueryQueue::default() };
    let first =
        requests.answer_during(&turn, pin!(first_output(&turn, reporter, &requests))).await?;
    // Until something needs a task, the agent may still end the turn without one.
    match first {
        Report { action: Some(Action::Event(Payload::Message(reply))), checkpoint, .. } => {
            requests.finish(&turn).await?;
            if let Some(checkpoint) = checkpoint {
                turn.checkpoint_text_next(checkpoint);
            }
            Ok(turn.reply(reply))
        }
        Report { action: Some(Action::End(TurnEnd::Unavailable(reason))), .. } => {
            requests.finish(&turn).await?;
            Ok(turn.unavailable(reason))
        }
        Report { action: Some(Action::End(TurnEnd::Refused { error, text, cause })), .. } => {
            requests.finish(&turn).await?;
            turn.diagnostics().write_all(cause.as_bytes())?;
            Ok(turn.refuse(error, text))
        }
        first => {
            let forwarder = EventForwarder::new(turn.accept());
            let last = {
                let applied = pin!(apply_to_task(&forwarder, first, reporter, &requests));
                requests.answer_during(&forwarder.task, applied).await?
            };
            // A lost attempt has nobody left to take its answers.
            if !matches!(last, Last::End(TurnEnd::CutShort(..))) {
                requests.finish(&forwarder.task).await?;
            }
            end(forwarder, last)
        }
    }
}

/// What ends a turn that has a task. Any checkpoint that came with it has been saved or staged.
enum Last {
    Status(TaskStatus),
    Ask(Box<Question>),
    End(TurnEnd),
}

/// Waits for the first report that has more than a memory, a query, usage or a declaration.
async fn first_output(
    turn: &Turn,
    reporter: &mut impl Reporter,
    requests: &Requests,
) -> Result<Report, BoxError> {
    loop {
        match unless_stopped(turn, next(turn, reporter)).await?? {
            Report { action: None, checkpoint: None, .. } => {}
            Report { action: Some(Action::Query(query)), checkpoint: None, .. } => {
                unless_stopped(turn, requests.queries.push(query)).await?;
            }
            Report { action: Some(Action::Usage(usage, step)), checkpoint: None, .. } => {
                turn.add_usage_to_step(usage, step).await?;
            }
            Report { action: Some(Action::DeclareResumable), checkpoint: None, .. } => {
                Box::pin(turn.declare_resumable()).await?;
            }
            output => return Ok(output),
        }
    }
}

/// Waits for a report, and takes its memory.
async fn next(turn: &Incoming, reporter: &mut impl Reporter) -> Result<Report, BoxError> {
    let mut report = reporter.next(turn).await?;
    if let Some(memory) = report.memory.take() {
        turn.remember_text(memory);
    }
    Ok(report)
}

async fn apply_to_task(
    forwarder: &EventForwarder,
    mut report: Report,
    reporter: &mut impl Reporter,
    requests: &Requests,
) -> Result<Last, BoxError> {
    let task = &forwarder.task;
    let mut awaits = JoinSet::new();
    let mut steps = None;
    loop {
        let Report { action, checkpoint, .. } = report;
        // The rarer actions are boxed, so that a turn without them does not carry the space for them.
        match action {
            None => Box::pin(forwarder.save(checkpoint)).await?,
            Some(Action::Event(event)) => {
                if let Some(status) = forwarder.forward(event, checkpoint).await? {
                    return Ok(Last::Status(status));
                }
            }
            Some(Action::Ask(event, question)) => {
                Box::pin(forwarder.forward(*event, checkpoint)).await?;
                return Ok(Last::Ask(question));
            }
            Some(Action::Call(call)) => Box::pin(forwarder.call(*call, checkpoint)).await?,
            Some(Action::AnswerChild { key, message }) => {
                Box::pin(forwarder.answer_child(&key, *message, checkpoint)).await?;
            }
            Some(Action::RetryChild { key, new_key }) => {
                Box::pin(forwarder.retry_child(&key, &new_key, checkpoint)).await?;
            }
            Some(Action::AwaitChild(key)) => {
                Box::pin(forwarder.save(checkpoint)).await?;
                requests.await_child(task, key, &mut awaits)?;
            }
            Some(Action::Query(query)) => {
                Box::pin(forwarder.save(checkpoint)).await?;
                unless_stopped(task, requests.queries.push(query)).await?;
            }
            Some(Action::BeginStep(id, call)) => {
                let recipient = requests.recipient.clone().ok_or("the agent cannot run steps")?;
                forwarder.show_auth().await?;
                forwarder.stage(checkpoint);
                let steps: &OpenCalls = steps.get_or_insert_default();
                Box::pin(steps.begin(task, id, *call, recipient)).await?;
            }
            Some(Action::EndStep(id, end)) => {
                Box::pin(steps.get_or_insert_default().end(id, end)).await?;
                Box::pin(forwarder.save(checkpoint)).await?;
                task.pace().await;
            }
            Some(Action::Usage(usage, step)) => {
                task.add_usage_to_step(usage, step).await?;
                Box::pin(forwarder.save(checkpoint)).await?;
            }
            Some(Action::DeclareResumable) => {
                Box::pin(task.declare_resumable()).await?;
                Box::pin(forwarder.save(checkpoint)).await?;
            }
            Some(Action::End(end)) => return Ok(prepare_end(forwarder, end, checkpoint).await?),
        }
        report = forwarder.wait_for(next(task, reporter)).await??;
    }
}

/// Deals with the checkpoint beside an ending, and with a request for credentials just before it.
async fn prepare_end(
    forwarder: &EventForwarder,
    end: TurnEnd,
    checkpoint: Option<JsonText>,
) -> Result<Last, Stopped> {
    match &end {
        TurnEnd::Finished => {
            let asks_for_credentials = forwarder.pending_auth();
            forwarder.stage(checkpoint);
            if let Some(status) = asks_for_credentials {
                return Ok(Last::Status(status));
            }
        }
        TurnEnd::Wait(_) => {
            forwarder.show_auth().await?;
            forwarder.stage(checkpoint);
        }
        TurnEnd::CutShort(..) => forwarder.stage(checkpoint),
        TurnEnd::Failed(_) | TurnEnd::Broke { .. } | TurnEnd::Unavailable(_) => {
            forwarder.save(checkpoint).await?;
        }
        TurnEnd::Refused { .. } => {}
    }
    Ok(Last::End(end))
}

fn end(forwarder: EventForwarder, last: Last) -> AgentResult {
    let end = match last {
        Last::Status(status) => return Ok(forwarder.end(status)),
        Last::Ask(question) => return Ok(forwarder.task.ask(*question)),
        Last::End(end) => end,
    };
    let task = forwarder.task;
    Ok(match end {
        TurnEnd::Finished => task.complete(),
        TurnEnd::Wait(wait) => task.wait(wait),
        TurnEnd::Failed(reason) | TurnEnd::Unavailable(reason) => task.fail(reason),
        TurnEnd::Broke { cause, failed_step } => {
            if let Some(number) = failed_step {
                task.blame_step(number);
            }
            return Err(cause.into());
        }
        TurnEnd::CutShort(reason, cause) => task.interrupt(reason, cause),
        TurnEnd::Refused { error, text, cause } => {
            task.diagnostics().write_all(cause.as_bytes())?;
            task.fail_with_error(error, text)
        }
    })
}

/// What the agent asks for during its turn. Its later reports do not wait for any of that.
struct Requests {
    recipient: Option<Arc<dyn Recipient>>,
    queries: QueryQueue,
}

impl Requests {
    /// Runs `work`, and answers queries meanwhile.
    async fn answer_during<T>(
        &self,
        turn: &Incoming,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        // The queries go first, so that a flood of reports cannot starve them.
        tokio::select! {
            biased;
            never = self.queries.answer(turn, self.recipient.as_deref()) => match never {},
            done = work => done,
        }
    }

    /// Answers the queries that came before the turn's last report.
    async fn finish(&self, turn: &Incoming) -> Result<(), Stopped> {
        if self.queries.is_empty() {
            return Ok(());
        }
        let emptied = pin!(self.queries.emptied());
        Box::pin(unless_stopped(turn, self.answer_during(turn, emptied))).await
    }

    /// Sends the agent a child once it has settled.
    fn await_child(
        &self,
        task: &TaskHandle,
        key: String,
        awaits: &mut JoinSet<()>,
    ) -> Result<(), BoxError> {
        let recipient = self.recipient.clone().ok_or("the agent cannot be sent a child")?;
        while awaits.try_join_next().is_some() {}
        if awaits.len() >= MAX_AWAITS {
            return Err(format!("the worker awaits more than {MAX_AWAITS} children at once").into());
        }
        let settled = task.await_child(&key);
        awaits.spawn(async move {
            // If the turn is stopped instead, the agent is told that.
            if let Ok(child) = settled.await {
                recipient.child_settled(key, child).await;
            }
        });
        Ok(())
    }
}
