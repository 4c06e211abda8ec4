//! Reading, canceling and following one task, and downloading its artifacts.

use super::approver::Readable;
use super::caller::task_id;
use super::events::Until;
use super::{Caller, EventStream, Output, StreamItem, Tasks, history_length};
use crate::error::{Error, Kind, Result};
use crate::proto::{CancelTaskRequest, GetTaskRequest, SubscribeToTaskRequest};
use crate::runtime::{Download, Read, Selection, cancel};
use crate::task::{PackedTask, View, check};

/// Where a caller goes on following a task.
#[derive(Clone, Copy)]
pub(crate) struct Resume {
    /// The number of the last event that the caller has seen.
    pub(crate) after: i64,
    /// What the protocol calls that number, for an error to name.
    pub(crate) field: &'static str,
}

impl Tasks {
    pub(crate) async fn read(
        &self,
        caller: &Caller,
        request: GetTaskRequest,
    ) -> Result<Box<PackedTask>> {
        let scope = self.target(caller, &request.tenant).await?.scope;
        let view =
            self.view(caller, &scope, history_length("historyLength", request.history_length)?);
        let (head, rows) = self.readable_with_log(&scope, task_id("id", &request.id)?).await?;
        Ok(self.replica.reader.task(Read { rows, ..Read::of(&head, &view) }).await?.into())
    }

    pub(crate) async fn download(
        &self,
        caller: &Caller,
        agent: &str,
        task: &str,
        selection: Selection,
    ) -> Result<Download> {
        let scope = self.target(caller, agent).await?.scope;
        let head = self.readable(&scope, task_id("id", task)?).await?.head;
        self.replica.reader.download(head, selection).await
    }

    pub(crate) async fn cancel(
        &self,
        caller: &Caller,
        request: CancelTaskRequest,
    ) -> Result<Box<PackedTask>> {
        let target = self.target(caller, &request.tenant).await?;
        check::metadata(&request.metadata)?;
        let view = self.view(caller, &target.scope, None);
        let head = cancel(&self.replica, target.scope, task_id("id", &request.id)?).await?;
        // The cancel has taken effect, so neither damage nor a lack of memory may make it look refused.
        for view in [&view, &View::BRIEF] {
            match self.replica.reader.task_or_placeholder(Read::of(&head, view)).await {
                Err(error) if matches!(error.kind, Kind::TooMany | Kind::TooLarge) => {}
                read => return Ok(read?.into()),
            }
        }
        Ok(self.replica.reader.placeholder(&head, None)?.into())
    }

    pub(crate) async fn follow(
        &self,
        caller: &Caller,
        request: SubscribeToTaskRequest,
        resume: Option<Resume>,
    ) -> Result<EventStream> {
        let target = self.target(caller, &request.tenant).await?;
        target.agent.description.check_streaming()?;
        let id = task_id("id", &request.id)?;
        let permit = self.admit_stream(caller)?;
        let mut follower = self.replica.followers.follow(id, &caller.name);
        let Readable { head, is_lent } = self.readable(&target.scope, id).await?;
        let state = head.at.state;
        let last = head.at.seq;
        let seq = match resume {
            Some(Resume { after, .. }) if (0..=last).contains(&after) => after.max(1),
            Some(Resume { field, .. }) => {
                return Err(Error::invalid(field, format!("must be a number from 0 to {last}")));
            }
            None if state.is_terminal() => {
                let refusal =
                    format!("the task has ended in {}; get the task instead", state.as_str_name());
                return Err(Kind::UnsupportedOperation.because(refusal));
            }
            None => last,
        };
        follower.seek(seq, last);
        let view = self.view(caller, &target.scope, None);
        let task = self.replica.reader.task(Read { seq, ..Read::of(&head, &view) }).await?;
        let rest = (!task.state().is_terminal()).then_some(follower);
        let output = Output::Task(task.into());
        let ends_turn = seq == last && head.is_at_rest();
        let first = StreamItem { seq, output, ends_turn };
        let until = if is_lent { Until::QuestionCloses { asked: last } } else { Until::TaskEnds };
        self.stream(caller, permit, first, rest, until, view.inline_limit)
    }
}
