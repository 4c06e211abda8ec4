//! Questions with a deadline, approvers or a schema.

mod agents;
mod approvers;
mod deadlines;
mod schemas;

use a2ad::proto::*;
use serde_json::{Value as Json, json};
use tonic::Code;

use crate::admin::on_each_store;
use crate::commands::{self, Shell};
use crate::replicas::Database;
use crate::support::*;

const KEYS: &str = "alice alice-key\nbob bob-key\neve eve-key\nolga olga-key\n";

/// Asks on the terms that its first message gives, and asks again if the answer is `again`. It ends by
/// saying what it was given, and notes each such turn.
const PROGRAM: &str = r#"
import json, sys
turn = json.loads(sys.stdin.readline())
parts = turn["message"]["parts"]
if "task" not in turn or parts[0].get("text") == "again":
    terms = turn["checkpoint"] if "task" in turn else json.loads(parts[0]["text"])
    status = {"state": "TASK_STATE_INPUT_REQUIRED", "message": {"parts": [{"text": "Refund?"}]}}
    print(json.dumps({"artifactUpdate": {"artifact": {"artifactId": "bill", "parts": [{"text": "40"}]}}}))
    print(json.dumps({"statusUpdate": {"status": status}, "question": terms, "checkpoint": terms}))
else:
    with open("runs", "a") as runs:
        runs.write(turn["taskId"] + "\n")
    keys = ["answeredBy", "wokenBy", "wakes", "attempt", "caller", "checkpoint", "messagePosition"]
    given = {key: turn.get(key) for key in keys} | {"data": [it["data"] for it in parts if "data" in it]}
    print(json.dumps({"message": {"parts": [{"text": json.dumps(given)}]}}))
"#;

/// One server on SQLite, and two replicas on PostgreSQL.
struct Site {
    servers: Vec<Daemon>,
    operator: Shell,
}

impl Site {
    async fn start(store: &str, args: &[&str]) -> Self {
        let setup = Setup::new(&["--store", store, "--api-keys", "keys", "--operator", "key:olga"])
            .args(&["--exec-json", "python3 -S agent.py", "--push-allow", "127.0.0.1"])
            .args(args)
            .file("keys", KEYS)
            .file("agent.py", PROGRAM);
        Self::of(setup).await
    }

    async fn of(setup: Setup) -> Self {
        let (first, shell) = commands::start(setup.clone()).await;
        let mut servers = vec![first];
        if setup.store().starts_with("postgres") {
            servers.push(commands::start(setup).await.0);
        }
        Self { servers, operator: shell.env("A2AD_KEY", "olga-key") }
    }

    /// Alice calls the first server, and everyone else the last.
    fn caller(&self, name: &str) -> Client {
        let place = if name == "alice" { 0 } else { self.servers.len() - 1 };
        self.servers[place].client().header("x-api-key", format!("{name}-key"))
    }

    async fn ask(&self, terms: Json) -> Task {
        let task = self.caller("alice").run(&*terms.to_string()).await;
        assert_eq!(task.state(), TaskState::InputRequired, "{}", said(&task));
        task
    }

    /// What the last turn of one of Alice's tasks was given.
    async fn outcome(&self, id: &str) -> Json {
        let task = self.caller("alice").until(id, |task| task.state().is_terminal()).await;
        serde_json::from_str(&said(&task)).unwrap_or_else(|_| panic!("{task:?}"))
    }
}

fn question(task: &Task) -> &Message {
    task.status.as_ref().unwrap().message.as_ref().unwrap()
}

fn naming(task: &Task, text: &str) -> Message {
    let metadata = Struct::from_iter([("a2ad/answers", &*question(task).message_id)]);
    Message { metadata: Some(metadata), ..answer_to(task, text) }
}
