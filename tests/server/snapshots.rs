//! The JSON that programs and scripts rely on: the lines of `--exec-json`, and what `--json` prints.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::{Value as Json, json};

use crate::commands::{Shell, start};
use crate::support::*;

/// A line that a release had must stay. `UPDATE_SNAPSHOTS=1` accepts a change.
pub fn assert_snapshot(name: &str, text: &str) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/snapshots").join(name);
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        fs::write(&file, text).unwrap();
    }
    assert_eq!(text, fs::read_to_string(file).unwrap(), "{name}");
}

/// Adds the path and the type of each value in `json`. It leaves out the insides of the keys in
/// `whole`, which hold A2A's messages or the user's own JSON.
fn add_shape(shape: &mut BTreeSet<String>, path: &str, json: &Json, whole: &[&str]) {
    let kind = match json {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(_) => "number",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    };
    shape.insert(format!("{path}: {kind}\n"));
    if whole.iter().any(|key| path.ends_with(&format!(".{key}"))) {
        return;
    }
    for item in json.as_array().into_iter().flatten() {
        add_shape(shape, &format!("{path}[]"), item, whole);
    }
    for (key, value) in json.as_object().into_iter().flatten() {
        add_shape(shape, &format!("{path}.{key}"), value, whole);
    }
}

/// The program saves each turn's input, and prints the file that has the number of its wakes.
const CONFIG: &str = r#"
exec-json = '''tee -a inputs | grep -o '"wakes":[0-9]*' | cut -d: -f2 | xargs cat'''
calls = ["demo"]
[agents.demo]
demo = true
"#;

/// For each of these messages, what the program prints at first and after each wake.
const SCRIPTS: &[&[&str]] = &[
    &[r#"{"message":{"parts":[{"text":"a"}]}}"#],
    &[
        r#"{"statusUpdate":{"status":{"state":"TASK_STATE_WORKING","message":{"parts":[{"text":"a"}]}}}}
{"artifactUpdate":{"artifact":{"artifactId":"out","parts":[{"text":"b"}]}}}
{"artifactUpdate":{"artifact":{"artifactId":"out","parts":[{"text":"c"}]},"append":true}}
{"message":{"parts":[{"text":"d"}]}}"#,
    ],
    &[
        r#"{"task":{"status":{"state":"TASK_STATE_REJECTED"},"artifacts":[{"parts":[{"text":"a"}]}]}}"#,
    ],
    &[
        r#"{"status_update":{"status":{"state":"TASK_STATE_INPUT_REQUIRED"}},"wait":null,"other":1}"#,
    ],
    &[
        r#"{"memory":{"a":1}}
{"checkpoint":{"b":2}}
{"wait":{"seconds":0.01}}"#,
        r#"{"wait":{"seconds":0},"checkpoint":{"b":3},"memory":{"a":4}}"#,
        "",
    ],
    &[
        r#"{"call":{"key":"a","agent":"demo","message":{"parts":[{"text":"ask"}]}},"checkpoint":{"b":5}}
{"wait":{"children":"all"}}"#,
        r#"{"answer":{"key":"a","message":{"parts":[{"text":"this"}]}}}
{"wait":{"children":"any","seconds":600}}"#,
        r#"{"call":{"key":"b","agent":"demo","message":{"parts":[{"text":"hi"}]},"detached":true}}"#,
    ],
];

#[tokio::test]
async fn the_json_lines_match_their_snapshot() {
    let server = Setup::new(&["--config", "a2ad.toml"]).file("a2ad.toml", CONFIG).start().await;
    let (mut shape, mut transcript) = (BTreeSet::new(), String::new());
    for turns in SCRIPTS {
        let mut setup = server.setup.clone().file("inputs", "");
        for (wakes, lines) in turns.iter().enumerate() {
            setup = setup.file(&wakes.to_string(), lines);
        }
        let events = server.client().stream("hi").await.unwrap().rest().await;
        let inputs = fs::read_to_string(setup.path("inputs")).unwrap();
        assert_eq!(inputs.lines().count(), turns.len(), "{events:?}");
        for (input, lines) in inputs.lines().zip(*turns) {
            let input: Json = serde_json::from_str(input).unwrap();
            let whole = ["message", "task", "children", "checkpoint", "memory"];
            add_shape(&mut shape, "input", &input, &whole);
            let state = ["wakes", "wokenBy", "checkpoint", "memory"]
                .map(|key| format!("{key}={}", input[key]));
            transcript += &format!("\ngiven {}", state.join(" "));
            for (key, child) in input["children"].as_object().into_iter().flatten() {
                transcript += &format!(" children.{key}={}", child["status"]["state"]);
            }
            transcript.extend(lines.lines().map(|line| format!("\nprints {line}")));
        }
        transcript += &format!("\nstreams {}\n", events.join(", "));
    }
    assert_snapshot("json-lines.txt", &(String::from_iter(shape) + &transcript + &steps().await));
}

/// What a program with steps prints at first and after its wake.
const STEP_LINES: [&str; 2] = [
    r#"{"resumable":true}
{"step":{"name":"a","input":{"b":1},"attempts":2,"backoff":0.01,"maxBackoff":1,"kind":"model"}}
{"usage":{"model":"m","inputTokens":1,"outputTokens":2}}
{"stepResult":{"error":"busy","retry":true,"retryAfter":0.01}}
{"step":{"id":7,"name":"inner","key":"k","parent":1}}
{"usage":{"model":"m","inputTokens":1,"outputTokens":2,"step":2}}
{"stepResult":{"id":7,"abandoned":true}}
{"stepResult":{"output":{"z":1,"a":2}}}
{"step":{"id":8,"name":"b"}}
{"stepResult":{"id":8,"error":"no","errorType":"Card"}}
{"wait":{"seconds":0}}
"#,
    r#"{"step":{"name":"a","input":{"b":1}}}
{"step":{"id":9,"name":"b"}}
"#,
];

/// Prints those lines, and notes each with any reply to it.
const STEP_PROGRAM: &str = r#"
wakes=$(grep -o '"wakes":[0-9]*' | cut -d: -f2)
while read -r line; do
    echo "$line"
    echo "prints $line" >> transcript
    case $line in
        *abandoned*) ;;
        '{"step'*) read -r reply <&3; echo "reads $reply" >> transcript ;;
    esac
