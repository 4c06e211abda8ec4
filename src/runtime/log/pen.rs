//! The right to append to one task, and what has been appended but not yet committed.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message as _;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::Log;
use crate::error::Error;
use crate::runtime::Assignment;
use crate::store::{Base, Head, Hook, HookKey, Receipt, Replica, Scope, Version};
use crate::task::{Change, Event, Position, Progress, Run};

/// An agent that has this much waiting for the writer is made to wait too. It is enough for a fast
/// one to work through a checkpoint of SQLite's.
const PENDING_LIMIT: usize = 1 << 20;

pub(crate) struct Pen {
    log: Arc<Log>,
    pub(crate) id: Uuid,
    pub(crate) scope: Scope,
    draft: Mutex<Draft>,
    /// Signals that the writer has taken, committed or lost something.
    moved: Notify,
}

/// The task as it will be once everything queued is committed.
pub(crate) struct Draft {
    log: Arc<Log>,
    id: Uuid,
    pub(crate) progress: Progress,
    attempt: i32,
    owner: Option<Replica>,
    /// Cancelled when the current turn may no longer write.
    turn: CancellationToken,
    base: Option<Base>,
    pending: Option<Pending>,
    /// The bytes of `pending` that the queue has been told of.
    reported: usize,
    /// Edits made, and edits committed.
    edits: u64,
    committed: u64,
    corked: bool,
    scheduled: bool,
    lost: bool,
}

#[derive(Default)]
pub(super) struct Pending {
    pub(super) events: Vec<Event>,
    pub(super) assignment: Option<Arc<Assignment>>,
    pub(super) checkpoint: Option<Vec<u8>>,
    pub(super) receipt: Option<Receipt>,
    pub(super) hook: Option<Hook>,
    pub(super) bytes: usize,
}

/// A pen's pending edits, in the writer's hands.
pub(super) struct Taken {
    pub(super) head: Head,
    pub(super) base: Option<Base>,
    pub(super) pending: Pending,
    pub(super) ticket: Ticket,
}

/// Stands for an edit and all before it.
#[derive(Clone, Copy)]
pub(crate) struct Ticket(u64);

pub(crate) enum Refused {
    /// The turn or the pen is over; the task may go on under another.
    Over,
    Invalid(Error),
}

impl From<Error> for Refused {
    fn from(error: Error) -> Self {
        Self::Invalid(error)
    }
}

impl Pen {
    /// A pen for a message that may become a task.
    pub(crate) fn fresh(log: &Arc<Log>, id: Uuid, scope: Scope, context_id: String) -> Arc<Self> {
        let (at, version) = (Position::default(), Version::random());
        Self::new(log, Head { id, scope, context_id, at, attempt: 0, owner: None, version }, None)
    }

    pub(crate) fn continuing(log: &Arc<Log>, head: Head) -> Arc<Self> {
        let base = Base { version: head.version, state: head.at.state };
        Self::new(log, head, Some(base))
    }

    fn new(log: &Arc<Log>, head: Head, base: Option<Base>) -> Arc<Self> {
        let Head { id, scope, context_id, at, attempt, .. } = head;
        let (task_id, size_limit) = (id.to_string(), log.task_size_limit);
        let draft = Draft {
            log: log.clone(),
            id,
            progress: Progress {
                task_id,
                context_id,
                at,
                artifact_ids: Default::default(),
                size_limit,
            },
            attempt,
            owner: Some(log.store.replica()),
            turn: log.halt.child_token(),
            base,
            pending: None,
            reported: 0,
            edits: 0,
            committed: 0,
            corked: false,
            scheduled: false,
            lost: false,
        };
        Arc::new(Self {
            log: log.clone(),
            id,
            scope,
            draft: Mutex::new(draft),
            moved: Notify::new(),
        })
    }

    pub(crate) fn look<T>(&self, at: impl FnOnce(&Draft) -> T) -> T {
        at(&self.draft.lock())
    }

