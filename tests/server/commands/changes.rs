//! Canceling, retrying, deleting and purging, and the question that comes first.

use futures_util::{StreamExt, stream};
use tokio::io::AsyncWriteExt;

use super::*;

/// Runs a command on a terminal, waits for its question and answers it.
async fn ask(server: &Daemon, line: &str, meanwhile: impl Future, answer: &str) -> (bool, String) {
    let line = format!("\"$BINARY\" {line} --admin {}", server.admin.unwrap());
    let mut script = Command::new("script");
    script.args(["-qec", &line, "/dev/null"]).env("BINARY", env!("CARGO_BIN_EXE_a2ad"));
    script.env("SHELL", "/bin/sh").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = script.kill_on_drop(true).spawn().unwrap();
    let (mut screen, mut question) = (BufReader::new(child.stdout.take().unwrap()), Vec::new());
    within("the question", screen.read_until(b']', &mut question)).await.unwrap();
    meanwhile.await;
    let mut keyboard = child.stdin.take().unwrap();
    keyboard.write_all(format!("{answer}\n").as_bytes()).await.unwrap();
    let status = within("a2ad to exit", child.wait()).await.unwrap();
    (status.success(), String::from_utf8(question).unwrap())
}

#[tokio::test]
async fn tasks_are_changed_by_id_and_a_partial_failure_fails_the_command() {
    let (server, shell) = start(Setup::new(&[])).await;
    let (asking, done) = (server.client().run("ask").await.id, server.client().run("hi").await.id);
    let (succeeded, table, line) = shell.output(&format!("tasks cancel {done} {asking}")).await;
    assert!(!succeeded && line.lines().count() == 1, "{line}");
    assert_has(&line, &format!("1 of 2 tasks could not be canceled; see {done}"));
    assert_eq!(row(&table, &asking), format!("{asking} canceled"));
    assert_eq!(server.client().get(&asking).await.unwrap().state(), TaskState::Canceled);

    let retried = shell.json(&format!("tasks retry {done} {done}")).await;
    assert_eq!(retried["results"].as_array().unwrap().len(), 1);
    let new = retried["results"][0]["newTaskId"].as_str().unwrap();
    assert_eq!(output(&server.client().settled(new).await), "hi");
    let shown = shell.run(&format!("tasks show {new}")).await;
    assert_eq!(row(&shown, "Retry of"), format!("Retry of {done}"));

    assert_has(&shell.run(&format!("tasks delete {done} {asking}")).await, "2 tasks deleted.");
    assert_eq!(shell.ids("").await, [new]);
}

#[tokio::test]
async fn a_filter_needs_yes_without_a_terminal_and_covers_more_than_a_page() {
    let (server, shell) = start(Setup::new(&[])).await;
    let client = server.client();
    stream::iter(0..1_050).for_each_concurrent(50, async |_| drop(client.run("fail").await)).await;
    let (asking, done) = (client.run("ask").await.id, client.run("hi").await.id);
    for (command, count) in [
        ("delete --state failed", "delete 1050 tasks (1050 failed)"),
        ("cancel --caller anonymous", "cancel 1 task (1 input-required)"),
        ("retry --caller anonymous", "retry 1050 tasks (1050 failed)"),
        ("retry --state completed,failed", "retry 1051 tasks (1 completed, 1050 failed)"),
    ] {
        let line = shell.refusal(&format!("tasks {command}")).await;
        assert!(line.contains(count) && line.contains("--yes"), "{line}");
    }
    assert_eq!(shell.ids("").await.len(), 1_052);
    assert_has(
        &shell.run("tasks delete --state failed --limit 5 --yes").await,
        "\n5 tasks deleted.",
    );
    assert_has(&shell.run("tasks delete --state failed --yes").await, "\n1045 tasks deleted.");
    assert_eq!(shell.run("tasks delete --state failed").await, "0 tasks deleted.\n");
    let mut left = shell.ids("").await;
    left.sort_unstable();
    assert_eq!(left, [asking, done]);
}

