//! Canceling, retrying and deleting tasks, and sending a message as the operator.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use prost::Message as _;
use uuid::Uuid;

use super::tasks::RETRY_KEY;
use super::{Admin, LARGEST_PAGE, Operator, to_the_end};
use crate::basics::budget::MemoryWait;
use crate::error::{Error, Kind, Result};
use crate::proto::admin::{ChangeTasksRequest, ChangeTasksResponse, TaskResult};
use crate::proto::send_message_response::Payload as Answer;
use crate::proto::stream_response::Payload;
use crate::proto::{Message, Role, SendMessageConfiguration, SendMessageRequest, new_id};
use crate::runtime::{COPIES_IN_A_TURN, cancel};
use crate::service::{Address, Call, CallOptions, Reply};
use crate::store::{Head, Note, Subject};
use crate::task::{REPEAT_KEY, RequestOptions, check};

/// How many tasks of one request are changed at once.
pub(super) const AT_ONCE: usize = 16;

#[derive(Clone, Copy)]
enum Change {
    Cancel,
    /// The cancel before a delete. It passes over a task that has ended, and refuses one that must stay.
    End,
    Retry,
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
        self.change_each(operator, Change::Retry, request).await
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
    ) -> Result<Answer> {
        let answer = self.send_as(&operator.name, agent, message, Default::default()).await?;
        let task = if let Answer::Task(task) = &answer { &*task.id } else { "" };
        tracing::info!(
            operator = &*operator.name,
            tenant = agent,
            task,
            "an operator sent a message"
        );
        Ok(answer)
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
        self.service().reader.health.check_reachable()?;
        let admin = self.clone();
        let operator = operator.clone();
        to_the_end(async move {
            if let Change::Delete = change {
                admin.end_parents_first(&operator, request.ids.clone()).await;
            }
            Ok(ChangeTasksResponse { results: admin.apply(&operator, change, request.ids).await })
        })
        .await
    }

    /// Ends the tasks that can be deleted. A child is one of them only once its parent has ended.
    async fn end_parents_first(&self, operator: &Operator, mut ids: Vec<String>) {
        loop {
            let mut refused = self.apply(operator, Change::End, ids.clone()).await;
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
        change: Change,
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

    async fn change(&self, operator: &Operator, change: Change, id: &str) -> Result<TaskResult> {
        let head = self.head(id).await?;
        if matches!(change, Change::End | Change::Delete)
            && self.store().is_needed_by_parent(head.id).await?
        {
            return Err(needed_by_parent());
        }
        let (done, new_task) = match change {
            Change::End if head.at.state.is_terminal() => return Ok(TaskResult::default()),
            Change::Cancel | Change::End => {
                self.cancel(&head).await.map(|()| ("canceled", None))?
            }
            Change::Retry => match self.retry(operator, &head).await? {
                result if result.was_retried_before => return Ok(result),
                result => ("retried", Some(result.new_task_id).filter(|id| !id.is_empty())),
            },
            Change::Delete => self.delete(&head).await.map(|()| ("deleted", None))?,
        };
        let operator = &*operator.name;
        let caller = &*head.scope.caller;
        tracing::info!(operator, task = %head.id, caller, new_task, "an operator {done} a task");
        Ok(TaskResult { new_task_id: new_task.unwrap_or_default(), ..Default::default() })
    }

    /// The id of the task that a retry of this one made, if that is still stored. It is empty if the
    /// agent replied to the retry without a task.
    pub(super) async fn retried_as(&self, head: &Head) -> Result<Option<String>> {
        let store = &self.service().reader.store;
        let Some(body) = store.note(head.id, Note::RetriedAs).await? else { return Ok(None) };
        let id = Subject::Note(head.id, Note::RetriedAs).checked(&body)?;
        if id.is_empty() {
            return Ok(Some(String::new()));
        }
        let retry = store.head(Uuid::from_slice(id).map_err(Error::damaged)?).await?;
        Ok(retry.map(|retry| retry.id.to_string()))
    }

    async fn cancel(&self, head: &Head) -> Result<()> {
        cancel(&self.service().replica, head.scope.clone(), head.id).await.map(drop)
    }

    /// Cancels a task, unless it has ended or gone.
    pub(super) async fn end(&self, head: &Head) -> Result<()> {
        if head.at.state.is_terminal() {
            return Ok(());
        }
        match self.cancel(head).await {
            Err(error) if matches!(error.kind, Kind::TaskNotCancelable | Kind::TaskNotFound) => {
                Ok(())
            }
            canceled => canceled,
        }
    }

    async fn delete(&self, head: &Head) -> Result<()> {
        self.end(head).await?;
        if !self.store().delete_tasks(&[head.id]).await?.is_empty() {
            return Ok(());
        }
        self.head(&head.id.to_string()).await?;
        Err(needed_by_parent())
    }

    /// Sends a task's first request again, unless that has been done before.
    async fn retry(&self, operator: &Operator, head: &Head) -> Result<TaskResult> {
        if let Some(new_task_id) = self.retried_as(head).await? {
            return Ok(TaskResult { new_task_id, was_retried_before: true, ..Default::default() });
        }
        if !head.at.state.is_terminal() {
            return Err(
                Kind::UnsupportedOperation.because("the task has not ended; cancel it first")
            );
        }
        let missing =
            || Kind::UnsupportedOperation.because("the task has no first message to send again");
        let mut message = self.first_message(operator, head).await?.ok_or_else(missing)?;
        // Every retry of this task sends the same message, so that only one of them runs.
        message.message_id = format!("retry-of-{}", head.id);
        message.task_id.clear();
        // A retry of a retry refers to the last try alone, so that its references do not grow.
        let metadata = message.metadata.get_or_insert_default();
        message.reference_task_ids.retain(|id| Some(id.as_str()) != metadata.get_str(RETRY_KEY));
        if message.reference_task_ids.len() < check::MAX_REFERENCES {
            message.reference_task_ids.push(head.id.to_string());
        }
        metadata.insert(RETRY_KEY, head.id.to_string());
        let options = self.event(operator, head, 1).await?.request.unwrap_or_default();
        let (new_task_id, metadata) =
            match self.send_as(&head.scope.caller, &head.scope.agent, message, *options).await? {
                Answer::Task(task) => (task.id, task.metadata),
                Answer::Message(reply) => (String::new(), reply.metadata),
            };
        let was_retried_before = metadata.is_some_and(|it| it.0.fields.contains_key(REPEAT_KEY));
        let id = Uuid::try_parse(&new_task_id).map(Vec::from).unwrap_or_default();
        let link = Subject::Note(head.id, Note::RetriedAs).with_checksum(&id);
        // The retry is under way, so this must not make it look refused.
        if let Err(cause) =
            self.service().reader.store.put_note(head.id, Note::RetriedAs, link).await
        {
            tracing::warn!(%cause, task = %head.id, "cannot record that a task was retried");
        }
        Ok(TaskResult { new_task_id, was_retried_before, ..Default::default() })
    }

    /// Sends a message as its caller would, under the same checks and limits, and does not wait for its task to end.
    async fn send_as(
        &self,
        caller: &Arc<str>,
        agent: &str,
        mut message: Message,
        original: RequestOptions,
    ) -> Result<Answer> {
        message.set_role(Role::User);
        if message.message_id.is_empty() {
            message.message_id = new_id();
        }
        let size = message.encoded_len() + original.encoded_len();
        let limit = self.request_size_limit();
        if size > limit {
            return Err(Error::too_large("request", limit));
        }
        let mut reserved = self.service().reader.budget.open(caller);
        reserved.resize(COPIES_IN_A_TURN * size, MemoryWait::Brief).await?;
        let options = CallOptions {
            trace: Default::default(),
            address: Address { named: None, local: None, tls: false },
            resume_after: None,
            extensions: [&*original.extensions, &*message.extensions].concat(),
            is_v0_3: false,
            call_id: None,
        };
        let configuration = SendMessageConfiguration {
            return_immediately: true,
            history_length: Some(0),
            accepted_output_modes: original.accepted_output_modes,
            ..Default::default()
        };
        let request = SendMessageRequest {
            tenant: agent.into(),
            message: Some(message),
            configuration: Some(configuration),
            metadata: original.metadata,
        };
        match self
            .service()
            .send_once(&Call::new(caller.clone(), options), request, &mut reserved)
            .await?
        {
            Reply::WrappedTask(task) => return Ok(Answer::Task(task.decode_header()?)),
            Reply::Update(update) => {
                if let Some(Payload::Message(reply)) = update.payload()? {
                    return Ok(Answer::Message(reply));
                }
            }
            _ => {}
        }
        Err(Error::internal("a send gave neither a task nor a message"))
    }
}
