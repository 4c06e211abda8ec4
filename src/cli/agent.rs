//! One agent's settings: flags for the default agent, and a table for each named one.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use a2ad::agents::{Demo, Program, Upstream, Workers};
use a2ad::proto::{AgentCard, AgentSkill};
use a2ad::{AgentConfig, BoxError, Overlap};
use clap::Args;
use clap::builder::BoolishValueParser;

use super::settings::pass;
use super::values::{duration, media_type, read_text};

/// The settings that choose an agent, of which only one may be given.
pub(super) const KINDS: [&str; 5] = ["exec", "exec-json", "worker", "upstream", "demo"];

#[derive(Args)]
pub(super) struct AgentSettings {
    /// Run a shell command: the message goes to stdin, and stdout becomes an artifact
    #[arg(long, value_name = "CMD")]
    exec: Option<String>,
    /// Make --exec's output a file of this media type
    #[arg(long, value_name = "TYPE", value_parser = media_type)]
    output_type: Option<String>,
    /// Run a shell command that reads the turn and writes events, as lines of JSON
    #[arg(long, value_name = "CMD")]
    exec_json: Option<String>,
    /// Keep a shell command running as a worker, such as a Python agent
    #[arg(long, value_name = "CMD")]
    worker: Option<String>,
    /// How many copies of --worker run [default: 1]
    #[arg(long, value_name = "N")]
    worker_processes: Option<NonZeroUsize>,
    /// Let these callers, such as key:fleet, connect as workers
    #[arg(long, value_name = "CALLER", value_delimiter = ',')]
    allow_worker: Vec<String>,
    /// Be a durable front for the A2A agent at this URL
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// A file with the upstream's token [default: the variable A2AD_UPSTREAM_TOKEN]
    #[arg(long, value_name = "FILE")]
    upstream_token_file: Option<PathBuf>,
    /// Send the token as it is in this header [default: as a Bearer token]
    #[arg(long, value_name = "NAME")]
    upstream_token_header: Option<String>,
    /// Other origins in the upstream's card that the token may be sent to
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    upstream_allow_origin: Vec<String>,
    /// Serve the demo agent, even beside named agents
    #[arg(long, value_parser = BoolishValueParser::new())]
    demo: bool,
    /// The agent's name in its card
    #[arg(long)]
    name: Option<String>,
    /// The agent's description in its card
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// The agent's version in its card
    #[arg(long, value_name = "VERSION")]
    agent_version: Option<String>,
    /// The media types that the agent reads; others are refused [default: */*]
    #[arg(long, value_name = "TYPE", value_delimiter = ',', value_parser = media_type)]
    input_modes: Vec<String>,
    /// The media types that the agent writes
    #[arg(long, value_name = "TYPE", value_delimiter = ',', value_parser = media_type)]
    output_modes: Vec<String>,
    /// A JSON file of further card fields
    #[arg(long, value_name = "FILE")]
    card: Option<PathBuf>,
    /// A JSON file of the fields in which the extended card differs
    #[arg(long, value_name = "FILE")]
    extended_card: Option<PathBuf>,
    /// Take calls only from these callers, such as key:alice
    #[arg(long, value_name = "CALLER", value_delimiter = ',')]
    allow_caller: Vec<String>,
    /// The agents of this server that this one may call; '' is the default agent [default: none]
    #[arg(long, value_name = "AGENT", value_delimiter = ',')]
    calls: Vec<String>,
    /// Turns that run at once [default: 16 for programs, else 10000]
    #[arg(long, value_name = "N")]
    concurrency: Option<usize>,
    /// Turns that may wait beyond that [default: 1000]
    #[arg(long, value_name = "N")]
    queue: Option<usize>,
    /// For a message to a busy conversation: queue, interrupt, reject or parallel [default: queue if the agent uses memory, else parallel]
    #[arg(long, value_name = "MODE")]
    overlap: Option<Overlap>,
    /// Fail a turn that runs longer than this [default: never]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,
    /// How often a turn may be started when its server or worker dies under it [default: 5 if it is resumable, else 1]
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// Read appended text back as one part [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    join_text: Option<bool>,
    /// How many of the last messages the task that a turn is given has [default: all]
    #[arg(long, value_name = "N")]
    input_history: Option<usize>,
    /// Whether that task has its artifacts [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    input_artifacts: Option<bool>,

    /// Only a config file can give these.
    #[arg(skip)]
    pub(super) skills: Vec<AgentSkill>,
}

impl AgentSettings {
    pub(super) fn names_an_agent(&self) -> bool {
        self.demo
            || self.exec.is_some()
            || self.exec_json.is_some()
            || self.upstream.is_some()
            || self.has_workers()
    }

    fn has_workers(&self) -> bool {
        self.worker.is_some() || !self.allow_worker.is_empty()
    }

    pub(super) fn build(&self, name: &str) -> Result<AgentConfig, BoxError> {
        let mut agent = self.kind(name)?.revision(self.revision(name)?);
        agent = agent.tenant(name).card(self.card()?);
        if let Some(file) = &self.extended_card {
            agent = agent.extended_card(super::card::read(file)?);
        }
        pass!(agent, self, concurrency, queue, timeout, max_attempts, join_text);
        pass!(agent, self, input_history, input_artifacts, overlap);
        let agent = self.calls.iter().map(|name| name.trim()).fold(agent, AgentConfig::calls);
        Ok(callers(&self.allow_caller).iter().fold(agent, AgentConfig::allow_caller))
    }

