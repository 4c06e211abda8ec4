//! Reading the tasks of any caller.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::stream::BoxStream;
use http::request::Parts;
use uuid::Uuid;

use super::{Admin, LARGEST_PAGE, Operator, bad_page_token, page_size, time_of};
use crate::error::{Error, Kind, Result};
use crate::proto::admin::*;
use crate::proto::{Message, Struct, TaskState, Timestamp};
use crate::runtime::{DAMAGED, parse_task_id};
use crate::store::{Head, ListPosition, Search, all_states};
use crate::task::{CHILD_KEY_PREFIX, PARENT_KEY, Phase, RETRY_KEY, check};
use crate::transport::{RequestHandler, Response};

/// How many characters of a message stand for it in a task's details.
const EXCERPT: usize = 500;

impl Admin {
    pub(super) async fn list_tasks(
        self: &Arc<Self>,
        _: &Operator,
        request: ListTasksRequest,
    ) -> Result<ListTasksResponse> {
        let filter = request.filter.unwrap_or_default();
        let size = page_size(request.page_size)?;
        let after = match (&*request.page_token, stamp("updatedBefore", filter.updated_before)?) {
            ("", None) => ListPosition::START,
            ("", Some(stamp)) => ListPosition { stamp, id: Uuid::nil() },
            (token, _) => position(token).ok_or_else(bad_page_token)?,
        };
        let heads = self.store().search(&search(filter)?, after, size as i64 + 1).await?;
        let next = heads.get(size - 1).filter(|_| heads.len() > size);
        Ok(ListTasksResponse {
            next_page_token: next
                .map(|it| format!("{}_{}", it.at.stamp, it.id))
                .unwrap_or_default(),
            tasks: heads.iter().take(size).map(summary).collect(),
        })
    }

    pub(super) async fn get_task(
        self: &Arc<Self>,
        operator: &Operator,
        request: GetTaskRequest,
    ) -> Result<TaskDetails> {
        let steps = self.step_summary(operator, &request.id).await?;
        Ok(TaskDetails { steps, ..self.get_task_without_steps(operator, request).await? })
    }

    /// This costs less, for a page of many tasks.
    pub(super) async fn get_task_without_steps(
        self: &Arc<Self>,
        operator: &Operator,
        request: GetTaskRequest,
    ) -> Result<TaskDetails> {
        let head = self.head(operator, &request.id).await?;
        let tasks = self.tasks(operator);
        let task = tasks.read(&head).await?;
        let said = task.status.as_ref().and_then(|status| status.message.as_ref());
        let summary = summary(&head);
        let agent = self.replica().agents.get(&head.scope.agent);
        let is_waiting = matches!(summary.activity(), Activity::Queued | Activity::Parked);
        let lines = self.handler.tasks.replica.store.conversations();
        let ahead = match is_waiting {
            true => lines.line(&head.scope, &head.context_id, head.id).await?.waits_for(),
            false => None,
        };
        let mut details = TaskDetails {
            waits_for_task_id: ahead.map(|id| id.to_string()).unwrap_or_default(),
            summary: Some(summary),
            waits_for_resume: is_waiting && agent.is_some_and(|it| it.capacity.load().is_paused),
            status_text: said.map(excerpt).unwrap_or_default(),
            parent_id: parent_id(task.metadata.as_ref()),
            children: self.with_states(children(task.metadata.as_ref())).await?,
            webhooks: self.webhooks_of(head.id).await?,
            ..TaskDetails::default()
        };
        let rest = async {
            if let Some(message) = tasks.first_message(&head).await? {
                let retry_of = message.metadata.as_ref().and_then(|it| it.get_str(RETRY_KEY));
                details.title = excerpt(&message);
                details.retry_of = retry_of.unwrap_or_default().into();
                details.reference_task_ids = message.reference_task_ids;
            }
            details.question = self.open_question(operator, &head).await?;
            if head.at.state.is_terminal() {
                details.retried_as = self.retried_as(&head).await?.unwrap_or_default();
            }
            if head.at.state == TaskState::Failed {
                details.cause = tasks.event(&head, head.at.seq).await?.cause;
            }
            Ok::<_, Error>(())
        };
        match rest.await {
            Err(error) if error.kind == Kind::Damaged => details.status_text = DAMAGED.into(),
            read => read?,
        }
        Ok(details)
    }

    pub(super) async fn read_events(
        self: &Arc<Self>,
        operator: &Operator,
        request: ReadEventsRequest,
    ) -> Result<BoxStream<'static, Result<TaskEvent>>> {
        let id = self.head(operator, &request.id).await?.id;
        self.tasks(operator).follow(id, request.after_sequence, request.follow).await
    }

    /// Answers as the main port's download of an artifact does.
    pub(super) async fn download(
        self: &Arc<Self>,
        operator: &Operator,
        request: &Parts,
        task_id: &str,
        artifact_id: &str,
    ) -> Result<Response> {
        let head = self.head(operator, task_id).await?;
        let selection = RequestHandler::selection(request, artifact_id)?;
        let download = self.tasks(operator).download(&head, selection).await?;
        Ok(self.handler.send_file(request, download, self.handler.reserve_for(&operator.name)))
    }

    async fn with_states(&self, mut children: Vec<Child>) -> Result<Vec<Child>> {
        let ids =
            children.iter().take(LARGEST_PAGE as usize).flat_map(|it| parse_task_id(&it.task_id));
        let heads = self.store().heads(&Vec::from_iter(ids)).await?;
        let states: HashMap<_, _> =
            heads.iter().map(|it| (it.id.to_string(), it.at.state)).collect();
        for child in &mut children {
            child.set_state(states.get(&child.task_id).copied().unwrap_or_default());
        }
        Ok(children)
    }
}

