//! Answers a worker's queries, from what the turn's caller may see.

use tonic::Code;

use super::pool::Assignment;
use crate::error::{Error, chain};
use crate::proto::Task;
use crate::proto::worker::query::Subject;
use crate::proto::worker::{Answer, FromServer, Query};
use crate::{BoxError, Incoming, Stopped};

pub(super) async fn answer(assignment: &Assignment<'_>, turn: &Incoming, query: Query) {
    // This is boxed, so that a turn without queries does not carry the space for one.
    let found = Box::pin(look_up(turn, query)).await;
    let answers = vec![Answer { turn: assignment.id, ..found.unwrap_or_else(failure) }];
    assignment.worker.answer(FromServer { answers, ..Default::default() }).await;
}

fn failure(cause: BoxError) -> Answer {
    let code = match cause.downcast_ref::<Error>() {
        Some(error) => error.kind.mapping().grpc,
        None if cause.is::<Stopped>() => Code::Aborted,
        None => Code::Internal,
    };
    Answer { error: chain(&*cause), error_code: code.into(), ..Answer::default() }
}

async fn look_up(turn: &Incoming, query: Query) -> Result<Answer, BoxError> {
    let mut checkpoint = None;
    let tasks = match query.subject {
        None => Vec::new(),
        Some(Subject::TaskId(id)) => {
            checkpoint = turn.checkpoint_text_of(&id).await?.map(String::from);
            Vec::from_iter(turn.find_task(&id).await?)
        }
        Some(Subject::Children(_)) => {
            let children = turn.children().await?.into_iter().collect();
            return Ok(Answer { children, ..Answer::default() });
        }
        Some(Subject::History(limit)) => {
            let id = turn.task_id().into();
            let context_id = turn.context_id().into();
            let task = turn.task().cloned().unwrap_or(Task { id, context_id, ..Task::default() });
            vec![Task { history: turn.history(limit as usize).await?, ..task }]
        }
        Some(Subject::ReferencedTasks(_)) => turn.referenced_tasks().await?,
        Some(Subject::ContextTasks(limit)) => turn.context_tasks(limit as usize).await?,
        Some(Subject::ArtifactsNamed(name)) => {
            let task = |(id, artifact)| Task { id, artifacts: vec![artifact], ..Task::default() };
            turn.artifacts_named(&name).await?.into_iter().map(task).collect()
        }
    };
    Ok(Answer { tasks, checkpoint: checkpoint.unwrap_or_default(), ..Answer::default() })
}
