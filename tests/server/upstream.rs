//! `--upstream`, with a second a2ad as the upstream. `tests/interop` has the official SDKs.

mod answers;
mod finding;
pub mod mock;
mod outages;

use a2ad::agents::{Demo, Upstream};
use a2ad::proto::send_message_response::Payload as Answer;
use a2ad::proto::*;
use serde_json::{Value as Json, json};
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;

use crate::support::*;

async fn card_of(server: &Embedded) -> String {
    let response = http().get(server.url("/.well-known/agent-card.json")).send().await;
    response.unwrap().text().await.unwrap()
}

/// Serves `upstream`'s card with only one of its bindings, and returns the URL to give a front.
async fn narrowed(
    upstream: &Embedded,
    binding: usize,
    streaming: bool,
) -> (String, AbortOnDropHandle<()>) {
    let card = card_of(upstream).await;
    let mut card: Json = serde_json::from_str(&card).unwrap();
    // Past the last interface, only the fields of 0.3 are left.
    card["supportedInterfaces"] = json!(Vec::from_iter(card["supportedInterfaces"].get(binding)));
    card["capabilities"]["streaming"] = json!(streaming);
    let mut receiver = Receiver::start().await;
    let url = receiver.url("");
    let serving = async move {
        loop {
            receiver.next().await.answer(200, &card);
        }
    };
    (url, AbortOnDropHandle::new(tokio::spawn(serving)))
}

async fn only_task(client: &Client, state: TaskState) -> Task {
    eventually("the upstream's task", async || {
        client.list(json!({"status": state})).await.unwrap().tasks.pop()
    })
    .await
}

#[tokio::test]
async fn everything_passes_through_on_each_binding_and_version_streamed_or_polled() {
    let case = async |binding, streaming| {
        let (upstream, behind) = Embedded::of(Demo::default()).await;
        let (url, _card) = narrowed(&upstream, binding, streaming).await;
        let (_front, client) = Embedded::of(Upstream::new(&url).unwrap()).await;

        let Answer::Message(reply) = client.send(in_context("c", "say hi")).await.unwrap() else {
            panic!("not a message")
        };
        assert_eq!((&*reply.text(), &*reply.context_id), ("hi", "c"));
        assert_eq!(output(&client.run("stream 3 1").await).len(), 96);
        assert_eq!(said(&client.run("fail").await), "Failed, as asked.");
        for opening in ["ask", "auth"] {
            let asked = client.run(opening).await;
            let done = client.run(answer_to(&asked, "this")).await;
            assert_eq!(
                (history(&done), &*output(&done)),
                (vec![opening.into(), said(&asked), "this".into()], "this")
            );
        }

        // In another context, only a translated reference can find the boat.
        let boat = client.run("Generate an image of a sailboat on the ocean.").await;
        let repaint = Message {
            reference_task_ids: vec![boat.id.clone()],
            ..Message::user("Please modify the sailboat to be red.")
        };
        assert_eq!(client.run(repaint).await.state(), TaskState::Completed);
        assert_eq!(behind.get(&boat.id).await.unwrap_err().reason, "TASK_NOT_FOUND");

        for (text, state) in
            [("sleep 600000", TaskState::Working), ("ask", TaskState::InputRequired)]
        {
            let ours = client.start(text).await;
            client.until(&ours.id, |task| task.state() == state).await;
            let theirs = only_task(&behind, state).await;
            client.cancel(&ours.id).await.unwrap();
            behind.until(&theirs.id, |task| task.state() == TaskState::Canceled).await;
        }
    };
    futures_util::future::join_all(
        (0..4).flat_map(|binding| [case(binding, true), case(binding, false)]),
    )
    .await;
}

#[tokio::test]
async fn an_answer_that_the_upstream_declines_in_its_stream_is_taken_when_it_is_sent_again() {
    let case = async |binding| {
        let is_up = std::sync::atomic::AtomicBool::new(true);
        let agent = move |turn: a2ad::Turn| {
            let is_up = is_up.fetch_not(std::sync::atomic::Ordering::SeqCst);
            async move {
                Ok(match (is_up, &*turn.text()) {
                    (false, _) => turn.unavailable("later"),
                    (true, "ask") => turn.accept().input_required("Sure?"),
                    (true, _) => turn.reply("Done."),
                })
            }
        };
        let (upstream, _) = Embedded::of(agent).await;
        let (url, _card) = narrowed(&upstream, binding, true).await;
        let (_front, client) = Embedded::of(Upstream::new(&url).unwrap()).await;
        let asked = client.run("ask").await;
        let yes = answer_to(&asked, "yes");
        assert_eq!(client.send(yes.clone()).await.unwrap_err().code, Code::Unavailable);
        let waiting = client.get(&asked.id).await.unwrap();
        assert_eq!((waiting.state(), &*said(&waiting)), (TaskState::InputRequired, "Sure?"));
        assert_eq!(history(&client.run(yes).await), ["ask", "Sure?", "yes", "yes", "Done."]);
    };
    futures_util::future::join_all((0..4).map(case)).await;
}

