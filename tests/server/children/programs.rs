//! Calls and waits in JSON lines, through the real binary: callers, traces, upstreams and kills.

use serde_json::Value as Json;

use super::*;

/// The parent saves its input as `input`, and then prints the file `first`, or `woken` after a wait.
const CONFIG: &str = r#"
exec-json = 'cat > input; if grep -q wokenBy input; then cat woken; else cat first; fi'
calls = ["echo", "private", "images"]
max-attempts = 3
api-keys = "keys"

[agents.echo]
exec = 'read -r word; until [ -e "$word" ]; do sleep 0.05; done; echo "$word $TRACEPARENT"'
max-attempts = 3

[agents.private]
demo = true
allow-caller = ["key:bob"]

[agents.images]
demo = true
input-modes = ["image/png"]

[agents.unlisted]
demo = true
"#;

const WAIT: &str = r#"{"wait":{"children":"all"},"checkpoint":7}"#;
const DONE: &str = r#"{"message":{"parts":[{"text":"done"}]}}"#;

fn call(key: &str, agent: &str, text: &str) -> String {
    json!({"call": {"key": key, "agent": agent, "message": {"parts": [{"text": text}]}}})
        .to_string()
}

fn setup(first: &[&str]) -> Setup {
    let setup = Setup::new(&["--config", "a2ad.toml"]).file("a2ad.toml", CONFIG);
    setup.file("keys", "alice a\nbob b\n").file("first", first.join("\n")).file("woken", DONE)
}

fn alice(server: &Daemon) -> Client {
    server.client().header("x-api-key", "a")
}

fn input(setup: &Setup) -> Json {
    serde_json::from_slice(&std::fs::read(setup.path("input")).unwrap()).unwrap()
}

async fn a_parked_parent_outlives_its_server(setup: Setup) {
    let server = setup.start().await;
    let trace = "4bf92f3577b34da6a3ce929d0e0e4736";
    let traced = alice(&server).header("traceparent", format!("00-{trace}-00f067aa0ba902b7-01"));
    let id = traced.start("plan").await.id;
    let child = child_id(&alice(&server), &id, "a").await;
    let server = server.crash_and_restart().await;
    let events = alice(&server).subscribe(&id).await.unwrap();
    let setup = setup.file("tides", "");
    assert_eq!(events.rest().await.last().unwrap(), "Completed: done");

    let input = input(&setup);
    let seen = ["wokenBy", "checkpoint", "attempt"].map(|key| &input[key]);
    assert_eq!(seen, [&json!("children"), &json!(7), &json!(1)]);
    assert_eq!(input["message"]["parts"], json!([{"text": "plan"}]));
    let result: Task = serde_json::from_value(input["children"]["a"].clone()).unwrap();
    assert!(result.id == child && output(&result).starts_with(&format!("tides 00-{trace}")));
    assert_eq!(alice(&server).tenant("echo").list(json!({})).await.unwrap().total_size, 1);
    let bob = server.client().header("x-api-key", "b").tenant("echo");
    assert_eq!(bob.get(&child).await.unwrap_err().code, tonic::Code::NotFound);
}

#[tokio::test]
async fn an_answer_without_an_id_is_known_by_its_position_alone() {
    let answer = r#"{"answer":{"key":"a","message":{"parts":[{"text":"yes"}]}}}"#;
    let setup = setup(&[&call("a", "private", "ask"), WAIT]);
    let server = setup.file("woken", [answer, DONE].join("\n")).start().await;
    let bob = server.client().header("x-api-key", "b");
    let parent = bob.run("go").await.id;
    let child = bob.tenant("private").get(&child_id(&bob, &parent, "a").await).await.unwrap();
    assert_eq!(child.history[2].message_id, format!("{parent}-0-1-1"));
}

#[tokio::test]
async fn a_parked_parent_outlives_a_kill() {
    a_parked_parent_outlives_its_server(setup(&[&call("a", "echo", "tides"), WAIT])).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_parked_parent_wakes_on_another_replica() {
    let database = Database::new().await;
    let setup = setup(&[&call("a", "echo", "tides"), WAIT]);
    a_parked_parent_outlives_its_server(setup.args(&["--store", &database.url, "--lease", "2s"]))
        .await;
}

#[tokio::test]
async fn a_call_or_a_wait_that_is_not_allowed_fails_the_task_and_says_why() {
    let server = setup(&[]).start().await;
    let bad_line = "is not a valid event";
    for (line, told, logged) in [
        (&*call("a", "unlisted", "hi"), "setting `calls` does not list that agent", ""),
        (&call("a", "private", "hi"), "does not take calls from key:alice", ""),
        (&call("a", "images", "hi"), "text/plain", ""),
        (&call("", "echo", "hi"), "key: is required", ""),
        (
            r#"{"answer":{"key":"x","message":{"parts":[{"text":"a"}]}}}"#,
            "no call has that key",
            "",
        ),
        (r#"{"call":{"key":"a","agent":"echo"}}"#, bad_line, "missing field `message`"),
        (r#"{"wait":{}}"#, bad_line, "wait: it needs children"),
        (r#"{"wait":{"second":1}}"#, bad_line, "unknown field `second`"),
        (r#"{"wait":{"children":"some"}}"#, bad_line, "wait.children: must be"),
    ] {
        std::fs::write(server.setup.path("first"), line).unwrap();
        let task = alice(&server).run("go").await;
        assert!(task.state() == TaskState::Failed && said(&task).contains(told), "{}", said(&task));
        server.logged(logged).await;
    }
    std::fs::write(server.setup.path("first"), r#"{"wait":{"seconds":-1.5}}"#).unwrap();
    assert_eq!(said(&alice(&server).run("go").await), "done");
    assert_eq!(input(&server.setup)["wokenBy"], "timer");

    let refusal = Setup::new(&["--calls", "nobody"]).refusal(&["check"]).await;
    assert!(refusal.contains("it calls \"nobody\", but the server has no agent"), "{refusal}");
}

#[tokio::test]
async fn a_cancel_reaches_the_upstream_of_a_child() {
    let remote = Daemon::start(&[]).await;
    let config = format!(
        "exec-json = 'cat first'\ncalls = ['far']\n[agents.far]\nupstream = '{}'",
        remote.url("")
    );
    let setup = setup(&[&call("a", "far", "sleep 600000"), WAIT]).file("a2ad.toml", config);
    let server = setup.start().await;
    let id = server.client().start("go").await.id;
    let first = async || remote.client().list(json!({})).await.unwrap().tasks.pop();
    let far = eventually("the remote task", first).await;
    server.client().cancel(&id).await.unwrap();
    assert_eq!(remote.client().settled(&far.id).await.state(), TaskState::Canceled);
}