#[tokio::test]
async fn on_a_terminal_only_the_tasks_that_were_counted_and_agreed_to_are_changed() {
    let (server, shell) = start(Setup::new(&[])).await;
    let client = server.client();
    client.run("fail").await;
    for (command, question) in [
        ("tasks delete --state failed", "delete 1 task (1 failed)"),
        ("purge --caller anonymous", "erase 1 task, "),
    ] {
        let (succeeded, asked) = ask(&server, command, async {}, "").await;
        assert!(!succeeded && asked.contains(question), "{asked}");
        assert_eq!(shell.ids("").await.len(), 1);
    }
    let latecomer = client.run(in_context("late", "fail"));
    assert!(ask(&server, "tasks delete --state failed", latecomer, "y").await.0);
    assert_eq!((shell.ids("").await.len(), shell.ids("--context late").await.len()), (1, 1));
    assert!(ask(&server, "purge --context late", async {}, "yes").await.0);
    assert_eq!(shell.ids("").await.len(), 0);
}

#[tokio::test]
async fn a_purge_counts_first_and_says_what_remains() {
    let (server, shell) = start_with_keys(&["--dedupe"]).await;
    let [alice, bob] = alice_and_bob(&server.client());
    let kept = bob.run("hi").await.id;
    alice.run("hi").await;
    alice.run("ask").await;
    let counts = "2 tasks, 0 memory records, 0 webhooks and 2 deduplication records";
    assert_has(&shell.refusal("purge --caller key:alice").await, counts);
    assert_has(&shell.run("purge --caller key:alice --dry-run --yes").await, "Would erase 2 tasks");
    let planned = shell.json("purge --caller key:alice --dry-run").await;
    assert_eq!((shell.ids("").await.len(), &planned["tasks"]), (3, &json!("2")));

    let remains = planned["remains"].as_str().unwrap();
    let expected = format!("Erased {counts} of the caller key:alice.\n{remains}\n");
    assert_eq!(shell.run("purge --caller key:alice --yes").await, expected);
    assert_eq!(shell.ids("").await, [kept]);
}

#[tokio::test]
async fn a_task_that_was_retried_before_is_named_and_not_counted() {
    let (server, shell) = start(Setup::new(&[])).await;
    let (old, other) = (server.client().run("fail").await.id, server.client().run("fail").await.id);
    let first = shell.json(&format!("tasks retry {old}")).await;
    let new = first["results"][0]["newTaskId"].as_str().unwrap();

    let table = shell.run(&format!("tasks retry {old} {other}")).await;
    assert_eq!(row(&table, &old), format!("{old} already retried as {new}"));
    assert_has(&row(&table, &other), &format!("{other} retried as "));
    assert_has(&table, "\n1 task retried; 1 had been retried before.\n");
    assert_eq!(shell.ids("").await.len(), 4);
    let shown = shell.run(&format!("tasks show {old}")).await;
    assert_eq!(row(&shown, "Retried as"), format!("Retried as {new}"));
}

#[tokio::test]
async fn a_purge_that_finds_nothing_says_so() {
    let (_server, shell) = start(Setup::new(&[])).await;
    let nothing = "Nothing is stored for the caller key:bbo.\n";
    assert_eq!(shell.run("purge --caller key:bbo --yes").await, nothing);
    assert_eq!(shell.run("purge --caller key:bbo --dry-run").await, nothing);
    assert_eq!(
        shell.run("purge --context c --yes").await,
        "Nothing is stored for the context c.\n"
    );
    assert_eq!(
        shell.run("purge --caller key:bbo --context c --yes").await,
        "Nothing is stored for key:bbo's context c.\n"
    );
    let (succeeded, document, note) = shell.output("purge --caller key:bbo --yes --json").await;
    assert!(succeeded && serde_json::from_str::<Json>(&document).is_ok(), "{document}");
    assert_eq!(note, nothing);
    assert_has(&shell.refusal("purge --caller key:bbo").await, "nothing is stored for");
}

#[tokio::test]
async fn a_retry_by_filter_leaves_children_to_their_parents() {
    let config = r#"calls = ["demo"]
        exec-json = """if grep -q wokenBy; then exit 1; fi
            echo '{"call":{"key":"k","agent":"demo","message":{"parts":[{"text":"fail"}]}}}'
            echo '{"wait":{"children":"all"}}'"""
        agents.demo.demo = true"#;
    let (server, shell) =
        start(Setup::new(&["--config", "a2ad.toml"]).file("a2ad.toml", config)).await;
    let parent = server.client().run("pay").await;
    assert_eq!(shell.ids("--state failed").await.len(), 2);
    let (succeeded, printed, noted) = shell.output("tasks retry --state failed --yes").await;
    assert!(succeeded && printed.contains(&parent.id), "{printed}{noted}");
    assert_has(&printed, "\n1 task retried.");
    assert_has(&noted, "Left out 1 task that a parent called");
}
