//! What a turn does with its task's children: calling, answering, reading and awaiting them.

mod retry;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use futures_util::TryFutureExt;
use tokio::sync::{MappedMutexGuard, MutexGuard};
use uuid::Uuid;

use super::attempt::Attempt;
use super::intake::contended;
use super::queue::Loan;
use super::retry::EarlierChildren;
use super::{Call, Intake, Read, ServedAgent, Staged, Stopped, parse_task_id};
use crate::error::{Error, Kind, Result};
use crate::proto::{Message, Role, Task, TaskState, new_id};
use crate::store::{AdoptedChild, ChildLink, Scope, StoredChild};
use crate::task::{
    Ancestry, AnswerId, Change, Input, Parent, Status, StopReason, TurnRequest, View, check,
    fingerprint_of_call,
};

/// How many ancestors a task may have.
const MAX_DEPTH: u32 = 8;

/// How many children a tree of tasks may have, on all its levels together.
const MAX_DESCENDANTS: usize = 10_000;

/// A turn reads its tree's size again after this many calls, since other turns add to it too.
const RECOUNT_CALLS: usize = 100;

/// How many children's short logs are fetched at once.
const READ_TOGETHER: usize = 100;

/// How often a read of children waits for memory, which makes about five minutes.
const MAX_REFUSALS: u32 = 150;

/// What one attempt knows of its task's children. It is read from the store on first use.
#[derive(Default)]
pub(super) struct Children {
    by_key: HashMap<String, Child>,
    earlier: EarlierChildren,
    /// The size of the task's tree when it was read, and the calls of this attempt since.
    descendants: usize,
    /// The loan of the turn's slot, which lasts while it awaits any child.
    loan: Weak<Loan>,
}

#[derive(Clone)]
struct Child {
    id: Uuid,
    scope: Scope,
    /// The fingerprint of the message that made it, if that was stored.
    fingerprint: Option<i64>,
    /// How many answers this attempt has given it.
    answers: u32,
}

impl Attempt {
    /// Returns the id of the child with the call's key, which is made if there is none.
    pub(super) async fn call(
        &self,
        call: Call,
        checkpoint: Option<Vec<u8>>,
    ) -> Result<Uuid, Stopped> {
        let mut children = self.known_children().await?;
        let Call { key, agent, message, detached } = call;
        let what = || format!("call {:?} to the agent {:?}", short(&key), short(&agent));
        let refuse = |error| self.refuse(&what(), error);
        let fingerprint = fingerprint_of_call(&message);
        if let Some(known) = children.by_key.get(&key) {
            if *known.scope.agent != *agent || known.fingerprint.is_some_and(|it| it != fingerprint)
            {
                return Err(refuse(Kind::InvalidArgument.because(format!(
                    "the key {key:?} already names a different call; give this one a key of its own"
                ))));
            }
            self.write(Input::Accept, Staged { checkpoint, ..Staged::default() })?;
            return Ok(known.id);
        }
        if children.by_key.len() % RECOUNT_CALLS == RECOUNT_CALLS - 1 {
            self.flush().await?;
            let counted = self.turn.retry_or_fail(|| self.tree_size()).await;
            children.descendants = children.descendants.max(counted.ok_or_else(|| self.stopped())?);
        }
        let parent = self.as_parent(&key);
        check_call(&parent, &message, children.descendants).map_err(refuse)?;
        let (callee, request) = self.request(&agent, &key, message).await.map_err(refuse)?;

        let root = parse_task_id(&parent.root_id).map_err(refuse)?;
        let ancestry = Ancestry { context_ids: parent.context_ids.clone() };
        if let Some(earlier) = children.earlier.find(&key, &agent) {
            let start = || earlier.start_over(self.turn.replica(), &request, parent.clone());
            let id = Box::pin(self.through_outages(start)).await?.map_err(refuse)?;
            let adopted = AdoptedChild {
                id,
                key,
                agent: agent.as_str().into(),
                fingerprint: Some(fingerprint),
                detached,
                root,
                ancestry,
                is_news: true,
            };
            return Box::pin(self.adopt(&mut children, adopted, checkpoint)).await;
        }
        let link = ChildLink { key: key.clone(), fingerprint, detached, root, ancestry };
        let scope = Scope { agent: agent.as_str().into(), ..self.turn.writer.scope.clone() };
        let intake = Intake { replica: self.turn.replica(), agent: &callee };
        let child = intake.start_child(&scope, request, link).map_err(refuse)?;
        let id = child.id;
        let metadata = Some(parent.metadata_of_parent(&id.to_string(), &scope.agent));
        let status = Status { metadata, ..Status::new(TaskState::Working, None) };
        let staged = Staged { checkpoint, child: Some(child.into()), ..Staged::default() };
        self.write(Input::Output(Change::Status(status)), staged)?;
        children.descendants += 1;
        self.new_children.fetch_add(1, Ordering::Relaxed);
        children
            .by_key
            .insert(key, Child { id, scope, fingerprint: Some(fingerprint), answers: 0 });
        Ok(id)
    }

