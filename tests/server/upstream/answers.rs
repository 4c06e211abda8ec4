//! Nothing of an upstream's answer is lost, whatever form it takes.

use super::mock::{self, *};
use super::*;

#[tokio::test]
async fn the_stored_task_adds_what_its_stream_left_out_and_repeats_nothing() {
    let mut twins = task("COMPLETED", &["one"]);
    twins["artifacts"] =
        json!([twins["artifacts"][0], {"artifactId": "a", "parts": [{"text": "two"}]}]);
    let mut renamed = task("COMPLETED", &["ab"]);
    renamed["artifacts"][0]["artifactId"] = json!("other");
    let mut repeated = task("COMPLETED", &["ab"]);
    repeated["history"] = json!([Message::user("hi"), message("ab")]);
    for (streamed, stored, expected) in [
        (&["a", "b"][..], repeated, &["artifact a", "append b"][..]),
        (&[], task("COMPLETED", &["all"]), &["artifact all"]),
        (&[], twins, &["artifact one", "artifact two"]),
        (&["a"], task("COMPLETED", &["a", "b"]), &["artifact a", "append b"]),
        (&["a", "b"], task("COMPLETED", &["ab"]), &["artifact a", "append b"]),
        (&["a", "b"], task("COMPLETED", &["b"]), &["artifact a", "append b"]),
        (&["a", "b"], renamed, &["artifact a", "append b"]),
        (&["draft"], task("COMPLETED", &["final"]), &["artifact draft", "artifact final"]),
    ] {
        let chunks = streamed.iter().map(|text| chunk(text)).collect();
        let upstream =
            Mock::streaming([vec![opening()], chunks, vec![status("COMPLETED")]].concat(), stored)
                .await;
        let (_front, client) = upstream.front().await;
        let events = client.stream("hi").await.unwrap().rest().await;
        assert_eq!(events, [&["task Submitted", "Working"], expected, &["Completed"]].concat());
    }
}

#[tokio::test]
async fn an_answer_that_is_only_in_the_history_becomes_the_status_message() {
    let mut stored = task("COMPLETED", &[]);
    stored["history"] = json!([
        message("earlier"),
        Message::user("hi"),
        message("la"),
        message("la"),
        message("done")
    ]);
    let upstream = Mock::streaming(vec![opening(), status("COMPLETED")], stored).await;
    let (_front, client) = upstream.front().await;
    let task = client.run("hi").await;
    assert_eq!(
        (&*said(&task), history(&task)),
        ("done", ["hi", "la", "done"].map(String::from).into())
    );
}

#[tokio::test]
async fn a_reply_in_several_messages_arrives_whole_with_or_without_a_task() {
    let pieces = ["a", "b", "b"].map(|text| json!({"message": message(text)})).to_vec();
    let upstream = Mock::streaming(pieces.clone(), Json::Null).await;
    let (_front, client) = upstream.front().await;
    assert_eq!(client.stream("hi").await.unwrap().rest().await, ["message a\nb\nb"]);

    for ending in [vec![], vec![status("COMPLETED")]] {
        let upstream = Mock::streaming(
            [vec![opening()], pieces.clone(), ending].concat(),
            task("COMPLETED", &[]),
        )
        .await;
        let (_front, client) = upstream.front().await;
        let task = client.run("hi").await;
        assert_eq!((task.state(), &*said(&task)), (TaskState::Completed, "a\nb\nb"));
    }
}

#[tokio::test]
async fn a_split_surrogate_pair_is_joined_and_a_chunk_with_no_parts_closes_its_artifact() {
    let closing = json!({"artifactUpdate": {"artifact": {"artifactId": "a"}, "lastChunk": true}});
    let results = vec![opening(), chunk("a~ud83d"), chunk("~ude00b"), closing, status("COMPLETED")];
    let upstream = Mock::streaming(results, task("COMPLETED", &[])).await;
    let (_front, client) = upstream.front().await;
    let mut events = client.stream("hi").await.unwrap();
    let id = events.task().await.id;
    let rest = events.try_rest().await.unwrap();
    assert!(
        matches!(&rest[3], stream_response::Payload::ArtifactUpdate(it) if it.last_chunk && it.append)
    );
    assert_eq!(client.get(&id).await.unwrap().artifacts[0].parts, ["a😀b".into()]);
}

#[tokio::test]
async fn an_answer_in_the_shape_of_0_3_is_understood_whatever_the_card_says() {
    let file = json!({"kind": "file", "file": {"bytes": "AP8=", "name": "a.bin"}});
    let old = json!({
        "kind": "task", "id": "1", "status": {"state": "completed", "timestamp": "2026-01-01T10:00:00.123456"},
        "artifacts": [{"artifactId": "a", "parts": [file]}],
    });
    let upstream = Mock::start(move |_, _| result(old.clone())).await;
    let (_front, client) = upstream.front().await;
    let task = client.run("hi").await;
    assert_eq!(task.state(), TaskState::Completed);
    assert_eq!(task.artifacts[0].parts, [Part::raw(&[0_u8, 255][..]).with_filename("a.bin")]);
}