/// The parent that a task's metadata names. It is empty if there is none.
pub(super) fn parent_id(metadata: Option<&Struct>) -> String {
    let metadata = metadata.map(Struct::to_json).unwrap_or_default();
    metadata[PARENT_KEY]["taskId"].as_str().unwrap_or_default().into()
}

/// The children that a task's metadata names, in the order in which they were made.
pub(super) fn children(metadata: Option<&Struct>) -> Vec<Child> {
    let metadata = metadata.map(Struct::to_json).unwrap_or_default();
    let child = |(name, link): (&String, &serde_json::Value)| {
        Some(Child {
            key: name.strip_prefix(CHILD_KEY_PREFIX)?.into(),
            task_id: link["taskId"].as_str()?.into(),
            agent: link["agent"].as_str()?.into(),
            ..Child::default()
        })
    };
    let mut children = Vec::from_iter(metadata.as_object().into_iter().flatten().filter_map(child));
    children.sort_by(|a, b| a.task_id.cmp(&b.task_id));
    children
}

pub(super) fn summary(head: &Head) -> TaskSummary {
    let activity = match head.turn.map(|turn| turn.phase) {
        None => Activity::Unspecified,
        Some(Phase::Queued) => Activity::Queued,
        Some(Phase::Running | Phase::Canceling) => Activity::Running,
        // A message that has never started is parked while it waits for its conversation.
        Some(Phase::Parked)
            if head.attempts == 0 && head.at.state == crate::proto::TaskState::Submitted =>
        {
            Activity::Queued
        }
        Some(Phase::Parked) if head.is_at_rest() => Activity::Unspecified,
        Some(Phase::Parked) => Activity::Parked,
    };
    // The id holds the millisecond in which it was made.
    let created = i64::try_from(head.id.as_u128() >> 80).unwrap_or_default() * 1000;
    TaskSummary {
        id: head.id.to_string(),
        agent: head.scope.agent.to_string(),
        caller: head.scope.caller.to_string(),
        context_id: head.context_id.clone(),
        state: head.at.state.into(),
        activity: activity.into(),
        create_time: time_of(created.min(head.at.stamp)),
        update_time: time_of(head.at.stamp),
        attempts: head.attempts,
        events: head.at.seq,
        size_bytes: head.at.size,
        replica: head.owner().map(|it| it.to_string()).unwrap_or_default(),
    }
}

fn excerpt(message: &Message) -> String {
    format!("{:.EXCERPT$}", message.text())
}

fn search(filter: TaskFilter) -> Result<Search> {
    let TaskFilter { states, agent, caller, context_id, updated_after, .. } = filter;
    if states
        .iter()
        .any(|number| !TaskState::try_from(*number).is_ok_and(|it| it != TaskState::Unspecified))
    {
        return Err(Error::invalid("states", "has something that is not a task state"));
    }
    for (field, name) in [("agent", &agent), ("contextId", &context_id)] {
        check::id(field, name.as_deref().unwrap_or_default())?;
    }
    caller.as_deref().map_or(Ok(()), check_caller)?;
    let is_wanted = |state: &TaskState| states.is_empty() || states.contains(&(*state as i32));
    Ok(Search {
        states: all_states().skip(1).filter(is_wanted).collect(),
        agent,
        caller,
        context_id,
        since: stamp("updatedAfter", updated_after)?,
    })
}

/// A name without its scheme would match nothing, which must not look like an answer.
pub(super) fn check_caller(name: &str) -> Result<()> {
    if let Some((back_end, user)) = crate::auth::split_user(name) {
        crate::auth::check_user(back_end, user)
            .map_err(|problem| Error::invalid("caller", problem))?;
    }
    let has_scheme = crate::auth::strip_scheme(crate::auth::credentials_owner(name)).is_some();
    if (has_scheme || name == "anonymous") && !name.contains(char::is_control) {
        return Ok(());
    }
    Err(Error::invalid(
        "caller",
        "must be a whole name with its scheme, such as key:alice, or anonymous",
    ))
}

pub(super) fn stamp(field: &str, time: Option<Timestamp>) -> Result<Option<i64>> {
    match time {
        Some(time) if !time.is_valid() => {
            Err(Error::invalid(field, "is not a time in the years 1 to 9999"))
        }
        time => Ok(time.map(|it| it.0.seconds * 1_000_000 + i64::from(it.0.nanos / 1000))),
    }
}

fn position(token: &str) -> Option<ListPosition> {
    let (stamp, id) = token.split_once('_')?;
    Some(ListPosition { stamp: stamp.parse().ok()?, id: id.parse().ok()? })
}
