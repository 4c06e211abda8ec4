//! Sending the same message again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use a2ad::Turn;
use a2ad::agents::Demo;
use a2ad::proto::send_message_response::Payload as Answer;
use a2ad::proto::stream_response::Payload;
use a2ad::proto::*;
use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

/// Counts its runs, and replies directly, asks, hangs or completes as the message says.
const PROGRAM: &str = r#"read -r turn; echo >> runs
    case $turn in
    *\"task\":*) ;;
    *direct*) echo '{"message":{"parts":[{"text":"hello"}]}}' ;;
    *question*) echo '{"statusUpdate":{"status":{"state":"TASK_STATE_INPUT_REQUIRED"}}}' ;;
    *hang*) sleep 600 ;;
    esac"#;

fn runs(server: &Daemon) -> usize {
    std::fs::read(server.setup.path("runs")).unwrap_or_default().len()
}

/// Removes the mark of a repeat, and returns whether it was there.
fn unmark(metadata: &mut Option<Struct>) -> bool {
    let is_marked =
        metadata.as_ref().is_some_and(|it| it.to_json() == json!({"a2ad/repeat": true}));
    metadata.take_if(|_| is_marked);
    is_marked
}

pub fn without_mark(mut answer: Answer) -> (Answer, bool) {
    let is_marked = match &mut answer {
        Answer::Task(task) => unmark(&mut task.metadata),
        Answer::Message(reply) => unmark(&mut reply.metadata),
        other => panic!("unknown: {other:?}"),
    };
    (answer, is_marked)
}

/// Asks until it has had three answers.
async fn inquisitive(turn: Turn) -> a2ad::AgentResult {
    let said = turn.task().map_or(1, |task| task.history.len());
    Ok(if said < 7 { turn.accept().input_required("Sure?") } else { turn.accept().complete() })
}

#[tokio::test]
async fn a_repeat_gets_the_same_answer_at_once_later_and_after_a_crash() {
    let mut server = Daemon::start(&["--exec-json", PROGRAM]).await;
    let asked = server.client().run("question").await;
    for (done, message) in
        (2..).zip([Message::user("task"), Message::user("direct"), answer_to(&asked, "answer")])
    {
        let clients = BINDINGS.map(|binding| server.over(binding));
        let mut answers =
            join_all(clients.iter().cycle().take(12).map(|client| client.send(message.clone())))
                .await;
        server = server.crash_and_restart().await;
        answers.push(server.client().send(message).await);
        let (answers, marks): (Vec<_>, Vec<_>) =
            answers.into_iter().map(|answer| without_mark(answer.unwrap())).unzip();
        assert!(answers.iter().all(|answer| *answer == answers[0]), "{answers:#?}");
        assert_eq!(marks.iter().filter(|is_marked| !**is_marked).count(), 1, "{marks:?}");
        server.logged("a message came again").await;
        assert_eq!(runs(&server), done);
    }
    assert_eq!(
        server.client().list(json!({})).await.unwrap().total_size,
        2,
        "a direct reply is no task"
    );
}

#[tokio::test]
async fn a_crash_before_the_agent_decides_leaves_a_task_and_does_not_run_it_twice() {
    for dedupe in ["--dedupe=true", "--dedupe=false"] {
        let server = Daemon::start(&["--exec-json", PROGRAM, dedupe]).await;
        let (client, message) = (server.client(), Message::user("hang"));
        tokio::select! {
            answer = client.send(message.clone()) => panic!("{answer:?}"),
            () = eventually("the agent to start", async || (runs(&server) == 1).then_some(())) => {}
        }
        let server = server.crash_and_restart().await;
        let client = server.client();
        let failed =
            eventually("its task", async || client.list(json!({})).await.unwrap().tasks.pop())
                .await;
        assert_eq!((failed.state(), &*failed.history[0].text()), (TaskState::Failed, "hang"));
        if dedupe == "--dedupe=true" {
            assert_eq!(client.run(message).await.id, failed.id);
        }
        assert_eq!(runs(&server), 1);
    }
}

#[tokio::test]
async fn a_repeated_stream_replays_its_turn() {
    let server = Embedded::start(in_memory(Demo::default())).await;
    let (client, message) = (server.client(), Message::user("stream 3"));
    let first = client.stream(message.clone()).await.unwrap().try_rest().await.unwrap();
    let mut again = client.stream(message.clone()).await.unwrap().try_rest().await.unwrap();
    let Payload::Task(task) = &mut again[0] else { panic!("{again:?}") };
    assert!(unmark(&mut task.metadata));
    assert_eq!(again, first);
    assert_eq!(client.start(message).await.state(), TaskState::Completed);
}

#[tokio::test]
async fn a_message_is_new_with_other_content_after_the_window_or_without_dedupe() {
    let message = Message::user("a");
    let server =
        Embedded::start(in_memory(Demo::default()).dedupe(Duration::from_millis(200))).await;
    let first = server.client().run(message.clone()).await;
    assert_eq!(
        output(&server.client().run(Message { parts: vec!["b".into()], ..message.clone() }).await),
        "b"
    );
    eventually("the window to pass", async || {
        (server.client().run(message.clone()).await.id != first.id).then_some(())
    })
    .await;

    let server = Daemon::start(&["--dedupe=false"]).await;
    let client = server.client();
    assert_ne!(client.run(message.clone()).await.id, client.run(message).await.id);
}