    pub(super) fn as_upstream(&self, name: &str) -> Result<Option<Upstream>, BoxError> {
        self.upstream.as_ref().map(|url| self.upstream(url, name)).transpose()
    }

    fn kind(&self, name: &str) -> Result<AgentConfig, BoxError> {
        if self.output_type.is_some() && self.exec.is_none() {
            return Err("output-type is only for exec".into());
        }
        let has_token = self.upstream_token_file.is_some() || self.upstream_token_header.is_some();
        if has_token && self.upstream.is_none() {
            return Err(
                "upstream-token-file and upstream-token-header are only for upstream".into()
            );
        }
        if !self.upstream_allow_origin.is_empty() && self.upstream.is_none() {
            return Err("upstream-allow-origin is only for upstream".into());
        }
        if self
            .exec
            .iter()
            .chain(&self.exec_json)
            .chain(&self.worker)
            .any(|command| command.trim().is_empty())
        {
            return Err("the command is empty".into());
        }
        let is_trimmed = self.input_history.is_some() || self.input_artifacts.is_some();
        if is_trimmed && self.exec_json.is_none() && !self.has_workers() {
            return Err(
                "input-history and input-artifacts are only for exec-json and workers".into()
            );
        }
        if self.worker_processes.is_some() && self.worker.is_none() {
            return Err("worker-processes is only for worker".into());
        }
        Ok(match (&self.exec, &self.exec_json, &self.upstream, self.has_workers(), self.demo) {
            (None, None, None, false, _) => Demo::default().into(),
            (None, None, None, true, false) => self.workers().into(),
            (None, None, Some(url), false, false) => self.upstream(url, name)?.into(),
            (None, Some(command), None, false, false) => Program::json(command).into(),
            (Some(command), None, None, false, false) => match self.output_type.as_deref() {
                None | Some("text/plain") => Program::text(command).into(),
                Some(media_type) => Program::file(command, media_type).into(),
            },
            _ => return Err(format!("an agent is only one of {}", KINDS.join(", ")).into()),
        })
    }

    /// All that [`kind`](Self::kind) makes the agent from.
    fn revision(&self, name: &str) -> Result<impl Hash, BoxError> {
        let token = self.upstream.as_ref().map(|_| self.upstream_token(name)).transpose()?;
        Ok((
            (&self.exec, &self.output_type, &self.exec_json),
            (&self.worker, self.worker_processes, &self.allow_worker),
            (&self.upstream, token, &self.upstream_token_header, &self.upstream_allow_origin),
        ))
    }

    fn workers(&self) -> Workers {
        let workers = callers(&self.allow_worker).into_iter().fold(Workers::new(), Workers::allow);
        match &self.worker {
            Some(command) => workers.local(command, self.worker_processes.map_or(1, usize::from)),
            None => workers,
        }
    }

    fn upstream_token(&self, name: &str) -> Result<Option<String>, BoxError> {
        Ok(match &self.upstream_token_file {
            Some(file) => Some(read_text(file)?),
            None => std::env::var(token_variable(name)).ok(),
        })
    }

    fn upstream(&self, url: &str, name: &str) -> Result<Upstream, BoxError> {
        let token = self.upstream_token(name)?;
        let variable = token_variable(name);
        let mut origins = self.upstream_allow_origin.iter();
        let upstream =
            origins.try_fold(Upstream::new(url)?, |it, origin| it.allow_origin(origin))?;
        Ok(
            match (
                token.as_deref().map(str::trim).filter(|token| !token.is_empty()),
                &self.upstream_token_header,
            ) {
                (Some(token), Some(header)) => upstream.header(header, token)?,
                (Some(token), None) => {
                    upstream.header("authorization", &format!("Bearer {token}"))?
                }
                (None, None) if self.upstream_token_file.is_none() => upstream,
                (None, _) => {
                    return Err(format!(
                        "the upstream's token is empty; put it in its file or in {variable}"
                    )
                    .into());
                }
            },
        )
    }

    fn card(&self) -> Result<AgentCard, BoxError> {
        fn set<T: Clone>(field: &mut Vec<T>, given: &[T]) {
            if !given.is_empty() {
                *field = given.into();
            }
        }
        let mut card = self.card.as_deref().map(super::card::read).transpose()?.unwrap_or_default();
        card.name = self.name.clone().unwrap_or(card.name);
        card.description = self.description.clone().unwrap_or(card.description);
        card.version = self.agent_version.clone().unwrap_or(card.version);
        set(&mut card.default_input_modes, &self.input_modes);
        set(&mut card.default_output_modes, &self.output_modes);
        set(&mut card.skills, &self.skills);
        Ok(card)
    }
}

/// A named agent has its own variable, so that one upstream never gets another's token.
fn token_variable(name: &str) -> String {
    match name.to_uppercase().replace(['-', '.'], "_").as_str() {
        "" => "A2AD_UPSTREAM_TOKEN".into(),
        name => format!("A2AD_AGENTS_{name}_UPSTREAM_TOKEN"),
    }
}

/// Lists are split at commas, which a subject such as `cert:CN=a, O=b` has within it.
pub(super) fn callers(list: &[String]) -> Vec<String> {
    let continues = |piece: &str| piece.split(':').next().is_some_and(|it| it.contains('='));
    let names = list.chunk_by(|_, next| continues(next));
    names.map(|pieces| pieces.join(",").trim().into()).collect()
}
