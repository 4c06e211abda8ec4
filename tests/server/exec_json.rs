//! `--exec-json`: a full agent that speaks in lines of JSON.

use a2ad::proto::*;
use serde_json::{Value as Json, json};

use crate::support::*;

/// A program that records its input, and then runs the script in the file `script`.
async fn scripted() -> Daemon {
    Daemon::start(&["--exec-json", "cat > input; . ./script", "--max-request-size", "64KiB"]).await
}

fn play(server: &Daemon, script: &str) -> Client {
    std::fs::write(server.setup.path("script"), script).unwrap();
    server.client()
}

fn printing(lines: &[&str]) -> String {
    lines.iter().map(|line| format!("printf '%s\\n' '{line}'\n")).collect()
}

fn input(server: &Daemon) -> Json {
    serde_json::from_slice(&std::fs::read(server.setup.path("input")).unwrap()).unwrap()
}

const HELLO: &str = r#"{"message":{"parts":[{"text":"hello"}]}}"#;
const ASK: &str = r#"{"statusUpdate":{"status":{"state":"TASK_STATE_INPUT_REQUIRED","message":{"parts":[{"text":"Which date?"}]}}}}"#;
const AUTH: &str = r#"{"statusUpdate":{"status":{"state":"TASK_STATE_AUTH_REQUIRED","message":{"parts":[{"text":"Sign in."}]}}}}"#;
const BUSY: &str = r#"{"statusUpdate":{"status":{"state":"TASK_STATE_WORKING","message":{"parts":[{"text":"Busy."}]}}}}"#;
const CHUNK: &str = r#"{"artifactUpdate":{"artifact":{"artifactId":"out","parts":[{"text":"a"}]},"append":true},"checkpoint":3}"#;
const WHOLE: &str =
    r#"{"task":{"status":{"state":"TASK_STATE_REJECTED"},"artifacts":[{"parts":[{"text":"w"}]}]}}"#;

