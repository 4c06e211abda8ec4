//! One task's writer. It applies inputs to the turn's state, and queues the effects for a commit.

mod proposal;

use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message as _;
use tokio::sync::Notify;
use uuid::Uuid;

pub(super) use self::proposal::Proposal;
use super::commit_queue::SMALL_WRITE;
use super::pending::Pending;
use super::{Staged, StopSignal};
use crate::basics::backoff::Backoff;
use crate::error::Error;
use crate::runtime::Replica;
use crate::runtime::clock::clock_after;
use crate::store::{
    Base, DedupeKey, Head, Scope, StoredTurn, Subject, Version, Webhook, WebhookKey,
};
use crate::task::*;

/// An agent that has this much uncommitted is made to wait. It is enough for a fast agent to keep
/// working while SQLite makes a checkpoint.
const PENDING_LIMIT: usize = 1 << 20;

pub(crate) struct TaskWriter {
    pub(crate) replica: Arc<Replica>,
    pub(crate) id: Uuid,
    pub(crate) scope: Scope,
    /// Gets a permit once no client is waiting for the agent to decide on a first message.
    pub(crate) client_left: Notify,
    task: Mutex<PendingTask>,
    /// Signals that pending writes were taken, committed or lost.
    changed: Notify,
}

/// The task as it will be once everything queued is committed.
pub(crate) struct PendingTask {
    pub(crate) turn: TurnState,
    pub(crate) progress: Progress,
    /// The count in the stored head, which outlasts the turn.
    pub(crate) attempts: u32,
    pub(crate) losses: Losses,
    pub(crate) stop: StopSignal,
    /// The turn's due time, which is its place in the queue unless it is parked.
    due: Option<i64>,
    /// The head that the next commit replaces. It is `None` until the task is first stored.
    base: Option<Base>,
    pending: Option<Pending>,
    /// The proposal that is being committed.
    proposal: Option<Proposal>,
    /// How many bytes of `pending` the queue has counted.
    counted_bytes: usize,
    last_write: WriteId,
    last_committed: WriteId,
    may_be_in_line: bool,
    is_held_back: bool,
    in_queue: bool,
    aborted: bool,
}

/// Identifies a queued write. Once it is committed, so is every earlier one.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct WriteId(u64);

pub(crate) enum Refused {
    /// The turn's state does not allow the input, usually because another came first.
    NotAllowed,
    /// The task's log cannot take the event.
    Invalid(Error),
}

impl TaskWriter {
    /// A writer for a first message, which may become a task.
    pub(crate) fn new(
        replica: &Arc<Replica>,
        id: Uuid,
        scope: Scope,
        context_id: String,
    ) -> Arc<Self> {
        let at = Position::default();
        let version = Version::random();
        let head = Head { id, scope, context_id, at, attempts: 0, turn: None, version };
        Self::at(replica, head, TurnState::New, None)
    }

    /// A writer for a stored task. Its first commit loses if `head` is no longer current.
    pub(crate) fn continuing(replica: &Arc<Replica>, head: Head) -> Arc<Self> {
        let phase = head.turn.map(|turn| turn.phase);
        let turn = TurnState::stored(head.at, phase, head.attempts, head.owner().is_some());
        let base = Base::of(&head);
        Self::at(replica, head, turn, Some(base))
    }

    /// The task's active writer, or else a new one whose writes lose if `head` is stale.
    pub(crate) fn for_task(replica: &Arc<Replica>, head: Head) -> Arc<Self> {
        replica.writer.active(head.id).unwrap_or_else(|| Self::continuing(replica, head))
    }

