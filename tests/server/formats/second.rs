//! What format 2 added, in agents of their own beside the default one.

use super::*;
use crate::commands::Shell;

/// Long enough for the recording server to be killed first.
const TIMER_SECONDS: u32 = 10;

/// Each of two chunks has this many bytes, so that their task is read through its indexes.
const CHUNK_BYTES: usize = 66_000;

const CONFIG: &str = r#"
operator = ["key:alice"]

[agents.planner]
exec-json = "sh planner"
calls = ["helper", "held"]
join-text = true

[agents.helper]
demo = true

[agents.held]
demo = true
"#;

/// Leaves each kind of task behind. A child's question wakes `plan` once.
fn recorded_planner() -> String {
    let call = |key, agent, text, detached| {
        let message = json!({"parts": [{"text": text}]});
        json!({"call": {"key": key, "agent": agent, "message": message, "detached": detached}})
    };
    let (asks, done) =
        (call("asks", "helper", "ask", false), call("done", "helper", "early", false));
    let held = call("held", "held", "late", true);
    format!(
        r#"
        chunk() {{ printf '{{"artifactUpdate":{{"artifact":{{"artifactId":"out","parts":[{{"text":"%0{CHUNK_BYTES}d"}}]}},"append":true}}}}\n' $1; }}
        case $(cat) in
        *'"wakes":1'*) echo '{{"wait":{{"children":"all","seconds":3e9}},"checkpoint":"woken","memory":{{"name":"Ada"}}}}' ;;
        *'"plan"'*) printf '%s\n' '{asks}' '{done}' '{held}' '{{"wait":{{"children":"all"}}}}' ;;
        *'"sleep"'*) echo '{{"wait":{{"seconds":{TIMER_SECONDS}}},"checkpoint":"asleep"}}' ;;
        *'"long"'*) chunk 1; chunk 2 ;;
        *'"break"'*) echo 'the cause' >&2; exit 3 ;;
        esac"#
    )
}

#[derive(Serialize, Deserialize)]
pub(super) struct Added {
    /// It has been woken once, and is parked again until its children end.
    pub(super) parent: Task,
    /// The parent's children by their keys: one asks, one has ended, and one waits for a paused agent.
    children: BTreeMap<String, Task>,
    /// It has a cause, a webhook that was given up, and a retry.
    failed: Task,
    retry_id: String,
    /// Its two chunks read as one part.
    long_id: String,
    /// It is queued for the paused agent.
    held: Task,
    /// It is parked, and its time has come by now.
    sleeper_id: String,
}

pub(super) fn for_recording(setup: Setup) -> Setup {
    with_planner(setup, &recorded_planner()).args(&["--push-attempts", "1"])
}

pub(super) fn with_planner(setup: Setup, program: &str) -> Setup {
    setup
        .args(&["--config", "a2ad.toml", "--admin-listen", "127.0.0.1:0"])
        .file("a2ad.toml", CONFIG)
        .file("planner", program)
}

fn shell(server: &Daemon) -> Shell {
    Shell::at(server.admin.unwrap()).env("A2AD_KEY", KEY)
}

async fn details(server: &Daemon, id: &str) -> Json {
    shell(server).json(&format!("tasks show {id}")).await["task"].take()
}

async fn until_shown(server: &Daemon, id: &str, pointer: &str, value: &str) {
    let is_shown = async || (details(server, id).await.pointer(pointer)? == value).then_some(());
    eventually(value, is_shown).await;
}

fn owner(server: &Daemon, key: &str) -> Client {
    alice(server).tenant(if key == "held" { "held" } else { "helper" })
}