#[tokio::test]
async fn after_each_crash_it_rejoins_with_no_chunk_lost_or_doubled() {
    let (upstream, behind) = Embedded::of(Demo::default()).await;
    let mut front = Daemon::start(&["--upstream", &upstream.url("")]).await;
    let id = front.client().start("stream 200 10").await.id;
    for chunks in [10, 60] {
        front.client().until(&id, |task| output(task).len() >= chunks * 32).await;
        front = front.crash_and_restart().await;
    }
    let task = front.client().settled(&id).await;
    let expected: String = (0..200).map(|index| format!("{index:032}")).collect();
    assert_eq!((task.state(), output(&task)), (TaskState::Completed, expected));
    assert_eq!(behind.list(json!({})).await.unwrap().total_size, 1);
}

#[tokio::test]
async fn an_upstream_that_is_down_is_unavailable_and_one_that_forgot_fails_the_task() {
    let (_reserved, address) = reserved_port();
    let upstream =
        Daemon::start(&["--store", "memory", "--name", "Behind", "--listen", &address]).await;
    let (front, client) = Embedded::of(Upstream::new(&upstream.url("/")).unwrap()).await;
    let card = card_of(&front).await;
    assert!(card.contains(r#""name":"Behind""#) && card.contains("sailboat"), "{card}");
    let (asked, running) = (client.run("ask").await, client.start("stream 2 600000").await);
    // The front may make its task before the upstream has named its own. A chunk shows that it has.
    client.until(&running.id, |task| !task.artifacts.is_empty()).await;

    let setup = upstream.kill().await;
    for message in [Message::user("new"), answer_to(&asked, "this")] {
        assert_eq!(client.send(message).await.unwrap_err().code, Code::Unavailable);
    }
    assert_eq!(client.list(json!({})).await.unwrap().total_size, 2);

    let _upstream = setup.start().await;
    for task in [client.run(answer_to(&asked, "this")).await, client.settled(&running.id).await] {
        assert_eq!(
            (task.state(), &*said(&task)),
            (TaskState::Failed, "The upstream agent no longer knows this task.")
        );
    }
}

#[tokio::test]
async fn a_polled_artifact_may_be_larger_than_one_event() {
    let (upstream, _) = Embedded::of(Demo::default()).await;
    let (url, _card) = narrowed(&upstream, 0, false).await;
    let front = Daemon::start(&["--upstream", &url, "--max-request-size", "64KiB"]).await;
    let task = front.client().run("stream 4000").await;
    let expected: String = (0..4000).map(|index| format!("{index:032}")).collect();
    assert_eq!((task.state(), output(&task)), (TaskState::Completed, expected));
}

#[tokio::test]
async fn a_timeout_cancels_the_remote_task() {
    let (upstream, behind) = Embedded::of(Demo::default()).await;
    let front = Daemon::start(&["--upstream", &upstream.url(""), "--timeout", "2s"]).await;
    assert_eq!(front.client().run("sleep 600000").await.state(), TaskState::Failed);
    only_task(&behind, TaskState::Canceled).await;
}

#[tokio::test]
async fn a_remote_task_that_is_named_long_after_the_timeout_is_still_canceled() {
    let late = r#"until [ -e go ]; do sleep 0.02; done; echo '{"checkpoint":1}'; sleep 600"#;
    let upstream = Daemon::start(&["--exec-json", late]).await;
    let front = Daemon::start(&["--upstream", &upstream.url(""), "--timeout", "1s"]).await;
    assert_eq!(front.client().run("hi").await.state(), TaskState::Failed);
    front.logged("dropping an agent that did not stop").await;
    std::fs::write(upstream.setup.path("go"), "").unwrap();
    only_task(&upstream.client(), TaskState::Canceled).await;
}
