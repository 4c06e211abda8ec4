//! An upstream that fails, for a moment or for good.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use a2ad::AgentConfig;

use super::mock::*;
use super::*;

#[tokio::test]
async fn whatever_one_read_fails_with_it_is_tried_again() {
    let failures = [
        page(500, "Internal Server Error"),
        page(200, error(-32603)),
        page(404, "<html>no such route</html>"),
        page(404, r#"{"error":{"code":404,"message":"no such service"}}"#),
        page(502, "<html>bad gateway</html>"),
        page(503, ""),
        page(200, "<html>maintenance</html>"),
    ];
    let case = async |(failure, ending): (super::mock::Answer, Vec<Json>)| {
        let mut failure = Some(failure);
        let upstream = Mock::start(move |method, _| match method {
            "SendStreamingMessage" => events(&[vec![opening()], ending.clone()].concat()),
            _ => failure.take().unwrap_or_else(|| result(task("COMPLETED", &["all"]))),
        })
        .await;
        let (_front, client) = upstream.front().await;
        let task = client.run("hi").await;
        assert_eq!((task.state(), &*output(&task)), (TaskState::Completed, "all"));
    };
    let cases =
        failures.into_iter().flat_map(|it| [(it.clone(), vec![]), (it, vec![status("COMPLETED")])]);
    futures_util::future::join_all(cases.map(case)).await;
}

#[tokio::test]
async fn after_an_error_in_the_stream_a_task_that_goes_on_completes_and_one_that_stalls_fails() {
    let case = async |stored, state, cancels| {
        let upstream = Mock::streaming(vec![opening(), chunk("a"), error(-32603)], stored).await;
        let front = Daemon::start(&["--upstream", &upstream.url]).await;
        assert_eq!(front.client().run("hi").await.state(), state);
        assert!(front.logged("the upstream's stream broke").await.contains("it went wrong"));
        assert_eq!(upstream.calls("CancelTask").len(), cancels);
    };
    tokio::join!(
        case(task("COMPLETED", &["a", "b"]), TaskState::Completed, 0),
        case(task("WORKING", &["a"]), TaskState::Failed, 1),
    );
}

#[tokio::test]
async fn a_task_that_is_forgotten_or_whose_id_is_reused_runs_again_if_attempts_are_left() {
    let mut stranger = task("COMPLETED", &["someone else's"]);
    stranger["contextId"] = json!("another");
    for (lost, attempts) in
        [(page(200, error(-32001)), 1), (page(200, error(-32001)), 2), (result(stranger), 2)]
    {
        let mut sends = 0;
        let upstream = Mock::start(move |method, _| {
            sends += usize::from(method == "SendStreamingMessage");
            let mut whole = chunk("whole");
            whole["artifactUpdate"]["artifact"]["artifactId"] = json!("new");
            match (method, sends) {
                ("SendStreamingMessage", 1) => events(&[opening(), chunk("half")]),
                ("SendStreamingMessage", _) => events(&[opening(), whole, status("COMPLETED")]),
                _ => lost.clone(),
            }
        })
        .await;
        let agent = AgentConfig::new(Upstream::new(&upstream.url).unwrap()).max_attempts(attempts);
        let (_front, client) = Embedded::of(agent).await;
        let task = client.run("hi").await;
        let expected = [(TaskState::Failed, "half"), (TaskState::Completed, "whole")];
        assert_eq!((task.state(), &*output(&task)), expected[attempts as usize - 1]);
        assert_eq!(upstream.calls("SendStreamingMessage").len(), attempts as usize);
    }
}

#[tokio::test]
async fn an_answer_that_is_lost_or_makes_no_sense_invites_no_retry() {
    let cut_reply = events(&[json!({"message": message("half")}), error(-32603)]);
    for answer in [
        events(&[]),
        cut_reply,
        page(200, "<html>"),
        result(json!({"other": 1})),
        page(500, ""),
        page(504, ""),
    ] {
        let upstream = Mock::start(move |_, _| answer.clone()).await;
        let (_front, client) = upstream.front().await;
        assert_eq!(client.run("hi").await.state(), TaskState::Failed);
    }
}

#[tokio::test]
async fn a_message_that_has_become_a_task_waits_out_an_outage() {
    let down = Arc::new(AtomicBool::new(false));
    let is_down = down.clone();
    let upstream = Mock::start(move |method, params| match method {
        "SendStreamingMessage" if is_down.load(Ordering::SeqCst) => page(503, ""),
        "SendStreamingMessage" if params["message"]["parts"][0]["text"] == "queued" => {
            result(task("COMPLETED", &["done"]))
        }
        _ => result(task("WORKING", &[])),
    })
    .await;
    let (_front, client) =
        Embedded::of(AgentConfig::new(Upstream::new(&upstream.url).unwrap()).concurrency(1)).await;
    let (blocker, queued) = (client.start("blocker").await, client.start("queued").await);
    down.store(true, Ordering::SeqCst);
    client.cancel(&blocker.id).await.unwrap();
    eventually("two refusals", async || {
        (upstream.calls("SendStreamingMessage").len() > 2).then_some(())
    })
    .await;
    down.store(false, Ordering::SeqCst);
    assert_eq!(output(&client.settled(&queued.id).await), "done");
}

#[tokio::test]
async fn an_answer_whose_stream_breaks_at_once_is_followed_to_its_end() {
    let mut sends = 0;
    let upstream = Mock::start(move |method, _| {
        sends += usize::from(method == "SendStreamingMessage");
        match (method, sends) {
            ("SendStreamingMessage", 1) => {
                events(&[opening(), chunk("Paris or Rome"), status("INPUT_REQUIRED")])
            }
            ("SendStreamingMessage", _) => events(&[]),
            (_, 1) => result(task("INPUT_REQUIRED", &["Paris or Rome"])),
            _ => result(task("COMPLETED", &["Rome"])),
        }
    })
    .await;
    let (_front, client) = upstream.front().await;
    let asked = client.run("hi").await;
    let done = client.run(Message { task_id: asked.id, ..Message::user("the second") }).await;
    assert_eq!((done.state(), &*output(&done)), (TaskState::Completed, "Rome"));
}

#[tokio::test]
async fn a_store_that_lags_is_awaited_and_one_that_keeps_less_takes_nothing_away() {
    let case = async |(streamed, stored): (Vec<Json>, &'static str)| {
        let mut reads = 0;
        let upstream = Mock::start(move |method, _| {
            reads += usize::from(method == "GetTask");
            match method {
                "SendStreamingMessage" => events(&[vec![opening()], streamed.clone()].concat()),
                _ if reads < 4 => result(task("WORKING", &[])),
                _ => result(task("COMPLETED", &[stored])),
            }
        })
        .await;
        let (_front, client) = upstream.front().await;
        assert_eq!(output(&client.run("hi").await), "ab");
    };
    let cases = [
        (vec![status("COMPLETED")], "ab"),
        (vec![json!({"message": message("Let me look")})], "ab"),
        (vec![chunk("a"), chunk("b")], "b"),
    ];
    futures_util::future::join_all(cases.map(case)).await;
}

#[tokio::test]
async fn an_answer_that_is_refused_in_the_stream_gives_its_sender_the_reason() {
    let mut asking = task("INPUT_REQUIRED", &[]);
    asking["status"]["message"] = message("Where?");
    let upstream = Mock::start(move |method, params| match method {
        "SendStreamingMessage" if params["message"]["taskId"] == "1" => {
            events(&[opening(), error(-32602)])
        }
        "SendStreamingMessage" => events(&[json!({"task": asking})]),
        _ => result(asking.clone()),
    })
    .await;
    let (_front, client) = upstream.front().await;
    let asked = client.run("book").await;
    let refusal = client.send(answer_to(&asked, "nowhere")).await.unwrap_err();
    assert_eq!((refusal.code, &*refusal.message), (Code::InvalidArgument, "it went wrong"));
    assert_eq!(said(&client.get(&asked.id).await.unwrap()), "Where?");
}
