//! The children that a task had before it started over.
//!
//! A call under such a child's key starts that child over too, so that its steps keep their idempotency keys.

use std::collections::HashSet;
use std::sync::Arc;

use prost::Message as _;
use uuid::Uuid;

use super::children::{end_orphan, later_tries};
use super::past::Past;
use super::{Retried, RetryFrom, retry};
use crate::error::{Error, Kind, Result};
use crate::runtime::{Replica, parse_task_id};
use crate::store::{Head, Note, Subject};
use crate::task::{Parent, TurnRequest};

/// The protobuf encoding of this type is the stored format.
#[derive(Clone, PartialEq, prost::Message)]
pub(in crate::runtime) struct EarlierChildren {
    #[prost(message, repeated, tag = "1")]
    pub(super) children: Vec<EarlierChild>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(in crate::runtime) struct EarlierChild {
    #[prost(string, tag = "1")]
    pub(super) key: String,
    #[prost(string, tag = "2")]
    agent: String,
    /// The child's last try at the time when its parent started over.
    #[prost(string, tag = "3")]
    task_id: String,
}

impl EarlierChildren {
    pub(in crate::runtime) async fn read(replica: &Replica, task: Uuid) -> Result<Self> {
        let Some(body) = replica.store.note(task, Note::EarlierChildren).await? else {
            return Ok(Self::default());
        };
        Ok(Self::decode(Subject::Note(task, Note::EarlierChildren).checked(&body)?)?)
    }

    pub(super) async fn store(&self, replica: &Replica, task: Uuid) -> Result<()> {
        let note = Note::EarlierChildren;
        let body = Subject::Note(task, note).with_checksum(&self.encode_to_vec());
        Ok(replica.store.put_note(task, note, body).await?)
    }

    pub(in crate::runtime) fn find(&self, key: &str, agent: &str) -> Option<&EarlierChild> {
        self.children.iter().find(|it| it.key == key && it.agent == agent)
    }

    /// The earlier children of a task that starts `old` over, if these are the earlier children of `old`.
    pub(super) async fn after(
        self,
        replica: &Arc<Replica>,
        old: &Head,
        past: &Past,
    ) -> Result<Self> {
        for link in replica.store.children(old.id).await? {
            if let Some(orphan) = link.head.filter(|it| !it.has_ended() && !link.detached) {
                end_orphan(replica, &orphan).await?;
            }
        }
        let mut calls = Vec::from_iter(&past.calls);
        calls.sort_by_key(|(_, call)| call.stamp);
        let mut candidates = Vec::from_iter(calls.into_iter().map(|(key, call)| EarlierChild {
            key: key.clone(),
            agent: call.agent.to_string(),
            task_id: call.child.to_string(),
        }));
        let is_uncalled =
            |it: &EarlierChild| past.calls.get(&it.key).is_none_or(|call| *call.agent != it.agent);
        candidates.extend(self.children.into_iter().filter(is_uncalled));

        let mut children = Vec::new();
        // A child that was called again has several keys, and the first of them starts it over.
        let mut seen = HashSet::new();
        for child in candidates {
            let first = child.head(replica).await?;
            let tries = later_tries(replica, first.id).await?;
            let last = tries.heads.last().unwrap_or(&first);
            if tries.is_cut {
                return Err(child.removed());
            }
            if !seen.insert(last.id) || !may_have_steps(replica, vec![Some(last.id)]).await? {
                continue;
            }
            if !last.has_ended() {
                return Err(Kind::UnsupportedOperation.because(format!(
                    "the child {:?} is still running as {}; cancel it first",
                    child.key, last.id
                )));
            }
            children.push(EarlierChild { task_id: last.id.to_string(), ..child });
        }
        Ok(Self { children })
    }
}

impl EarlierChild {
    /// Returns the task that starts this child over with `request`, which is made if there is none.
    pub(in crate::runtime) async fn start_over(
        &self,
        replica: &Arc<Replica>,
        request: &TurnRequest,
        parent: Parent,
    ) -> Result<Uuid> {
        let head = self.head(replica).await?;
        let tries = later_tries(replica, head.id).await?;
        if tries.is_cut {
            return Err(self.removed());
        }
        // A run that was cut short has started the child over, but has not adopted it.
        if !tries.heads.is_empty() {
            return tries.carry_on(replica, &head, parent).await;
        }
        match retry(replica, &head, &RetryFrom::Call(request.clone().into()), Some(parent)).await? {
            Retried::Now(id) | Retried::Before(id) => Ok(id),
            Retried::NeedsResending => Err(Error::internal("a child's retry made no task")),
        }
    }

    async fn head(&self, replica: &Replica) -> Result<Head> {
        replica.store.head(parse_task_id(&self.task_id)?).await?.ok_or_else(|| self.removed())
    }

    fn removed(&self) -> Error {
        Kind::UnsupportedOperation.because(format!(
            "the child {:?} is no longer stored, so its steps would run again under new idempotency keys; \
             if that is safe, send a new message",
            self.key
        ))
    }
}

/// Whether any descendant of the task may have steps.
pub(super) async fn may_have_steps_below(replica: &Replica, task: Uuid) -> Result<bool> {
    may_have_steps(replica, children_of(replica, task).await?).await
}

/// Looks through the tasks and their descendants. `None` stands for one that has been removed.
async fn may_have_steps(replica: &Replica, mut tasks: Vec<Option<Uuid>>) -> Result<bool> {
    while let Some(task) = tasks.pop() {
        let Some(task) = task else { return Ok(true) };
        if replica.reader.count_steps(task).await?.last > 0
            || replica.store.note(task, Note::EarlierChildren).await?.is_some()
        {
            return Ok(true);
        }
        tasks.extend(children_of(replica, task).await?);
    }
    Ok(false)
}

async fn children_of(replica: &Replica, task: Uuid) -> Result<Vec<Option<Uuid>>> {
    let links = replica.store.children(task).await?;
    Ok(links.into_iter().map(|link| link.head.map(|head| head.id)).collect())
}
