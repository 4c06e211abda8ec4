//! What becomes of a turn whose server died.

use a2ad::proto::*;
use a2ad::{AgentConfig, AgentResult, Server, Storage, Turn};
use rustix::process::Signal;

use crate::support::*;

async fn running(server: &Daemon, text: &str) -> String {
    let id = server.client().start(text).await.id;
    server.client().until(&id, |task| !task.artifacts.is_empty()).await.id
}

#[tokio::test]
async fn by_default_it_fails_and_says_why() {
    let server = Daemon::start(&["--exec", "echo >> runs; echo partial; sleep 600"]).await;
    let id = running(&server, "hi").await;
    let server = server.crash_and_restart().await;
    let task = server.client().settled(&id).await;
    assert_eq!((task.state(), &*output(&task)), (TaskState::Failed, "partial\n"));
    assert_eq!(
        said(&task),
        "The server stopped while the task was running, and no attempts are left (1 of 1 used)."
    );
    assert_eq!(std::fs::read(server.setup.path("runs")).unwrap(), b"\n");
}

#[tokio::test]
async fn a_plain_rerun_replaces_its_partial_output() {
    let command = "if [ -e ran ]; then cat; else touch ran; echo partial; sleep 600; fi";
    let server = Daemon::start(&["--exec", command, "--max-attempts", "2"]).await;
    let id = running(&server, "whole").await;
    let task = server.crash_and_restart().await.client().settled(&id).await;
    assert_eq!(
        (task.state(), task.artifacts.len(), &*output(&task)),
        (TaskState::Completed, 1, "whole")
    );
}

#[tokio::test]
async fn a_json_program_gets_its_attempt_and_checkpoint_until_the_attempts_run_out() {
    let script = r#"read -r turn
        attempt=${turn#*\"attempt\":}; attempt=${attempt%%,*}
        saved=${turn#*\"checkpoint\":}; saved=${saved%%,*}
        echo '{"artifactUpdate":{"artifact":{"artifactId":"a","parts":[{"text":"'$attempt/$saved' "}]},"append":true},"checkpoint":'${attempt}0'}'
        sleep 600"#;
    let server =
        Daemon::start(&["--exec-json", script, "--max-attempts", "2", "--drain", "0s"]).await;
    let id = running(&server, "hi").await;
    let server = server.crash_and_restart().await;
    server.client().until(&id, |task| output(task) == "1/null 2/10 ").await;

    // The attempt that a drain cuts short is not counted, even if it is the last.
    let setup = server.setup.clone();
    server.signal(Signal::TERM);
    assert!(server.exit().await.success());
    let server = setup.start().await;
    server.client().until(&id, |task| output(task) == "1/null 2/10 3/20 ").await;
    assert!(
        said(&server.crash_and_restart().await.client().settled(&id).await)
            .contains("(2 of 2 used)")
    );
}

#[tokio::test]
async fn a_rust_agent_carries_on_from_its_checkpoint_in_a_follow_up_turn() {
    async fn agent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        match (task.task().map(output), task.attempt()) {
            (None, _) => Ok(task.input_required("Go?")),
            (Some(_), 1) => {
                task.checkpoint_next("half");
                task.add_artifact(Artifact::new("a", "first half")).await?;
                Err(task.stopped().await.into())
            }
            (Some(so_far), attempt) => {
                let report =
                    format!("{} {attempt} {} {so_far}", task.text(), task.checkpoint().unwrap());
                Ok(task.complete_with(report))
            }
        }
    }
    let dir = tempfile::tempdir().unwrap();
    let start = || {
        let builder = Server::builder()
            .agent(AgentConfig::new(agent).max_attempts(2))
            .drain(Default::default());
        Embedded::start(builder.storage(Storage::sqlite(dir.path().join("a2ad.db"))))
    };
    let server = start().await;
    let task = server.client().start(answer_to(&server.client().run("hi").await, "yes")).await;
    server.client().until(&task.id, |task| !task.artifacts.is_empty()).await;
    server.shutdown().await;
    assert_eq!(said(&start().await.client().settled(&task.id).await), r#"yes 2 "half" first half"#);
}