    fn at(replica: &Arc<Replica>, head: Head, turn: TurnState, base: Option<Base>) -> Arc<Self> {
        let due = head.turn.and_then(|turn| turn.due);
        let losses = head.turn.map(|turn| turn.losses).unwrap_or_default();
        let Head { id, scope, context_id, at, attempts, .. } = head;
        let task = Mutex::new(PendingTask {
            turn,
            progress: Progress::new(id.to_string(), context_id, at, replica.writer.task_size_limit),
            attempts,
            losses,
            stop: StopSignal::new(&replica.shutdown.halt),
            due,
            base,
            pending: None,
            proposal: None,
            counted_bytes: 0,
            last_write: WriteId(0),
            last_committed: WriteId(0),
            may_be_in_line: base.is_some(),
            is_held_back: false,
            in_queue: false,
            aborted: false,
        });
        Arc::new(Self {
            replica: replica.clone(),
            id,
            scope,
            client_left: Notify::new(),
            task,
            changed: Notify::new(),
        })
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&PendingTask) -> T) -> T {
        read(&self.task.lock())
    }

    /// Applies `input`, and queues its effects and what is staged to be committed as one. An
    /// input `from` a turn that has been stopped is refused. Also returns whether the agent must
    /// be told that its task was abandoned.
    pub(crate) fn apply(
        self: &Arc<Self>,
        from: Option<&StopSignal>,
        input: Input,
        Staged { checkpoint, memory, child, adopted, step, is_resumable, place, line_entry }: Staged,
    ) -> Result<(WriteId, bool), Refused> {
        let mut task = self.task.lock();
        if from.is_some_and(|turn| turn.reason().is_some()) {
            return Err(Refused::NotAllowed);
        }
        let abandoned = self.transition(&mut task, input)?;
        if let Some(checkpoint) = checkpoint.filter(|_| task.progress.has_task()) {
            task.write(checkpoint.len()).checkpoint.replace(checkpoint);
        }
        if let Some(memory) = memory {
            task.write(memory.body.len()).memory.replace(memory);
        }
        if let Some(child) = child {
            let writer = child.writer().filter(|writer| self.replica.writer.register(writer));
            let bytes = writer.and_then(|it| it.read(|it| Some(it.pending.as_ref()?.bytes)));
            task.write(bytes.unwrap_or_default()).children.push(*child);
        }
        if let Some(adopted) = adopted {
            task.write(0).adopted.push(*adopted);
        }
        if let Some(step) = step {
            task.write(step.row.size()).add_step(*step);
        }
        let is_running = task.turn.record().is_some_and(|it| it.phase == Phase::Running);
        if is_resumable && is_running && !task.losses.is_resumable {
            task.losses.is_resumable = true;
            task.write(0);
        }
        if line_entry.is_some() {
            task.may_be_in_line = true;
            task.write(0).line_entry = line_entry;
        }
        if place.is_some() {
            task.write(0).place = place;
        }
        self.enqueue(&mut task);
        Ok((task.last_write, abandoned))
    }

    fn transition(&self, task: &mut PendingTask, input: Input) -> Result<bool, Refused> {
        let at = task.progress.at;
        let mut abandoned = false;
        let (turn, effects) = task.turn.next(at, task.losses, input).ok_or(Refused::NotAllowed)?;
        task.progress.attempt = turn.attempts().unwrap_or(task.attempts);
        for effect in effects {
            match effect {
                Effect::Append(change) => {
                    // A chunk carries no time, and reading the clock would be much of its cost.
                    let now = if matches!(change, Change::Artifact(_)) {
                        0
                    } else {
                        self.replica.stamps.next()
                    };
                    let size = task.progress.at.size;
                    let event = task.progress.advance(change, now).map_err(Refused::Invalid)?;
                    task.write((task.progress.at.size - size) as usize).events.push(event);
                }
                Effect::AddWebhook(request) => {
                    let Some(config) = request.webhook_for(&task.progress.task_id) else {
                        continue;
                    };
                    let body = Subject::Webhook(self.id).with_checksum(&config.encode_to_vec());
                    let id = config.config.id;
                    let key = WebhookKey { task: self.id, id, version: Version::random() };
                    let owner = Some(self.replica.store.replica());
                    task.write(0).webhook = Some(Webhook { key, body, cursor: at.seq, owner });
                }
                Effect::StoreRequest(request) => {
                    if task.turn != TurnState::New {
                        task.stop = StopSignal::new(&self.replica.shutdown.halt);
                        task.progress.diagnostics = Vec::new();
                    }
                    task.due = Some(self.replica.stamps.next());
                    let pending = task.write(request.encoded_len());
                    pending.dedupe_key = request.dedupe_key.clone().map(|key| DedupeKey {
                        key,
                        task: self.id,
                        after: at.seq,
                        stamp: request.received,
                    });
                    pending.tick.clone_from(&request.tick);
                    pending.request = Some(request);
                }
                Effect::ForgetMessage(request) => {
                    task.write(0).freed_key.clone_from(&request.dedupe_key);
                }
                Effect::StoreWakeRequest(request) => {
                    let pending = task.write(request.encoded_len());
                    pending.request = Some(request);
                }
                Effect::ChangeWait(change) => {
                    if let WaitChange::Begin { awaited, .. } = change {
                        task.due = awaited.until;
                    }
                    task.write(0).wait = Some(change);
                }
                Effect::Delay(pause) => task.due = Some(clock_after(pause)),
                Effect::DueAt(time) => task.due = Some(time),
                Effect::BackOff(losses) => {
                    task.due = Some(clock_after(Backoff::before_rerun(losses)))
                }
                Effect::SetLosses(losses) => task.losses = losses,
                Effect::Stop(reason) => task.stop.stop(reason),
                Effect::LogFailure(reason) => tracing::warn!(reason, "the task failed"),
                Effect::LogEnding(how) => {
                    let context = &*task.progress.context_id;
                    let caller = &*self.scope.caller;
                    tracing::info!(parent: None, task = %self.id, context, caller, "{how}");
                }
                Effect::Abandon => abandoned = true,
            }
        }
        if turn.record() != task.turn.record() {
            task.attempts = turn.attempts().unwrap_or(task.attempts);
            task.write(0);
        }
        task.turn = turn;
        Ok(abandoned)
    }

    /// Tells the writer of the artifacts that earlier turns made, so that chunks can extend them.
    pub(crate) fn add_artifact_ids(&self, ids: impl Iterator<Item = String>) {
        self.task.lock().progress.artifact_ids.extend(ids);
    }

    /// Adds to what operators are shown as the cause, if the task fails.
    pub(crate) fn add_diagnostics(&self, bytes: &[u8]) {
        self.task.lock().progress.add_diagnostics(bytes);
    }

    /// Names the step whose error is the cause, if the task fails. 0 says that no step's is.
    pub(crate) fn blame_step(&self, number: u32) {
        self.task.lock().progress.failed_step = Some(number);
    }

    /// Makes the text that is appended from now on read back as one part.
    pub(crate) fn join_text(&self) {
        self.task.lock().progress.joins_text = true;
    }

    /// Makes the chunks of one artifact read back as one file.
    pub(crate) fn join_file(&self, artifact_id: String) {
        self.task.lock().progress.file_ids.insert(artifact_id);
    }

    /// Holds writes back or lets them go, so that a quick task takes only one commit.
    pub(crate) fn hold_back(self: &Arc<Self>, is_held_back: bool) {
        let mut task = self.task.lock();
        task.is_held_back = is_held_back;
        self.enqueue(&mut task);
    }

    /// Queues an empty write, which loses and so stops the turn if another replica has the task.
    pub(crate) fn verify_ownership(self: &Arc<Self>) {
        let mut task = self.task.lock();
        if task.turn.is_owned() {
            task.write(0);
            self.enqueue(&mut task);
        }
    }

    /// Verifies ownership if the store has shown a version that is not this writer's last.
    pub(crate) fn verify_unless_at(self: &Arc<Self>, stored: Version) {
        let is_current = self.task.lock().base.as_ref().is_some_and(|it| it.version == stored);
        if !is_current {
            self.verify_ownership();
        }
    }

    fn enqueue(self: &Arc<Self>, task: &mut PendingTask) {
        let Some(pending) = task.pending.as_mut().filter(|_| !task.is_held_back) else { return };
        self.replica
            .writer
            .queue
            .grow(pending.bytes - std::mem::replace(&mut task.counted_bytes, pending.bytes));
        let was_in_queue = std::mem::replace(&mut task.in_queue, true);
        if !(was_in_queue
            || (self.replica.writer.register(self) && self.replica.writer.queue.push(self)))
        {
            self.abort_locked(task, StopReason::Superseded);
        }
    }

    /// Waits until the write is on disk, through any outage. Returns false if it was lost.
    pub(crate) async fn committed(&self, write: WriteId) -> bool {
        self.until(|task| task.last_committed >= write).await
    }

    /// Waits as [`committed`](Self::committed) does, for every write so far.
    pub(crate) async fn flushed(&self) -> bool {
        self.committed(self.read(|task| task.last_write)).await
    }

    /// Waits while too much is queued, for this task or for all.
    pub(crate) async fn wait_for_room(&self) {
        let fits = |it: &Pending| {
            it.bytes
                < if self.replica.writer.queue.is_crowded() { SMALL_WRITE } else { PENDING_LIMIT }
        };
        let has_room = |task: &PendingTask| task.pending.as_ref().is_none_or(fits);
        if !self.read(has_room) {
            Box::pin(self.until(has_room)).await;
        }
    }

    async fn until(&self, reached: impl Fn(&PendingTask) -> bool) -> bool {
        loop {
            let changed = self.changed.notified();
            match self.read(|task| (reached(task), task.aborted)) {
                (false, false) => changed.await,
                (reached, _) => return reached,
            }
        }
    }

    pub(super) fn pending_bytes(&self) -> usize {
        self.task.lock().counted_bytes
    }

    /// Hands the pending writes to the commit loop, with the new head and the one that it replaces.
    pub(super) fn take(&self) -> Option<(Head, Option<Base>, Pending, WriteId)> {
        let mut task = self.task.lock();
        let mut pending = task.pending.take()?;
        pending.may_be_in_line = task.may_be_in_line;
        pending.wait.take_if(|_| task.turn.record().is_none());
        self.replica.writer.queue.shrink(std::mem::take(&mut task.counted_bytes));
        task.in_queue = false;
        task.is_held_back = false;
        if let Some(proposal) = pending.proposal.take().filter(|it| it.write == task.last_write) {
            let (head, base, pending, _) = proposal.draft.take()?;
            task.proposal = Some(proposal);
            return Some((head, base, pending, task.last_write));
        }
        let head = Head {
            id: self.id,
            scope: self.scope.clone(),
            context_id: task.progress.context_id.clone(),
            at: task.progress.at,
            attempts: task.attempts,
            turn: task.turn.record().map(|TurnRecord { phase, is_owned, .. }| StoredTurn {
                phase,
                due: task.due,
                owner: is_owned.then(|| self.replica.store.replica()),
                losses: task.losses,
            }),
            version: Version::random(),
        };
        let base = task.base.replace(Base::of(&head));
        self.changed.notify_waiters();
        Some((head, base, pending, task.last_write))
    }

    pub(super) fn confirm(&self, write: WriteId) {
        let mut task = self.task.lock();
        if let Some(proposal) = task.proposal.take() {
            self.adopt(&mut task, proposal);
        }
        task.last_committed = write;
        if !task.turn.is_owned() && task.pending.is_none() {
            self.replica.writer.unregister(self);
        }
        self.changed.notify_waiters();
    }

    /// Drops what is pending and stops the turn. If the store still names this replica as the
    /// task's owner, the dispatcher recovers the task as it would a dead replica's.
    pub(crate) fn abort(&self, reason: StopReason) {
        self.abort_locked(&mut self.task.lock(), reason);
    }

    /// Aborts after a panic, when nobody knows what was committed, so followers get an error too.
    pub(crate) fn abort_after_panic(&self) {
        self.abort(StopReason::Superseded);
        self.replica.followers.fail(self.id, Error::store_down());
    }

    fn abort_locked(&self, task: &mut PendingTask, reason: StopReason) {
        // Every state allows this input.
        let _ = self.transition(task, Input::WriteLost(reason));
        self.replica.writer.queue.shrink(std::mem::take(&mut task.counted_bytes));
        task.aborted = true;
        task.pending = None;
        task.proposal = None;
        self.replica.writer.unregister(self);
        self.replica.request_rescan();
        self.changed.notify_waiters();
    }
}

impl PendingTask {
    /// Counts one more write of this size, and returns where its content goes.
    fn write(&mut self, bytes: usize) -> &mut Pending {
        self.last_write.0 += 1;
        let pending = self.pending.get_or_insert_default();
        pending.bytes += bytes;
        pending
    }
}
