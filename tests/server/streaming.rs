//! Subscribing, falling behind, and resuming.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use a2ad::agents::Demo;
use a2ad::proto::stream_response::Payload;
use a2ad::proto::*;
use a2ad::{AgentResult, Turn};
use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

const SEQUENCE: &str = "urn:a2ad:extension:sequence:v1";

fn chunks(count: usize) -> String {
    (0..count).map(|index| format!("{index:032}")).collect()
}

/// The artifact text that a client builds from a snapshot and its events.
async fn assembled(events: Events) -> String {
    let text = |event| match event {
        Payload::Task(task) => output(&task),
        Payload::ArtifactUpdate(update) => update.artifact.unwrap().text(),
        _ => String::new(),
    };
    events.try_rest().await.unwrap().into_iter().map(text).collect()
}

#[tokio::test]
async fn a_subscription_stays_open_through_a_question_and_ends_with_the_task() {
    let (_server, client) = Embedded::of(Demo::default()).await;
    let task = client.run("ask").await;
    let events = client.subscribe(&task.id).await.unwrap();
    let turn = client.stream(answer_to(&task, "this")).await.unwrap();
    assert_eq!(turn.rest().await, ["task Working", "artifact this", "Completed"]);
    assert_eq!(
        events.rest().await,
        ["task InputRequired", "Working", "artifact this", "Completed"]
    );
    assert_eq!(client.subscribe(&task.id).await.err().unwrap().reason, "UNSUPPORTED_OPERATION");
}

#[tokio::test(flavor = "multi_thread")]
async fn subscribers_who_join_at_any_moment_get_each_chunk_once() {
    // The agent writes without pause until everyone has joined, so no subscription comes too late.
    static JOINED: AtomicUsize = AtomicUsize::new(0);
    const SUBSCRIBERS: usize = 12;
    async fn agent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        let (mut artifact, mut index) = (task.stream_artifact("numbers"), 0);
        while JOINED.load(Ordering::SeqCst) < SUBSCRIBERS {
            artifact.write(format!("{index:032}")).await?;
            tokio::time::sleep(Duration::from_millis(1)).await;
            index += 1;
        }
        artifact.finish(format!("{index:032}")).await?;
        Ok(task.complete())
    }
    let (server, client) = Embedded::of(agent).await;
    let task = client.start("go").await;
    let subscriber = async |n: usize| {
        let client = server.over(BINDINGS[n % 3]);
        client.until(&task.id, |task| output(task).len() >= n * 5 * 32).await;
        let events = client.subscribe(&task.id).await.unwrap();
        JOINED.fetch_add(1, Ordering::SeqCst);
        assembled(events).await
    };
    let texts = join_all((0..SUBSCRIBERS).map(subscriber)).await;
    let expected = chunks(output(&client.settled(&task.id).await).len() / 32);
    assert!(texts.iter().all(|text| *text == expected));
}