async fn remembers_the_upstreams_own_context(store: &str) {
    let mut conversations = 0;
    let upstream = Mock::start(move |_, params| {
        let given = params["message"]["contextId"].as_str().unwrap_or_default();
        conversations += usize::from(!given.starts_with("own-"));
        let context =
            if given.starts_with("own-") { given.into() } else { format!("own-{conversations}") };
        let mut answer = match params["message"]["parts"][0]["text"] == "reply" {
            true => message(&context),
            false => task("COMPLETED", &[&context]),
        };
        answer["contextId"] = json!(context);
        result(answer)
    })
    .await;
    let setup = Setup::new(&["--upstream", &upstream.url, "--store", store, "--api-keys", "keys"]);
    let mut front = setup.file("keys", "alice alice\nbob bob\n").start().await;
    for (caller, context, text, expected) in [
        ("alice", "c", "reply", "own-1"),
        ("alice", "c", "task", "own-1"),
        ("bob", "c", "task", "own-2"),
        ("alice", "d", "reply", "own-3"),
        ("bob", "c", "reply", "own-2"),
    ] {
        let client = front.client().header("x-api-key", caller);
        let message = Message { message_id: "1".into(), ..in_context(context, text) };
        let heard = match client.send(message).await.unwrap() {
            send_message_response::Payload::Task(task) => output(&task),
            send_message_response::Payload::Message(reply) => reply.text(),
            other => panic!("{other:?}"),
        };
        assert_eq!(heard, expected);
        front = front.crash_and_restart().await;
    }
    let sent = upstream.calls("SendStreamingMessage");
    let ids = std::collections::HashSet::<_>::from_iter(
        sent.iter().map(|it| it["message"]["messageId"].to_string()),
    );
    assert_eq!(ids.len(), 5, "an upstream that deduplicates would confuse them");
}

#[tokio::test]
async fn a_context_id_of_the_upstreams_own_is_remembered_for_each_caller_across_restarts() {
    remembers_the_upstreams_own_context("sqlite:a2ad.db").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn it_is_remembered_on_postgres_too() {
    remembers_the_upstreams_own_context(&crate::replicas::Database::new().await.url).await;
}

#[tokio::test]
async fn an_answer_may_begin_a_new_remote_task_and_a_question_may_reuse_its_id() {
    let mut sends = 0;
    let upstream = Mock::start(move |method, params| {
        sends += usize::from(method == "SendStreamingMessage");
        let mut remote = task(if sends < 4 { "INPUT_REQUIRED" } else { "COMPLETED" }, &[]);
        remote["id"] = json!(sends.max(2).to_string());
        remote["status"]["message"] =
            mock::message(&format!("{sends} for {}", params["message"]["taskId"]));
        if method == "SendStreamingMessage" { result(remote) } else { page(200, error(-32001)) }
    })
    .await;
    let (_front, client) = upstream.front().await;
    let mut task = client.run("hi").await;
    for expected in [r#"2 for "2""#, r#"3 for "2""#, r#"4 for "3""#] {
        task = client.run(answer_to(&task, "yes")).await;
        assert_eq!(said(&task), expected);
    }
}

#[tokio::test]
async fn adopted_input_modes_are_advertised_but_only_the_operators_are_enforced() {
    let upstream = Mock::start(|_, _| result(task("COMPLETED", &["read"]))).await;
    upstream.card.lock()["defaultInputModes"] = json!(["application/json"]);
    let (front, client) = upstream.front().await;
    assert!(card_of(&front).await.contains(r#""defaultInputModes":["application/json"]"#));
    assert_eq!(output(&client.run("text").await), "read");
    let strict = Daemon::start(&["--upstream", &upstream.url, "--input-modes", "image/png"]).await;
    assert_eq!(
        strict.client().send("text").await.unwrap_err().reason,
        "CONTENT_TYPE_NOT_SUPPORTED"
    );
}

#[tokio::test]
async fn an_upstream_that_takes_only_its_own_context_ids_is_usable() {
    for code in [-32602, -32001] {
        let upstream = Mock::start(move |method, params| {
            let context = params["message"]["contextId"].as_str();
            match (method, context) {
                ("SendStreamingMessage", None | Some("theirs")) => {
                    events(&[opening(), status("COMPLETED")])
                }
                ("SendStreamingMessage", _) => {
                    let mut refusal = error(code);
                    refusal["error"]["message"] = json!("Unknown contextId");
                    page(200, refusal)
                }
                _ => result(task("COMPLETED", &["done"])),
            }
        })
        .await;
        let (_front, client) = upstream.front().await;
        let first = client.run("one").await;
        let second = client.run(in_context(&first.context_id, "two")).await;
        assert_eq!([first.state(), second.state()], [TaskState::Completed; 2]);
        let sent = upstream.calls("SendStreamingMessage");
        assert_eq!(sent.len(), 3);
        assert_eq!(sent[2]["message"]["contextId"], "theirs");
    }
}

#[tokio::test]
async fn a_message_that_is_refused_for_another_reason_is_sent_once() {
    let upstream = Mock::start(|_, _| page(200, error(-32602))).await;
    let (_front, client) = upstream.front().await;
    assert_eq!(client.run("pay").await.state(), TaskState::Rejected);
    assert_eq!(upstream.calls("SendStreamingMessage").len(), 1);
}
