//! Takes a client's or a parent's message to its turn: as a first message, an answer, or a repeat of either.

use std::sync::Arc;
use std::time::Duration;

use prost::Message as _;
use uuid::Uuid;

use super::answer::{check_answer, check_sender};
use super::conversation::Arrival;
use super::queue::{Admission, admit, admit_accepted, admit_to_line};
use super::{
    COPIES_IN_A_TURN, Follower, NewChild, Overlap, Read, Refused, Replica, ServedAgent, TaskWriter,
    driver, parse_task_id,
};
use crate::basics::budget::Reservation;
use crate::error::{Error, Kind, Result};
use crate::proto::{Message, Role};
use crate::store::{
    ChildLink, EntryKind, Head, Scope, WEBHOOKS_PER_TASK, is_named_after, new_context_id,
};
use crate::task::{AnswerId, Artifacts, TurnRequest, View};

/// How often an operation starts over after losing a race for its task.
pub(super) const RACE_RETRIES: usize = 8;

/// This is more than a task's first two events add to the size of its first request.
const TASK_OVERHEAD: usize = 2048;

/// When the client wants to hear back.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Delivery {
    Blocking,
    Immediate,
    Streaming,
}

/// A turn as its client follows it.
pub(crate) struct Started {
    pub(crate) task: Uuid,
    /// The number of the last event before the follower's first.
    pub(crate) seq: i64,
    /// How many events the task had before the message.
    pub(crate) after: i64,
    /// The task after event `seq` can be shown at once. Otherwise the client waits for the next event.
    pub(crate) is_current: bool,
    /// This is `None` if the task after event `seq` is already the whole answer.
    pub(crate) follower: Option<Follower>,
    pub(crate) waiting: Option<WaitingClient>,
    /// An earlier call brought the same message, and this one has started nothing.
    pub(crate) is_repeat: bool,
}

/// Stands for a client that waits for the agent to decide on its first message. Once it is dropped,
/// a turn that stays undecided becomes a task, so that it can be listed and canceled.
pub(crate) struct WaitingClient(Arc<TaskWriter>);

impl Drop for WaitingClient {
    fn drop(&mut self) {
        self.0.client_left.notify_one();
    }
}

pub(super) fn contended() -> Error {
    Kind::Unavailable.because("the task keeps changing; try again")
}

/// Takes messages for one agent.
#[derive(Clone, Copy)]
pub(crate) struct Intake<'a> {
    pub(crate) replica: &'a Arc<Replica>,
    pub(crate) agent: &'a Arc<ServedAgent>,
}

