//! Showing and answering the question of any caller's task.

use std::sync::Arc;

use super::{Admin, Operator, time_of};
use crate::error::{Error, Result};
use crate::proto::admin::{AnswerTaskRequest, AnswerTaskResponse, OpenQuestion};
use crate::store::Head;
use crate::task::{ANSWERS_KEY, Terms};

impl Admin {
    pub(super) async fn answer_task(
        self: &Arc<Self>,
        operator: &Operator,
        request: AnswerTaskRequest,
    ) -> Result<AnswerTaskResponse> {
        let mut answer = request.answer.ok_or_else(|| Error::invalid("answer", "is required"))?;
        if !request.question_id.is_empty() {
            answer.metadata.get_or_insert_default().insert(ANSWERS_KEY, request.question_id);
        }
        let head = self.head(operator, &request.id).await?;
        let is_repeat = self.tasks(operator).answer(&head, answer).await?.is_repeat();
        if !is_repeat {
            let operator = &*operator.name;
            let caller = &*head.scope.caller;
            tracing::info!(operator, task = %head.id, caller, "an operator answered a task");
        }
        Ok(AnswerTaskResponse { is_repeat })
    }

    pub(super) async fn open_question(
        &self,
        operator: &Operator,
        head: &Head,
    ) -> Result<Option<OpenQuestion>> {
        if !head.at.state.is_interrupted() {
            return Ok(None);
        }
        let (id, terms) = self.tasks(operator).question(head).await?;
        let Terms { deadline, approvers, schema, .. } = terms;
        Ok(Some(OpenQuestion { id, approvers, deadline: deadline.and_then(time_of), schema }))
    }
}
