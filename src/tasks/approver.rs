//! What a caller may do with another's task, whose question it may answer.

use uuid::Uuid;

use super::Tasks;
use crate::error::{Error, Kind, Result};
use crate::proto::{Message, Struct};
use crate::store::{Head, Rows, Scope};
use crate::task::structured_input::is_data;
use crate::task::{ANSWERS_KEY, AnswerDetails};

/// A task as one caller may read it.
pub(super) struct Readable {
    /// Reads of it count against that caller's share of memory.
    pub(super) head: Head,
    /// The caller is an approver, and may see nothing that follows the head's last event.
    pub(super) is_lent: bool,
}

impl Tasks {
    /// Finds a task of the scope's caller, or one whose open question has that caller as an approver.
    pub(super) async fn readable(&self, scope: &Scope, id: Uuid) -> Result<Readable> {
        self.if_readable(scope, self.task_of_agent(scope, id).await?).await
    }

    /// The same, with the task's log if it is short and that is cheaper than a separate read.
    pub(super) async fn readable_with_log(
        &self,
        scope: &Scope,
        id: Uuid,
    ) -> Result<(Head, Option<Rows>)> {
        self.replica.health().check_reachable()?;
        let found = self.replica.store.head_and_short_log(id).await?;
        let found = found.filter(|(head, _)| is_of_agent(head, scope));
        let (head, rows) = found.ok_or_else(Error::task_not_found)?;
        Ok((self.if_readable(scope, head).await?.head, rows))
    }

    /// Finds a task of the scope's agent, whoever its caller is.
    pub(super) async fn task_of_agent(&self, scope: &Scope, id: Uuid) -> Result<Head> {
        self.replica.health().check_reachable()?;
        let found = self.replica.store.head(id).await?;
        found.filter(|head| is_of_agent(head, scope)).ok_or_else(Error::task_not_found)
    }

    async fn if_readable(&self, scope: &Scope, head: Head) -> Result<Readable> {
        if head.scope == *scope {
            return Ok(Readable { head, is_lent: false });
        }
        Box::pin(self.replica.reader.terms_for_approver(&head, &scope.caller)).await?;
        Ok(Readable { head: head.charged_to(&scope.caller), is_lent: true })
    }
}

fn is_of_agent(head: &Head, scope: &Scope) -> bool {
    head.is_task() && head.scope.agent == scope.agent
}

/// Checks a message by `check_card`, and returns what its request must have if it is an answer. Whether
/// the agent reads an answer's data is left open, since its question may have asked for that.
pub(super) fn answer_details(
    message: &Message,
    request_metadata: &Option<Struct>,
    is_from_operator: bool,
    check_card: impl Fn(&Message) -> Result<()>,
) -> Result<Option<Box<AnswerDetails>>> {
    if message.task_id.is_empty() {
        let mut metadata = message.metadata.iter().chain(request_metadata);
        if metadata.any(|it| it.0.fields.contains_key(ANSWERS_KEY)) {
            return Err(Error::invalid(
                "message.taskId",
                format!("is required with {ANSWERS_KEY}"),
            ));
        }
        return check_card(message).map(|()| None);
    }
    let data_refusal = match check_card(message) {
        Err(error) if error.kind == Kind::ContentTypeNotSupported => {
            let parts = message.parts.iter().filter(|part| !is_data(part)).cloned().collect();
            if check_card(&Message { parts, ..Message::default() }).is_err() {
                return Err(error);
            }
            Some(error.message)
        }
        checked => checked.map(|()| None)?,
    };
    Ok(Some(AnswerDetails { is_from_operator, data_refusal, ..AnswerDetails::default() }.into()))
}