#[tokio::test]
async fn each_kind_of_line_becomes_its_event() {
    let server = scripted().await;
    assert_eq!(
        play(&server, &printing(&[HELLO])).stream("hi").await.unwrap().rest().await,
        ["message hello"]
    );
    assert_eq!(server.client().list(json!({})).await.unwrap().total_size, 0);
    for (script, expected) in [
        (printing(&[]), vec!["Completed"]),
        (
            printing(&[BUSY, CHUNK, "", CHUNK]),
            vec!["Working: Busy.", "artifact a", "append a", "Completed"],
        ),
        (printing(&[CHUNK, HELLO]), vec!["artifact a", "Completed: hello"]),
        (printing(&[r#"{"checkpoint":{"a":1}}"#, ASK, CHUNK]), vec!["InputRequired: Which date?"]),
        (printing(&[WHOLE]), vec!["artifact w", "Rejected"]),
        (
            printing(&[CHUNK]) + "exit 2",
            vec!["artifact a", "Failed: The program exited with status 2."],
        ),
        (printing(&[AUTH, BUSY]), vec!["AuthRequired: Sign in.", "Working: Busy.", "Completed"]),
        // A byte-order mark, CRLF, and no line break at the end.
        (
            format!(r"printf '\357\273\277%s\r\n%s' '{CHUNK}' '{CHUNK}'"),
            vec!["artifact a", "append a", "Completed"],
        ),
    ] {
        assert_eq!(
            play(&server, &script).stream("hi").await.unwrap().rest().await[2..],
            expected,
            "{script}"
        );
    }
}

#[tokio::test]
async fn the_first_line_of_stdin_holds_the_whole_turn() {
    let server = scripted().await;
    let earlier = play(&server, &printing(&[CHUNK])).run("earlier").await;
    let message = Message { reference_task_ids: vec![earlier.id.clone()], ..in_context("c", "hi") };
    let configuration = Some(SendMessageConfiguration {
        accepted_output_modes: vec!["a/b".into()],
        ..Default::default()
    });
    let request = SendMessageRequest {
        configuration,
        metadata: Some(Struct::from_iter([("k", 1)])),
        ..message.clone().into()
    };
    let asked = play(&server, &printing(&[CHUNK, ASK])).run(request).await;
    let expected = json!({
        "message": message, "taskId": asked.id, "contextId": "c", "referencedTasks": [earlier], "caller": "anonymous",
        "attempt": 1, "checkpoint": null, "memory": {}, "metadata": {"k": 1}, "acceptedOutputModes": ["a/b"], "extensions": [],
        "wakes": 0, "messagePosition": 0,
    });
    assert_eq!(input(&server), expected);

    let done = play(&server, &printing(&[CHUNK])).run(answer_to(&asked, "Friday")).await;
    let turn = input(&server);
    assert_eq!(
        (&turn["checkpoint"], &turn["attempt"], &turn["task"]["history"]),
        (&json!(3), &json!(1), &json!(done.history))
    );
    assert_eq!(output(&done), "aa", "a later turn appends to the same artifact");
    assert!(!json!(done).to_string().contains("checkpoint"));
}

#[tokio::test]
async fn a_program_asks_for_credentials_by_exiting_or_by_waiting() {
    let server = scripted().await;
    for script in [printing(&[AUTH]), printing(&[AUTH]) + "sleep 600"] {
        let asked = play(&server, &script).run("hi").await;
        assert_eq!(asked.state(), TaskState::AuthRequired);
        let done = play(&server, &printing(&[HELLO])).run(answer_to(&asked, "token")).await;
        assert_eq!(history(&done), ["hi", "Sign in.", "token", "hello"]);
    }
}

#[tokio::test]
async fn a_bad_line_fails_the_task_and_the_log_quotes_it_and_says_why() {
    let server = scripted().await;
    for (line, quoted, problem) in [
        ("debug: secret", "debug: secret", "not JSON"),
        ("[1]", "[1]", "not a JSON object"),
        ("{", "{", "print each event on one line"),
        (r#"{"statusUpdat":{},"checkpoint":1}"#, "statusUpdat", "needs one of"),
        (
            r#"{"statusUpdate":{"status":{"state":"done"}}}"#,
            "done",
            "statusUpdate.status.state: unknown variant",
        ),
        (
            r#"{"artifactUpdate":{"artifact":{"artifactId":"hollow"}}}"#,
            "hollow",
            "artifactUpdate.artifact.parts",
        ),
    ] {
        let task = play(&server, &(printing(&[CHUNK, line]) + "sleep 600")).run("hi").await;
        assert_eq!(
            said(&task),
            "Line 2 of the program's output is not a valid event. The server's log says why."
        );
        let logged = server.logged(&task.id).await;
        assert!(logged.contains(quoted) && logged.contains(problem), "{logged}");
    }
    let endless = play(&server, "tr '\\0' x < /dev/zero").run("hi").await;
    assert!(said(&endless).contains("size limit of 64.0 KiB"), "{}", said(&endless));
}

#[tokio::test]
async fn another_key_beside_an_event_is_ignored_with_one_warning_in_a_turn() {
    let server = scripted().await;
    let line = BUSY.replacen('{', r#"{"checkpiont":1,"#, 1);
    let task = play(&server, &printing(&[&line, &line, HELLO])).run("hi").await;
    assert_eq!(history(&task), ["hi", "Busy.", "Busy.", "hello"]);
    assert!(server.logged("checkpiont").await.contains("is ignored"));
    assert_eq!(server.setup.log().matches("is ignored").count(), 1);
}

#[tokio::test]
async fn a_program_is_given_the_memory_that_an_earlier_turn_of_its_conversation_left() {
    let program = r#"if grep -q '"memory":{"n":1}'; then said=known; else said=new; fi
        echo '{"memory":{"n":1}}'; echo "{\"message\":{\"parts\":[{\"text\":\"$said\"}]}}""#;
    let (_server, client) = Embedded::of(a2ad::agents::Program::json(program)).await;
    for (context, said) in [("c", "new"), ("c", "known"), ("d", "new")] {
        let events = client.stream(in_context(context, "hi")).await.unwrap().rest().await;
        assert_eq!(events, [format!("message {said}")]);
    }
}

#[tokio::test]
async fn a_checkpoint_and_a_memory_come_back_as_they_were_written() {
    let server = scripted().await;
    let value = r#"{"pear": 9, "fig": {"z": 1.50, "a": 1234567890123456789}, "apple": [1e2]}"#;
    let line = format!(r#"{{ "memory" : {value} , "wait": null, "checkpoint":{value}}}"#);
    let asked = play(&server, &printing(&[&line, ASK])).run("hi").await;
    let server = server.crash_and_restart().await;
    play(&server, "").run(answer_to(&asked, "now")).await;
    let input = std::fs::read_to_string(server.setup.path("input")).unwrap();
    assert_has(&input, &format!(r#""checkpoint":{value}"#));
    assert_has(&input, &format!(r#""memory":{value}"#));
}

#[tokio::test]
async fn a_line_that_would_lose_a_value_fails_the_task_and_the_log_names_the_place() {
    let server = scripted().await;
    let message = r#"{"parts":[{"data":{"order":1234567890123456789}}]}"#;
    for (line, place) in [
        (format!(r#"{{"message":{message}}}"#), "message.parts[0].data: the integer at `order`"),
        (
            format!(r#"{{"call":{{"key":"a","agent":"","message":{message}}}}}"#),
            "call.message: parts[0].data: the integer at `order`",
        ),
        (r#"{"checkpoint":[123456789012345678901234567890]}"#.into(), "checkpoint[0]: the integer"),
        (r#"{"memory":{"a":1,"a":2}}"#.into(), "memory.a: is given twice"),
    ] {
        assert_eq!(play(&server, &printing(&[&line])).run("hi").await.state(), TaskState::Failed);
        server.logged(place).await;
    }
}