    /// Returns whether the child took the answer.
    pub(super) async fn answer_child(&self, key: &str, message: Message) -> Result<bool, Stopped> {
        let Child { id, scope, answers, .. } = self.stored_child(key, |it| it.answers += 1).await?;
        let message_id = AnswerId::format(&self.task_id, &self.request, answers, &message);
        let message =
            Message { message_id, task_id: id.to_string(), context_id: String::new(), ..message };
        let refuse = |error| self.refuse(&format!("answer to {:?}", short(key)), error);
        let (callee, request) = self.request(&scope.agent, key, message).await.map_err(refuse)?;
        let request = Arc::new(request);
        let intake = Intake { replica: self.turn.replica(), agent: &callee };
        let answer = || async {
            match intake.answer_child(&scope, request.clone()).await {
                Err(error) if error.is_transient() => Err(error),
                // A detached child may have ended and been removed.
                Err(error) if error.kind == Kind::TaskNotFound => Ok(Ok(false)),
                result => Ok(result),
            }
        };
        self.turn.retry_or_fail(answer).await.ok_or_else(|| self.stopped())?.map_err(refuse)
    }

    /// Reads every child as it is now.
    pub(super) async fn read_children(&self) -> Result<BTreeMap<String, Task>, Stopped> {
        if !self.has_past && self.children.lock().await.is_none() {
            return Ok(BTreeMap::new());
        }
        self.flush().await?;
        let reader = &self.turn.replica().reader;
        let read = || async {
            let children = reader.store.children(self.turn.writer.id).await?.into_iter();
            let (keys, heads): (Vec<_>, Vec<_>) =
                children.filter_map(|child| Some((child.key, child.head?))).unzip();
            let mut tasks = Vec::new();
            let mut reserved = self.reserve();
            let view = View::default();
            for page in heads.chunks(READ_TOGETHER) {
                let mut ahead = reader.read_ahead(page, true).await?;
                for head in page {
                    let read = Read { rows: ahead.remove(&head.id), ..Read::of(head, &view) };
                    tasks.push(reader.decoded_or_placeholder(read, &mut reserved).await?);
                }
            }
            self.hold(reserved);
            Ok(keys.into_iter().zip(tasks).collect())
        };
        self.read_within_budget(read).await.ok_or_else(|| self.stopped())
    }

    /// Reads through any outage. It gives up on finding memory in the end, since the turn itself may hold it.
    pub(super) async fn read_within_budget<T, F: Future<Output = Result<T>>>(
        &self,
        read: impl Fn() -> F,
    ) -> Option<T> {
        let refusals = AtomicU32::new(0);
        let give_up = |error: Error| match error.kind {
            Kind::TooMany if refusals.fetch_add(1, Ordering::Relaxed) >= MAX_REFUSALS => {
                Kind::TooLarge.because(
                    "what it has to read does not fit into its caller's share of the memory budget",
                )
            }
            _ => error,
        };
        self.turn.retry_or_fail(|| read().map_err(give_up)).await
    }

    /// Waits until a child has ended or asks a question, and lends this turn's slot meanwhile.
    pub(super) async fn await_child(&self, key: &str) -> Result<Task, Stopped> {
        let Child { id, scope, .. } = self.stored_child(key, |_| ()).await?;
        let replica = self.turn.replica();
        // The child may need this room in order to start.
        self.allowances().memory.release();
        self.allowances().checkpoint.release();
        let settled = || async {
            loop {
                let mut follower = replica.followers.follow(id, &scope.caller);
                let head = match replica.reader.head(&scope, id).await {
                    Err(error) if error.kind == Kind::TaskNotFound => return Ok(None),
                    head => head?,
                };
                if head.at.state.is_settled() {
                    let view = View::default();
                    let mut reserved = self.reserve();
                    let task = replica
                        .reader
                        .decoded_or_placeholder(Read::of(&head, &view), &mut reserved)
                        .await?;
                    self.hold(reserved);
                    return Ok(Some(task));
                }
                let _loan = self.lend_slot().await;
                follower.seek(head.at.seq, head.at.seq);
                // A child that is found damaged is about to be failed, so its head is read again.
                while !follower.next().await.map_err(|_| contended())?.settles_task() {}
            }
        };
        let task = tokio::select! {
            biased;
            () = self.turn.stop.stopped() => None,
            task = self.read_within_budget(settled) => task,
        };
        task.ok_or_else(|| self.stopped())?.ok_or_else(|| {
            let text =
                format!("The agent awaited the child {:?}, which has been removed.", short(key));
            self.turn.fail(StopReason::Failed, text);
            self.stopped()
        })
    }

