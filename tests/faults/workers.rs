//! Workers that behave as the demo agent does, play parents, take steps or keep a memory, and that
//! can be killed or frozen.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use a2ad::proto::stream_response::Payload;
use a2ad::proto::*;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;

use crate::conversations::{self, CHAT};
use crate::deadlines::{Deadline, TimeoutTurn};
use crate::history::AGAIN;
use crate::steps::plan::StepPlan;
use crate::steps::turn::StepTurn;
use crate::support::output;
use crate::support::worker::protocol::{
    Answer, FromWorker, Hello, Question, Report, SettledChild, StepReply, Turn, WokenBy,
};
use crate::support::worker::{Order, Worker, chunk, event, finished};
use crate::trees::plan::Plan;
use crate::trees::{Journal, now, parent};

#[derive(Clone, Copy, PartialEq)]
pub enum Health {
    Alive,
    /// It keeps its connection, and sends what it has held back when it wakes.
    Frozen,
    Dead,
}

/// Keeps one worker of this agent connected to whichever server `servers` last gave.
pub async fn run(
    agent: &str,
    servers: watch::Receiver<Option<Channel>>,
    mut health: watch::Receiver<Health>,
    journal: Arc<Journal>,
) {
    while health.wait_for(|it| *it == Health::Alive).await.is_ok() {
        let server = servers.borrow().clone();
        let uses_memory = (agent == CHAT).then_some(true);
        let hello = Hello { agent: agent.into(), slots: 64, uses_memory, ..Default::default() };
        if let Some(server) = server
            && let Ok(worker) = Worker::connect(server, "none", hello).await
        {
            work(worker, &mut health, &journal).await;
        }
        sleep(Duration::from_millis(50)).await;
    }
}

async fn work(mut worker: Worker, health: &mut watch::Receiver<Health>, journal: &Arc<Journal>) {
    let ((outbox, mut unsent), mut turns) = (mpsc::unbounded_channel(), HashMap::new());
    loop {
        let now = *health.borrow_and_update();
        worker.freeze(now == Health::Frozen);
        tokio::select! {
            Ok(()) = health.changed() => {}
            () = async {}, if now == Health::Dead => return,
            Some(report) = unsent.recv(), if now == Health::Alive => {
                worker.send(FromWorker { reports: vec![report], ..Default::default() });
            }
            order = worker.wait() => match order {
                Order::Turn(turn) => {
                    note(&turn, journal);
                    let (id, (to_turn, inbox)) = (turn.id, mpsc::unbounded_channel());
                    let playing = tokio::spawn(play(turn, outbox.clone(), inbox, journal.clone()));
                    turns.insert(id, (to_turn, AbortOnDropHandle::new(playing)));
                    turns.retain(|_, (_, playing)| !playing.is_finished());
                }
                Order::Stop(stop) => drop(turns.remove(&stop.turn)),
                Order::End(_) => return,
                order @ (Order::Answer(Answer { turn, .. })
                | Order::SettledChild(SettledChild { turn, .. })
                | Order::StepReply(StepReply { turn, .. })) => {
                    if let Some((to_turn, _)) = turns.get(&turn) {
                        drop(to_turn.send(order));
                    }
                }
                Order::Abandoned(_) => {}
            },
        }
    }
}

fn note(turn: &Turn, journal: &Journal) {
    let message = turn.message.as_ref().unwrap();
    if turn.woken_by() == WokenBy::Timeout {
        let opening = turn.task.as_ref().unwrap().history[0].message_id.clone();
        let timeout = TimeoutTurn { began: now(), wakes: turn.wakes };
        journal.deadlines.lock().entry(opening).or_default().timeouts.push(timeout);
    } else {
        *journal.runs.lock().entry(message.message_id.clone()).or_default() += 1;
    }
}

fn status_report(state: TaskState, message: Option<Message>) -> Report {
    let status = Some(TaskStatus { state: state.into(), message, ..Default::default() });
    event(Payload::StatusUpdate(TaskStatusUpdateEvent { status, ..Default::default() }))
}

fn ask_within(millis: u64, message: &Message, journal: &Journal) -> Report {
    let deadline = Deadline { due: now() + millis, timeouts: Vec::new() };
    journal.deadlines.lock().entry(message.message_id.clone()).or_insert(deadline);
    let question = Question { timeout_seconds: Some(millis as f64 / 1000.0), ..Default::default() };
    Report {
        question: Some(question),
        ..status_report(TaskState::InputRequired, Some("Yes?".into()))
    }
}

async fn play(
    turn: Turn,
    outbox: mpsc::UnboundedSender<Report>,
    inbox: mpsc::UnboundedReceiver<Order>,
    journal: Arc<Journal>,
) {
    let report = |report| drop(outbox.send(Report { turn: turn.id, ..report }));
    let status = |state| report(status_report(state, None));
    let (message, task) = (turn.message.clone().unwrap(), turn.task.clone().unwrap_or_default());
    let (text, is_answer) = (message.text(), !message.task_id.is_empty());
    if let Some(plan) = Plan::parse(&text) {
        return parent::play(plan, &turn, report, inbox, &journal).await;
    }
    let opening = task.history.first().unwrap_or(&message).text();
    if let Some(plan) = StepPlan::parse(&opening) {
        let steps = StepTurn { turn: &turn, report: &report, inbox, journal: &journal };
        if steps.play(&plan).await.is_break() {
            return;
        }
        if plan.asks && !is_answer {
            return status(TaskState::InputRequired);
        }
    }
    let pause = |millis: &str| sleep(Duration::from_millis(millis.parse().unwrap()));
    match text.split(' ').collect::<Vec<_>>()[..] {
        _ if turn.woken_by() == WokenBy::Timeout => {}
        [AGAIN] => return status(TaskState::InputRequired),
        _ if is_answer => report(chunk(text.clone(), false)),
        ["say", word] => return report(event(Payload::Message(word.into()))),
        ["stream", count, millis] => {
            for index in output(&task).len() / 32..count.parse().unwrap() {
                report(chunk(format!("{index:032}"), true));
                pause(millis).await;
            }
        }
        ["sleep", millis] => {
            status(TaskState::Working);
            pause(millis).await;
        }
        ["steps", ..] => {}
        ["ask"] => return status(TaskState::InputRequired),
        ["ask", millis] => return report(ask_within(millis.parse().unwrap(), &message, &journal)),
        ["note" | "reply", _] => return conversations::play(&turn, report).await,
        ["auth"] => status(TaskState::AuthRequired),
        ["fail"] => return status(TaskState::Failed),
        ["reject"] => return status(TaskState::Rejected),
        _ => report(chunk(text.clone(), false)),
    }
    report(finished());
}