#[tokio::test]
async fn a_client_that_leaves_does_not_stop_the_task() {
    let gated = "until [ -e go ]; do sleep 0.01; done; cat";
    let server = Daemon::start(&["--exec", gated, "--caller-streams", "1"]).await;
    let client = server.client();
    let id = client.stream("hi").await.unwrap().task().await.id;
    // The caller can open another stream only once the server has seen the first one end.
    drop(eventually("the stream to end", async || client.subscribe(&id).await.ok()).await);
    std::fs::write(server.setup.path("go"), "").unwrap();
    let task = client.settled(&id).await;
    assert_eq!((task.state(), &*output(&task)), (TaskState::Completed, "hi"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscriber_that_stops_reading_delays_nobody_and_misses_nothing() {
    // Far more than socket buffers, flow control and the tail in memory hold together.
    const BLOCKS: usize = 400;
    async fn agent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        let mut artifact = task.stream_artifact("big");
        for index in 0..BLOCKS {
            artifact.write(format!("{index:08}").repeat(8192)).await?;
        }
        Ok(task.complete())
    }
    let (server, client) = Embedded::of(agent).await;
    let mut stalled = client.stream("go").await.unwrap();
    let id = stalled.task().await.id;
    let other = server.client().header("last-event-id", 1).subscribe(&id).await.unwrap();
    let expected: String = (0..BLOCKS).map(|index| format!("{index:08}").repeat(8192)).collect();
    assert!(assembled(other).await == expected);
    assert!(assembled(stalled).await == expected);
}

#[tokio::test]
async fn a_stream_resumes_exactly_after_any_event_even_once_the_task_has_ended() {
    let server = Embedded::start(in_memory(Demo::default())).await;
    let (mut whole, mut events) =
        (Vec::new(), server.over(Binding::Rest).stream("stream 4").await.unwrap());
    while let Some((id, event)) = events.try_next().await.unwrap() {
        whole.push(event);
        assert_eq!(id, Some(whole.len() as i64));
    }
    let Payload::Task(task) = &whole[0] else { panic!("not a task") };
    for client in BINDINGS.map(|binding| server.over(binding)) {
        for seen in 1..=whole.len() {
            let mut resumed =
                client.header("last-event-id", seen).subscribe(&task.id).await.unwrap();
            let then = resumed.task().await;
            assert_eq!(output(&then), chunks(seen.saturating_sub(2).min(4)));
            assert_eq!(then.state().is_terminal(), seen == whole.len());
            assert_eq!(resumed.try_rest().await.unwrap(), whole[seen..]);
        }
        for bad in ["8", "-1", "soon"] {
            assert_eq!(
                client.header("last-event-id", bad).subscribe(&task.id).await.err().unwrap().field,
                "Last-Event-ID"
            );
        }
    }
}

#[tokio::test]
async fn the_sequence_extension_numbers_events_only_for_those_who_ask() {
    let (_server, client) = Embedded::of(Demo::default()).await;
    let numbers = async |client: Client| {
        let events = client.stream("stream 2").await.unwrap().try_rest().await.unwrap();
        let number = |payload| {
            json!(StreamResponse { payload: Some(payload) }).as_object()?.values().next()?["metadata"][SEQUENCE].as_i64()
        };
        events.into_iter().filter_map(number).collect::<Vec<_>>()
    };
    assert_eq!(numbers(client.header("a2a-extensions", SEQUENCE)).await, [1, 2, 3, 4, 5]);
    assert_eq!(numbers(client).await, [0; 0]);
}

#[tokio::test]
async fn every_update_names_its_task_and_context_in_a_stream_and_in_a_webhook() {
    let server = Daemon::start(&["--store", "memory", "--push-allow", "127.0.0.1"]).await;
    let mut receiver = Receiver::start().await;
    for client in BINDINGS.map(|binding| server.over(binding)) {
        let hook = json!({"taskPushNotificationConfig": {"url": receiver.url("/")}});
        let configuration = serde_json::from_value(hook).ok();
        let request = SendMessageRequest { configuration, ..in_context("mine", "hi").request() };
        let mut events = client.stream(request).await.unwrap();
        let task = events.task().await;
        receiver.next().await;
        for name in ["statusUpdate", "artifactUpdate", "statusUpdate"] {
            let streamed = json!(StreamResponse { payload: Some(events.next().await) });
            let update = &streamed[name];
            assert_eq!([&update["taskId"], &update["contextId"]], [&*task.id, "mine"]);
            assert_eq!(receiver.next().await.json(), streamed);
        }
    }
}

#[tokio::test]
async fn a_stream_over_http_sends_comments_even_before_its_agent_has_decided() {
    let server = Daemon::start(&["--exec-json", "until [ -e go ]; do sleep 0.02; done"]).await;
    let body = json!({"message": Message::user("hi")}).to_string();
    let sent = http().post(server.url("/message:stream")).body(body).send();
    let mut response = within("the headers", sent).await.unwrap();
    assert_eq!(within("a comment", response.chunk()).await.unwrap().unwrap(), ": keep-alive\n");
    std::fs::write(server.setup.path("go"), "").unwrap();
    assert!(response.text().await.unwrap().contains("TASK_STATE_COMPLETED"));
}

#[tokio::test]
async fn characters_at_which_some_clients_end_a_line_are_escaped_in_small_and_large_events() {
    let server = Daemon::start(&["--exec", "cat"]).await;
    for count in [1, 50_000] {
        let text = "a\u{85}\u{2028}\u{2029}é".repeat(count);
        let body = json!({"message": Message::user(&*text)}).to_string();
        let sent = http().post(server.url("/message:stream")).body(body).send().await.unwrap();
        let events = sent.text().await.unwrap();
        assert!(!events.contains(['\u{85}', '\u{2028}', '\u{2029}']));
        assert!(events.contains(r"a\u0085\u2028\u2029é"));
        let task = server.over(Binding::Rest).stream(&*text).await.unwrap().task().await;
        assert!(history(&task) == [text]);
    }
}

#[tokio::test]
async fn the_demo_agent_streams_prose_a_varied_word_at_a_time() {
    let (_server, client) = Embedded::of(Demo::default()).await;
    let task = client.run("prose 200").await;
    let text = output(&task);
    let words: Vec<_> = text.split_whitespace().collect();
    assert_eq!((task.artifacts[0].parts.len(), words.len()), (1, 200));
    assert!(std::collections::HashSet::<_>::from_iter(words).len() > 50, "{text}");
}

#[tokio::test]
async fn a_browser_that_reconnects_gets_what_it_missed_and_then_204() {
    let (server, client) = Embedded::of(Demo::default()).await;
    let (done, waiting) = (client.run("stream 2").await, client.run("ask").await);
    for (task, seen, status) in [(&done, 4, 200), (&done, 5, 204), (&waiting, 3, 200)] {
        let request = http().get(server.url(&format!("/tasks/{}:subscribe", task.id)));
        let request = request.header("accept", "text/event-stream").header("last-event-id", seen);
        let mut response = request.send().await.unwrap();
        assert_eq!(response.status(), status);
        let first = response.chunk().await.unwrap().unwrap_or_default();
        assert_eq!(first.starts_with(format!("id: {seen}\n").as_bytes()), status == 200);
    }
}

#[tokio::test]
async fn a_json_rpc_client_that_accepts_only_events_gets_a_refusal_as_one() {
    let (server, client) = Embedded::of(Demo::default()).await;
    let ended = client.run("hi").await;
    for (method, params, accept, is_event) in [
        ("SendStreamingMessage", json!({}), "text/event-stream", true),
        ("SubscribeToTask", json!({"id": "none"}), "text/event-stream", true),
        ("SubscribeToTask", json!({"id": ended.id}), "text/event-stream", false),
        ("SendStreamingMessage", json!({}), "application/json, text/event-stream", false),
        ("SendMessage", json!({}), "text/event-stream", false),
    ] {
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let request = http().post(server.url("/")).header("accept", accept).body(body.to_string());
        let text = request.send().await.unwrap().text().await.unwrap();
        assert_eq!(text.starts_with("event: error\ndata: "), is_event, "{method}: {text}");
        assert!(text.contains(r#""error":{"code":-32"#), "{text}");
    }
}
