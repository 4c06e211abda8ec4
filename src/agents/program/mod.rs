//! Any program as an agent: one process for each turn.

mod json;
mod line;
mod plain;
mod process;
mod replies;
mod reply_channel;
mod step_lines;

use crate::proto::AgentCard;
use crate::{Agent, AgentResult, BoxError, Turn};

/// An agent that runs a shell command for each turn.
///
/// The command runs under `sh -c` in a process group of its own, which ends with the turn or with
/// the server. On Linux, so do descendants in other groups, unless the command has succeeded.
/// `A2A_TASK_ID`, `A2A_CONTEXT_ID` and any `TRACEPARENT` are in its environment, and
/// the server's own settings and secrets are not. Its stderr goes to the log. By default 16 run at once.
#[derive(Clone, Debug)]
pub struct Program {
    command: String,
    protocol: Protocol,
}

#[derive(Clone, Debug)]
enum Protocol {
    Text,
    File(String),
    Json,
}

impl Program {
    /// The message's content goes to stdin, and stdout streams into one text artifact.
    pub fn text(command: impl Into<String>) -> Self {
        Self { command: command.into(), protocol: Protocol::Text }
    }

    /// As [`text`](Self::text), but stdout becomes one file of this media type.
    pub fn file(command: impl Into<String>, media_type: impl Into<String>) -> Self {
        Self { command: command.into(), protocol: Protocol::File(media_type.into()) }
    }

    /// The turn goes to stdin as one line of JSON, and each line of stdout is an event or a request.
    /// The replies to its steps come on file descriptor 3.
    pub fn json(command: impl Into<String>) -> Self {
        Self { command: command.into(), protocol: Protocol::Json }
    }
}

impl Agent for Program {
    async fn run(&self, turn: Turn) -> AgentResult {
        match &self.protocol {
            Protocol::Text => plain::run(&self.command, None, turn.accept()).await,
            Protocol::File(media_type) => {
                plain::run(&self.command, Some(media_type), turn.accept()).await
            }
            Protocol::Json => json::run(&self.command, turn).await,
        }
    }

    fn hides_memory_reads(&self) -> bool {
        matches!(self.protocol, Protocol::Json)
    }

    fn reads_past(&self) -> bool {
        matches!(self.protocol, Protocol::Json)
    }

    fn uses_memory(&self) -> Option<bool> {
        match self.protocol {
            Protocol::Text | Protocol::File(_) => Some(false),
            Protocol::Json => None,
        }
    }

    fn concurrency(&self) -> usize {
        16
    }

    /// The command stays out of the card, since it may hold a secret.
    async fn card(&self) -> Result<AgentCard, BoxError> {
        let default_output_modes = match &self.protocol {
            Protocol::Text => vec!["text/plain".into()],
            Protocol::File(media_type) => vec![media_type.clone()],
            Protocol::Json => Vec::new(),
        };
        Ok(AgentCard { default_output_modes, ..AgentCard::default() })
    }
}
