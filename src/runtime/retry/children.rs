//! Hands a task's children to its retry, and retries those that stopped it or were stopped with it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use uuid::Uuid;

use super::draft::Draft;
use super::plan::Plan;
use super::{EarlierRetry, Retried, RetryFrom, earlier_retry, retry};
use crate::error::{Error, Kind, Result};
use crate::proto::TaskState;
use crate::runtime::{Replica, cancel, parse_task_id};
use crate::store::{AdoptedChild, Head};
use crate::task::{Ancestry, Parent};

/// A child's retry, the retry of that, and so on.
#[derive(Default)]
pub(in crate::runtime) struct LaterTries {
    pub(in crate::runtime) heads: Vec<Head>,
    /// One more has been removed, so nobody knows which steps that has finished.
    pub(in crate::runtime) is_cut: bool,
}

pub(in crate::runtime) async fn later_tries(
    replica: &Replica,
    mut task: Uuid,
) -> Result<LaterTries> {
    let mut tries = LaterTries::default();
    loop {
        match earlier_retry(replica, task).await? {
            EarlierRetry::None => return Ok(tries),
            EarlierRetry::Gone => return Ok(LaterTries { is_cut: true, ..tries }),
            EarlierRetry::Task(head) => {
                task = head.id;
                tries.heads.push(head);
            }
        }
    }
}

impl LaterTries {
    /// The task that carries on the work of the child `first`. The last try is retried if it has ended
    /// without success.
    pub(in crate::runtime) async fn carry_on(
        &self,
        replica: &Arc<Replica>,
        first: &Head,
        parent: Parent,
    ) -> Result<Uuid> {
        let last = self.heads.last().unwrap_or(first);
        if !last.has_ended_badly() {
            return Ok(last.id);
        }
        if self.is_cut {
            return Err(Kind::UnsupportedOperation.because(format!(
                "the child {:?} has had a retry that is no longer stored, so its steps might run twice",
                parent.key
            )));
        }
        match retry(replica, last, &RetryFrom::Failure, Some(parent)).await? {
            Retried::Now(id) | Retried::Before(id) => Ok(id),
            Retried::NeedsResending => Err(Error::internal("a child's retry made no task")),
        }
    }
}

/// Returns the new task's children. Those that differ from the old task's, or have not ended, are news.
pub(super) async fn inherit(
    draft: &mut Draft<'_>,
    old: &Head,
    plan: &Plan,
) -> Result<Vec<AdoptedChild>> {
    let replica = draft.replica;
    let calls = &plan.past.calls;
    let links = replica.store.children(old.id).await?;
    let links: HashMap<_, _> = links.iter().map(|link| (link.id, link)).collect();
    let siblings: HashSet<_> = calls.values().map(|call| call.child).collect();
    // The parent has got past whatever had ended by the time that it last began something.
    let last_call = calls.values().map(|call| call.stamp).max().unwrap_or_default();
    let passed = last_call.max(plan.past.answered).max(plan.last_step_began);

    let mut children = Vec::new();
    for (key, call) in calls {
        let link = links.get(&call.child);
        let mut head = match link {
            Some(link) => link.head.clone(),
            None => replica
                .store
                .head(call.child)
                .await?
                .filter(|it| it.scope.caller == old.scope.caller),
        };
        let is_unfinished = head.as_ref().is_some_and(|it| !it.has_ended());
        let detached = link.map_or(is_unfinished, |link| link.detached);
        if let Some(orphan) = head.take_if(|_| is_unfinished && !detached) {
            head = end_orphan(replica, &orphan).await?;
        }
        let key = draft.renamed(key);
        let parent = Parent::below(&plan.request, &draft.id().to_string(), &old.scope.agent, &key);
        let root = parse_task_id(&parent.root_id)?;
        let ancestry = Ancestry { context_ids: parent.context_ids.clone() };
        let mut id = call.child;
        if let Some(head) = head.filter(Head::has_ended_badly) {
            let tries = later_tries(replica, id).await?;
            let is_called_again = tries.heads.iter().any(|it| siblings.contains(&it.id));
            let ended_on_its_own = detached && head.at.stamp > old.at.stamp;
            let is_orphan = head.at.state == TaskState::Canceled && is_unfinished && !detached;
            let is_cause = is_orphan || (head.at.stamp > passed && !ended_on_its_own);
            if !is_called_again && (is_cause || !tries.heads.is_empty()) {
                id = tries.carry_on(replica, &head, parent).await?;
            }
        }
        children.push(AdoptedChild {
            id,
            key,
            agent: call.agent.clone(),
            fingerprint: link.and_then(|link| link.fingerprint),
            detached,
            root,
            ancestry,
            is_news: is_unfinished || id != call.child,
        });
        draft.store_if_due().await?;
    }
    Ok(children)
}

/// Cancels a child that is about to be canceled anyway, and returns it as it has ended.
pub(super) async fn end_orphan(replica: &Arc<Replica>, orphan: &Head) -> Result<Option<Head>> {
    match cancel(replica, orphan.scope.clone(), orphan.id).await {
        Ok(head) => Ok(Some(head)),
        Err(error) if matches!(error.kind, Kind::TaskNotCancelable | Kind::TaskNotFound) => {
            Ok(replica.store.head(orphan.id).await?)
        }
        Err(error) => Err(error),
    }
}
