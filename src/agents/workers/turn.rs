//! One turn on a worker: handing it over, and applying the worker's reports to its task.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use prost::Message as _;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::connection::{Received, Worker};
use super::pool::{Assignment, Pool};
use super::{children, query, rerun};
use crate::agents::forwarder::{Command, EventForwarder, check_event, check_weight};
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::proto::JsonText;
use crate::proto::stream_response::Payload;
use crate::proto::worker::report::Action;
use crate::proto::worker::{self, FromServer, Refusal, Report, Stop};
use crate::task::{Shape, Weight};
use crate::{AgentResult, BoxError, Incoming, StopReason, Stopped, Turn, WokenBy};

const SLOW_PONG: Duration = Duration::from_millis(500);
const LOST: &str = "The agent's worker stopped while the task was running.";

pub(super) async fn run(pool: &Pool, turn: Turn) -> AgentResult {
    let memory = turn.memory_text().await?;
    // The turn has a slot, so it finds no room only if a worker has just left.
    let mut assignment = loop {
        let Some(assignment) = pool.assign(&turn) else { return Ok(turn.requeue()) };
        if turn.unless_stopped(confirm(pool, &assignment.worker)).await? {
            break assignment;
        }
    };
    let memory = memory.map(String::from).filter(|text| text != "{}");
    let task = match turn.task() {
        Some(_) if assignment.worker.starts_afresh && turn.wakes() == 0 => {
            if turn.attempt() > 1 {
                Box::pin(rerun::undo_earlier_attempts(&turn)).await?;
            }
            Box::pin(turn.task_before_message(!assignment.worker.omits_past)).await?
        }
        Some(_) if !assignment.worker.omits_past => Box::pin(turn.task_with_past()).await?,
        brief => brief.cloned(),
    };
    let written_artifact_ids = match turn.attempt() > 1 {
        true => Box::pin(turn.written_artifact_ids()).await?,
        false => Vec::new(),
    };
    let turns = vec![worker::Turn {
        task,
        written_artifact_ids,
        ..describe(pool, &turn, assignment.id, memory.unwrap_or_default())
    }];
    assignment.worker.send(FromServer { turns, ..Default::default() });

    let result = apply_reports(&mut assignment, turn).await;
    if let Err(error) = &result {
        let reason = error.downcast_ref::<Stopped>().map_or(StopReason::Failed, Stopped::reason);
        let stops =
            vec![Stop { turn: assignment.id, reason: worker::StopReason::from(reason).into() }];
        assignment.worker.send(FromServer { stops, ..Default::default() });
    }
    result
}

/// Returns false if the worker is lost, or if it is slow to answer and another has room.
async fn confirm(pool: &Pool, worker: &Worker) -> bool {
    let mut confirmed = pin!(worker.confirm());
    loop {
        if let Ok(is_alive) = timeout(SLOW_PONG, &mut confirmed).await {
            return is_alive;
        }
        worker.is_slow.store(true, Ordering::Relaxed);
        if pool.has_prompt_worker() {
            return false;
        }
    }
}

fn describe(pool: &Pool, turn: &Incoming, id: u64, memory: String) -> worker::Turn {
    // The replica that took the message may not have known the workers' card.
    let declared = turn.other_extensions().iter().filter(|uri| pool.declares(uri));
    worker::Turn {
        id,
        message: Some(turn.message().clone()),
        task_id: turn.task_id().into(),
        task: None,
        caller: turn.caller().into(),
        attempt: turn.attempt(),
        checkpoint: turn.checkpoint_text().map(|it| it.as_str().into()).unwrap_or_default(),
        memory,
        metadata: turn.metadata().map(|metadata| metadata.0.clone()),
        accepted_output_modes: turn.accepted_output_modes().into(),
        extensions: turn.extensions().iter().chain(declared).cloned().collect(),
        trace: turn.trace_headers().map(|(name, value)| (name.into(), value.into())).collect(),
        woken_by: match turn.woken_by() {
            None => worker::WokenBy::Unspecified,
            Some(WokenBy::Children) => worker::WokenBy::Children,
            Some(WokenBy::Timer) => worker::WokenBy::Timer,
        }
        .into(),
        wakes: turn.wakes(),
        message_position: turn.message_position(),
        written_artifact_ids: Vec::new(),
    }
}

