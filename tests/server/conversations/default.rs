//! With no setting, an agent's use of memory decides.

use a2ad::proto::*;
use a2ad::{AgentResult, Turn};
use futures_util::future::join_all;
use serde_json::Map;

use super::{Cluster, on_both_stores};
use crate::replicas::Database;
use crate::support::worker::protocol::{self, Hello, Report};
use crate::support::worker::{Worker, finished};
use crate::support::*;

const COUNT: &str = r#"read -r turn; count=$(echo "$turn" | sed -n 's/.*"memory":{"count":\([0-9]*\)}.*/\1/p')
    count=$((count + 1)); sleep 0.05
    echo "{\"memory\":{\"count\":$count}}"; echo "{\"message\":{\"parts\":[{\"text\":\"$count\"}]}}""#;

const WORKERS: [&str; 2] = ["--allow-worker", "anonymous"];

on_both_stores!(
    six_messages_at_once_to_a_program_give_six_numbers,
    turns_that_use_no_memory_run_side_by_side,
    a_workers_overlap_holds_on_every_replica,
);

/// Also returns how many were direct replies.
async fn six_numbers(client: impl Fn(usize) -> Client) -> (Vec<String>, usize) {
    let send = async |number| client(number).send(in_context("talk", "next")).await.unwrap();
    let mut numbers = Vec::new();
    let mut direct = 0;
    for answer in join_all((0..6).map(send)).await {
        numbers.push(match answer {
            send_message_response::Payload::Task(task) => said(&task),
            send_message_response::Payload::Message(reply) => {
                direct += 1;
                reply.text()
            }
            other => panic!("{other:?}"),
        });
    }
    numbers.sort();
    (numbers, direct)
}

async fn six_messages_at_once_to_a_program_give_six_numbers(database: Option<&Database>) {
    let cluster = Cluster::start(database, &["--exec-json", COUNT]).await;
    let (numbers, direct) = six_numbers(|number| cluster.client(number)).await;
    assert_eq!(numbers, ["1", "2", "3", "4", "5", "6"]);
    assert!(direct >= 1);
}

#[tokio::test]
async fn six_messages_at_once_to_a_rust_agent_give_six_numbers_however_long_they_wait() {
    async fn count(turn: Turn) -> AgentResult {
        let count = turn.memory().await?.get("count").and_then(|it| it.as_u64()).unwrap_or(0) + 1;
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        turn.remember(Map::from_iter([("count".into(), count.into())]));
        Ok(turn.reply(count.to_string()))
    }
    let (_server, client) = Embedded::of(count).await;
    assert_eq!(six_numbers(|_| client.clone()).await.0, ["1", "2", "3", "4", "5", "6"]);
}

async fn worker(cluster: &Cluster, hello: Hello) -> Worker {
    Worker::connect(cluster.client(0).channel(), "any", Hello { slots: 8, ..hello }).await.unwrap()
}

async fn turns_that_use_no_memory_run_side_by_side(database: Option<&Database>) {
    let cluster = Cluster::start(database, &WORKERS).await;
    let mut worker = worker(&cluster, Hello::default()).await;
    let first = cluster.client(0).start(in_context("talk", "a")).await;
    let second = cluster.client(1).start(in_context("talk", "b")).await;
    assert_eq!(worker.turn().await.task_id, first.id);
    assert_eq!(worker.turn().await.task_id, second.id);
}

async fn a_workers_overlap_holds_on_every_replica(database: Option<&Database>) {
    let cluster = Cluster::start(database, &WORKERS).await;
    let hello = Hello { overlap: protocol::Overlap::Reject.into(), ..Hello::default() };
    let _worker = worker(&cluster, hello).await;
    cluster.client(0).start(in_context("talk", "a")).await;
    let send = async || cluster.client(1).try_start(in_context("talk", "b")).await.err();
    assert_has(&eventually("a rejection", send).await.message, "the conversation is busy");
}

#[tokio::test]
async fn the_servers_setting_wins_over_a_workers() {
    let cluster = Cluster::start(None, &[&WORKERS[..], &["--overlap", "parallel"]].concat()).await;
    let hello = Hello { overlap: protocol::Overlap::Reject.into(), ..Hello::default() };
    let mut worker = worker(&cluster, hello).await;
    for text in ["a", "b"] {
        let task = cluster.client(0).start(in_context("talk", text)).await;
        assert_eq!(worker.turn().await.task_id, task.id);
    }
}

#[tokio::test]
async fn a_worker_that_has_read_the_memory_keeps_its_conversation() {
    let cluster = Cluster::start(None, &WORKERS).await;
    let client = cluster.client(0);
    let first = client.start(in_context("talk", "a")).await;
    let second = client.start(in_context("talk", "b")).await;
    let mut worker = worker(&cluster, Hello::default()).await;
    let turn = worker.turn().await;
    assert_eq!(turn.task_id, first.id);
    worker.report(&turn, [Report { reads_memory: true, ..Report::default() }]);
    // Each of these takes a second to become a task, so together they outlast the second turn's patience.
    for context in ["x", "y", "z"] {
        let other = client.start(in_context(context, "c")).await;
        assert_eq!(worker.turn().await.task_id, other.id);
    }
    worker.report(&turn, [finished()]);
    assert_eq!(worker.turn().await.task_id, second.id);
}

#[tokio::test]
async fn a_program_that_is_slow_to_show_its_use_of_memory_still_counts_right() {
    // Only the first turn is slow, and it takes longer than a Rust agent would be given.
    let program = format!("[ -e ran ] || {{ touch ran; sleep 3; }}\n{COUNT}");
    let cluster = Cluster::start(None, &["--exec-json", &program]).await;
    assert_eq!(
        six_numbers(|number| cluster.client(number)).await.0,
        ["1", "2", "3", "4", "5", "6"]
    );
}
