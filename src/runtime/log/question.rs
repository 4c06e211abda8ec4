//! Reading the question that a task asks.

use super::reader::Scan;
use super::{LogReader, Read};
use crate::auth::is_listed;
use crate::error::{Error, Kind, Result};
use crate::proto::TaskState;
use crate::store::Head;
use crate::task::{Event, Terms, View};

impl LogReader {
    /// The terms of the question that event `seq` asked, if it had any.
    pub(crate) async fn terms_at(&self, head: &Head, seq: i64) -> Result<Option<Terms>> {
        let mut terms = None;
        let keep = |_, event: Event| {
            terms = event.terms;
            Ok(())
        };
        self.scan(Scan::new(head, seq - 1, seq, false), keep).await?;
        Ok(terms.map(|it| *it))
    }

    /// The terms of the open question. They are empty if there is none.
    pub(crate) async fn open_terms(&self, head: &Head) -> Result<Terms> {
        if head.at.state != TaskState::InputRequired {
            return Ok(Terms::default());
        }
        Ok(self.terms_at(head, head.at.seq).await?.unwrap_or_default())
    }

    /// The same, for a caller whose task this is not. Unless that is an approver, there is no such task.
    pub(crate) async fn terms_for_approver(&self, head: &Head, caller: &str) -> Result<Terms> {
        match self.open_terms(head).await {
            Ok(terms) if is_listed(&terms.approvers, caller) => Ok(terms),
            Err(error) if error.kind != Kind::Damaged => Err(error),
            _ => Err(Error::task_not_found()),
        }
    }

    /// The message id of an interrupted task's question. A status with no message is named by its time.
    pub(crate) async fn question_id(&self, head: &Head) -> Result<String> {
        let task = self.task_or_placeholder(Read::of(head, &View::BRIEF)).await?.decode_header()?;
        Ok(match task.status.and_then(|status| status.message) {
            Some(question) => question.message_id,
            None => format!("status-{}", head.at.stamp),
        })
    }
}
