//! A turn that waits for its caller's share of memory holds up no other turn of its worker.

use super::*;
use crate::support::worker::protocol::query::Subject;
use crate::support::worker::protocol::{Call, Turn, Wait};

const MEGABYTE: usize = 1_000_000;

async fn start() -> (Daemon, Worker) {
    let limits = ["--max-request-size", "1MiB", "--max-task-size", "8MiB"];
    let setup = setup(&["--config", "a2ad.toml", "--memory-budget", "16MiB"]).args(&limits);
    let config = "calls = ['demo']\n[agents.demo]\ndemo = true";
    let server = setup.file("a2ad.toml", config).start().await;
    let hello = Hello { slots: 4, omit_past: true, ..Default::default() };
    let worker = Worker::connect(server.client().channel(), "fleet-key", hello).await.unwrap();
    (server, worker)
}

/// Gives the worker a turn of this caller, whose message is accepted.
async fn begin(server: &Daemon, worker: &mut Worker, name: &str) -> Turn {
    let client = caller(server, name);
    let accept = async {
        let turn = worker.turn().await;
        worker.report(&turn, [chunk("", false)]);
        turn
    };
    tokio::join!(client.start("hi"), accept).1
}

fn write(worker: &Worker, turn: &Turn, megabytes: usize) {
    for _ in 0..megabytes {
        worker.report(turn, [chunk("x".repeat(MEGABYTE), true)]);
    }
}

fn look_up(task_id: &str) -> Report {
    action(Action::Query(Query { subject: Some(Subject::TaskId(task_id.into())) }))
}

/// Returns a turn that holds most of Alice's share, by having looked up its own large task.
async fn hold_alices_share(server: &Daemon, worker: &mut Worker) -> Turn {
    let holder = begin(server, worker, "alice").await;
    write(worker, &holder, 5);
    worker.report(&holder, [look_up(&holder.task_id)]);
    let Order::Answer(answer) = worker.next().await else { panic!("expected an answer") };
    assert_eq!(answer.error, "");
    holder
}

/// Ends the `writer`, after more output than a connection lets wait, and then a turn of Bob's.
async fn assert_bob_passes(server: &Daemon, worker: &mut Worker, writer: &Turn, bobs: &Turn) {
    write(worker, writer, 6);
    worker.report(writer, [finished()]);
    worker.report(bobs, [finished()]);
    assert_eq!(caller(server, "bob").settled(&bobs.task_id).await.state(), TaskState::Completed);
    let completed = json!({"status": "TASK_STATE_COMPLETED"});
    assert_eq!(caller(server, "alice").list(completed).await.unwrap().total_size, 0);
}

async fn completed(server: &Daemon, turn: &Turn) -> Task {
    let alice = caller(server, "alice");
    let read = async || alice.get(&turn.task_id).await.ok();
    eventually("the task", async || read().await.filter(|it| it.state() == TaskState::Completed))
        .await
}

#[tokio::test]
async fn only_its_own_turn_waits_for_a_lookup() {
    let (server, mut worker) = start().await;
    let writer = begin(&server, &mut worker, "alice").await;
    let bobs = begin(&server, &mut worker, "bob").await;
    let holder = hold_alices_share(&server, &mut worker).await;
    worker.report(&writer, [look_up(&holder.task_id), action(Action::Query(Query::default()))]);
    assert_bob_passes(&server, &mut worker, &writer, &bobs).await;

    worker.report(&holder, [finished()]);
    for tasks in [1, 0] {
        let Order::Answer(answer) = worker.next().await else { panic!("expected an answer") };
        assert_eq!((answer.turn, &*answer.error, answer.tasks.len()), (writer.id, "", tasks));
    }
    assert_eq!(output(&completed(&server, &writer).await).len(), 6 * MEGABYTE);
}

#[tokio::test]
async fn only_its_own_turn_waits_for_a_call() {
    let (server, mut worker) = start().await;
    // The first call after a wake searches the task's log for earlier ones, which takes memory.
    let first = begin(&server, &mut worker, "alice").await;
    write(&worker, &first, 2);
    worker.report(&first, [action(Action::Wait(Wait { seconds: Some(0.0), ..Wait::default() }))]);
    let writer = worker.turn().await;
    let bobs = begin(&server, &mut worker, "bob").await;
    let holder = hold_alices_share(&server, &mut worker).await;
    let call = |key: &str| {
        let message = Some(Message::user("hi"));
        action(Action::Call(Call {
            key: key.into(),
            agent: "demo".into(),
            message,
            detached: true,
        }))
    };
    worker.report(&writer, [call("a"), call("b")]);
    assert_bob_passes(&server, &mut worker, &writer, &bobs).await;

    worker.report(&holder, [finished()]);
    let task = completed(&server, &writer).await;
    assert_eq!(output(&task).len(), 8 * MEGABYTE);
    let metadata = json!(task.metadata);
    let children = Vec::from_iter(metadata.as_object().unwrap().keys());
    assert_eq!(children, ["a2ad/child/a", "a2ad/child/b"]);
}
