//! Ends a turn with a question that has terms, or with the question that its answer was for.

use std::sync::Arc;

use prost::Message as _;

use super::attempt::Attempt;
use super::clock::clock_after;
use super::{Question, Staged};
use crate::auth::check_entry_or_user;
use crate::basics::offload::compute_if;
use crate::error::{Error, Result};
use crate::proto::{TaskState, new_id};
use crate::task::structured_input::add_schema;
use crate::task::{Asking, Change, Input, Status, Terms, TurnRequest};

const MAX_APPROVERS: usize = 100;

/// This is more than any caller's name has, and less than a store can index.
const MAX_APPROVER_BYTES: usize = 1500;

impl Attempt {
    pub(super) async fn ask(self: &Arc<Self>, question: Question, staged: Staged) {
        let has_schema = question.schema.is_some();
        match compute_if(has_schema, || self.asking(question)).await {
            Ok(input) => self.end(input, staged),
            Err(error) => drop(self.refuse("question", error)),
        }
    }

    fn asking(&self, question: Question) -> Result<Input> {
        let Question { mut message, timeout, approvers, schema } = question;
        // An id that the agent uses twice would let an answer reach the wrong question.
        message.message_id = new_id();
        let approvers = approvers.map(|it| self.check_approvers(it)).transpose()?;
        let schema = schema.map(|it| add_schema(&mut message, it)).transpose()?;
        let terms = Terms {
            deadline: timeout.map(clock_after),
            approvers: approvers.unwrap_or_default(),
            schema: schema.unwrap_or_default(),
            has_steps: self.steps.get().is_some_and(|steps| steps.has_calls()),
        };
        let on_timeout = timeout.map(|_| self.request.for_timeout().into());
        let status = Change::Status(Status::new(TaskState::InputRequired, Some(message)));
        Ok(Input::Ask(Input::Output(status).into(), Asking { terms, on_timeout }.into()))
    }

    fn check_approvers(&self, mut approvers: Vec<String>) -> Result<Vec<String>> {
        let invalid = |problem: String| Error::invalid("approvers", problem);
        approvers.sort_unstable();
        approvers.dedup();
        if !(1..=MAX_APPROVERS).contains(&approvers.len()) {
            return Err(invalid(format!("must have from 1 to {MAX_APPROVERS} names")));
        }
        let schemes = self.turn.replica().schemes.get().map_or(&[][..], Vec::as_slice);
        for entry in &approvers {
            if entry.len() > MAX_APPROVER_BYTES || entry.contains(char::is_control) {
                return Err(invalid("has a name that no caller can have".into()));
            }
            if !schemes.is_empty() {
                check_entry_or_user(entry, schemes).map_err(invalid)?;
            } else if entry != "anonymous" {
                return Err(invalid(format!("nobody can be {entry:?} without authentication")));
            }
            if !self.turn.agent.callers.overlaps(entry) {
                return Err(invalid(format!("the agent's allow-caller does not admit {entry:?}")));
            }
        }
        Ok(approvers)
    }

    /// Adds the terms of the question that the turn's message answers to an input that may ask it again.
    pub(super) async fn on_same_terms(&self, input: Input) -> Input {
        if self.request.answers() != TaskState::InputRequired {
            return input;
        }
        let writer = &self.turn.writer;
        let reader = &writer.replica.reader;
        let stored = self.request.answer.as_ref().map_or(&[][..], |it| &it.on_timeout);
        let read = || async {
            let head = reader.head(&writer.scope, writer.id).await?;
            let Some(terms) = reader.terms_at(&head, self.request.after).await? else {
                return Ok(None);
            };
            let mut on_timeout = None;
            if !stored.is_empty() {
                let request = TurnRequest::decode(stored)?;
                on_timeout = Some(self.as_own(request).into());
            }
            Ok(Some(Asking { terms, on_timeout }))
        };
        // If the read fails, the turn is over and the input is refused.
        match self.turn.retry_or_fail(read).await.flatten() {
            Some(asking) => Input::Ask(input.into(), asking.into()),
            None => input,
        }
    }

    /// A request that came with an answer may be that of a task which this one is a retry of.
    fn as_own(&self, mut request: TurnRequest) -> TurnRequest {
        if !request.message.task_id.is_empty() {
            request.message.task_id.clone_from(&self.task_id);
        }
        if request.first_task_id.is_empty() {
            request.first_task_id.clone_from(&self.request.first_task_id);
        }
        request
    }
}
