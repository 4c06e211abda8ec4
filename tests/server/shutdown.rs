//! SIGTERM.

use std::time::{Duration, Instant};

use a2ad::proto::*;
use rustix::process::{Pid, Signal, kill_process_group};
use tonic::Code;

use crate::support::*;

async fn unready(server: &Daemon) {
    eventually("the readiness check to fail", async || {
        (http().get(server.url("/readyz")).send().await.unwrap().status() == 503).then_some(())
    })
    .await;
}

#[tokio::test]
async fn running_turns_finish_new_ones_are_refused_and_idle_streams_end_with_an_error() {
    let script = r#"case $(cat) in
        *\"ask\"*) echo '{"statusUpdate":{"status":{"state":"TASK_STATE_INPUT_REQUIRED"}}}' ;;
        *) echo '{"checkpoint":1}'; until [ -e go ]; do sleep 0.01; done ;;
        esac"#;
    let server = Daemon::start(&["--exec-json", script, "--drain", "10m"]).await;
    let client = server.client();
    let waiting = client.run("ask").await;
    let mut idle = Vec::new();
    for binding in BINDINGS {
        idle.push(server.over(binding).subscribe(&waiting.id).await.unwrap());
    }
    let running = client.stream("work").await.unwrap();

    server.signal(Signal::TERM);
    unready(&server).await;
    for message in [Message::user("new"), answer_to(&waiting, "answer")] {
        assert_eq!(server.client().send(message).await.unwrap_err().code, Code::Unavailable);
    }
    assert_eq!(server.client().get(&waiting.id).await.unwrap(), waiting);

    std::fs::write(server.setup.path("go"), "").unwrap();
    assert_eq!(running.rest().await, ["task Submitted", "Working", "Completed"]);
    for events in idle {
        assert_eq!(events.try_rest().await.unwrap_err().code, Code::Unavailable);
    }
    assert!(server.exit().await.success());
}

#[tokio::test]
async fn by_default_a_turn_that_outlasts_the_drain_fails_and_a_queued_one_runs() {
    let server = Daemon::start(&["--drain", "50ms", "--concurrency", "1"]).await;
    let (setup, client) = (server.setup.clone(), server.client());
    let mut running = client.stream("sleep 600000").await.unwrap();
    let (id, queued) = (running.task().await.id, client.start("queued").await);
    server.signal(Signal::TERM);
    assert_eq!(running.try_rest().await.unwrap_err().code, Code::Unavailable);
    assert!(server.exit().await.success());

    let server = setup.start().await;
    assert_eq!(server.client().settled(&id).await.state(), TaskState::Failed);
    assert_eq!(output(&server.client().settled(&queued.id).await), "queued");
}

#[tokio::test]
async fn during_the_drain_delay_the_server_is_not_ready_and_still_takes_work() {
    let server = Daemon::start(&["--drain-delay", "10m"]).await;
    server.signal(Signal::TERM);
    unready(&server).await;
    for binding in BINDINGS {
        assert_eq!(output(&server.over(binding).run("hi").await), "hi");
    }
}

/// Runs `first_run` as a program, and sends TERM to its group and to the server, as systemd does. The
/// next server must run the turn again.
async fn stop_every_process(flag: &str, first_run: &str, is_server_first: bool) {
    let task = eventually("the two signals to come within a second", async || {
        let (task, took) = signal_both(flag, first_run, is_server_first).await;
        // The server waits a second for its own signal, so a failure after a longer stall proves nothing.
        let was_in_time = is_server_first || took < Duration::from_secs(1);
        (was_in_time || task.state() == TaskState::Completed).then_some(task)
    })
    .await;
    assert_eq!(task.state(), TaskState::Completed, "{first_run}: {}", said(&task));
}

/// Returns the task as the next server settles it, and the time from the first signal to the exit.
async fn signal_both(flag: &str, first_run: &str, is_server_first: bool) -> (Task, Duration) {
    let command =
        format!("[ -e group ] && exit; note() {{ ps -o pgid= -p $$ > group; }}; {first_run}");
    let server = Daemon::start(&[flag, &command, "--max-attempts", "2", "--drain", "10m"]).await;
    let (setup, id) = (server.setup.clone(), server.client().start("hi").await.id);
    let noted = async || std::fs::read_to_string(setup.path("group")).ok()?.trim().parse().ok();
    let group = Pid::from_raw(eventually("the program", noted).await).unwrap();
    let began = Instant::now();
    if is_server_first {
        server.signal(Signal::TERM);
        unready(&server).await;
        kill_process_group(group, Signal::TERM).unwrap();
    } else {
        kill_process_group(group, Signal::TERM).unwrap();
        // Without a pause, the server would often see its own signal first.
        tokio::time::sleep(Duration::from_millis(150)).await;
        server.signal(Signal::TERM);
    }
    assert!(server.exit().await.success());
    let took = began.elapsed();
    let task = setup.start().await.client().settled(&id).await;
    (task, took)
}

#[tokio::test]
async fn a_program_that_gets_term_along_with_the_server_is_cut_short() {
    let programs = [
        ("--exec", "note; sleep 600"),
        ("--exec", "trap 'exit 143' TERM; note; while :; do sleep 0.01; done"),
        ("--exec-json", r#"printf '{"checkpoint":1}\n{"artifa'; note; sleep 600"#),
    ];
    for (flag, program) in programs {
        tokio::join!(
            stop_every_process(flag, program, true),
            stop_every_process(flag, program, false)
        );
    }
    let tidy = "trap 'exit 1' TERM; note; while :; do sleep 0.01; done";
    stop_every_process("--exec", tidy, true).await;
}

#[tokio::test]
async fn a_program_that_gets_term_while_the_server_runs_on_fails_and_is_not_run_again() {
    let server = Daemon::start(&["--exec", "echo >> runs; kill $$", "--max-attempts", "2"]).await;
    assert_eq!(said(&server.client().run("hi").await), "The program was killed by signal 15.");
    assert_eq!(std::fs::read(server.setup.path("runs")).unwrap(), b"\n");
}
