//! The task API for an operator, who reaches the tasks of every caller.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use prost::Message as _;
use uuid::Uuid;

use super::send::key_of;
use super::{Caller, Output, SendOptions, Tasks};
use crate::basics::budget::MemoryWait;
use crate::error::{Error, Kind, Result};
use crate::proto::admin::TaskEvent;
use crate::proto::stream_response::Payload;
use crate::proto::{
    Message, Role, SendMessageConfiguration, SendMessageRequest, Task, TaskIds, new_id,
};
use crate::runtime::{COPIES_IN_A_TURN, Download, Read, Selection, cancel, stop_for_purge};
use crate::store::{Head, Scope};
use crate::task::{Event, REPEAT_KEY, RETRY_KEY, RequestOptions, Terms, View};

/// What one operator does with tasks. Reads count against the operator's share of memory.
#[derive(Clone, Copy)]
pub(crate) struct OperatorTasks<'a> {
    tasks: &'a Tasks,
    operator: &'a Arc<str>,
}

/// What came of a message that an operator sent.
pub(crate) enum Sent {
    /// The task, without its history and artifacts.
    Task(Box<Task>),
    Reply(Box<Message>),
}

impl Sent {
    /// Whether the same message had been sent before, so that this one has started nothing.
    pub(crate) fn is_repeat(&self) -> bool {
        let metadata = match self {
            Self::Task(task) => &task.metadata,
            Self::Reply(reply) => &reply.metadata,
        };
        metadata.as_ref().is_some_and(|it| it.0.fields.contains_key(REPEAT_KEY))
    }

    /// This is empty if the agent replied without a task.
    pub(crate) fn task_id(&self) -> &str {
        match self {
            Self::Task(task) => &task.id,
            Self::Reply(_) => "",
        }
    }
}

impl Tasks {
    /// Acts for a caller who has been found to be an operator.
    pub(crate) fn for_operator<'a>(&'a self, operator: &'a Arc<str>) -> OperatorTasks<'a> {
        OperatorTasks { tasks: self, operator }
    }
}

