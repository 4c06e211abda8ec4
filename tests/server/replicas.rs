//! Replicas on PostgreSQL: real processes that must behave as one server that does not die.

mod certificates;
mod connecting;
mod damage;
mod database;
mod load;
mod outages;
mod roles;
mod serving;
mod statements;
mod takeover;
mod upgrade;
mod wire;

use a2ad::proto::stream_response::Payload;
use a2ad::proto::*;
use rustix::process::{Pid, Signal, test_kill_process};
use serde_json::json;
use tonic::Code;

pub use database::Database;
use wire::{Fault, Wire};

use crate::support::*;

/// Notes each run as its word and process id, says `begun`, and says `ended` once `go` exists.
const GATED: &str = r#"read -r word; echo "$word $$" >> runs; echo begun
    until [ -e go ]; do sleep 0.05; done; echo ended"#;

/// Replicas share a folder. Their lease outlasts a test's patience, but the half lease for which a slow
/// poll suspends takeovers does not.
fn replica(url: &str, args: &[&str]) -> Setup {
    Setup::new(&["--store", url, "--lease", "100s", "--push-allow", "127.0.0.1"]).args(args)
}

async fn several<const N: usize>(setup: &Setup) -> [Daemon; N] {
    let started = futures_util::future::join_all((0..N).map(|_| setup.start())).await;
    started.try_into().ok().unwrap()
}

/// The processes that `GATED` has run for a word.
fn runs(setup: &Setup, word: &str) -> Vec<Pid> {
    let noted = std::fs::read_to_string(setup.path("runs")).unwrap_or_default();
    let pids = noted.lines().filter_map(|line| line.strip_prefix(word)?.trim().parse().ok());
    pids.filter_map(Pid::from_raw).collect()
}

fn open_gate(setup: &Setup) {
    std::fs::write(setup.path("go"), "").unwrap();
}

async fn ended(process: Pid) {
    eventually("the agent to stop", async || test_kill_process(process).err()).await;
}

/// Starts a task and waits for its first output.
async fn begun(server: &Daemon, message: impl Sendable) -> String {
    let id = server.client().start(message).await.id;
    server.client().until(&id, |task| !task.artifacts.is_empty()).await.id
}

/// What the demo agent's `stream` writes.
fn chunks(count: usize) -> String {
    (0..count).map(|index| format!("{index:032}")).collect()
}

/// All the output that a subscriber sees, in a stream that must end with the task completed.
async fn streamed(mut events: Events) -> String {
    let mut text = output(&events.task().await);
    let rest = events.try_rest().await.unwrap();
    assert_eq!(brief(rest.last().unwrap()), "Completed");
    for event in rest {
        if let Payload::ArtifactUpdate(update) = event {
            text += &update.artifact.unwrap().text();
        }
    }
    text
}

async fn add_webhook(server: &Daemon, task: &str, receiver: &Receiver) {
    let config = json!({"taskId": task, "id": "hook", "url": receiver.url("/")});
    let created = server.client().call("CreateTaskPushNotificationConfig", config).await;
    let _: TaskPushNotificationConfig = created.unwrap();
}

fn sequence(delivery: &Received) -> i64 {
    delivery.header("x-a2a-sequence").unwrap().parse().unwrap()
}

pub async fn until_ready(server: &Daemon, ready: bool) {
    eventually("readiness to change", async || {
        let answer = http().get(server.url("/readyz")).send().await.unwrap();
        (answer.status().is_success() == ready).then_some(())
    })
    .await;
}
