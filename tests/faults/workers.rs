//! Workers that behave as the demo agent does, play parents or take steps, and that can be killed or frozen.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use a2ad::proto::stream_response::Payload;
use a2ad::proto::*;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;

use crate::history::AGAIN;
use crate::steps::plan::StepPlan;
use crate::steps::turn::StepTurn;
use crate::support::output;
use crate::support::worker::protocol::{
    Answer, FromWorker, Hello, Report, SettledChild, StepReply, Turn,
};
use crate::support::worker::{Order, Worker, chunk, event, finished};
use crate::trees::plan::Plan;
use crate::trees::{Journal, parent};

#[derive(Clone, Copy, PartialEq)]
pub enum Health {
    Alive,
    /// It keeps its connection, and sends what it has held back when it wakes.
    Frozen,
    Dead,
}

/// Keeps one worker connected to whichever server `servers` last gave.
pub async fn run(
    servers: watch::Receiver<Option<Channel>>,
    mut health: watch::Receiver<Health>,
    journal: Arc<Journal>,
) {
    while health.wait_for(|it| *it == Health::Alive).await.is_ok() {
        let (server, hello) = (servers.borrow().clone(), Hello { slots: 64, ..Default::default() });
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
                    let message_id = turn.message.as_ref().unwrap().message_id.clone();
                    *journal.runs.lock().entry(message_id).or_default() += 1;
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

async fn play(
    turn: Turn,
    outbox: mpsc::UnboundedSender<Report>,
    inbox: mpsc::UnboundedReceiver<Order>,
    journal: Arc<Journal>,
) {
    let report = |report| drop(outbox.send(Report { turn: turn.id, ..report }));
    let status = |state: TaskState| {
        let status = Some(TaskStatus { state: state.into(), ..Default::default() });
        report(event(Payload::StatusUpdate(TaskStatusUpdateEvent {
            status,
            ..Default::default()
        })));
    };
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
        ["auth"] => status(TaskState::AuthRequired),
        ["fail"] => return status(TaskState::Failed),
        ["reject"] => return status(TaskState::Rejected),
        _ => report(chunk(text.clone(), false)),
    }
    report(finished());
}
