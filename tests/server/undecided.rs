//! A first message whose agent is slow to decide between a reply and a task.

use a2ad::proto::send_message_response::Payload as Answer;
use a2ad::proto::*;
use serde_json::json;

use crate::support::*;

/// Says nothing until `go` exists, and then replies.
const SLOW: &str = r#"echo >> runs; until [ -e go ]; do sleep 0.02; done
    echo '{"message":{"parts":[{"text":"late"}]}}'"#;

fn runs(server: &Daemon) -> usize {
    std::fs::read(server.setup.path("runs")).unwrap_or_default().len()
}

#[tokio::test]
async fn an_immediate_send_gets_a_task_that_can_be_canceled_or_that_the_reply_completes() {
    for flags in [&[][..], &["--dedupe=false"]] {
        let server =
            Setup::new(&["--exec-json", SLOW, "--concurrency", "2"]).args(flags).start().await;
        let client = server.client();
        let (canceled, kept) = tokio::join!(client.start("a"), client.start("b"));
        // A task is made after a second, whether or not its program has got as far as noting its run.
        eventually("both runs", async || (runs(&server) == 2).then_some(())).await;
        client.cancel(&canceled.id).await.unwrap();
        client.start("takes the free slot").await;
        eventually("a third run", async || (runs(&server) == 3).then_some(())).await;

        std::fs::write(server.setup.path("go"), "").unwrap();
        let kept = client.settled(&kept.id).await;
        assert_eq!((kept.state(), &*said(&kept)), (TaskState::Completed, "late"));
    }
}

#[tokio::test]
async fn it_becomes_a_task_when_its_client_leaves_and_not_while_the_client_waits() {
    let server = Daemon::start(&["--exec-json", SLOW]).await;
    let patient = server.client();
    let patient = tokio::spawn(async move { patient.send("stays").await });
    eventually("the first run", async || (runs(&server) == 1).then_some(())).await;
    let mut left = 0;
    for client in BINDINGS.map(|binding| server.over(binding)) {
        for streaming in [false, true] {
            left += 1;
            // A stream over HTTP opens after three seconds, even with no event to send.
            let first_event = async { client.stream("leaves").await.unwrap().next().await };
            tokio::select! {
                _ = client.send("leaves"), if !streaming => panic!("it was answered"),
                _ = first_event, if streaming => panic!("it was answered"),
                () = eventually("a run", async || (runs(&server) > left).then_some(())) => {}
            }
            eventually("its task", async || {
                let working = client.list(json!({"status": "TASK_STATE_WORKING"})).await.unwrap();
                (working.tasks.len() == left).then_some(())
            })
            .await;
        }
    }
    std::fs::write(server.setup.path("go"), "").unwrap();
    assert!(matches!(patient.await.unwrap(), Ok(Answer::Message(reply)) if reply.text() == "late"));
}
