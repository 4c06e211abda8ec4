//! What an ended task's log says of where the task stopped.

use std::collections::BTreeMap;
use std::sync::Arc;

use uuid::Uuid;

use crate::error::{Kind, Result};
use crate::proto::stream_response::Payload;
use crate::proto::{Message, Struct, TaskState, TaskStatus};
use crate::runtime::{Follower, Replica, parse_task_id};
use crate::store::Head;
use crate::task::{
    CHILD_KEY_PREFIX, Event, PARENT_KEY, RequestOptions, Terms, TurnRequest, unmark_retry,
};

#[derive(Default)]
pub(super) struct Past {
    /// The first request, as far as the log has it.
    pub(super) first: TurnRequest,
    /// The same of the last answer.
    pub(super) answer: Option<TurnRequest>,
    /// When the last answer came.
    pub(super) answered: i64,
    pub(super) is_child: bool,
    /// The state before the ending.
    pub(super) state: TaskState,
    /// No turn ran when the task ended, since it waited for an answer.
    pub(super) was_asking: bool,
    /// The terms of the question that it was asking.
    pub(super) terms: Terms,
    pub(super) failed_step: Option<u32>,
    pub(super) calls: BTreeMap<String, PastCall>,
}

pub(super) struct PastCall {
    pub(super) child: Uuid,
    pub(super) agent: Arc<str>,
    pub(super) stamp: i64,
}

pub(super) fn events(replica: &Replica, head: &Head) -> Follower {
    let mut follower = replica.followers.follow(head.id, &head.scope.caller);
    follower.seek(0, head.at.seq);
    follower
}

impl Past {
    /// Reads the first event alone.
    pub(super) async fn of_start(replica: &Replica, head: &Head) -> Result<Self> {
        let missing =
            || Kind::UnsupportedOperation.because("the task has no first message to send again");
        let event = events(replica, head).next().await?;
        let Some(Payload::Task(task)) = event.update.payload()? else { return Err(missing()) };
        let mut message = task.history.into_iter().next().ok_or_else(missing)?;
        message.task_id.clear();
        unmark_retry(&mut message);
        let RequestOptions { metadata, accepted_output_modes, extensions } =
            *event.request.unwrap_or_default();
        Ok(Self {
            first: TurnRequest {
                message,
                metadata,
                accepted_output_modes,
                extensions,
                ..TurnRequest::default()
            },
            is_child: task.metadata.is_some_and(|it| it.0.fields.contains_key(PARENT_KEY)),
            state: TaskState::Submitted,
            ..Self::default()
        })
    }

    pub(super) async fn read_rest(&mut self, replica: &Replica, head: &Head) -> Result<()> {
        let mut events = events(replica, head);
        for after in 0..head.at.seq {
            let event = events.next().await?;
            if after + 1 == head.at.seq {
                self.failed_step = event.failed_step;
            } else if !event.is_artifact() {
                self.add(after, event)?;
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    fn add(&mut self, after: i64, event: Event) -> Result<()> {
        let Some(Payload::StatusUpdate(update)) = event.update.payload()? else { return Ok(()) };
        let status = update.status.unwrap_or_default();
        let stamp = event.called.max(stamp_of(&status));
        if let Some(message) = event.answer {
            let message: Message = *message;
            let extensions = message.extensions.clone();
            let answers = self.state.into();
            let answered_by = event.answered_by;
            self.answer = Some(TurnRequest {
                message,
                extensions,
                answers,
                after,
                answered_by,
                ..Default::default()
            });
            self.answered = stamp;
        }
        self.state = status.state();
        self.was_asking = event.ends_turn;
        self.terms = *event.terms.unwrap_or_default();
        let metadata = update.metadata.as_ref().map(Struct::to_json).unwrap_or_default();
        for (name, link) in metadata.as_object().into_iter().flatten() {
            if let Some(key) = name.strip_prefix(CHILD_KEY_PREFIX)
                && let Some(Ok(child)) = link["taskId"].as_str().map(parse_task_id)
                && let Some(agent) = link["agent"].as_str()
            {
                self.calls.entry(key.into()).or_insert(PastCall {
                    child,
                    agent: agent.into(),
                    stamp,
                });
            }
        }
        Ok(())
    }
}

fn stamp_of(status: &TaskStatus) -> i64 {
    let Some(time) = &status.timestamp else { return 0 };
    time.0.seconds.saturating_mul(1_000_000).saturating_add(i64::from(time.0.nanos / 1000))
}