    /// Queues what `change` does to the draft, to be committed as one. It must refuse, if at all,
    /// before it changes anything that should not stand alone.
    pub(crate) fn edit(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Draft) -> Result<(), Refused>,
    ) -> Result<Ticket, Refused> {
        let mut draft = self.draft.lock();
        if !draft.is_open() {
            return Err(Refused::Over);
        }
        let result = change(&mut draft);
        self.schedule(&mut draft);
        result.map(|()| Ticket(draft.edits))
    }

    /// Holds edits back from the writer, so that a quick task takes one commit.
    pub(crate) fn cork(self: &Arc<Self>, corked: bool) {
        let mut draft = self.draft.lock();
        draft.corked = corked;
        self.schedule(&mut draft);
    }

    /// Finds out through an empty write whether this pen still holds its task.
    pub(crate) fn probe(self: &Arc<Self>) {
        let _ = self.edit(|draft| {
            draft.pending();
            Ok(())
        });
    }

    fn schedule(self: &Arc<Self>, draft: &mut Draft) {
        let Some(pending) = draft.pending.as_mut().filter(|_| !draft.corked) else { return };
        if draft.base.is_none() && pending.receipt.is_none() && draft.progress.at.state as i32 == 0
        {
            // There is no task, and no repeat of the message will ask what became of it.
            if draft.owner.is_none() {
                self.log.feeds.publish(
                    self.id,
                    Run { first: 1, events: std::mem::take(&mut pending.events) },
                );
                (draft.pending, draft.committed) = (None, draft.edits);
            }
            return;
        }
        self.log.queue.grow(pending.bytes - std::mem::replace(&mut draft.reported, pending.bytes));
        let queued = std::mem::replace(&mut draft.scheduled, true)
            || (self.register() && self.log.queue.push(self));
        if !queued {
            self.give_up(draft);
        }
    }

    /// Becomes the task's one pen on this replica, unless another is.
    pub(crate) fn register(self: &Arc<Self>) -> bool {
        match self.log.pens.lock().entry(self.id) {
            Entry::Occupied(known) => Arc::ptr_eq(known.get(), self),
            Entry::Vacant(place) => Arc::ptr_eq(place.insert(self.clone()), self),
        }
    }

    fn unregister(&self) {
        if let Entry::Occupied(known) = self.log.pens.lock().entry(self.id)
            && std::ptr::eq(&**known.get(), self)
        {
            known.remove();
        }
    }

    /// Waits until the edit is on disk, through any outage. False if this pen lost the task first.
    pub(crate) async fn durable(&self, ticket: Ticket) -> bool {
        self.until(|draft| draft.committed >= ticket.0).await
    }

    /// As [`durable`](Self::durable), for every edit so far.
    pub(crate) async fn flushed(&self) -> bool {
        self.durable(Ticket(self.look(|draft| draft.edits))).await
    }

    /// Waits while too much is queued, for this task or for all.
    pub(crate) async fn room(&self) {
        let fits =
            |pending: &Pending| pending.bytes < PENDING_LIMIT && !self.log.queue.is_crowded();
        self.until(|draft| draft.pending.as_ref().is_none_or(fits)).await;
    }

    async fn until(&self, reached: impl Fn(&Draft) -> bool) -> bool {
        loop {
            let moved = self.moved.notified();
            match self.look(|draft| (reached(draft), draft.lost)) {
                (false, false) => moved.await,
                (reached, _) => return reached,
            }
        }
    }

    pub(super) fn take(&self) -> Option<Taken> {
        let mut draft = self.draft.lock();
        let pending = draft.pending.take()?;
        self.log.queue.shrink(std::mem::take(&mut draft.reported));
        draft.scheduled = false;
        let head = Head {
            id: self.id,
            scope: self.scope.clone(),
            context_id: draft.progress.context_id.clone(),
            at: draft.progress.at,
            attempt: draft.attempt,
            owner: draft.owner,
            version: Version::random(),
        };
        let base = draft.base.replace(Base { version: head.version, state: head.at.state });
        self.moved.notify_waiters();
        Some(Taken { head, base, pending, ticket: Ticket(draft.edits) })
    }

    pub(super) fn confirm(&self, ticket: Ticket) {
        let mut draft = self.draft.lock();
        draft.committed = ticket.0;
        if !draft.is_open() && draft.pending.is_none() {
            self.unregister();
        }
        self.moved.notify_waiters();
    }

    /// Drops what is pending and stops the turn. If the task is still this replica's, the keeper
    /// treats it as it would a dead replica's.
    pub(crate) fn lose(&self) {
        self.give_up(&mut self.draft.lock());
    }

    fn give_up(&self, draft: &mut Draft) {
        self.log.queue.shrink(std::mem::take(&mut draft.reported));
        (draft.lost, draft.pending) = (true, None);
        draft.turn.cancel();
        self.unregister();
        self.log.doubt();
        self.moved.notify_waiters();
    }
}

impl Draft {
    fn is_open(&self) -> bool {
        !self.lost && self.owner == Some(self.log.store.replica())
    }

    fn pending(&mut self) -> &mut Pending {
        self.edits += 1;
        self.pending.get_or_insert_default()
    }

    pub(crate) fn turn(&self) -> CancellationToken {
        self.turn.clone()
    }

    pub(crate) fn attempt(&self) -> i32 {
        self.attempt
    }

    pub(crate) fn push(&mut self, change: Change) -> Result<(), Error> {
        let size = self.progress.at.size;
        // A chunk carries no time, and reading the clock would be much of its cost.
        let now = if matches!(change, Change::Artifact(_)) { 0 } else { self.log.now() };
        let event = self.progress.advance(change, now)?;
        if event.ends_turn {
            self.release(None);
        }
        let bytes = (self.progress.at.size - size) as usize;
        let pending = self.pending();
        pending.bytes += bytes;
        pending.events.push(event);
        Ok(())
    }

    /// Ends the turn and leaves the task to `heir`, or to nobody if no turn is due.
    pub(crate) fn release(&mut self, heir: Option<Replica>) {
        self.owner = heir;
        self.turn.cancel();
        self.pending();
    }

    /// Begins a turn, in place of any that is running.
    pub(crate) fn assign(&mut self, assignment: &Arc<Assignment>) {
        if self.base.is_some() {
            std::mem::replace(&mut self.turn, self.log.halt.child_token()).cancel();
        }
        self.attempt = 0;
        let pending = self.pending();
        pending.bytes += assignment.encoded_len();
        pending.assignment = Some(assignment.clone());
    }

    pub(crate) fn count_attempt(&mut self) {
        self.attempt = self.attempt.saturating_add(1);
        self.pending();
    }

    pub(crate) fn set_checkpoint(&mut self, checkpoint: Vec<u8>) {
        let pending = self.pending();
        pending.bytes += checkpoint.len();
        pending.checkpoint = Some(checkpoint);
    }

    /// Records that the message with this key starts its turn after event `after`.
    pub(crate) fn add_receipt(&mut self, key: Vec<u8>, after: i64) {
        self.pending().receipt = Some(Receipt { key, task: self.id, after, stamp: self.log.now() });
    }

    /// Adds a webhook for the events after `cursor`.
    pub(crate) fn add_hook(&mut self, id: String, body: Vec<u8>, cursor: i64) {
        let key = HookKey { task: self.id, id, version: Version::random() };
        self.pending().hook =
            Some(Hook { key, body, cursor, owner: Some(self.log.store.replica()) });
    }
}
