//! Makes the task that goes on where an ended one stopped, for operators and parents alike.
//!
//! The new task is copied in pieces under a head that no client sees, and one last commit makes it a task.
//! Its children are retried before that, each on its own, and that commit adopts them. If it never
//! comes, the next retry finds those children through the old ones, and adopts them as they are by then.

mod children;
mod copy;
mod draft;
mod earlier;
mod past;
mod plan;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use uuid::Uuid;

pub(super) use children::later_tries;
pub(super) use earlier::EarlierChildren;

use self::draft::{Claim, Draft};
use self::plan::Plan;
use super::Replica;
use crate::error::{Error, Kind, Result};
use crate::store::{Head, Note, Subject};
use crate::task::{Parent, TurnRequest};

/// How far back a retry goes.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(not(feature = "admin"), allow(dead_code))]
pub(crate) enum RetryFrom {
    Failure,
    /// The failed step, although later ones may have undone what came before it.
    FailureDespiteLaterSteps,
    /// The step with this number or name.
    Step(String),
    Start,
    /// The start, with this request from a parent that has itself started over.
    Call(Box<TurnRequest>),
}

#[cfg_attr(not(feature = "admin"), allow(dead_code))]
pub(crate) enum Retried {
    Now(Uuid),
    /// An earlier retry has made this task.
    Before(Uuid),
    /// The task has nothing to carry over, so its first message only has to be sent again.
    NeedsResending,
}

/// Retries a task that has ended, unless that has been done. The new one is a child of `parent`, if given.
pub(crate) fn retry<'a>(
    replica: &'a Arc<Replica>,
    old: &'a Head,
    from: &'a RetryFrom,
    parent: Option<Parent>,
) -> BoxFuture<'a, Result<Retried>> {
    async move {
        replica.health().check_writable()?;
        let gone = || Kind::UnsupportedOperation.because("the task's agent has been removed");
        let agent = replica.agents.served(&old.scope.agent).ok_or_else(gone)?;
        agent.callers.check(&old.scope.caller)?;
        let plan = Plan::read(replica, &agent, old, from, parent).await?;
        let Some(plan) = plan else { return Ok(Retried::NeedsResending) };
        let mut draft = match Draft::claim(replica, old, &plan.context_id).await? {
            Claim::Won(draft) => draft,
            Claim::Taken(id) => return Ok(Retried::Before(id)),
        };
        let copied = copy::copy(&mut draft, old, plan).await;
        if copied.is_err() {
            draft.give_up().await;
        }
        copied.map(|()| Retried::Now(draft.id()))
    }
    .boxed()
}

/// What has come of an earlier retry of a task.
enum EarlierRetry {
    None,
    Task(Head),
    /// It has been removed, or never became a task.
    Gone,
}

async fn earlier_retry(replica: &Replica, task: Uuid) -> Result<EarlierRetry> {
    let Some(body) = replica.store.note(task, Note::RetriedAs).await? else {
        return Ok(EarlierRetry::None);
    };
    let id = Subject::Note(task, Note::RetriedAs).checked(&body)?;
    if id.is_empty() {
        return Ok(EarlierRetry::Gone);
    }
    Ok(match replica.store.head(Uuid::from_slice(id).map_err(Error::damaged)?).await? {
        Some(head) if head.is_task() => EarlierRetry::Task(head),
        Some(_) => EarlierRetry::None,
        None => EarlierRetry::Gone,
    })
}