done < "$wakes"
sed -E 's/("idempotencyKey":)"[^"]+"/\1"KEY"/' transcript > masked
"#;

async fn steps() -> String {
    let setup = Setup::new(&["--exec-json", STEP_PROGRAM]);
    let server = setup.file("0", STEP_LINES[0]).file("1", STEP_LINES[1]).start().await;
    server.client().run("hi").await;
    format!("\n{}", fs::read_to_string(server.setup.path("masked")).unwrap())
}

async fn add_command(shape: &mut BTreeSet<String>, shell: &Shell, name: &str, arguments: &str) {
    let printed = shell.run(format!("{name} --json {arguments}").trim()).await;
    for document in printed.lines() {
        let document = serde_json::from_str(document).unwrap();
        add_shape(shape, &format!("{name} $"), &document, &["update", "answer"]);
    }
}

/// The snapshot of the admin protocol has the fields that these commands leave unset.
#[tokio::test]
async fn the_json_of_the_commands_matches_its_snapshot() {
    let setup = Setup::new(&["--push-allow", "127.0.0.1", "--push-attempts", "1"]);
    let ((server, shell), mut receiver) = (start(setup).await, Receiver::start().await);
    let (client, mut shape) = (server.client(), BTreeSet::new());
    let asked = client.run("ask").await;
    let hook = json!({"taskId": asked.id, "url": receiver.url("/")});
    client.call::<Json>("CreateTaskPushNotificationConfig", hook).await.unwrap();
    let (done, open) = (client.run(answer_to(&asked, "this")).await.id, client.run("ask").await.id);
    receiver.next().await.answer(503, "");
    eventually("the webhook to be given up", async || {
        shell.run("webhooks list").await.contains("given-up").then_some(())
    })
    .await;

    for (name, arguments) in [
        ("tasks list", ""),
        ("tasks show", &done),
        ("tasks watch", &done),
        ("webhooks list", ""),
        ("webhooks retry", &done),
        ("agents list", ""),
        ("agents pause", "(default)"),
        ("agents resume", "(default)"),
        ("tasks cancel", &open),
        ("tasks retry", &open),
        ("tasks delete", &open),
        ("purge", "--caller anonymous --dry-run"),
    ] {
        add_command(&mut shape, &shell, name, arguments).await;
    }
    assert_snapshot("commands-json.txt", &String::from_iter(shape));
}
