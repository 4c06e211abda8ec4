//! A worker's steps, through crashes and with default settings.

use super::*;
use crate::support::worker::protocol::end_step::Outcome;
use crate::support::worker::protocol::step_reply::Reply;
use crate::support::worker::protocol::{BeginStep, EndStep, StepTry, Turn};

pub(super) async fn reply(worker: &mut Worker, turn: &Turn, report: Action) -> Reply {
    worker.report(turn, [action(report)]);
    match worker.next().await {
        Order::StepReply(reply) => reply.reply.unwrap(),
        other => panic!("expected a step's reply: {other:?}"),
    }
}

fn begin(name: &str) -> Action {
    Action::BeginStep(BeginStep { name: name.into(), is_alone: true, ..Default::default() })
}

pub(super) fn end(output: &str) -> Action {
    Action::EndStep(EndStep { outcome: Some(Outcome::Output(output.into())), ..Default::default() })
}

pub(super) async fn started(worker: &mut Worker, turn: &Turn, name: &str) -> StepTry {
    match reply(worker, turn, begin(name)).await {
        Reply::Run(started) => started,
        other => panic!("expected a try: {other:?}"),
    }
}

async fn a_crash_costs_one_step(setup: Setup) {
    let server = setup.start().await;
    let task = caller(&server, "alice").start("hi").await;
    let mut worker = connect(&server, 1).await;
    let turn = worker.turn().await;
    let refund = started(&mut worker, &turn, "refund").await;
    assert_eq!(reply(&mut worker, &turn, end(r#"{"b":1,"a":2}"#)).await, Reply::Recorded(true));
    let mail = started(&mut worker, &turn, "mail").await;
    assert_ne!(mail.idempotency_key, refund.idempotency_key);

    // First the server dies, and then the worker.
    let server = server.crash_and_restart().await;
    for number in [2, 3] {
        let mut worker = connect(&server, 1).await;
        let turn = worker.turn().await;
        let replayed = reply(&mut worker, &turn, begin("refund")).await;
        assert_eq!(replayed, Reply::Output(r#"{"b":1,"a":2}"#.into()));
        let again = started(&mut worker, &turn, "mail").await;
        assert_eq!((&again.idempotency_key, again.number), (&mail.idempotency_key, number));
        if number == 3 {
            worker.report(&turn, [action(end("null")), finished()]);
            let task = caller(&server, "alice").settled(&task.id).await;
            assert_eq!(task.state(), TaskState::Completed);
        }
    }
}

#[tokio::test]
async fn a_crash_costs_one_step_on_sqlite() {
    a_crash_costs_one_step(setup(&[])).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_crash_costs_one_step_on_postgres() {
    let database = Database::new().await;
    a_crash_costs_one_step(setup(&["--store", &database.url, "--lease", SHORT_LEASE])).await;
}

#[tokio::test]
async fn a_resumable_workers_turn_runs_again_without_any_step() {
    let server = setup(&[]).start().await;
    let task = caller(&server, "alice").start("hi").await;
    let hello = Hello { slots: 1, resumable: true, ..Default::default() };
    let mut worker = Worker::connect(server.client().channel(), "fleet-key", hello).await.unwrap();
    worker.turn().await;
    let server = server.crash_and_restart().await;
    let turn = connect(&server, 1).await.turn().await;
    assert_eq!((turn.task_id, turn.attempt), (task.id, 2));
}

#[tokio::test]
async fn a_worker_is_told_the_results_of_a_task_that_was_canceled() {
    let server = setup(&[]).start().await;
    let alice = caller(&server, "alice");
    let task = alice.start("hi").await;
    let mut worker = connect(&server, 1).await;
    let turn = worker.turn().await;
    started(&mut worker, &turn, "book").await;
    reply(&mut worker, &turn, end("7")).await;
    let pay = started(&mut worker, &turn, "pay").await;
    alice.cancel(&task.id).await.unwrap();
    let told = loop {
        if let Order::Abandoned(told) = worker.next().await {
            break told;
        }
    };
    let steps = Vec::from_iter(told.steps.iter().map(|it| (&*it.name, &*it.output)));
    assert_eq!(steps, [("book", "7"), ("pay", "")]);
    assert_eq!(told.steps[1].idempotency_key, pay.idempotency_key);
}

#[tokio::test]
async fn a_step_that_outlives_a_try_of_its_parent_is_not_run_beside_itself() {
    let server = setup(&[]).start().await;
    caller(&server, "alice").start("hi").await;
    let mut worker = connect(&server, 1).await;
    let turn = worker.turn().await;
    let outer = BeginStep {
        name: "outer".into(),
        attempts: 2,
        backoff_seconds: Some(0.0),
        ..Default::default()
    };
    let pay = |call| {
        Action::BeginStep(BeginStep { call, name: "pay".into(), parent: 1, ..Default::default() })
    };
    reply(&mut worker, &turn, Action::BeginStep(outer)).await;
    assert!(matches!(reply(&mut worker, &turn, pay(1)).await, Reply::Run(_)));
    let outcome = Some(Outcome::Error(Default::default()));
    let failed = Action::EndStep(EndStep { outcome, is_retryable: true, ..Default::default() });
    assert!(matches!(reply(&mut worker, &turn, failed).await, Reply::Run(it) if it.number == 2));

    worker.report(&turn, [action(pay(2))]);
    let outcome = Some(Outcome::Output("7".into()));
    let paid = Action::EndStep(EndStep { call: 1, outcome, ..Default::default() });
    assert_eq!(reply(&mut worker, &turn, paid).await, Reply::Recorded(true));
    let Order::StepReply(second) = worker.next().await else { panic!("expected a reply") };
    assert_eq!((second.call, second.reply), (2, Some(Reply::Output("7".into()))));
}
