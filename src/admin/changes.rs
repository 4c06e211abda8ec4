//! Canceling, retrying and deleting tasks, and sending a message as the operator.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use uuid::Uuid;

use super::{Admin, LARGEST_PAGE, Operator, to_the_end};
use crate::error::{Error, Kind, Result};
use crate::proto::Message;
use crate::proto::admin::{ChangeTasksRequest, ChangeTasksResponse, TaskResult};
use crate::runtime::{Retried, RetryFrom, retry};
use crate::store::{Head, Note, Subject};
use crate::task::mark_retry;
use crate::tasks::Sent;

/// How many tasks of one request are changed at once.
pub(super) const AT_ONCE: usize = 16;

enum Change {
    Cancel,
    /// The cancel before a delete. It passes over a task that has ended, and refuses one that must stay.
    End,
    Retry(RetryFrom),
    Delete,
}

fn needed_by_parent() -> Error {
    Kind::UnsupportedOperation.because(
        "the task is a child, and its parent still needs it; cancel or delete the parent first",
    )
}

impl Admin {
    pub(super) async fn cancel_tasks(
        self: &Arc<Self>,
        operator: &Operator,
        request: ChangeTasksRequest,
    ) -> Result<ChangeTasksResponse> {
        self.change_each(operator, Change::Cancel, request).await
    }

    pub(super) async fn retry_tasks(
        self: &Arc<Self>,
        operator: &Operator,
        request: ChangeTasksRequest,
    ) -> Result<ChangeTasksResponse> {
        let from = match (&*request.from_step, request.from_start) {
            ("", false) if request.despite_later_steps => RetryFrom::FailureDespiteLaterSteps,
            ("", false) => RetryFrom::Failure,
            ("", true) => RetryFrom::Start,
            (_, true) => return Err(Error::invalid("fromStep", "cannot be given with fromStart")),
            (step, false) if request.ids.len() == 1 => RetryFrom::Step(step.into()),
            (_, false) => return Err(Error::invalid("fromStep", "needs exactly one task")),
        };
        self.change_each(operator, Change::Retry(from), request).await
    }

    pub(super) async fn delete_tasks(
        self: &Arc<Self>,
        operator: &Operator,
        request: ChangeTasksRequest,
    ) -> Result<ChangeTasksResponse> {
        self.change_each(operator, Change::Delete, request).await
    }

    /// Sends a message as the operator, who can so reach no other caller's task.
    pub(super) async fn send(
        self: &Arc<Self>,
        operator: &Operator,
        agent: &str,
        message: Message,
    ) -> Result<Sent> {
        let sent = self.tasks(operator).send(agent, message).await?;
        tracing::info!(
            operator = &*operator.name,
            tenant = agent,
            task = sent.task_id(),
            "an operator sent a message"
        );
        Ok(sent)
    }

    async fn change_each(
        self: &Arc<Self>,
        operator: &Operator,
        change: Change,
        request: ChangeTasksRequest,
    ) -> Result<ChangeTasksResponse> {
        if request.ids.len() > LARGEST_PAGE as usize {
            return Err(Error::invalid("ids", format!("may have at most {LARGEST_PAGE} ids")));
        }
        self.replica().health().check_reachable()?;
        let admin = self.clone();
        let operator = operator.clone();
        to_the_end(async move {
            if let Change::Delete = change {
                admin.end_parents_first(&operator, request.ids.clone()).await;
            }
            Ok(ChangeTasksResponse { results: admin.apply(&operator, &change, request.ids).await })
        })
        .await
    }

    /// Ends the tasks that can be deleted. A child is one of them only once its parent has ended.
    async fn end_parents_first(&self, operator: &Operator, mut ids: Vec<String>) {
        loop {
            let mut refused = self.apply(operator, &Change::End, ids.clone()).await;
            refused.retain(|result| !result.error.is_empty());
            if refused.len() == ids.len() {
                return;
            }
            ids = refused.into_iter().map(|result| result.id).collect();
        }
    }

    async fn apply(
        &self,
        operator: &Operator,
        change: &Change,
        ids: Vec<String>,
    ) -> Vec<TaskResult> {
        let one = |id: String| async move {
            let result = self.change(operator, change, &id).await;
            let refusal = |Error { kind, message, .. }| TaskResult {
                error: message,
                error_code: kind.mapping().grpc.into(),
                ..Default::default()
            };
            TaskResult { id, ..result.unwrap_or_else(refusal) }
        };
        stream::iter(ids).map(one).buffered(AT_ONCE).collect().await
    }

