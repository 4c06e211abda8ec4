//! `a2ad tasks`, and its list.

use a2ad::BoxError;
use clap::Subcommand;

use super::answer::Answer;
use super::change::{Change, Retry, Selection};
use super::client::Client;
use super::filter::Filter;
use super::output::{note, print, print_json, table};
use super::proto::{ListTasksResponse, TaskSummary};
use super::{show, steps, words};

#[derive(Subcommand)]
pub(in crate::cli) enum Command {
    /// List tasks by the time of their last status, newest first
    List {
        #[command(flatten)]
        filter: Filter,
        /// The most tasks to list, or 0 for all
        #[arg(long, value_name = "N", default_value_t = 50)]
        limit: usize,
    },
    /// Show a task's cause of failure, children, webhooks and timeline
    Show {
        /// The task
        id: String,
    },
    /// List a task's steps, or show all of one
    Steps {
        /// The task
        id: String,
        /// Show this step with its whole output or error
        #[arg(long, value_name = "NUMBER")]
        step: Option<u32>,
    },
    /// Show a task, and follow it until it ends
    Watch {
        /// The task
        id: String,
    },
    /// Answer a task's question, whoever its approvers are
    Answer(Answer),
    /// Cancel tasks that have not ended
    Cancel(Selection),
    /// Go on from where ended tasks stopped, as new tasks of the same callers
    Retry(Retry),
    /// Delete tasks with their webhooks, canceling any that have not ended
    Delete(Selection),
}

impl Command {
    pub(super) async fn run(self, client: &Client, json: bool) -> Result<(), BoxError> {
        match self {
            Self::List { filter, limit } => list(client, filter, limit, json).await,
            Self::Show { id } => show::show(client, &id, json).await,
            Self::Steps { id, step: None } => steps::list(client, &id, json).await,
            Self::Steps { id, step: Some(number) } => steps::show(client, id, number, json).await,
            Self::Watch { id } => show::watch(client, &id, json).await,
            Self::Answer(answer) => answer.run(client, json).await,
            Self::Cancel(selection) => Change::Cancel.run(client, selection, json).await,
            Self::Retry(retry) => retry.run(client, json).await,
            Self::Delete(selection) => Change::Delete.run(client, selection, json).await,
        }
    }
}

async fn list(client: &Client, filter: Filter, limit: usize, json: bool) -> Result<(), BoxError> {
    let mut tasks = Vec::new();
    let next_page_token = filter.find(client, limit, |task| tasks.push(task)).await?;
    let is_cut = !next_page_token.is_empty();
    if json {
        print_json(&ListTasksResponse { tasks, next_page_token })?;
    } else if tasks.is_empty() {
        note("No tasks match.");
    } else {
        let heading = ["ID", "STATE", "ACTIVITY", "AGENT", "CALLER", "CONTEXT", "UPDATED"];
        print(&table("", heading, tasks.into_iter().map(row)))?;
    }
    if is_cut {
        note(&format!("More tasks match than these {limit}; raise --limit, or give 0 for all."));
    }
    Ok(())
}

fn row(task: TaskSummary) -> [String; 7] {
    let state = words::state(task.state());
    let activity = words::activity(task.activity());
    let agent = words::agent(&task.agent);
    let updated = words::age(task.update_time);
    [task.id, state, activity, agent, task.caller, task.context_id, updated]
}