    pub(super) async fn lend_slot(&self) -> Arc<Loan> {
        let mut children = self.children.lock().await;
        let shared = &mut children.get_or_insert_default().loan;
        let lend = || self.turn.agent.capacity.lend(&self.turn.writer.scope.caller).into();
        let loan = shared.upgrade().unwrap_or_else(lend);
        *shared = Arc::downgrade(&loan);
        loan
    }

    /// Finds a child, and waits until the call that made it is committed.
    async fn stored_child(&self, key: &str, change: fn(&mut Child)) -> Result<Child, Stopped> {
        let child = self.known_children().await?.by_key.get_mut(key).map(|child| {
            change(child);
            child.clone()
        });
        let child = child.ok_or_else(|| {
            let text =
                format!("The agent named the child {:?}, but no call has that key.", short(key));
            self.turn.fail(StopReason::Failed, text);
            self.stopped()
        })?;
        self.flush().await.map(|()| child)
    }

    async fn known_children(&self) -> Result<MappedMutexGuard<'_, Children>, Stopped> {
        let mut children = self.children.lock().await;
        if children.is_none() && (self.has_past || self.request.parent.is_some()) {
            let read = self.turn.retry_or_fail(|| self.load_children());
            *children = Some(read.await.ok_or_else(|| self.stopped())?);
        }
        Ok(MutexGuard::map(children, Option::get_or_insert_default))
    }

    /// A link outlasts its child, so a key stays taken after its child is removed.
    async fn load_children(&self) -> Result<Children> {
        let writer = &self.turn.writer;
        let links = async {
            match self.has_past {
                true => Ok(writer.replica.store.children(writer.id).await?),
                false => Ok(Vec::new()),
            }
        };
        let earlier = async {
            match self.has_past {
                true => EarlierChildren::read(&writer.replica, writer.id).await,
                false => Ok(EarlierChildren::default()),
            }
        };
        let (links, earlier, tree_size) = tokio::try_join!(links, earlier, self.tree_size())?;
        let child = |StoredChild { key, id, agent, fingerprint, .. }| {
            let scope = Scope { agent, ..writer.scope.clone() };
            (key, Child { id, scope, fingerprint, answers: 0 })
        };
        Ok(Children {
            descendants: links.len().max(tree_size),
            by_key: links.into_iter().map(child).collect(),
            earlier,
            loan: Weak::new(),
        })
    }

    async fn tree_size(&self) -> Result<usize> {
        let root = parse_task_id(&self.as_parent("").root_id)?;
        Ok(self.turn.replica().store.wait_state(root).await?.descendants as usize)
    }

    fn as_parent(&self, key: &str) -> Parent {
        Parent::below(&self.request, &self.task_id, &self.turn.writer.scope.agent, key)
    }

    fn check_callee(&self, agent: &str) -> Result<()> {
        if !self.turn.agent.callees.iter().any(|it| it == agent) {
            let unlisted = "the calling agent's setting `calls` does not list that agent";
            return Err(Kind::PermissionDenied.because(unlisted));
        }
        Ok(())
    }

    /// Checks a message to a child, and makes it a request for that child's agent.
    async fn request(
        &self,
        agent: &str,
        key: &str,
        mut message: Message,
    ) -> Result<(Arc<ServedAgent>, TurnRequest)> {
        let replica = self.turn.replica();
        self.check_callee(agent)?;
        let callee = replica.agents.served(agent);
        let callee =
            callee.ok_or_else(|| Kind::PermissionDenied.because("that agent has been removed"))?;
        message.set_role(Role::User);
        if message.message_id.is_empty() {
            message.message_id = new_id();
        }
        check::message(&message).map_err(|error| error.within("message"))?;
        let size_limit = replica.reader.event_size_limit;
        if prost::Message::encoded_len(&message) > size_limit {
            return Err(Error::too_large("request", size_limit));
        }
        callee.callers.check(&self.turn.writer.scope.caller)?;
        callee.description.check_call(&message).await?;
        let request = TurnRequest {
            extensions: message.extensions.clone(),
            message,
            trace: self.trace.clone(),
            parent: Some(self.as_parent(key).into()),
            ..TurnRequest::default()
        };
        Ok((callee, request))
    }
}

fn check_call(parent: &Parent, message: &Message, descendants: usize) -> Result<()> {
    check::required_id("key", &parent.key)?;
    if !message.task_id.is_empty() {
        return Err(Error::invalid(
            "message.taskId",
            "must be empty, since a call makes a new task",
        ));
    }
    let limit = if parent.depth > MAX_DEPTH {
        format!("the limit of {MAX_DEPTH} levels of children is reached")
    } else if descendants >= MAX_DESCENDANTS {
        format!("the limit of {MAX_DESCENDANTS} children in one tree of tasks is reached")
    } else {
        return Ok(());
    };
    Err(Kind::TooLarge.because(limit))
}

/// Cuts a name that has not been checked, so that a message can quote it.
fn short(name: &str) -> String {
    format!("{name:.300}")
}
