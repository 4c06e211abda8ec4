//! Workers, played by the tests over the real protocol.

mod access;
mod local;
mod losses;
mod neighbours;
mod shared_limits;
mod step_telemetry;
mod steps;
mod turns;

use a2ad::proto::stream_response::Payload;
use a2ad::proto::*;
use serde_json::json;
use tonic::Code;

use crate::replicas::{Database, until_ready};
use crate::support::worker::protocol::report::Action;
use crate::support::worker::protocol::{FromWorker, Hello, Query, Report};
use crate::support::worker::*;
use crate::support::*;

const KEYS: &str = "fleet fleet-key\nalice alice-key\nbob bob-key\n";

/// Short enough to wait out. A live worker keeps it through a stall of five eighths of its length.
const SHORT_LEASE: &str = "3s";

fn setup(args: &[&str]) -> Setup {
    Setup::new(&["--api-keys", "keys", "--allow-worker", "key:fleet"]).args(args).file("keys", KEYS)
}

fn caller(server: &Daemon, name: &str) -> Client {
    server.client().header("x-api-key", format!("{name}-key"))
}

async fn connect(server: &Daemon, slots: u32) -> Worker {
    let hello = Hello { slots, ..Default::default() };
    Worker::connect(server.client().channel(), "fleet-key", hello).await.unwrap()
}

/// Sends a message that must wait for a worker, or that a worker is slow to accept.
fn send(client: &Client, message: Message) -> tokio::task::JoinHandle<Task> {
    let client = client.clone();
    tokio::spawn(async move { client.run(message).await })
}

#[tokio::test]
async fn only_an_allowed_caller_can_be_a_worker_and_only_while_its_key_lasts() {
    let server = setup(&[]).start().await;
    let hello = |agent: &str, slots| Hello { agent: agent.into(), slots, ..Default::default() };
    for (key, hello, code) in [
        ("wrong", hello("", 1), Code::Unauthenticated),
        ("alice-key", hello("", 1), Code::PermissionDenied),
        ("fleet-key", hello("other", 1), Code::InvalidArgument),
        ("fleet-key", hello("", 0), Code::InvalidArgument),
    ] {
        let refusal = Worker::connect(server.client().channel(), key, hello).await.err().unwrap();
        assert_eq!(refusal.code(), code, "{refusal}");
    }
    let mut worker = connect(&server, 1).await;
    let welcome = eventually("the welcome", async || worker.welcome.get().cloned()).await;
    assert_eq!(welcome.server_version, env!("CARGO_PKG_VERSION"));
    std::fs::write(server.setup.path("keys"), "alice alice-key\n").unwrap();
    assert_eq!(worker.ending().await, Code::Unauthenticated);

    let demo = Daemon::start(&[]).await;
    let refusal =
        Worker::connect(demo.client().channel(), "any", hello("", 1)).await.err().unwrap();
    assert_eq!(refusal.code(), Code::PermissionDenied);
    let refusal = Setup::new(&["--allow-worker", "key:fleet"]).refusal(&["check"]).await;
    assert!(refusal.contains("allow-worker can only be `anonymous`"), "{refusal}");
}

#[tokio::test]
async fn turns_wait_as_submitted_within_the_queue_and_take_slots_in_order() {
    let server = setup(&["--queue", "2"]).start().await;
    let alice = caller(&server, "alice");
    let tasks = [alice.start("one").await, alice.start("two").await];
    assert!(tasks.iter().all(|task| task.state() == TaskState::Submitted));
    let refusal = alice.try_start("three").await.unwrap_err();
    assert_eq!(refusal.code, Code::ResourceExhausted);
    assert_has(&refusal.message, "has no worker, and its queue limit of 2");

    let mut worker = connect(&server, 1).await;
    let first = worker.turn().await;
    assert_eq!((&first.task_id, first.attempt, &*first.caller), (&tasks[0].id, 1, "key:alice"));
    assert_eq!(alice.get(&tasks[1].id).await.unwrap().state(), TaskState::Submitted);
    worker.report(&first, [finished()]);
    assert_eq!(worker.turn().await.task_id, tasks[1].id);
}