impl OperatorTasks<'_> {
    pub(crate) async fn find(self, id: Uuid) -> Result<Head> {
        let head = self.tasks.replica.store.head(id).await?;
        head.filter(Head::is_task).ok_or_else(Error::task_not_found)
    }

    /// The task without its history and artifacts.
    pub(crate) async fn read(self, head: &Head) -> Result<Task> {
        let head = self.charged(head);
        let reader = &self.tasks.replica.reader;
        reader.task_or_placeholder(Read::of(&head, &View::BRIEF)).await?.decode_header()
    }

    pub(crate) async fn event(self, head: &Head, seq: i64) -> Result<Event> {
        let mut follower = self.tasks.replica.followers.follow(head.id, self.operator);
        follower.seek(seq - 1, head.at.seq);
        follower.next().await
    }

    /// How many events the task had before its turn's message, unless that turn has ended.
    pub(crate) async fn position_of_turn(self, head: &Head) -> Result<Option<i64>> {
        match self.tasks.replica.reader.request(&self.charged(head).scope, head.id).await {
            Err(error) if error.kind == Kind::TaskNotFound => Ok(None),
            read => Ok(Some(read?.0.after)),
        }
    }

    pub(crate) async fn first_message(self, head: &Head) -> Result<Option<Message>> {
        Ok(match self.event(head, 1).await?.update.payload()? {
            Some(Payload::Task(task)) => task.history.into_iter().next(),
            _ => None,
        })
    }

    /// Streams the stored events that follow `after`, with what clients do not see of them. If it
    /// `waits`, the stream goes on until the task ends.
    pub(crate) async fn follow(
        self,
        id: Uuid,
        after: i64,
        waits: bool,
    ) -> Result<BoxStream<'static, Result<TaskEvent>>> {
        // The follower comes before the head, so that no event falls between them.
        let mut follower = self.tasks.replica.followers.follow(id, self.operator);
        let head = self.find(id).await?;
        let last = head.at.seq;
        if !(0..=last).contains(&after) {
            return Err(Error::invalid("afterSequence", format!("must be from 0 to {last}")));
        }
        follower.seek(after, last);
        let mut goes_on = waits && !head.at.state.is_terminal();
        let ids = TaskIds::new(head.id.to_string(), head.context_id);
        Ok(Box::pin(async_stream::try_stream! {
            while goes_on || follower.cursor() < last {
                let mut event = follower.next().await?;
                goes_on &= !event.ends_task();
                yield TaskEvent {
                    sequence: follower.cursor(),
                    answer: event.answer.take().map(|answer| *answer),
                    answered_by: std::mem::take(&mut event.answered_by),
                    attempt: event.earlier_attempts.saturating_add(1),
                    cause: std::mem::take(&mut event.cause),
                    update: Some(event.into_update()?.with_ids(&ids).response()?),
                };
                tokio::task::coop::consume_budget().await;
            }
        }))
    }

    pub(crate) async fn download(self, head: &Head, selection: Selection) -> Result<Download> {
        self.tasks.replica.reader.download(self.charged(head), selection).await
    }

    pub(crate) async fn cancel(self, head: &Head) -> Result<()> {
        cancel(&self.tasks.replica, head.scope.clone(), head.id).await.map(drop)
    }

    /// Cancels a task, or stops a message that its agent has not yet decided on. It is no error if
    /// either has ended or gone.
    pub(crate) async fn end(self, head: &Head) -> Result<()> {
        let ended = match head.is_task() {
            true if head.at.state.is_terminal() => Ok(()),
            true => self.cancel(head).await,
            false => stop_for_purge(&self.tasks.replica, head).await,
        };
        match ended {
            Err(error) if matches!(error.kind, Kind::TaskNotCancelable | Kind::TaskNotFound) => {
                Ok(())
            }
            ended => ended,
        }
    }

    /// Sends a message in the operator's own name, which so reaches no other caller's task.
    pub(crate) async fn send(self, agent: &str, message: Message) -> Result<Sent> {
        let scope = Scope { agent: agent.into(), caller: self.operator.clone() };
        self.send_for(&scope, message, RequestOptions::default()).await
    }

    /// Answers any caller's task, whoever its question's approvers are.
    pub(crate) async fn answer(self, head: &Head, mut answer: Message) -> Result<Sent> {
        answer.task_id = head.id.to_string();
        // The agent may require an extension that the task's caller has turned on.
        let extensions = self.event(head, 1).await?.request.unwrap_or_default().extensions;
        let options = RequestOptions { extensions, ..RequestOptions::default() };
        self.send_for(&head.scope, answer, options).await
    }

    /// The message id and the terms of an interrupted task's question.
    pub(crate) async fn question(self, head: &Head) -> Result<(String, Terms)> {
        let head = self.charged(head);
        let reader = &self.tasks.replica.reader;
        Ok((reader.question_id(&head).await?, reader.open_terms(&head).await?))
    }

    /// Sends a message on behalf of the scope's caller, under that caller's checks and limits. It counts
    /// once whatever the server does with clients' repeats, and its task is not waited for.
    pub(crate) async fn send_for(
        self,
        scope: &Scope,
        mut message: Message,
        original: RequestOptions,
    ) -> Result<Sent> {
        let tasks = self.tasks;
        message.set_role(Role::User);
        if message.message_id.is_empty() {
            message.message_id = new_id();
        }
        let size = message.encoded_len() + original.encoded_len();
        if size > tasks.size_limit {
            return Err(Error::too_large("request", tasks.size_limit));
        }
        let mut reserved = tasks.replica.reader.budget.open(&scope.caller);
        reserved.resize(COPIES_IN_A_TURN * size, MemoryWait::Brief).await?;

        let mut caller = Caller::new(scope.caller.clone());
        caller.operator = Some(self.operator.clone());
        caller.extensions = [&*original.extensions, &*message.extensions].concat();
        // A caller who may no longer use the agent must not have an earlier refusal forgotten.
        tasks.agent_for(&caller, &scope.agent).await?;
        let only_queues = !message.task_id.is_empty()
            || message.metadata.as_ref().is_some_and(|it| it.0.fields.contains_key(RETRY_KEY));
        let options = SendOptions { counts_once: true, only_queues, ..SendOptions::DEFAULT };
        let key = key_of(&options, scope, &message);
        let configuration = SendMessageConfiguration {
            return_immediately: true,
            history_length: Some(0),
            accepted_output_modes: original.accepted_output_modes,
            ..Default::default()
        };
        let request = SendMessageRequest {
            tenant: scope.agent.to_string(),
            message: Some(message),
            configuration: Some(configuration),
            metadata: original.metadata,
        };
        match tasks.send(&caller, request, &options, &mut reserved).await {
            Ok(Output::Task(task)) => Ok(Sent::Task(task.decode_header()?.into())),
            Ok(Output::Update(update)) => match update.payload()? {
                Some(Payload::Message(reply)) => Ok(Sent::Reply(reply.into())),
                _ => Err(Error::internal("a send gave neither a task nor a message")),
            },
            Err(error) => {
                if !error.is_transient() {
                    self.forget_refusal(&key).await?;
                }
                Err(error)
            }
        }
    }

    /// An agent's refusal leaves no task to retry, so the operator who has seen it may send the message again.
    async fn forget_refusal(self, key: &[u8]) -> Result<()> {
        let store = &self.tasks.replica.store;
        let Some(known) = store.dedupe_key(key).await? else { return Ok(()) };
        if store.head(known.task).await?.is_some_and(|it| !it.is_task() && it.turn.is_none()) {
            store.delete_dedupe_key(key, known.stamp).await?;
        }
        Ok(())
    }

    /// The same head for a read that counts against the operator's share of memory, and not the caller's.
    fn charged(self, head: &Head) -> Head {
        head.charged_to(self.operator)
    }
}
