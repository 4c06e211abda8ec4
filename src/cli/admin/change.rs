//! Canceling, retrying and deleting tasks, by id or by filter.

use std::collections::{BTreeMap, HashSet};

use a2ad::BoxError;
use a2ad::proto::TaskState;
use clap::Args;
use futures_util::{StreamExt, TryStreamExt};
use indicatif::{ProgressBar, ProgressFinish};
use tonic::{Code, Status};

use super::client::Client;
use super::filter::Filter;
use super::output::{confirm, note, print, print_json, print_line, table};
use super::proto::{
    ChangeTasksRequest, ChangeTasksResponse, GetTaskRequest, TaskResult, TaskSummary,
};
use super::words::{self, STATES, count};

/// This is well below the service's limit, so that a call that fails leaves few tasks in doubt.
const BATCH: usize = 100;

#[derive(Args)]
pub(in crate::cli) struct Selection {
    /// The tasks. Without ids, give a filter
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    filter: Filter,
    /// Only the newest N of the tasks that match
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Do not ask before changing the tasks that match
    #[arg(long, short)]
    yes: bool,
}

#[derive(Args)]
pub(in crate::cli) struct Retry {
    #[command(flatten)]
    selection: Selection,
    /// Run the step with this number or name again, and all later ones. It needs exactly one id
    #[arg(long, value_name = "STEP", conflicts_with = "from_start", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    from_step: Option<String>,
    /// Begin with the first message, and run every step and child again
    #[arg(long)]
    from_start: bool,
    /// Go on from the failed step although later ones have run, such as a refund
    #[arg(long, conflicts_with_all = ["from_step", "from_start"])]
    despite_later_steps: bool,
}

impl Retry {
    pub(super) async fn run(self, client: &Client, json: bool) -> Result<(), BoxError> {
        let Self { selection, from_step, from_start, despite_later_steps } = self;
        if from_step.is_some() && selection.ids.len() != 1 {
            return Err("--from-step needs exactly one task's id".into());
        }
        let from_step = from_step.unwrap_or_default();
        let options =
            ChangeTasksRequest { ids: Vec::new(), from_step, from_start, despite_later_steps };
        Change::Retry.run_with(client, selection, &options, json).await
    }
}

#[derive(Clone, Copy)]
pub(super) enum Change {
    Cancel,
    Retry,
    Delete,
}

/// How many tasks are read at once.
const READS_AT_ONCE: usize = 16;

/// Leaves out the tasks that have a parent. A parent's retry decides which of its children go on.
async fn without_children(
    client: &Client,
    tasks: Vec<TaskSummary>,
) -> Result<Vec<TaskSummary>, Status> {
    let unless_child = async |task: TaskSummary| {
        match client.service().get_task(GetTaskRequest { id: task.id.clone() }).await {
            Ok(details) => Ok(details.into_inner().parent_id.is_empty().then_some(task)),
            // The retry will report that the task is gone.
            Err(status) if status.code() == Code::NotFound => Ok(Some(task)),
            Err(status) => Err(status),
        }
    };
    let read: Vec<_> =
        tokio_stream::iter(tasks).map(unless_child).buffered(READS_AT_ONCE).try_collect().await?;
    let children = read.iter().filter(|task| task.is_none()).count();
    if children > 0 {
        let children = count(children, "task");
        note(&format!(
            "Left out {children} that a parent called. To retry one alone, give its id."
        ));
    }
    Ok(read.into_iter().flatten().collect())
}

impl Change {
    pub(super) async fn run(
        self,
        client: &Client,
        selection: Selection,
        json: bool,
    ) -> Result<(), BoxError> {
        self.run_with(client, selection, &ChangeTasksRequest::default(), json).await
    }

    async fn run_with(
        self,
        client: &Client,
        selection: Selection,
        options: &ChangeTasksRequest,
        json: bool,
    ) -> Result<(), BoxError> {
        let mut ids = self.select(client, selection).await?;
        let mut seen = HashSet::new();
        ids.retain(|id| seen.insert(id.clone()));

        let mut response = ChangeTasksResponse::default();
        let sent = self.send(client, &ids, options, &mut response.results).await;
        // The outcome comes before a failure to print, which for a closed pipe counts as success.
        let printed = match json {
            _ if sent.is_err() && response.results.is_empty() => Ok(()),
            true => print_json(&response),
            false => self.print(&response.results),
        };

        let results = response.results;
        let total = count(ids.len(), "task");
        let done = self.past();
        let failures: Vec<_> = results.iter().filter(|result| !result.error.is_empty()).collect();
        match (sent, failures.first()) {
            (Err(status), _) if results.is_empty() => Err(status.into()),
            (Err(status), _) => {
                let answered = results.len();
                let cause = client.explain(&status);
                Err(format!("stopped after {answered} of {total}: {cause}").into())
            }
            (Ok(()), Some(TaskResult { id, error, .. })) => {
                let failed = failures.len();
                Err(format!("{failed} of {total} could not be {done}; see {id}: {error}").into())
            }
            (Ok(()), None) => printed,
        }
    }