/// A report whose content has been decoded and checked.
struct CheckedReport {
    checkpoint: Option<JsonText>,
    event: Option<Payload>,
    command: Option<Command>,
    refusal: Option<Refusal>,
    /// The report's action, unless that is its event, its command or the cause of its refusal.
    action: Option<Action>,
}

impl CheckedReport {
    /// Reads a report, and stages its memory. `None` stands for the loss of the worker.
    async fn read(report: Option<Report>, turn: &Incoming) -> Result<Self, BoxError> {
        let is_heavy = report.as_ref().is_some_and(|it| it.encoded_len() > HEAVY_BYTES);
        compute_if(is_heavy, || Self::check(report, turn)).await
    }

    fn check(report: Option<Report>, turn: &Incoming) -> Result<Self, BoxError> {
        let lost = || Report { action: Some(Action::CutShort(LOST.into())), ..Report::default() };
        let Report { checkpoint, memory, refusal, action, .. } = report.unwrap_or_else(lost);
        let invalid = |part: &str, cause: &dyn std::fmt::Display| {
            format!("the worker sent a bad {part}: {cause}")
        };
        if !memory.is_empty() {
            turn.remember_text(JsonText::object(memory).map_err(|it| invalid("memory", &it))?);
        }
        let checkpoint = (!checkpoint.is_empty()).then(|| JsonText::new(checkpoint));
        let checkpoint = checkpoint.transpose().map_err(|it| invalid("checkpoint", &it))?;
        let mut checked =
            Self { checkpoint, event: None, command: None, refusal: None, action: None };
        match action {
            Some(Action::Event(event)) => {
                let weigh = || Weight::of_protobuf(Shape::StreamResponse, &event.encode_to_vec());
                check_weight(event.len(), weigh).map_err(|it| invalid("event", &it))?;
                let event = event.payload().map_err(|it| invalid("event", &it))?;
                let event =
                    checked.event.insert(event.ok_or_else(|| invalid("event", &"it is empty"))?);
                check_event(event).map_err(|it| invalid("event", &it))?;
            }
            Some(Action::Call(call)) => {
                checked.command = Some(children::call(call).map_err(|it| invalid("call", &it))?);
            }
            Some(Action::AnswerChild(answer)) => {
                checked.command =
                    Some(children::answer(answer).map_err(|it| invalid("answer", &it))?);
            }
            Some(Action::Wait(wait)) => {
                checked.command = Some(children::wait(wait).map_err(|it| invalid("wait", &it))?);
            }
            Some(Action::Error(cause)) if refusal.is_some() => {
                turn.diagnostics()(cause.as_bytes());
                checked.refusal = refusal
                    .map(|Refusal { code, text }| Refusal { code, text: format!("{text:.16000}") });
            }
            action => checked.action = action,
        }
        Ok(checked)
    }
}