    async fn change(&self, operator: &Operator, change: &Change, id: &str) -> Result<TaskResult> {
        let head = self.head(operator, id).await?;
        if matches!(change, Change::End | Change::Delete)
            && self.store().is_needed_by_parent(head.id).await?
        {
            return Err(needed_by_parent());
        }
        let (done, new_task) = match change {
            Change::End if head.at.state.is_terminal() => return Ok(TaskResult::default()),
            Change::Cancel | Change::End => {
                self.tasks(operator).cancel(&head).await.map(|()| ("canceled", None))?
            }
            Change::Retry(from) => match self.retry(operator, &head, from).await? {
                result if result.was_retried_before && *from != RetryFrom::Failure => {
                    return Err(Kind::UnsupportedOperation.because(format!(
                        "the task has been retried as {:?}; to go further back, retry that one",
                        result.new_task_id
                    )));
                }
                result if result.was_retried_before => return Ok(result),
                result => ("retried", Some(result.new_task_id).filter(|id| !id.is_empty())),
            },
            Change::Delete => self.delete(operator, &head).await.map(|()| ("deleted", None))?,
        };
        let operator = &*operator.name;
        let caller = &*head.scope.caller;
        tracing::info!(operator, task = %head.id, caller, new_task, "an operator {done} a task");
        Ok(TaskResult { new_task_id: new_task.unwrap_or_default(), ..Default::default() })
    }

    /// The id of the task that a retry of this one made, if that is still stored. It is empty if the
    /// agent replied to the retry without a task.
    pub(super) async fn retried_as(&self, head: &Head) -> Result<Option<String>> {
        let store = &self.replica().store;
        let Some(body) = store.note(head.id, Note::RetriedAs).await? else { return Ok(None) };
        let id = Subject::Note(head.id, Note::RetriedAs).checked(&body)?;
        if id.is_empty() {
            return Ok(Some(String::new()));
        }
        let retry = store.head(Uuid::from_slice(id).map_err(Error::damaged)?).await?;
        Ok(retry.filter(Head::is_task).map(|retry| retry.id.to_string()))
    }

    async fn delete(&self, operator: &Operator, head: &Head) -> Result<()> {
        self.tasks(operator).end(head).await?;
        if !self.store().delete_tasks(&[head.id]).await?.is_empty() {
            return Ok(());
        }
        self.tasks(operator).find(head.id).await?;
        Err(needed_by_parent())
    }

    /// Retries a task, unless that has been done before.
    async fn retry(
        &self,
        operator: &Operator,
        head: &Head,
        from: &RetryFrom,
    ) -> Result<TaskResult> {
        if let Some(new_task_id) = self.retried_as(head).await? {
            return Ok(TaskResult { new_task_id, was_retried_before: true, ..Default::default() });
        }
        if !head.at.state.is_terminal() {
            return Err(
                Kind::UnsupportedOperation.because("the task has not ended; cancel it first")
            );
        }
        let (id, was_retried_before) = match retry(self.replica(), head, from, None).await? {
            Retried::Now(id) => (id, false),
            Retried::Before(id) => (id, true),
            Retried::NeedsResending => return self.resend(operator, head).await,
        };
        Ok(TaskResult { new_task_id: id.to_string(), was_retried_before, ..Default::default() })
    }

    /// Sends a task's first request again.
    async fn resend(&self, operator: &Operator, head: &Head) -> Result<TaskResult> {
        let missing =
            || Kind::UnsupportedOperation.because("the task has no first message to send again");
        let tasks = self.tasks(operator);
        let mut message = tasks.first_message(head).await?.ok_or_else(missing)?;
        // Every retry of this task sends the same message, so that only one of them runs.
        message.message_id = format!("retry-of-{}", head.id);
        message.task_id.clear();
        mark_retry(&mut message, &head.id.to_string());
        let options = tasks.event(head, 1).await?.request.unwrap_or_default();
        let sent = tasks.send_for(&head.scope, message, *options).await?;
        let new_task_id = sent.task_id().to_owned();
        let was_retried_before = sent.is_repeat();
        let id = Uuid::try_parse(&new_task_id).map(Vec::from).unwrap_or_default();
        let link = Subject::Note(head.id, Note::RetriedAs).with_checksum(&id);
        // The retry is under way, so this must not make it look refused.
        if let Err(cause) = self.replica().store.put_note(head.id, Note::RetriedAs, link).await {
            tracing::warn!(%cause, task = %head.id, "cannot record that a task was retried");
        }
        Ok(TaskResult { new_task_id, was_retried_before, ..Default::default() })
    }
}