    /// The ids that were given, or those that match once the operator has agreed to their number.
    async fn select(self, client: &Client, selection: Selection) -> Result<Vec<String>, BoxError> {
        let Selection { mut ids, mut filter, limit, yes } = selection;
        let has_filter = filter != Filter::default();
        if ids.is_empty() && !has_filter {
            let verb = self.verb();
            return Err(
                format!("name the tasks to {verb}, by id or by a filter such as --state").into()
            );
        } else if !ids.is_empty() && (has_filter || limit.is_some()) {
            return Err("give either ids or a filter, not both".into());
        } else if !ids.is_empty() {
            return Ok(ids);
        }

        if filter.states.is_empty() {
            filter.states.extend(STATES.into_iter().filter(|state| self.is_narrowed_to(*state)));
        }
        let mut tasks = Vec::new();
        let found = filter.find(client, limit.unwrap_or(0), |task| tasks.push(task));
        if !found.await?.is_empty() {
            note(&format!("More tasks match, and --limit takes only the newest {}.", tasks.len()));
        }
        if let Self::Retry = self {
            tasks = without_children(client, tasks).await?;
        }
        let mut states = BTreeMap::<TaskState, usize>::new();
        for task in tasks {
            *states.entry(task.state()).or_default() += 1;
            ids.push(task.id);
        }
        if !yes && !ids.is_empty() {
            let states =
                states.into_iter().map(|(state, n)| format!("{n} {}", words::state(state)));
            let states = states.collect::<Vec<_>>().join(", ");
            confirm(&format!("{} {} ({states})", self.verb(), count(ids.len(), "task")))?;
        }
        // Ids sort by the time of creation, so retries start in the order of the first tries.
        ids.sort_unstable();
        Ok(ids)
    }

    /// A filter with no states is narrowed to those that the change is meant for. A delete takes all.
    fn is_narrowed_to(self, state: TaskState) -> bool {
        match self {
            Self::Cancel => !state.is_terminal(),
            Self::Retry => state == TaskState::Failed,
            Self::Delete => false,
        }
    }

    /// Stops at the first call that fails. The progress bar shows only on a terminal.
    async fn send(
        self,
        client: &Client,
        ids: &[String],
        options: &ChangeTasksRequest,
        results: &mut Vec<TaskResult>,
    ) -> Result<(), Status> {
        let mut service = client.service();
        let bar = ProgressBar::new(ids.len() as u64).with_finish(ProgressFinish::AndClear);
        for batch in ids.chunks(BATCH) {
            let request = ChangeTasksRequest { ids: batch.to_vec(), ..options.clone() };
            let response = match self {
                Self::Cancel => service.cancel_tasks(request).await,
                Self::Retry => service.retry_tasks(request).await,
                Self::Delete => service.delete_tasks(request).await,
            };
            results.extend(response?.into_inner().results);
            bar.inc(batch.len() as u64);
        }
        Ok(())
    }

    fn print(self, results: &[TaskResult]) -> Result<(), BoxError> {
        let row = |TaskResult { id, error, new_task_id, was_retried_before, .. }: &TaskResult| {
            let outcome = match (error.as_str(), new_task_id.as_str()) {
                ("", "") if *was_retried_before => "already retried, and answered directly".into(),
                ("", "") => self.past().into(),
                ("", new) if *was_retried_before => format!("already retried as {new}"),
                ("", new) => format!("{} as {new}", self.past()),
                (error, _) => format!("not {}: {error}", self.past()),
            };
            [id.clone(), outcome]
        };
        if !results.is_empty() {
            print(&table("", ["ID", "RESULT"], results.iter().map(row)))?;
        }
        let earlier = results.iter().filter(|result| result.was_retried_before).count();
        let is_changed = |it: &&TaskResult| it.error.is_empty() && !it.was_retried_before;
        let changed = count(results.iter().filter(is_changed).count(), "task");
        print_line(&match earlier {
            0 => format!("{changed} {}.", self.past()),
            _ => format!("{changed} retried; {earlier} had been retried before."),
        })
    }

    fn verb(self) -> &'static str {
        match self {
            Self::Cancel => "cancel",
            Self::Retry => "retry",
            Self::Delete => "delete",
        }
    }

    fn past(self) -> &'static str {
        match self {
            Self::Cancel => "canceled",
            Self::Retry => "retried",
            Self::Delete => "deleted",
        }
    }
}