/// Records all but the timer, which must be set last.
pub(super) async fn record(server: &Daemon) -> Added {
    let (planner, shell) = (alice(server).tenant("planner"), shell(server));
    shell.run("agents pause held").await;
    let held = alice(server).tenant("held").start("queued").await;

    let id = planner.start(request("plan")).await.id;
    // The memory is saved with the second wait.
    let context = planner.get(&id).await.unwrap().context_id;
    eventually("the parent to park again", async || {
        let counts = shell.json(&format!("purge --dry-run --context {context}")).await;
        (counts["memories"] == "1").then_some(())
    })
    .await;
    let mut children = BTreeMap::new();
    for child in details(server, &id).await["children"].as_array().unwrap() {
        let (key, id) = (child["key"].as_str().unwrap(), child["taskId"].as_str().unwrap());
        let is_ready = |task: &Task| key == "held" || task.state().is_settled();
        children.insert(key.into(), owner(server, key).until(id, is_ready).await);
    }
    let parent = planner.get(&id).await.unwrap();

    let mut receiver = Receiver::start().await;
    let webhook = json!({"taskPushNotificationConfig": {"id": "lost", "url": receiver.url("/")}});
    let configuration = serde_json::from_value(webhook).ok();
    let failed = planner.run(SendMessageRequest { configuration, ..request("break") }).await;
    receiver.next().await.answer(503, "");
    until_shown(server, &failed.id, "/webhooks/0/state", "WEBHOOK_STATE_GIVEN_UP").await;
    let retried = shell.json(&format!("tasks retry {}", failed.id)).await;
    let retry_id = planner.settled(retried["results"][0]["newTaskId"].as_str().unwrap()).await.id;

    // Reading a long task stores its indexes.
    let long_id = planner.run(request("long")).await.id;
    planner.get(&long_id).await.unwrap();
    Added { parent, children, failed, retry_id, long_id, held, sleeper_id: String::new() }
}

impl Added {
    pub(super) async fn set_timer(self, server: &Daemon) -> Self {
        let sleeper_id = alice(server).tenant("planner").start(request("sleep")).await.id;
        until_shown(server, &sleeper_id, "/summary/activity", "ACTIVITY_PARKED").await;
        Self { sleeper_id, ..self }
    }

    /// The server's planner must be `REPORTING_AGENT`.
    pub(super) async fn check(&self, server: &Daemon) {
        self.check_ended_tasks(server).await;
        self.check_waiting_tasks(server).await;
    }

    async fn check_ended_tasks(&self, server: &Daemon) {
        let planner = alice(server).tenant("planner");
        assert_eq!(planner.get(&self.failed.id).await.unwrap(), self.failed);
        let failed = details(server, &self.failed.id).await;
        assert!(failed["cause"].as_str().unwrap().contains("the cause"), "{failed}");
        assert_eq!(failed["retriedAs"], *self.retry_id);
        assert_eq!(details(server, &self.retry_id).await["retryOf"], *self.failed.id);
        let webhook = &failed["webhooks"][0];
        assert_eq!(webhook["state"], "WEBHOOK_STATE_GIVEN_UP");
        assert!(webhook["lastError"].as_str().unwrap().contains("503"), "{webhook}");

        let zeros = "0".repeat(CHUNK_BYTES - 1);
        let long = planner.get(&self.long_id).await.unwrap();
        assert!(long.artifacts[0].parts == [Part::from(format!("{zeros}1{zeros}2"))]);
    }

    async fn check_waiting_tasks(&self, server: &Daemon) {
        let (planner, held) = (alice(server).tenant("planner"), alice(server).tenant("held"));
        let state = |input: Json| json!(["wokenBy", "wakes", "checkpoint"].map(|key| &input[key]));
        let slept = report(&planner.settled(&self.sleeper_id).await);
        assert_eq!(state(slept), json!(["timer", 1, "asleep"]));

        assert_eq!(planner.get(&self.parent.id).await.unwrap(), self.parent);
        for (key, child) in &self.children {
            assert_eq!(&owner(server, key).get(&child.id).await.unwrap(), child);
            assert_eq!(details(server, &child.id).await["parentId"], *self.parent.id);
        }
        assert_eq!(details(server, &self.held.id).await["waitsForResume"], true);
        owner(server, "asks").run(answer_to(&self.children["asks"], "this")).await;
        shell(server).run("agents resume held").await;
        assert_eq!(output(&held.settled(&self.held.id).await), "queued");

        let woken = report(&planner.settled(&self.parent.id).await);
        assert_eq!(woken["memory"], json!({"name": "Ada"}));
        for key in ["asks", "done", "held"] {
            assert_eq!(woken["children"][key]["id"], *self.children[key].id);
            assert_eq!(woken["children"][key]["status"]["state"], "TASK_STATE_COMPLETED");
        }
        assert_eq!(state(woken), json!(["children", 2, "woken"]));
    }
}
