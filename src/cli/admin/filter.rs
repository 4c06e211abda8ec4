//! Finding tasks by their state, agent, caller, context and age.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use a2ad::BoxError;
use a2ad::proto::{TaskState, Timestamp};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use tonic::Status;

use super::client::Client;
use super::proto::{GetClusterRequest, ListTasksRequest, TaskFilter, TaskSummary};
use super::words;
use crate::cli::values::duration;

const LARGEST_PAGE: u32 = 1_000;

#[derive(Args, Default, PartialEq)]
pub(in crate::cli) struct Filter {
    /// Only tasks in these states, such as working or input-required
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',', value_parser = words::parse_state)]
    pub(super) states: Vec<TaskState>,
    /// Only this agent's tasks. The default agent is '(default)'
    #[arg(long, value_parser = words::parse_agent)]
    agent: Option<String>,
    /// Only this caller's tasks, as in key:alice
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    caller: Option<String>,
    /// Only the tasks of this context
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    context: Option<String>,
    /// Only tasks whose last status is older than this, such as 30m or 7d
    #[arg(long, value_name = "TIME", value_parser = duration)]
    older_than: Option<Duration>,
    /// Only tasks whose last status is newer than this
    #[arg(long, value_name = "TIME", value_parser = duration)]
    newer_than: Option<Duration>,
}

impl Filter {
    /// Hands over the newest `limit` tasks that match, or all of them if that is 0. The token that
    /// it returns is empty unless more match. An agent that the cluster does not know is an error.
    pub(super) async fn find(
        self,
        client: &Client,
        limit: usize,
        mut found: impl FnMut(TaskSummary),
    ) -> Result<String, BoxError> {
        let filter = TaskFilter {
            states: self.states.into_iter().map(Into::into).collect(),
            agent: self.agent,
            caller: self.caller,
            context_id: self.context,
            updated_after: self.newer_than.map(ago),
            updated_before: self.older_than.map(ago),
        };
        let mut total = 0;
        let pages = read_pages(limit, async |page_size, page_token| {
            let request = ListTasksRequest { filter: Some(filter.clone()), page_size, page_token };
            let page = client.service().list_tasks(request).await?.into_inner();
            let length = page.tasks.len();
            total += length;
            for task in page.tasks {
                found(task);
            }
            Ok((length, page.next_page_token))
        });
        let token = pages.await?;
        if let (0, Some(agent)) = (total, &filter.agent) {
            check_agent(client, agent).await?;
        }
        Ok(token)
    }
}

pub(super) async fn check_agent(client: &Client, name: &str) -> Result<(), BoxError> {
    let agents = client.service().get_cluster(GetClusterRequest {}).await?.into_inner().agents;
    if agents.iter().any(|agent| agent.name == name) {
        return Ok(());
    }
    let names = Vec::from_iter(agents.iter().map(|agent| words::agent(&agent.name))).join(", ");
    Err(format!("no agent has the name {}; the agents are: {names}", words::agent(name)).into())
}

pub(super) fn ago(age: Duration) -> Timestamp {
    SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH).into()
}

/// Reads pages up to `limit` items, or all of them if that is 0, and returns the last token.
/// `read` takes a page's size and token, and returns its length and the next token.
pub(super) async fn read_pages(
    limit: usize,
    mut read: impl AsyncFnMut(u32, String) -> Result<(usize, String), Status>,
) -> Result<String, Status> {
    let mut left = if limit == 0 { usize::MAX } else { limit };
    let mut token = String::new();
    loop {
        let size = u32::try_from(left).unwrap_or(u32::MAX).min(LARGEST_PAGE);
        let (length, next) = read(size, token).await?;
        left = left.saturating_sub(length);
        token = next;
        if left == 0 || token.is_empty() {
            return Ok(token);
        }
    }
}