#[tokio::test]
async fn a_conversation_stays_with_its_worker_while_that_has_room() {
    let server = setup(&[]).start().await;
    let (alice, mut first) = (caller(&server, "alice"), connect(&server, 2).await);
    let _one = send(&alice, in_context("c", "one"));
    first.turn().await;
    let mut second = connect(&server, 2).await;
    let _two = send(&alice, in_context("c", "two"));
    assert_eq!(first.turn().await.message.unwrap().text(), "two");
    let _three = send(&alice, in_context("c", "three"));
    assert_eq!(second.turn().await.message.unwrap().text(), "three");
}

async fn card_name(server: &Daemon) -> String {
    let card = http().get(server.url("/.well-known/agent-card.json")).send().await.unwrap();
    from_json::<AgentCard>(&card.bytes().await.unwrap()).unwrap().name
}

async fn until_card_is_known(server: &Daemon) {
    eventually("the new card", async || (card_name(server).await == "Shout").then_some(())).await;
}

async fn connect_with_card(server: &Daemon) -> Worker {
    let default_input_modes = vec!["text/plain".into()];
    let card = Some(AgentCard { name: "Shout".into(), default_input_modes, ..Default::default() });
    let hello = Hello { slots: 1, card, ..Default::default() };
    Worker::connect(server.client().channel(), "fleet-key", hello).await.unwrap()
}