async fn apply_reports(assignment: &mut Assignment<'_>, turn: Turn) -> AgentResult {
    // Until something needs a task, the worker may still reply without one.
    let mut checked = loop {
        let (report, _share) = turn.unless_stopped(assignment.reports.recv()).await?.unzip();
        match CheckedReport::read(report, &turn).await? {
            CheckedReport { event: Some(Payload::Message(reply)), checkpoint, .. } => {
                if let Some(checkpoint) = checkpoint {
                    turn.checkpoint_text_next(checkpoint);
                }
                return Ok(turn.reply(reply));
            }
            CheckedReport { action: Some(Action::Unavailable(reason)), .. } => {
                return Ok(turn.unavailable(reason));
            }
            CheckedReport { refusal: Some(Refusal { code, text }), .. } => {
                return Ok(turn.refuse(code, text));
            }
            CheckedReport { action: Some(Action::Query(query)), checkpoint: None, .. } => {
                turn.unless_stopped(query::answer(assignment, &turn, query)).await?;
            }
            CheckedReport {
                action: None, event: None, command: None, checkpoint: None, ..
            } => {}
            checked => break checked,
        }
    };
    let mut forwarder = EventForwarder::new(turn.accept());
    let mut awaits = JoinSet::new();
    loop {
        let CheckedReport { mut checkpoint, event, command, refusal, action } = checked;
        if let Some(Refusal { code, text }) = refusal {
            return Ok(forwarder.task.refuse(code, text));
        }
        if let Some(command) = command
            && let Some(wait) = Box::pin(forwarder.command(command, checkpoint.take())).await?
        {
            return Ok(forwarder.task.wait(wait));
        }
        if let Some(checkpoint) = checkpoint
            .take_if(|_| matches!(action, Some(Action::Finished(_) | Action::CutShort(_))))
        {
            forwarder.task.checkpoint_text_next(checkpoint);
        }
        if (event.is_some() || checkpoint.is_some())
            && let Some(status) = forwarder.forward_event(event, checkpoint).await?
        {
            return Ok(forwarder.end(status));
        }
        match action {
            None
            | Some(Action::Event(_) | Action::Call(_) | Action::AnswerChild(_) | Action::Wait(_)) =>
                {}
            Some(Action::AwaitChild(key)) => {
                children::await_child(assignment, &forwarder.task, key, &mut awaits)?;
            }
            Some(Action::Finished(_)) => return Ok(forwarder.finish()),
            Some(Action::CutShort(reason)) => return Ok(forwarder.task.cut_short(reason)),
            Some(Action::Unavailable(reason)) => return Ok(forwarder.task.fail(reason)),
            Some(Action::Error(cause)) => return Err(format!("{cause:.65000}").into()),
            Some(Action::Query(query)) => {
                let task = &forwarder.task;
                task.unless_stopped(query::answer(assignment, task, query)).await?;
            }
        }
        let received = match assignment.reports.try_recv() {
            Ok(received) => Some(received),
            Err(_) if awaits.is_empty() => forwarder.wait_for(assignment.reports.recv()).await?,
            Err(_) => {
                Box::pin(report_unless_stranded(assignment, &mut forwarder, &mut awaits)).await?
            }
        };
        let (report, _share) = received.unzip();
        checked = CheckedReport::read(report, &forwarder.task).await?;
    }
}

/// Waits for the next report of a turn that awaits children, or gives the turn up as lost.
///
/// A worker that has lost its access is refused only once its turns have ended, and only then can it
/// connect anew. If no other worker is there, a turn that awaits a child of its own agent never would end.
async fn report_unless_stranded(
    assignment: &mut Assignment<'_>,
    forwarder: &mut EventForwarder,
    awaits: &mut JoinSet<()>,
) -> Result<Option<Received>, BoxError> {
    loop {
        let next = timeout(assignment.pool.context.lease, assignment.reports.recv());
        if let Ok(received) = forwarder.wait_for(next).await? {
            return Ok(received);
        }
        while awaits.try_join_next().is_some() {}
        if !awaits.is_empty()
            && assignment.is_revoked_with_no_successor()
            && forwarder.task.has_child_queued_at_own_agent().await
        {
            tracing::warn!(
                "cutting a turn short: its worker has lost its access, and no other can run its child"
            );
            let stops =
                vec![Stop { turn: assignment.id, reason: worker::StopReason::Superseded.into() }];
            assignment.worker.send(FromServer { stops, ..Default::default() });
            return Ok(None);
        }
    }
}

impl From<StopReason> for worker::StopReason {
    fn from(reason: StopReason) -> Self {
        match reason {
            StopReason::Canceled => Self::Canceled,
            StopReason::TimedOut => Self::TimedOut,
            StopReason::Superseded => Self::Superseded,
            StopReason::Draining => Self::Draining,
            StopReason::OverLimit => Self::OverLimit,
            StopReason::Failed | StopReason::Ended => Self::Failed,
        }
    }
}
