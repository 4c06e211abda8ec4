//! A turn whose caller's share of memory is in use holds up no other turn of its worker.

use super::*;
use crate::support::worker::protocol::query::Subject;
use crate::support::worker::protocol::{Call, ChildAnswer, Turn};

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
async fn no_turn_waits_for_a_call_or_an_answer_while_a_share_is_full() {
    let (server, mut worker) = start().await;
    let call = |key: &str, parts| {
        let message = Some(Message { parts, ..Message::default() });
        action(Action::Call(Call {
            key: key.into(),
            agent: "demo".into(),
            message,
            detached: true,
        }))
    };
    // An answer searches its child's log for earlier ones, and this log is too long for what will be left.
    let writer = begin(&server, &mut worker, "alice").await;
    let question = call("a", vec![Part::text("ask"), Part::text("x".repeat(400_000))]);
    worker.report(&writer, [question, action(Action::AwaitChild("a".into()))]);
    let Order::SettledChild(child) = worker.next().await else { panic!("expected a child") };
    let child = child.task.unwrap();
    assert_eq!(child.state(), TaskState::InputRequired);

    // The writer's own lookup takes most of what the holder has left.
    worker.report(&writer, [chunk("x".repeat(700_000), true), look_up(&writer.task_id)]);
    let Order::Answer(answer) = worker.next().await else { panic!("expected an answer") };
    assert_eq!(answer.error, "");
    let bobs = begin(&server, &mut worker, "bob").await;
    let holder = hold_alices_share(&server, &mut worker).await;

    let answer = ChildAnswer { key: "a".into(), message: Some("yes".into()) };
    let calls = [call("b", vec![Part::text("hi")]), action(Action::AnswerChild(answer))];
    worker.report(&writer, calls);
    write(&worker, &writer, 6);
    worker.report(&writer, [action(Action::Query(Query::default()))]);
    worker.report(&bobs, [finished()]);
    assert_eq!(caller(&server, "bob").settled(&bobs.task_id).await.state(), TaskState::Completed);
    // This answer shows that all of the writer's reports have been applied.
    let Order::Answer(answer) = worker.next().await else { panic!("expected an answer") };
    assert_eq!(answer.turn, writer.id);

    worker.report(&holder, [finished()]);
    worker.report(&writer, [finished()]);
    let task = completed(&server, &writer).await;
    assert_eq!(output(&task).len(), 700_000 + 6 * MEGABYTE);
    let metadata = json!(task.metadata);
    let children = Vec::from_iter(metadata.as_object().unwrap().keys());
    assert_eq!(children, ["a2ad/child/a", "a2ad/child/b"]);
    assert_eq!(output(&caller(&server, "alice").tenant("demo").settled(&child.id).await), "yes");
}
