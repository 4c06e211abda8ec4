//! `--exec`: any program as an agent.

use a2ad::proto::stream_response::Payload;
use a2ad::proto::*;
use serde_json::json;

use crate::support::*;

async fn run(command: &str, message: impl Sendable) -> Task {
    Daemon::start(&["--exec", command]).await.client().run(message).await
}

/// Waits until the process whose id `text` holds is gone, or is a zombie that nobody has reaped.
pub async fn gone(text: &str) {
    let pid: u32 = text.trim().parse().unwrap();
    eventually("the process to end", async || {
        let listed = tokio::process::Command::new("ps")
            .args(["-o", "stat=", "-p", &pid.to_string()])
            .output()
            .await;
        matches!(listed.unwrap().stdout.trim_ascii().first(), None | Some(b'Z')).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_word_count_is_still_there_after_a_crash() {
    let server = Daemon::start(&["--exec", "wc -w"]).await;
    let task = server.client().run("one two three").await;
    assert_eq!((task.state(), output(&task).trim()), (TaskState::Completed, "3"));
    assert_eq!(server.crash_and_restart().await.client().get(&task.id).await.unwrap(), task);
}

#[tokio::test]
async fn content_goes_to_stdin_and_never_to_the_shell() {
    let parts = vec![
        "$(exit 3); 안녕".into(),
        Part::raw("raw"),
        Part::url("https://a.example"),
        Part::data(json!({"n": 1})),
    ];
    let task = run("cat", Message { parts, ..Message::user("") }).await;
    assert_eq!(output(&task), "$(exit 3); 안녕\nraw\nhttps://a.example\n{\"n\":1}");
}

#[tokio::test]
async fn large_content_passes_whole_and_need_not_be_read() {
    let text = "가나다".repeat(200_000);
    assert!(output(&run("cat", &*text).await) == text);
    let unread = run("true", &*text).await;
    assert_eq!((unread.state(), unread.artifacts.len()), (TaskState::Completed, 0));
}

#[tokio::test]
async fn the_environment_has_the_ids_and_none_of_the_servers_settings() {
    let server = Setup::new(&["--exec", "env"])
        .env("A2AD_DRAIN", "1s")
        .env("PGPASSWORD", "hush")
        .env("KEPT", "yes")
        .start()
        .await;
    let task = server.client().run(in_context("my context", "hi")).await;
    let variables = output(&task);
    for line in [&*format!("A2A_TASK_ID={}", task.id), "A2A_CONTEXT_ID=my context", "KEPT=yes"] {
        assert!(variables.lines().any(|it| it == line), "no {line} in {variables}");
    }
    assert!(!variables.contains("A2AD_") && !variables.contains("hush"));
}

#[tokio::test]
async fn output_streams_as_it_comes_and_a_split_character_stays_whole() {
    let server = Daemon::start(&[
        "--exec",
        r"printf 'a\352\260'; until [ -e go ]; do sleep 0.01; done; printf '\200b'",
    ])
    .await;
    let mut events = server.client().stream("hi").await.unwrap();
    let id = events.task().await.id;
    assert_eq!(
        [brief(&events.next().await), brief(&events.next().await)],
        ["Working", "artifact a"]
    );
    std::fs::write(server.setup.path("go"), "").unwrap();
    let rest = events.try_rest().await.unwrap();
    assert!(matches!(&rest[rest.len() - 2], Payload::ArtifactUpdate(update) if update.last_chunk));
    assert_eq!(output(&server.client().get(&id).await.unwrap()), "a가b");
}

#[tokio::test]
async fn output_that_is_not_text_fails_the_task_and_names_the_option() {
    for (command, text) in [
        (r"printf '\211PNG'", ""),
        (r"printf 'caf\351 au lait'; sleep 600", "caf"),
        (r"printf 'a\352\260'", "a"),
    ] {
        let task = run(command, "hi").await;
        assert_eq!((task.state(), &*output(&task)), (TaskState::Failed, text));
        assert_has(&said(&task), "--output-type");
    }
    assert_has(&said(&run(r"printf 'a\352'; exit 3", "hi").await), "status 3");
}

#[tokio::test]
async fn an_output_type_makes_one_file_within_the_task_size_limit() {
    let args = [
        "--exec",
        r"read n; printf '\211PNG'; head -c $n /dev/zero",
        "--output-type",
        "image/png",
        "--max-request-size",
        "1MiB",
        "--max-task-size",
        "3MiB",
    ];
    let server = Daemon::start(&args).await;
    for size in [200_000, 2_000_000] {
        let expected = Part::raw([&b"\x89PNG"[..], &vec![0; size]].concat())
            .with_media_type("image/png")
            .with_filename("output.png");
        assert!(server.client().run(&*size.to_string()).await.artifacts[0].parts == [expected]);
    }
    let failed = server.client().run("4000000").await;
    assert!(said(&failed).contains("task size limit of 3.0 MiB"));
}

#[tokio::test]
async fn a_failure_names_the_exit_status_and_stderr_goes_only_to_the_log() {
    let server =
        Daemon::start(&["--exec", "echo partial; printf 'secret\\033[0m' >&2; exit 3"]).await;
    let task = server.client().run("hi").await;
    assert_eq!(
        (task.state(), &*said(&task), &*output(&task)),
        (TaskState::Failed, "The program exited with status 3.", "partial\n")
    );
    assert!(server.logged("exited with status 3").await.contains(&task.id));
    let line = server.logged("secret").await;
    assert!(line.contains(&task.id) && !line.contains('\x1b'), "{line}");
    assert_eq!(said(&run("kill -9 $$", "hi").await), "The program was killed by signal 9.");
    assert!(said(&run("no-such-command", "hi").await).contains("not found"));
}

#[tokio::test]
async fn the_turn_ends_when_the_program_exits_and_so_do_its_children() {
    let task = run("(trap '' TERM; exec sleep 600) & echo $!", "hi").await;
    assert_eq!(task.state(), TaskState::Completed);
    gone(&output(&task)).await;
}

#[tokio::test]
async fn a_cancel_sends_term_and_then_kill_to_the_whole_group() {
    // The child prints its own id, so that it ignores TERM by the time of the cancel.
    let command = r#"trap 'echo > got-term' TERM
        sh -c 'trap "" TERM; echo $$; exec sleep 600' & wait; wait"#;
    let server = Daemon::start(&["--exec", command]).await;
    let id = server.client().start("hi").await.id;
    let task = server.client().until(&id, |task| !task.artifacts.is_empty()).await;
    server.client().cancel(&id).await.unwrap();
    gone(&output(&task)).await;
    assert!(server.setup.path("got-term").exists());
}

#[tokio::test]
async fn a_killed_server_leaves_no_program_running() {
    let server = Daemon::start(&["--exec", "sleep 600 & echo $!; wait"]).await;
    let id = server.client().start("hi").await.id;
    let task = server.client().until(&id, |task| !task.artifacts.is_empty()).await;
    server.kill().await;
    gone(&output(&task)).await;
}

#[tokio::test]
async fn output_that_ends_after_its_last_text_gets_no_empty_part() {
    let server = Daemon::start(&["--exec", "cat; until [ -e go ]; do sleep 0.01; done"]).await;
    let mut events = server.client().stream("hi").await.unwrap();
    let id = events.task().await.id;
    while brief(&events.next().await) != "artifact hi" {}
    std::fs::write(server.setup.path("go"), "").unwrap();
    let closing = events.next().await;
    assert!(matches!(closing, stream_response::Payload::ArtifactUpdate(it) if it.last_chunk));
    assert_eq!(server.client().settled(&id).await.artifacts[0].parts, ["hi".into()]);
}

/// A command that starts descendants which leave its group in different ways. Each notes its id in
/// `pids`, notes each TERM in `terms`, and lives on for two minutes.
#[cfg(target_os = "linux")]
pub const SCATTERING: &str = r#"
    stay='trap "echo $$ >> terms" TERM; echo $$ >> pids; for i in $(seq 1200); do sleep 0.1 & wait; done'
    exec >/dev/null 2>&1
    timeout 120 sh -c "$stay" &
    (setsid sh -c "$stay" &)
    env -i PATH="$PATH" setsid sh -c "$stay" &
    setsid sh -c '(env -i PATH="$PATH" sh -c "$0" &); exec sleep 120' "$stay" &
    trap 'until [ "$(sort -u terms | wc -l)" = 4 ]; do sleep 0.01; done; exit 0' TERM
    wait"#;

/// Waits for the processes of one run of [`SCATTERING`].
#[cfg(target_os = "linux")]
pub async fn scattered(setup: &Setup) -> Vec<String> {
    let noted = async || {
        let noted = std::fs::read_to_string(setup.path("pids")).ok()?;
        Some(Vec::from_iter(noted.lines().take(4).map(String::from))).filter(|it| it.len() == 4)
    };
    eventually("the descendants to start", noted).await
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_cancel_stops_descendants_in_other_groups_and_spares_other_turns() {
    let command =
        format!("[ $(cat) = other ] && until [ -e go ]; do sleep 0.01; done && exit; {SCATTERING}");
    let server = Daemon::start(&["--exec", &command]).await;
    let (other, task) = (server.client().start("other").await, server.client().start("hi").await);
    let pids = scattered(&server.setup).await;
    server.client().cancel(&task.id).await.unwrap();
    for pid in pids {
        gone(&pid).await;
        let terms = std::fs::read_to_string(server.setup.path("terms")).unwrap();
        assert!(terms.lines().any(|it| it == pid), "{pid} got no TERM");
    }
    std::fs::write(server.setup.path("go"), "").unwrap();
    assert_eq!(server.client().settled(&other.id).await.state(), TaskState::Completed);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_killed_server_leaves_no_descendant_in_another_group() {
    let server = Daemon::start(&["--exec", SCATTERING]).await;
    server.client().start("hi").await;
    let pids = scattered(&server.setup).await;
    let _setup = server.kill().await;
    for pid in pids {
        gone(&pid).await;
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn only_a_program_that_succeeds_may_leave_a_daemon_behind() {
    let command = r#"setsid sh -c 'echo $$ > pid; until [ -e go ] || [ ! -e pid ]; do sleep 0.01; done
        echo > alive' >/dev/null 2>&1 &
        until [ -s pid ]; do sleep 0.01; done; cat pid; exit $(cat)"#;
    let failing = Daemon::start(&["--exec", command]).await;
    gone(&output(&failing.client().run("1").await)).await;

    let server = Daemon::start(&["--exec", command]).await;
    assert_eq!(server.client().run("0").await.state(), TaskState::Completed);
    let setup = server.setup.clone();
    server.signal(rustix::process::Signal::TERM);
    server.exit().await;
    std::fs::write(setup.path("go"), "").unwrap();
    eventually("the daemon to answer", async || setup.path("alive").exists().then_some(())).await;
}

#[tokio::test]
async fn a_program_that_stops_its_whole_group_can_still_be_canceled() {
    let server = Daemon::start(&["--exec", "echo $$; kill -s STOP 0"]).await;
    let id = server.client().start("hi").await.id;
    let task = server.client().until(&id, |task| !task.artifacts.is_empty()).await;
    server.client().cancel(&id).await.unwrap();
    gone(&output(&task)).await;
}