#[tokio::test]
async fn the_card_is_that_of_the_latest_worker_and_outlasts_a_restart() {
    let server = setup(&[]).start().await;
    assert_eq!(card_name(&server).await, "a2ad");
    let _worker = connect_with_card(&server).await;
    until_card_is_known(&server).await;
    assert_eq!(card_name(&server.crash_and_restart().await).await, "Shout");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_turn_runs_and_runs_again_on_whichever_replica_has_a_worker() {
    let database = Database::new().await;
    let setup = setup(&["--store", &database.url, "--max-attempts", "2"]);
    let (without, with) = (setup.start().await, setup.start().await);
    let (alice, mut worker) = (caller(&without, "alice"), connect(&with, 1).await);
    let done = send(&alice, Message::user("hi"));
    let turn = worker.turn().await;
    worker.report(&turn, [chunk("half", false)]);
    alice.until(&turn.task_id, |task| !task.artifacts.is_empty()).await;
    drop(worker);
    alice.until(&turn.task_id, |task| task.state() == TaskState::Submitted).await;

    let third = setup.start().await;
    let mut worker = connect(&third, 1).await;
    let rerun = worker.turn().await;
    assert_eq!((&rerun.task_id, rerun.attempt), (&turn.task_id, 2));
    worker.report(&rerun, [chunk("whole", false), finished()]);
    assert_eq!(output(&done.await.unwrap()), "whole");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_new_turn_reaches_another_replicas_idle_worker_without_waiting_for_a_lease() {
    let database = Database::new().await;
    let setup = setup(&["--store", &database.url, "--lease", "10m"]);
    let (without, with) = (setup.start().await, setup.start().await);
    let (alice, mut worker) = (caller(&without, "alice"), connect(&with, 2).await);
    for _ in 0..3 {
        let done = send(&alice, Message::user("hi"));
        let turn = worker.turn().await;
        worker.report(&turn, [finished()]);
        assert_eq!(done.await.unwrap().state(), TaskState::Completed);
    }
}

#[tokio::test]
async fn a_turn_that_came_before_any_worker_keeps_the_extensions_that_its_worker_declares() {
    let server = setup(&[]).start().await;
    caller(&server, "alice").header("a2a-extensions", "urn:x, urn:y").start("hi").await;
    let card = json!({"capabilities": {"extensions": [{"uri": "urn:x"}]}});
    let hello = Hello { slots: 1, card: serde_json::from_value(card).ok(), ..Default::default() };
    let mut worker = Worker::connect(server.client().channel(), "fleet-key", hello).await.unwrap();
    assert_eq!(worker.turn().await.extensions, ["urn:x"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_replica_whose_own_queue_never_empties_still_takes_the_turns_of_others() {
    let database = Database::new().await;
    let setup = setup(&["--store", &database.url]);
    let (without, with) = (setup.start().await, setup.start().await);
    let (alice, mut worker) = (caller(&with, "alice"), connect(&with, 1).await);
    let _running = send(&alice, Message::user("local"));
    let mut turn = worker.turn().await;
    alice.start("local").await;
    let id = caller(&without, "alice").start("remote").await.id;
    let reached = async {
        while turn.task_id != id {
            alice.start("local").await;
            worker.report(&turn, [finished()]);
            turn = worker.turn().await;
        }
    };
    within("the other replica's turn", reached).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn the_queue_depth_of_a_replica_without_workers_counts_only_turns() {
    let database = Database::new().await;
    let (_reserved, address) = reserved_port();
    let server = setup(&["--store", &database.url, "--metrics-listen", &address]).start().await;
    caller(&server, "alice").start("hi").await;
    eventually("the queue's depth", async || {
        let page = http().get(format!("http://{address}/metrics")).send().await.unwrap();
        page.text().await.unwrap().contains("a2ad_queue_depth{tenant=\"\"} 1\n").then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn callers_take_turns_in_the_queue_of_a_replica_without_workers() {
    let database = Database::new().await;
    let setup = setup(&["--store", &database.url]);
    let without = setup.start().await;
    let with = setup.start().await;
    let alice = caller(&without, "alice");
    let mut queued = Vec::new();
    for _ in 0..160 {
        queued.push(alice.start("one of many").await.id);
    }
    let bobs = caller(&without, "bob").start("only one").await.id;
    let mut worker = connect(&with, 1).await;
    for expected in [&queued[0], &bobs, &queued[1], &queued[2]] {
        let turn = worker.turn().await;
        assert_eq!(&turn.task_id, expected);
        worker.report(&turn, [finished()]);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_place_in_the_queue_is_free_again_once_another_replica_has_taken_its_turn() {
    let database = Database::new().await;
    let setup = setup(&["--store", &database.url, "--queue", "1"]);
    let without = setup.start().await;
    let with = setup.start().await;
    let alice = caller(&without, "alice");
    let mut worker = connect(&with, 1).await;
    alice.start("first").await;
    worker.turn().await;
    eventually("a free place", async || alice.try_start("second").await.ok()).await;
    assert_eq!(alice.try_start("third").await.unwrap_err().code, Code::ResourceExhausted);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_callers_limit_counts_the_turns_that_another_replica_runs() {
    let database = Database::new().await;
    let setup = setup(&["--store", &database.url, "--caller-tasks", "1", "--queue", "1"]);
    let without = setup.start().await;
    let with = setup.start().await;
    let alice = caller(&without, "alice");
    let mut worker = connect(&with, 4).await;
    alice.start("first").await;
    let turn = worker.turn().await;
    let mut events = alice.subscribe(&turn.task_id).await.unwrap();
    events.task().await;
    worker.report(&turn, [chunk("seen by the other replica", false)]);
    events.next().await;
    assert_has(&alice.try_start("second").await.unwrap_err().message, "per caller");
    worker.report(&turn, [finished()]);
    eventually("room for another", async || alice.try_start("second").await.ok()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_replica_without_workers_serves_and_enforces_the_last_known_card() {
    let database = Database::new().await;
    let setup = setup(&["--store", &database.url]);
    let without = setup.start().await;
    let with = setup.start().await;
    let _worker = connect_with_card(&with).await;
    until_card_is_known(&without).await;
    with.kill().await;
    for server in [without, setup.start().await] {
        assert_eq!(card_name(&server).await, "Shout");
        let mut data = Message::user("hi");
        data.parts[0].media_type = "image/png".into();
        assert_has(
            &caller(&server, "alice").try_start(data).await.unwrap_err().message,
            "text/plain",
        );
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_query_waits_through_an_outage_of_the_database() {
    let database = Database::alone().await;
    let server = setup(&["--store", &database.url, "--lease", "10m"]).start().await;
    let id = caller(&server, "alice").start("hi").await.id;
    let mut worker = connect(&server, 1).await;
    let turn = worker.turn().await;
    let query = Query { subject: Some(protocol::query::Subject::TaskId(id.clone())) };
    let mut ask = async |crashes: bool| {
        let crash = crashes.then(|| database.crash());
        until_ready(&server, !crashes).await;
        worker.report(&turn, [action(Action::Query(query.clone()))]);
        // This call gives the query time to reach the server while the database is down.
        until_ready(&server, !crashes).await;
        drop(crash);
        let Order::Answer(answer) = worker.next().await else { panic!("expected an answer") };
        assert_eq!((&*answer.error, answer.tasks.first().map(|it| &it.id)), ("", Some(&id)));
    };
    // The first answer shows that the turn has no write left to wait for.
    ask(false).await;
    ask(true).await;
}
