//! Turns past an agent's concurrency limit.

use a2ad::AgentConfig;
use a2ad::agents::Demo;
use a2ad::proto::*;
use serde_json::json;
use tonic::Code;

use crate::support::worker::Worker;
use crate::support::worker::protocol::Hello;
use crate::support::*;

#[tokio::test]
async fn they_wait_as_submitted_in_order_and_past_the_queue_are_refused() {
    let (_server, client) =
        Embedded::of(AgentConfig::new(Demo::default()).concurrency(1).queue(4)).await;
    let asked = client.run("ask").await;
    let blocker = client.start("sleep 600000").await;
    let mut queued = Vec::new();
    for message in [
        Message::user("first"),
        Message::user("say second"),
        answer_to(&asked, "third"),
        Message::user("dropped"),
    ] {
        queued.push(client.start(message).await.id);
    }
    let refusal = client.send("one too many").await.unwrap_err();
    assert!(
        refusal.code == Code::ResourceExhausted && refusal.message.contains("queue limit of 4"),
        "{refusal:?}"
    );
    assert_eq!(client.list(json!({"status": "TASK_STATE_SUBMITTED"})).await.unwrap().total_size, 4);

    let dropped = client.cancel(&queued.pop().unwrap()).await.unwrap();
    client.cancel(&blocker.id).await.unwrap();
    client.settled(&asked.id).await;
    let done = client
        .list(json!({"status": "TASK_STATE_COMPLETED", "includeArtifacts": true}))
        .await
        .unwrap()
        .tasks;
    // A message that had to queue is already a task, so a reply completes it.
    let results: Vec<_> = done.iter().rev().map(|task| output(task) + &said(task)).collect();
    assert_eq!(results, ["first", "second", "third"]);
    assert_eq!(client.get(&dropped.id).await.unwrap(), dropped);
}

#[tokio::test]
async fn the_queue_survives_a_crash_without_using_an_attempt() {
    let server = Daemon::start(&["--concurrency", "1"]).await;
    let client = server.client();
    let tasks =
        [client.start("sleep 600000").await, client.start("a").await, client.start("b").await];
    let server = server.crash_and_restart().await;
    let mut results = Vec::new();
    for task in tasks {
        let task = server.client().settled(&task.id).await;
        results.push((task.state(), output(&task)));
    }
    assert_eq!(
        results,
        [
            (TaskState::Failed, String::new()),
            (TaskState::Completed, "a".into()),
            (TaskState::Completed, "b".into())
        ]
    );
}

#[tokio::test]
async fn the_limits_count_the_messages_that_were_queued_before_a_restart() {
    for limit in ["--queue", "--caller-tasks"] {
        let server = Daemon::start(&["--allow-worker", "anonymous", limit, "2"]).await;
        let first = server.client().start("one").await;
        server.client().start("two").await;
        let server = server.crash_and_restart().await;
        let client = server.client();
        assert_eq!(client.try_start("three").await.unwrap_err().code, Code::ResourceExhausted);
        client.cancel(&first.id).await.unwrap();
        assert_eq!(client.start("three").await.state(), TaskState::Submitted);
    }
}

#[tokio::test]
async fn a_crash_fails_no_queued_turn_that_was_still_waiting_for_memory() {
    const MESSAGES: usize = 12;
    let limits =
        ["--memory-budget", "32MiB", "--max-task-size", "16MiB", "--max-request-size", "2MiB"];
    let setup = Setup::new(&["--allow-worker", "anonymous"]).args(&limits);
    let server = setup.start().await;
    for _ in 0..MESSAGES {
        server.client().start(Message::user("x".repeat(1_500_000))).await;
    }
    let hello = Hello { slots: MESSAGES as u32, ..Default::default() };
    let mut worker = Worker::connect(server.client().channel(), "any", hello).await.unwrap();
    worker.turn().await;
    let server = server.crash_and_restart().await;
    let count = async |state: &str| {
        let filter = json!({"status": state, "pageSize": 1, "historyLength": 0});
        server.client().list(filter).await.unwrap().total_size as usize
    };
    eventually("the takeover", async || (count("TASK_STATE_WORKING").await == 0).then_some(()))
        .await;
    // A caller's share has room for five of these requests.
    assert!(count("TASK_STATE_SUBMITTED").await >= MESSAGES - 5);
}
