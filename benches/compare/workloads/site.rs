//! A server with two callers and several agents, for the workloads about large tasks.

use std::fs;
use std::sync::Arc;

use a2ad::proto::{Message, SendMessageConfiguration, SendMessageRequest, Task, TaskState};
use reqwest::{Method, RequestBuilder};
use serde::de::DeserializeOwned;
use serde_json::json;
use tempfile::TempDir;

use crate::bench::Bench;
use crate::server::{Server, Store, scratch_folder};
use crate::side::Side;
use crate::{Result, check};

/// The chunks or progress messages in one turn of a chat.
pub(super) const CHAT_EVENTS: usize = 500;

/// `file` and `text` write as many bytes as their message says.
const AGENTS: &str = r#"
demo = true
[agents.file]
exec = 'head -c "$(cat)" /dev/urandom'
output-type = "application/octet-stream"
[agents.text]
exec = 'size=$(cat); base64 /dev/urandom | head -c "$size"'
[agents.noise]
exec = "yes >&2"
"#;

/// A store, and the files that configure the servers on it.
pub(super) struct Site<'a> {
    bench: &'a Bench,
    store: Arc<Store>,
    folder: TempDir,
}

impl<'a> Site<'a> {
    pub(super) fn new(bench: &'a Bench, side: Side) -> Result<Self> {
        let (folder, mut config) = (scratch_folder()?, AGENTS.to_owned());
        let parts = json!([{"text": format!("{:032}", 0)}]);
        let status = |state| json!({"statusUpdate": {"status": {"state": state, "message": {"parts": parts}}}});
        for agent in ["chunks", "progress"] {
            let event = |index| match agent {
                "chunks" => {
                    let artifact = json!({"artifactId": "answer", "parts": parts});
                    json!({"artifactUpdate": {"artifact": artifact, "append": index > 0}})
                }
                _ => status("TASK_STATE_WORKING"),
            };
            let events = (0..CHAT_EVENTS).map(event).chain([status("TASK_STATE_INPUT_REQUIRED")]);
            let file = folder.path().join(agent);
            fs::write(&file, events.map(|event| format!("{event}\n")).collect::<String>())?;
            config += &format!(
                "[agents.{agent}]\nexec-json = {:?}\ninput-history = 0\ninput-artifacts = false\n",
                format!("cat > /dev/null; cat '{}'", file.display())
            );
        }
        fs::write(folder.path().join("a2ad.toml"), config)?;
        fs::write(folder.path().join("keys"), "alice alice-s3cret\nbob bob-s3cret\n")?;
        Ok(Self { bench, store: Store::empty(side)?, folder })
    }

    pub(super) async fn start(&self, flags: &[&str]) -> Result<Server> {
        let [config, keys] =
            ["a2ad.toml", "keys"].map(|name| self.folder.path().join(name).display().to_string());
        // A load sends one prepared body many times, and each must count as a new message.
        let flags = [&["--config", &config, "--api-keys", &keys, "--dedupe=false"], flags].concat();
        Server::start(&self.bench.programs, self.store.clone(), &flags).await
    }

    /// Stores a task of Alice's by a server of its own, so that the writing is not measured.
    /// The task that is returned has links in place of its content.
    pub(super) async fn seed(&self, agent: &str, text: &str) -> Result<Task> {
        let server = self.start(&["--inline-limit", "1KiB"]).await?;
        let task = Rest::new(&server, "alice")?.send(agent, Message::user(text), false).await?;
        server.stop().await?;
        expect(task, TaskState::Completed)
    }
}

pub(super) fn expect(task: Task, state: TaskState) -> Result<Task> {
    match task.state() == state {
        true => Ok(task),
        false => Err(format!("expected a task in {state:?}, got {:?}", task.status).into()),
    }
}

/// The body of a send that asks for no history.
pub(super) fn send_body(message: Message, return_immediately: bool) -> Result<Vec<u8>> {
    let history_length = Some(0);
    let wishes =
        SendMessageConfiguration { return_immediately, history_length, ..Default::default() };
    Ok(serde_json::to_vec(&SendMessageRequest { configuration: Some(wishes), ..message.into() })?)
}

/// One caller's REST client, which opens as many HTTP/1.1 connections as it has calls at once.
#[derive(Clone)]
pub(super) struct Rest {
    client: reqwest::Client,
    pub(super) base: String,
    pub(super) key: String,
}

impl Rest {
    pub(super) fn new(server: &Server, caller: &str) -> Result<Self> {
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
        let (base, key) = (format!("http://{}", server.address), format!("{caller}-s3cret"));
        Ok(Self { client, base, key })
    }

    pub(super) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.request(method, format!("{}{path}", self.base));
        request.header("x-api-key", &self.key).header("content-type", "application/json")
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<T> {
        let response = self.request(method, path).body(body).send().await?;
        let (status, body) = (response.status(), response.bytes().await?);
        if !status.is_success() {
            return Err(format!("{path} answered {status}: {body:?}").into());
        }
        Ok(serde_json::from_slice(&body)?)
    }

    /// `agent` is a path prefix, which is empty for the demo agent.
    pub(super) async fn send(&self, agent: &str, message: Message, at_once: bool) -> Result<Task> {
        let (path, body) = (format!("{agent}/message:send"), send_body(message, at_once)?);
        check::task_in(self.call(Method::POST, &path, body).await?)
    }
}
