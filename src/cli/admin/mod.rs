//! The operator's commands, which are clients of the admin service.

mod agents;
mod answer;
mod change;
mod client;
mod filter;
mod output;
mod purge;
mod schedules;
mod show;
mod steps;
mod tasks;
mod timeline;
mod usage;
mod webhooks;
mod words;

#[allow(dead_code, unreachable_pub, clippy::all, clippy::unwrap_used)]
mod proto {
    include!(concat!(env!("OUT_DIR"), "/admin_client/a2ad.admin.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/admin_client/json.rs"));
}

use std::io;

use a2ad::BoxError;
use clap::{Args, Subcommand};
use tonic::Status;

use client::Client;

#[derive(Subcommand)]
pub(super) enum Command {
    /// List, show, watch, cancel, retry and delete the tasks of all callers
    Tasks {
        #[command(subcommand)]
        command: Box<tasks::Command>,
        #[command(flatten)]
        options: Options,
    },
    /// Sum the tokens that agents have reported, by caller, agent, model or time
    Usage {
        #[command(flatten)]
        command: usage::Command,
        #[command(flatten)]
        options: Options,
    },
    /// Erase the tasks, memory, webhooks and deduplication records of a caller or a context
    Purge {
        #[command(flatten)]
        command: purge::Command,
        #[command(flatten)]
        options: Options,
    },
    /// List webhooks, and retry those that fail
    Webhooks {
        #[command(subcommand)]
        command: webhooks::Command,
        #[command(flatten)]
        options: Options,
    },
    /// List, run, pause and resume schedules
    Schedules {
        #[command(subcommand)]
        command: schedules::Command,
        #[command(flatten)]
        options: Options,
    },
    /// List, pause and resume agents
    Agents {
        #[command(subcommand)]
        command: agents::Command,
        #[command(flatten)]
        options: Options,
    },
}

/// What every one of the commands takes.
#[derive(Args)]
#[command(next_display_order = 100)]
pub(super) struct Options {
    /// The server's --admin-listen, as PORT, HOST:PORT or a URL. The key is read from A2AD_KEY
    #[arg(long, global = true, env = "A2AD_ADMIN", value_name = "ADDRESS", hide_env_values = true)]
    admin: Option<String>,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

pub(super) fn run(command: Command) -> Result<(), BoxError> {
    let (Command::Tasks { options, .. }
    | Command::Usage { options, .. }
    | Command::Purge { options, .. }
    | Command::Webhooks { options, .. }
    | Command::Schedules { options, .. }
    | Command::Agents { options, .. }) = &command;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let client = runtime.block_on(async { Client::new(options.admin.as_deref()) })?;
    let json = options.json;
    let result = runtime.block_on(async {
        match command {
            Command::Tasks { command, .. } => command.run(&client, json).await,
            Command::Usage { command, .. } => command.run(&client, json).await,
            Command::Purge { command, .. } => command.run(&client, json).await,
            Command::Webhooks { command, .. } => command.run(&client, json).await,
            Command::Schedules { command, .. } => command.run(&client, json).await,
            Command::Agents { command, .. } => command.run(&client, json).await,
        }
    });
    let Err(error) = result else { return Ok(()) };
    // The reader has all that it wants, as with `| head`.
    if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) {
        return Ok(());
    }
    let line = match error.downcast_ref::<Status>() {
        Some(status) => client.explain(status),
        None => error.to_string(),
    };
    // The server's errors can quote what a caller or an agent wrote.
    Err(output::escape(&line).into())
}
