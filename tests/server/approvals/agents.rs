//! Questions from Rust agents, children and workers.

use std::time::Duration;

use a2ad::proto::stream_response::Payload;
use a2ad::{AgentConfig, AgentResult, Auth, Call, ProtocolError, Question, Server, Turn, Wait};

use super::*;
use crate::support::worker::{Worker, event, finished, protocol};

on_each_store!(
    an_answer_that_is_not_taken_leaves_the_terms_and_the_deadline,
    a_parent_cannot_answer_for_an_approver_and_wakes_when_the_child_has_timed_out,
);

/// Asks Bob, for as many seconds as its first message says.
async fn refund(turn: Turn) -> AgentResult {
    match &*turn.text() {
        "busy" => return Ok(turn.unavailable("Busy.")),
        "what" => return Ok(turn.refuse(ProtocolError::InvalidParams, "Say yes.")),
        _ => {}
    }
    let task = turn.accept();
    if task.task().is_none_or(|it| it.history.len() == 1) {
        let timeout = Duration::from_secs(task.text().parse()?);
        return Ok(task.ask(Question::new("Refund?").timeout(timeout).approvers(["key:bob"])));
    }
    if task.text() == "sleep" && task.wakes() == 0 {
        return Ok(task.wait(Wait::time(Duration::ZERO)));
    }
    let given = format!("{} {:?} {:?}", task.text(), task.woken_by(), task.answered_by());
    Ok(task.complete_with(given))
}

async fn parent(turn: Turn) -> AgentResult {
    let task = turn.accept();
    task.call(Call::new("a", "refund", "2")).await?;
    let child = task.children().await?.remove("a").unwrap();
    if child.state().is_terminal() {
        return Ok(task.complete_with(said(&child)));
    }
    if task.answer_child("a", "yes").await? {
        return Ok(task.fail("The parent has approved."));
    }
    Ok(task.wait(Wait::all_children()))
}

async fn embedded(store: &str) -> (Embedded, [Client; 2], Setup) {
    let files = Setup::new(&[]).file("keys", KEYS);
    let store = if store.starts_with("sqlite") { "memory" } else { store };
    let builder = Server::builder()
        .storage(store.parse().unwrap())
        .auth(Auth::api_keys(files.path("keys")).unwrap())
        .agent(AgentConfig::new(parent).calls("refund"))
        .agent(AgentConfig::new(refund).tenant("refund"));
    let server = Embedded::start(builder).await;
    let clients = ["alice-key", "bob-key"].map(|key| server.client().header("x-api-key", key));
    (server, clients, files)
}

async fn an_answer_that_is_not_taken_leaves_the_terms_and_the_deadline(store: &str) {
    let (_server, clients, _files) = embedded(store).await;
    let [alice, bob] = clients.map(|client| client.tenant("refund"));
    let task = alice.run("5").await;
    for text in ["busy", "what"] {
        bob.run(naming(&task, text)).await;
        assert_eq!(question(&alice.settled(&task.id).await), question(&task));
        assert_eq!(bob.list(json!({})).await.unwrap().total_size, 1);
        let refusal = alice.try_run(naming(&task, "yes")).await.unwrap_err();
        assert_eq!(refusal.code, Code::PermissionDenied);
    }
    let ended = alice.until(&task.id, |task| task.state().is_terminal()).await;
    assert_eq!(said(&ended), "5 Some(Timeout) None");

    let task = alice.run("3600").await;
    bob.run(naming(&task, "sleep")).await;
    assert_eq!(said(&alice.settled(&task.id).await), r#"sleep Some(Timer) Some("key:bob")"#);
}

async fn a_parent_cannot_answer_for_an_approver_and_wakes_when_the_child_has_timed_out(
    store: &str,
) {
    let (_server, [alice, _], _files) = embedded(store).await;
    assert_eq!(said(&alice.run("go").await), "2 Some(Timeout) None");
}

#[tokio::test]
async fn a_worker_asks_and_is_told_of_the_timeout_and_of_who_answered() {
    let args = ["--api-keys", "keys", "--allow-worker", "key:olga"];
    let server = Setup::new(&args).file("keys", KEYS).start().await;
    let [alice, bob] = ["alice-key", "bob-key"].map(|key| server.client().header("x-api-key", key));
    let hello = protocol::Hello { slots: 1, ..Default::default() };
    let mut worker = Worker::connect(server.client().channel(), "olga-key", hello).await.unwrap();
    let ask = |timeout_seconds| {
        let state = TaskState::InputRequired.into();
        let status = Some(TaskStatus { state, message: Some("Refund?".into()), timestamp: None });
        let update = TaskStatusUpdateEvent { status, ..Default::default() };
        let schema = r#"{"type":"boolean"}"#.into();
        let terms =
            protocol::Question { timeout_seconds, approvers: vec!["key:bob".into()], schema };
        [
            protocol::Report { question: Some(terms), ..event(Payload::StatusUpdate(update)) },
            finished(),
        ]
    };
    let id = alice.start("hi").await.id;
    let turn = worker.turn().await;
    worker.report(&turn, ask(Some(0.0)));
    let turn = worker.turn().await;
    assert_eq!((turn.woken_by(), turn.wakes), (protocol::WokenBy::Timeout, 1));
    worker.report(&turn, ask(None));
    let task = alice.settled(&id).await;
    assert_eq!(bob.try_run(naming(&task, "yes")).await.unwrap_err().code, Code::InvalidArgument);
    bob.run(naming(&task, "true")).await;
    assert_eq!(worker.turn().await.answered_by, "key:bob");
}
