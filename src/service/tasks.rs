//! GetTask, CancelTask, SubscribeToTask, and the download of an artifact.

use super::call::task_id;
use super::events::Until;
use super::{Call, EventStream, Reply, Service, StreamItem, history_length};
use crate::error::{Error, Kind, Result};
use crate::proto::{CancelTaskRequest, GetTaskRequest, SubscribeToTaskRequest};
use crate::runtime::{Download, Read, Selection, cancel};
use crate::task::{View, check};

impl Service {
    pub(crate) async fn get_task(&self, call: &Call, request: GetTaskRequest) -> Result<Reply> {
        let scope = self.target(call, &request.tenant).await?.scope;
        let view =
            self.view(call, &scope, history_length("historyLength", request.history_length)?);
        let (head, rows) = self.reader.find(&scope, task_id("id", &request.id)?).await?;
        Ok(Reply::Task(self.reader.task(Read { rows, ..Read::of(&head, &view) }).await?.into()))
    }

    pub(crate) async fn download(
        &self,
        call: &Call,
        tenant: &str,
        task: &str,
        selection: Selection,
    ) -> Result<Download> {
        let head = self.head(&self.target(call, tenant).await?, "id", task).await?;
        self.reader.download(head, selection).await
    }

    pub(crate) async fn cancel_task(
        &self,
        call: &Call,
        request: CancelTaskRequest,
    ) -> Result<Reply> {
        let target = self.target(call, &request.tenant).await?;
        check::metadata(&request.metadata)?;
        let view = self.view(call, &target.scope, None);
        let head = cancel(&self.replica, target.scope, task_id("id", &request.id)?).await?;
        // The cancel has taken effect, so neither damage nor a lack of memory may make it look refused.
        for view in [&view, &View::BRIEF] {
            match self.reader.task_or_placeholder(Read::of(&head, view)).await {
                Err(error) if matches!(error.kind, Kind::TooMany | Kind::TooLarge) => {}
                read => return Ok(Reply::Task(read?.into())),
            }
        }
        Ok(Reply::Task(self.reader.placeholder(&head, None)?.into()))
    }

    pub(crate) async fn subscribe(
        &self,
        call: &Call,
        request: SubscribeToTaskRequest,
    ) -> Result<EventStream> {
        let target = self.target(call, &request.tenant).await?;
        target.agent.description.check_streaming()?;
        let id = task_id("id", &request.id)?;
        let permit = self.admit_stream(call)?;
        let mut follower = self.replica.followers.follow(id, &call.caller);
        let head = self.reader.head(&target.scope, id).await?;
        let state = head.at.state;
        let last = head.at.seq;
        let seq = match call.options.resume_after {
            Some(seq) if (0..=last).contains(&seq) => i64::max(seq, 1),
            Some(_) => {
                return Err(Error::invalid(
                    "Last-Event-ID",
                    format!("must be a number from 0 to {last}"),
                ));
            }
            None if state.is_terminal() => {
                let refusal =
                    format!("the task has ended in {}; get the task instead", state.as_str_name());
                return Err(Kind::UnsupportedOperation.because(refusal));
            }
            None => last,
        };
        follower.seek(seq, last);
        let view = self.view(call, &target.scope, None);
        let task = self.reader.task(Read { seq, ..Read::of(&head, &view) }).await?;
        let rest = (!task.state().is_terminal()).then_some(follower);
        let reply = Reply::WrappedTask(task.into());
        let ends_turn = seq == last && head.is_at_rest();
        let first = StreamItem { seq, reply, ends_turn };
        self.stream(call, permit, first, rest, (Until::TaskEnds, view.inline_limit))
    }
}
