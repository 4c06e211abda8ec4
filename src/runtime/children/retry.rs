//! Calls a failed child again.

use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use uuid::Uuid;

use super::{Child, Children, check_call, short};
use crate::error::{Kind, Result};
use crate::proto::{Message, TaskState};
use crate::runtime::attempt::Attempt;
use crate::runtime::retry::later_tries;
use crate::runtime::{Staged, Stopped, cancel, parse_task_id};
use crate::store::{AdoptedChild, Scope};
use crate::task::{Ancestry, Change, Input, Status, StopReason};

impl Attempt {
    /// Returns the id of the child `new_key`. If there is none, it is made as a retry of the child `key`.
    pub(in crate::runtime) async fn retry_child(
        &self,
        key: &str,
        new_key: &str,
        checkpoint: Option<Vec<u8>>,
    ) -> Result<Uuid, Stopped> {
        let old = self.stored_child(key, |_| ()).await?;
        let mut children = self.known_children().await?;
        let refuse = |error| self.refuse(&format!("retry of the child {:?}", short(key)), error);
        if let Some(known) = children.by_key.get(new_key) {
            if known.id == old.id
                || known.scope != old.scope
                || known.fingerprint != old.fingerprint
            {
                return Err(refuse(Kind::InvalidArgument.because(format!(
                    "the key {new_key:?} already names a different call; give this one a key of its own"
                ))));
            }
            self.write(Input::Accept, Staged { checkpoint, ..Staged::default() })?;
            return Ok(known.id);
        }
        let parent = self.as_parent(new_key);
        check_call(&parent, &Message::default(), children.descendants).map_err(refuse)?;
        self.check_callee(&old.scope.agent).map_err(refuse)?;
        let retry = || self.make_retry(&children, &old, new_key);
        let adopted = self.through_outages(retry).await?.map_err(refuse)?;
        self.adopt(&mut children, adopted, checkpoint).await
    }

    /// Repeats `work` until it has a result, or an error that will not pass.
    pub(super) async fn through_outages<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl Fn() -> F,
    ) -> Result<Result<T>, Stopped> {
        let lasting = || {
            work().map(|result| match result {
                Err(error) if error.is_transient() => Err(error),
                result => Ok(result),
            })
        };
        self.turn.retry_or_fail(lasting).await.ok_or_else(|| self.stopped())
    }

    /// Makes a stored task a child of this one, and returns its id.
    pub(super) async fn adopt(
        &self,
        children: &mut Children,
        adopted: AdoptedChild,
        checkpoint: Option<Vec<u8>>,
    ) -> Result<Uuid, Stopped> {
        let AdoptedChild { id, detached, fingerprint, .. } = adopted;
        let key = adopted.key.clone();
        let scope = Scope { agent: adopted.agent.clone(), ..self.turn.writer.scope.clone() };
        let metadata = Some(self.as_parent(&key).metadata_of_parent(&id.to_string(), &scope.agent));
        let status = Status { metadata, ..Status::new(TaskState::Working, None) };
        let staged = Staged { checkpoint, adopted: Some(adopted.into()), ..Staged::default() };
        if let Err(stopped) = self.write(Input::Output(Change::Status(status)), staged) {
            // A rerun would adopt the child, but a task that has ended leaves it to nobody.
            let may_rerun = matches!(
                self.turn.stop.reason(),
                Some(StopReason::Superseded | StopReason::Draining)
            );
            if !may_rerun && !detached {
                let _ = cancel(self.turn.replica(), scope, id).await;
            }
            return Err(stopped);
        }
        children.descendants += 1;
        self.new_children.fetch_add(1, Ordering::Relaxed);
        children.by_key.insert(key, Child { id, scope, fingerprint, answers: 0 });
        Ok(id)
    }

    async fn make_retry(
        &self,
        children: &Children,
        old: &Child,
        new_key: &str,
    ) -> Result<AdoptedChild> {
        let replica = self.turn.replica();
        let refusal = |text: String| Kind::UnsupportedOperation.because(text);
        let links = replica.store.children(self.turn.writer.id).await?;
        let link = links.into_iter().find(|link| link.id == old.id);
        let found = link.and_then(|link| Some((link.head?, link.detached)));
        let (head, detached) = found.ok_or_else(|| refusal("it has been removed".into()))?;
        if !head.has_ended_badly() {
            return Err(refusal(format!(
                "it is in {}, and only a child that has failed, or was canceled or rejected, can be called again",
                head.at.state.as_str_name()
            )));
        }
        let tries = later_tries(replica, head.id).await?;
        let is_later_try = |child: &Child| tries.heads.iter().any(|it| it.id == child.id);
        if let Some((key, _)) = children.by_key.iter().find(|(_, child)| is_later_try(child)) {
            return Err(refusal(format!("it has been called again as {key:?}; retry that child")));
        }
        let parent = self.as_parent(new_key);
        Ok(AdoptedChild {
            key: new_key.into(),
            agent: old.scope.agent.clone(),
            fingerprint: old.fingerprint,
            detached,
            root: parse_task_id(&parent.root_id)?,
            ancestry: Ancestry { context_ids: parent.context_ids.clone() },
            is_news: true,
            id: tries.carry_on(replica, &head, parent).await?,
        })
    }
}
