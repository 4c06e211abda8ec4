//! The operator's commands, against the real server.

mod agents;
mod changes;
mod connecting;
mod listing;
mod showing;
mod webhooks;

use std::process::Stdio;

use a2ad::proto::*;
use serde_json::{Value as Json, json};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::access::{alice_and_bob, with_keys};
use crate::cli::printed;
use crate::config::configured;
use crate::support::*;

const ADMIN: [&str; 2] = ["--admin-listen", "127.0.0.1:0"];
const NO_TASK: &str = "01900000-0000-7000-8000-000000000000";

/// Runs commands, each given as words with spaces between them.
#[derive(Clone)]
pub struct Shell(Setup);

impl Shell {
    pub fn at(address: impl ToString) -> Self {
        Self(Setup::new(&[]).env("A2AD_ADMIN", &address.to_string()).env("A2AD_KEY", ""))
    }

    pub fn env(&self, name: &str, value: &str) -> Self {
        Self(self.0.clone().env(name, value))
    }

    pub async fn run(&self, line: &str) -> String {
        printed(&self.0, &Vec::from_iter(line.split(' '))).await
    }

    pub async fn json(&self, line: &str) -> Json {
        serde_json::from_str(&self.run(&format!("{line} --json")).await).unwrap()
    }

    pub async fn refusal(&self, line: &str) -> String {
        self.0.refusal(&Vec::from_iter(line.split(' '))).await
    }

    /// Whether it succeeded, its stdout and its stderr.
    async fn output(&self, line: &str) -> (bool, String, String) {
        let output = within(line, self.command(line).output()).await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.success(), text(output.stdout), text(output.stderr))
    }

    /// The ids of the tasks that match, newest first.
    async fn ids(&self, filter: &str) -> Vec<String> {
        let list = self.json(format!("tasks list --limit 0 {filter}").trim()).await;
        let tasks = list["tasks"].as_array().unwrap();
        tasks.iter().map(|task| task["id"].as_str().unwrap().into()).collect()
    }

    fn command(&self, line: &str) -> Command {
        self.0.command(&Vec::from_iter(line.split(' ')))
    }

    fn spawn(&self, line: &str) -> (Child, Lines<BufReader<ChildStdout>>) {
        let mut child =
            self.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        (child, lines)
    }
}

pub async fn start(setup: Setup) -> (Daemon, Shell) {
    let server = setup.args(&ADMIN).start().await;
    let shell = Shell::at(server.admin.unwrap());
    (server, shell)
}

/// A server on which bob is the operator.
async fn start_with_keys(args: &[&str]) -> (Daemon, Shell) {
    let (server, shell) = start(with_keys(args).args(&["--operator", "key:bob"])).await;
    (server, shell.env("A2AD_KEY", "bob-s3cret"))
}

/// The first line that has `text`, with single spaces between its words.
#[track_caller]
fn row(output: &str, text: &str) -> String {
    let line = output.lines().find(|line| line.contains(text));
    let line = line.unwrap_or_else(|| panic!("no {text:?} in:\n{output}"));
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}