#[tokio::test]
async fn a_short_retention_shortens_the_window() {
    let server = Daemon::start(&["--retain", "200ms"]).await;
    let message = Message::user("ask");
    let first = server.client().run(message.clone()).await;
    eventually("the window to pass", async || {
        (server.client().run(message.clone()).await.id != first.id).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_repeated_answer_gets_the_task_as_it_is_and_answers_no_later_question() {
    let server = Embedded::start(in_memory(inquisitive)).await;
    for client in BINDINGS.map(|binding| server.over(binding)) {
        let opening = Message::user("refund");
        let yes = answer_to(&client.run(opening.clone()).await, "yes");
        let asking = client.run(yes.clone()).await;
        let repeat = client.run(yes.clone()).await;
        assert_eq!((repeat.state(), &repeat.history), (TaskState::InputRequired, &asking.history));

        client.run(answer_to(&asking, "yes")).await;
        let done = client.run(answer_to(&asking, "yes")).await;
        assert_eq!((done.state(), done.history.len()), (TaskState::Completed, 7));
        for message in [opening, yes] {
            assert_eq!(client.run(message.clone()).await.status, done.status);
            let mut events = client.stream(message).await.unwrap();
            assert_eq!(events.task().await.status, done.status);
            assert_eq!(events.try_rest().await.unwrap(), []);
        }
    }
}

#[tokio::test]
async fn an_answer_is_the_same_with_and_without_its_context_and_is_refused_with_another() {
    let (_server, client) = Embedded::of(inquisitive).await;
    for has_context in [[true, false], [false, true]] {
        let task = client.run("refund").await;
        let yes = answer_to(&task, "yes");
        for has_context in has_context {
            let context_id = if has_context { task.context_id.clone() } else { String::new() };
            assert_eq!(client.run(Message { context_id, ..yes.clone() }).await.history.len(), 4);
        }
        let refusal = client.send(Message { context_id: "other".into(), ..yes }).await.unwrap_err();
        assert_eq!(refusal.code, tonic::Code::InvalidArgument);
    }
}

#[tokio::test]
async fn an_answer_that_release_2_stored_with_its_context_in_the_key_is_still_a_repeat() {
    use prost::Message as _;
    use sha2::Digest;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a2ad.db");
    let store = format!("sqlite:{}", path.display());
    let server = Daemon::start(&["--store", &store, "--demo"]).await;
    let task = server.client().run("ask").await;
    let yes = Message { context_id: task.context_id.clone(), ..answer_to(&task, "yes") };
    let done = server.client().run(yes.clone()).await;

    let mut key = sha2::Sha256::new();
    for piece in [&b""[..], b"anonymous", &yes.encode_to_vec()] {
        key.update((piece.len() as u64).to_be_bytes());
        key.update(piece);
    }
    let database = rusqlite::Connection::open(&path).unwrap();
    let changed = database.execute(
        "UPDATE dedupe_keys SET key = ?1, checksum = NULL WHERE after > 0",
        [&key.finalize()[..]],
    );
    assert_eq!(changed.unwrap(), 1);
    for answer in [yes.clone(), Message { context_id: String::new(), ..yes }] {
        assert_eq!(server.client().run(answer).await.status, done.status);
    }
}

async fn a_declined_message_can_be_sent_again(store: &str) {
    let is_up = AtomicBool::new(false);
    let agent = move |turn: Turn| {
        let is_up = is_up.fetch_not(Ordering::SeqCst);
        async move { if is_up { inquisitive(turn).await } else { Ok(turn.unavailable("later")) } }
    };
    let server = Embedded::start(in_memory(agent).storage(store.parse().unwrap())).await;
    let client = server.client();
    let mut message = Message::user("a");
    for _ in 0..2 {
        assert_eq!(client.send(message.clone()).await.unwrap_err().code, tonic::Code::Unavailable);
        let task = client.run(message).await;
        assert_eq!(said(&task), "Sure?");
        message = answer_to(&task, "yes");
    }
}

#[tokio::test]
async fn a_message_that_the_agent_was_unavailable_for_can_be_sent_again() {
    a_declined_message_can_be_sent_again("memory").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn it_can_be_sent_again_on_postgres_too() {
    a_declined_message_can_be_sent_again(&crate::replicas::Database::new().await.url).await;
}

#[tokio::test]
async fn only_a_message_with_an_id_that_microsofts_client_has_borrowed_is_told_apart_by_its_call() {
    let (server, _) = Embedded::of(Demo::default()).await;
    let is_repeat = async |message_id: &str, metadata: &serde_json::Value, call: u128| {
        let parts = json!([{"text": "hi", "metadata": metadata}]);
        let message =
            json!({"messageId": message_id, "role": "user", "parts": parts, "metadata": metadata});
        let id = uuid::Uuid::from_u128(call).to_string();
        let call = json!({"jsonrpc": "2.0", "id": id, "method": "SendMessage", "params": {"message": message}});
        let answer = http().post(server.url("/")).body(call.to_string()).send().await.unwrap();
        answer.text().await.unwrap().contains("a2ad/repeat")
    };
    let uuid = uuid::Uuid::new_v4().simple().to_string();
    for (id, metadata, expected) in [
        ("output-1", json!({}), [false, true, false]),
        ("answer", json!({}), [false, true, false]),
        ("answer", json!({"score": 1}), [false, true, true]),
        ("answer", json!(null), [false, true, true]),
        ("invoice-42", json!({}), [false, true, true]),
        (&uuid, json!({}), [false, true, true]),
        ("invoice-42", json!(null), [false, true, true]),
    ] {
        for (call, expected) in [1, 1, 2].into_iter().zip(expected) {
            assert_eq!(is_repeat(id, &metadata, call).await, expected, "{id} in call {call}");
        }
    }
}