impl Intake<'_> {
    /// Stores a client's message and starts its turn, or finds the turn that its key got within `window`.
    ///
    /// The commit refuses a key that is taken, so the key is looked up after each refusal. That also
    /// finds this call's own write, if it was stored but the store's answer was lost.
    pub(crate) async fn send(
        &self,
        scope: Scope,
        mut request: TurnRequest,
        delivery: Delivery,
        window: Duration,
        reserved: Reservation,
        only_queues: bool,
    ) -> Result<Started> {
        request.received = self.replica.stamps.next();
        let mut request = Arc::new(request);
        let reserved = Arc::new(reserved);
        // An answer stops the turn that waits for it even before it is committed, so a repeat must be
        // known first. The lookups are boxed, so that a first message does not carry the space for them.
        if !request.message.task_id.is_empty()
            && let Some(started) =
                Box::pin(self.find_earlier(&scope, &request, delivery, window)).await?
        {
            return Ok(started);
        }
        let mut arrival = Arrival::Hopeful;
        for tries in 1..=RACE_RETRIES {
            let sent = self.try_send(&scope, &mut request, delivery, Some(&reserved), arrival);
            let refusal = match sent.await {
                Ok(Some(started)) => return Ok(started),
                Ok(None) => None,
                Err(refusal) => Some(refusal),
            };
            let earlier = Box::pin(self.find_earlier(&scope, &request, delivery, window));
            if let Some(started) = earlier.await? {
                return Ok(started);
            }
            // A message that interrupts makes room for itself, so a limit does not keep it out.
            let may_interrupt =
                arrival == Arrival::Hopeful && self.agent.overlap() == Some(Overlap::Interrupt);
            if only_queues {
                arrival = Arrival::Accepted;
            } else if refusal.as_ref().is_none_or(|it| it.kind == Kind::TooMany && may_interrupt) {
                let lost_claims = if refusal.is_none() { tries } else { 0 };
                arrival = Box::pin(self.arrival_after_loss(&scope, &request, lost_claims)).await?;
            }
            if let Some(refusal) = refusal.filter(|_| !(may_interrupt && arrival == Arrival::Late))
            {
                return Err(refusal);
            }
            // A tick's first try may have lost to its conversation. After that, its schedule has moved on.
            if request.tick.is_some() && tries > 1 {
                break;
            }
            // A shared store may have taken the write and lost its answer, and by now have swept its key.
            if self.replica.store.shared().is_some() && self.age_of(request.received) >= window {
                break;
            }
        }
        Err(contended())
    }

    /// Makes a child's writer, and starts its turn if a slot is free. Its writes are held back, to be
    /// committed with the parent's.
    pub(super) fn start_child(
        &self,
        scope: &Scope,
        mut request: TurnRequest,
        link: ChildLink,
    ) -> Result<NewChild> {
        let writer = self.new_task(scope, &mut request)?;
        let child = NewChild::new(link, writer.clone());
        let mut reserved = self.replica.reader.budget.open(&scope.caller);
        let is_founder = is_named_after(&request.message.context_id, writer.id);
        let entry =
            self.agent.line_entry(if is_founder { Arrival::Entitled } else { Arrival::Accepted });
        let can_start = !entry.is_some_and(|it| it.may_wait())
            && !self.replica.shutdown.draining.is_cancelled()
            && reserved.try_resize(COPIES_IN_A_TURN * request.encoded_len()).is_ok();
        let mut admission = match can_start {
            true => admit_accepted(self.agent, &writer, true),
            false => Admission::Queue(None),
        };
        if let Admission::Start(permit) = &mut admission {
            permit.reserved = Some(reserved.into());
        }
        match driver::start_new(self.agent, &writer, request.into(), admission, entry) {
            Ok(_) => Ok(child),
            Err(Refused::Invalid(error)) => Err(error),
            Err(Refused::NotAllowed) => Err(Error::draining()),
        }
    }

    /// Gives a child its parent's answer. Returns false if the child is not asking, or has had it.
    pub(super) async fn answer_child(
        &self,
        scope: &Scope,
        mut request: Arc<TurnRequest>,
    ) -> Result<bool> {
        match self.try_send(scope, &mut request, Delivery::Immediate, None, Arrival::Accepted).await
        {
            Ok(Some(_)) => Ok(true),
            // The write may have been stored, and only the store's answer lost.
            Ok(None) => {
                let Message { task_id, message_id, .. } = &request.message;
                let head = self.replica.reader.head(scope, parse_task_id(task_id)?).await?;
                let answers = self.replica.reader.past_answers(&head).await?;
                let is_stored = answers.iter().any(|it| it.message_id == *message_id);
                if is_stored { Ok(true) } else { Err(contended()) }
            }
            // A damaged child is failed, and its parent learns of that as of any ending.
            Err(error) if matches!(error.kind, Kind::UnsupportedOperation | Kind::Damaged) => {
                Ok(false)
            }
            // The question stays open, for an approver or for a better answer.
            Err(error) if matches!(error.kind, Kind::PermissionDenied | Kind::InvalidArgument) => {
                let child = &*request.message.task_id;
                tracing::warn!(%error, child, "a child's question does not take its parent's answer");
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// Returns `None` if the message lost a race, to a duplicate or to another change of its task.
    async fn try_send(
        &self,
        scope: &Scope,
        request: &mut Arc<TurnRequest>,
        delivery: Delivery,
        from_client: Option<&Arc<Reservation>>,
        arrival: Arrival,
    ) -> Result<Option<Started>> {
        let head = match request.message.task_id.is_empty() {
            true => None,
            false => Some(Box::pin(self.read_answered(scope, Arc::make_mut(request))).await?),
        };
        let replaces = head.as_ref().is_some_and(|it| it.turn.is_some() && !it.is_at_rest());
        let begins_context = request.message.context_id.is_empty();
        let writer = match head {
            Some(head) => TaskWriter::for_task(self.replica, head),
            None => self.new_task(scope, Arc::make_mut(request))?,
        };
        let entry = self.agent.line_entry(if begins_context { Arrival::Entitled } else { arrival });
        let mut admission = match (from_client, entry.filter(|it| it.may_wait())) {
            (Some(reserved), Some(entry)) => {
                let replaces = replaces || entry.kind == EntryKind::Interrupt;
                admit_to_line(self.agent, &writer, replaces, reserved)?
            }
            (Some(reserved), None) => admit(self.agent, &writer, replaces, reserved)?,
            (None, Some(_)) => Admission::Queue(None),
            (None, None) => admit_accepted(self.agent, &writer, true),
        };
        if let Admission::Start(permit) = &mut admission {
            permit.batches_output = delivery == Delivery::Blocking;
        }
        let after = request.after;
        let mut follower = self.replica.followers.follow(writer.id, &scope.caller);
        if after > 0 {
            follower.seek(after, after);
        }
        let waiting = Some(WaitingClient(writer.clone()));
        let health = &self.replica.reader.health;
        let won = match driver::start_new(self.agent, &writer, request.clone(), admission, entry) {
            Ok(write) => health.unless_down(writer.committed(write)).await?,
            Err(Refused::NotAllowed) => false,
            Err(Refused::Invalid(error)) => return Err(error),
        };
        if !won && let Some(winner) = self.replica.writer.active(writer.id) {
            health.unless_down(winner.flushed()).await?;
        }
        Ok(won.then_some(Started {
            task: writer.id,
            seq: after,
            after,
            is_current: false,
            follower: Some(follower),
            waiting,
            is_repeat: false,
        }))
    }

    fn new_task(&self, scope: &Scope, request: &mut TurnRequest) -> Result<Arc<TaskWriter>> {
        let id = self.replica.store.new_task_id();
        let limit = self.replica.writer.task_size_limit;
        if request.message.context_id.is_empty() {
            request.message.context_id = new_context_id(id);
        }
        let options = request.options().map_or(0, |it| it.encoded_len());
        if request.message.encoded_len() + options + TASK_OVERHEAD > limit {
            return Err(Error::too_large("task", limit));
        }
        Ok(TaskWriter::new(self.replica, id, scope.clone(), request.message.context_id.clone()))
    }

    /// Reads the head of the task that a message answers, and completes the request from it.
    async fn read_answered(&self, scope: &Scope, request: &mut TurnRequest) -> Result<Head> {
        let head =
            self.replica.reader.head(scope, parse_task_id(&request.message.task_id)?).await?;
        let terms = check_sender(&self.replica.reader, &head, request).await?;
        check_answerable(&head, &request.message.context_id)?;
        request.message.context_id.clone_from(&head.context_id);
        request.set_answers(head.at.state);
        request.after = head.at.seq;
        // The store enforces this limit too, and a write that it refuses comes back here.
        if let Some(new) = &request.webhook {
            let known = self.replica.store.webhooks(head.id).await?;
            if known.len() as i64 >= WEBHOOKS_PER_TASK && known.iter().all(|it| it.key.id != new.id)
            {
                return Err(Error::too_many_webhooks(WEBHOOKS_PER_TASK));
            }
        }
        if request.parent.is_some() {
            let id = AnswerId::parse(&request.message.message_id);
            if self.replica.reader.past_answers(&head).await?.iter().any(|it| id.repeats(it)) {
                return Err(Kind::UnsupportedOperation.because("the child has had this answer"));
            }
        }
        check_answer(&self.replica.reader, &head, &terms, request).await?;
        Ok(head)
    }

    async fn history(&self, head: &Head) -> Result<Vec<Message>> {
        let view = View { artifacts: Artifacts::None, ..View::default() };
        let mut reserved = self.replica.reader.budget.open(&head.scope.caller);
        Ok(self.replica.reader.decoded(Read::of(head, &view), &mut reserved).await?.history)
    }

    fn age_of(&self, stamp: i64) -> Duration {
        Duration::from_micros((self.replica.stamps.next() - stamp).max(0).unsigned_abs())
    }

    /// Finds the turn that the request's key has started. A key that has run out is removed.
    async fn find_earlier(
        &self,
        scope: &Scope,
        request: &TurnRequest,
        delivery: Delivery,
        window: Duration,
    ) -> Result<Option<Started>> {
        let store = &self.replica.store;
        self.replica.reader.health.check_reachable()?;
        let Some(key) = &request.dedupe_key else { return Ok(None) };
        let Some(known) = store.dedupe_key(key).await? else { return Ok(None) };
        let mut follower = self.replica.followers.follow(known.task, &scope.caller);
        let is_repeat = known.stamp != request.received;
        let is_recent = !is_repeat || self.age_of(known.stamp) < window;
        let Some(head) = store.head(known.task).await?.filter(|_| is_recent) else {
            store.delete_dedupe_key(key, known.stamp).await?;
            return Ok(None);
        };
        if head.scope != *scope {
            return Err(Error::damaged("a deduplication record names another caller's task"));
        }
        // A blocked sender whose message the agent refused is given that last event again.
        let is_refused = delivery == Delivery::Blocking
            && self.replica.reader.ends_with_refusal(&head, known.after).await?;
        // A stream replays its turn, unless the task has had a later message. A replay would then end
        // with a question that is no longer the open one.
        let is_current = head.is_task()
            && !is_refused
            && match delivery {
                Delivery::Streaming => !is_last_of(&request.message, &self.history(&head).await?),
                Delivery::Blocking | Delivery::Immediate => true,
            };
        let is_whole = is_current
            && match delivery {
                Delivery::Streaming => head.is_at_rest(),
                Delivery::Blocking => head.at.state.is_settled(),
                Delivery::Immediate => true,
            };
        let seq = match (is_current, is_refused) {
            (true, _) => head.at.seq,
            (false, true) => head.at.seq - 1,
            (false, false) => known.after,
        };
        follower.seek(seq, head.at.seq);
        Ok(Some(Started {
            task: head.id,
            seq,
            after: known.after,
            is_current,
            follower: (!is_whole).then_some(follower),
            waiting: self.replica.writer.active(head.id).map(WaitingClient),
            is_repeat,
        }))
    }
}

/// Whether `message` is the last one in `history` that a client sent.
fn is_last_of(message: &Message, history: &[Message]) -> bool {
    let last = history.iter().rfind(|it| it.role() == Role::User);
    // A text that fits its question's schema has gained a data part.
    last.is_some_and(|it| {
        it.message_id == message.message_id && it.parts.starts_with(&message.parts)
    })
}

/// Checks the context's id that an answer has, which may be empty.
pub(crate) fn check_context(head: &Head, context_id: &str) -> Result<()> {
    if !context_id.is_empty() && context_id != head.context_id {
        return Err(Error::invalid(
            "message.contextId",
            "is not the task's context; leave it out or give the task's",
        ));
    }
    Ok(())
}

fn check_answerable(head: &Head, context_id: &str) -> Result<()> {
    check_context(head, context_id)?;
    let advice = match head.at.state {
        state if state.is_interrupted() => return Ok(()),
        state if state.is_terminal() => {
            "and never changes again; to build on it, send a message with its contextId, \
             its id in referenceTaskIds, and no taskId"
        }
        _ => "and takes no message now; wait until it asks for one, or cancel it",
    };
    Err(Kind::UnsupportedOperation
        .because(format!("the task is in {} {advice}", head.at.state.as_str_name())))
}
