//! Turning a client's message into a turn: a first message, a follow-up or a repeat.

use std::sync::Arc;
use std::time::Duration;

use prost::Message as _;
use tokio_util::sync::CancellationToken;

use super::host::{Admission, Entry};
use super::job::{Job, Past};
use super::log::{Pen, Refused, Ticket};
use super::{Assignment, Follower, Host, parse_task_id};
use crate::error::{Error, Kind, Result};
use crate::proto::{Task, TaskState};
use crate::store::{Head, Scope, new_context_id};
use crate::task::Change;

/// How often an operation starts over after losing a race for its task.
pub(super) const ROUNDS: usize = 8;

/// More than a task's first two events add to its first message.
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
    /// The task before the follower's next event; empty before its first.
    pub(crate) task: Task,
    /// `None` if `task` is already the whole answer.
    pub(crate) follower: Option<Follower>,
}

pub(super) fn contended() -> Error {
    Kind::Unavailable.because("the task keeps changing; try again")
}

impl Host {
    /// Starts the turn for a message, or finds the one that it started within `window`.
    /// The turn goes on whether or not this future is polled to its end.
    pub(crate) async fn start(
        self: &Arc<Self>,
        scope: Scope,
        assignment: Assignment,
        delivery: Delivery,
        window: Duration,
    ) -> Result<Started> {
        let first = assignment.message.task_id.is_empty();
        let mut assignment = Arc::new(assignment);
        // Boxed, so that the common first message does not carry the space for these.
        let repeat = |key| Box::pin(self.repeat(key, delivery, window));
        let receipt = assignment.receipt.clone();
        for _ in 0..ROUNDS {
            if let Some(key) = &receipt
                && let Some(started) = repeat(key).await?
            {
                return Ok(started);
            }
            let outcome = match first {
                true => self.begin(&scope, &mut assignment, delivery).await,
                false => Box::pin(self.answer(&scope, &mut assignment)).await,
            };
            match (outcome, &receipt) {
                (Ok(Some(started)), _) => return Ok(started),
                (Ok(None), _) => {}
                // The same message may have got in since the lookup, and be the very obstacle.
                (Err(refusal), Some(key)) => return repeat(key).await?.ok_or(refusal),
                (Err(refusal), None) => return Err(refusal),
            }
        }
        Err(contended())
    }

    async fn repeat(
        &self,
        key: &[u8],
        delivery: Delivery,
        window: Duration,
    ) -> Result<Option<Started>> {
        self.log.check_reachable()?;
        let Some(receipt) = self.log.store.receipt(key).await? else { return Ok(None) };
        let mut follower = self.log.follow(receipt.task);
        let fresh = Duration::from_micros((self.log.now() - receipt.stamp).max(0) as u64) < window;
        let Some(head) = self.log.store.head(receipt.task).await?.filter(|_| fresh) else {
            return Ok(self.log.store.forget_receipt(key, receipt.stamp).await.map(|()| None)?);
        };
        // A stream replays its turn. Other answers give the task as it is now.
        let answered = match delivery {
            Delivery::Streaming => false,
            Delivery::Blocking => head.owner.is_none(),
            Delivery::Immediate => true,
        };
        if answered && head.at.state != TaskState::Unspecified {
            return Ok(Some(Started { task: self.log.task(&head, true).await?, follower: None }));
        }
        follower.seek(receipt.after, head.at.seq);
        Ok(Some(Started {
            task: self.log.task_at(&head, receipt.after, true).await?,
            follower: Some(follower),
        }))
    }

    /// `None` if the same message got in first.
    async fn begin(
        self: &Arc<Self>,
        scope: &Scope,
        assignment: &mut Arc<Assignment>,
        delivery: Delivery,
    ) -> Result<Option<Started>> {
        let admission = self.admit(&scope.caller)?;
        let id = self.log.store.new_task_id();
        if assignment.message.context_id.is_empty() {
            Arc::make_mut(assignment).message.context_id = new_context_id(id);
        }
        let pen = Pen::fresh(&self.log, id, scope.clone(), assignment.message.context_id.clone());
        let follower = self.log.follow(pen.id);
        let queued = matches!(admission.entry, Entry::Later(_));
        // Unless a repeat has to find it, nothing is stored before the agent has decided.
        let stored_first = queued || assignment.receipt.is_some();
        pen.cork(!stored_first && delivery == Delivery::Blocking);
        let edit = pen.edit(|draft| {
            let limit = draft.progress.size_limit;
            if assignment.message.encoded_len() + TASK_OVERHEAD > limit {
                return Err(Error::too_large("task", limit).into());
            }
            draft.assign(assignment);
            if let Some(key) = &assignment.receipt {
                draft.add_receipt(key.clone(), 0);
            }
            if queued {
                assignment.ensure_task(draft)?
            } else {
                draft.count_attempt()
            }
            Ok(())
        });
        let ticket = match edit {
            Ok(ticket) => stored_first.then_some(ticket),
            Err(Refused::Over) => return Ok(None),
            Err(Refused::Invalid(error)) => return Err(error),
        };
        let stop = pen.look(|draft| draft.turn());
        self.launch(admission, &pen, stop, assignment, ticket);
        let won = match ticket {
            Some(ticket) => self.log.unless_down(pen.durable(ticket)).await?,
            None => true,
        };
        Ok(won.then(|| Started { task: Task::default(), follower: Some(follower) }))
    }

    /// `None` if the task moved while this looked at it.
    async fn answer(
        self: &Arc<Self>,
        scope: &Scope,
        assignment: &mut Arc<Assignment>,
    ) -> Result<Option<Started>> {
        let head = self.log.head(scope, parse_task_id(&assignment.message.task_id)?).await?;
        check_answerable(&head, &assignment.message.context_id)?;
        let addressed = Arc::make_mut(assignment);
        addressed.message.context_id.clone_from(&head.context_id);
        addressed.set_answers(head.at.state);
        let task = self.log.task(&head, true).await?;

        let admission = self.admit(&scope.caller)?;
        let queued = matches!(admission.entry, Entry::Later(_));
        let mut follower = self.log.follow(head.id);
        follower.seek(head.at.seq, head.at.seq);
        let (after, pen) = (head.at.seq, self.log.pen_for(head));
        let mut stop = CancellationToken::new();
        let edit = pen.edit(|draft| {
            if draft.progress.at.seq != after {
                return Err(Refused::Over);
            }
            let state = if queued { TaskState::Submitted } else { TaskState::Working };
            draft.push(Change::Answer(assignment.message.clone().into(), state))?;
            draft.assign(assignment);
            assignment.add_webhook(draft, after);
            if let Some(key) = &assignment.receipt {
                draft.add_receipt(key.clone(), after);
            }
            if !queued {
                draft.count_attempt();
            }
            stop = draft.turn();
            Ok(())
        });
        let won = match edit {
            Ok(ticket) => {
                self.launch(admission, &pen, stop, assignment, Some(ticket));
                self.log.unless_down(pen.durable(ticket)).await?
            }
            Err(Refused::Over) => false,
            Err(Refused::Invalid(error)) => return Err(error),
        };
        if !won && let Some(winner) = self.log.open_pen(pen.id) {
            self.log.unless_down(winner.flushed()).await?;
        }
        Ok(won.then_some(Started { task, follower: Some(follower) }))
    }

    /// Runs the turn once `ticket`, if there is one, is on disk.
    fn launch(
        self: &Arc<Self>,
        admission: Admission,
        pen: &Arc<Pen>,
        stop: CancellationToken,
        assignment: &Arc<Assignment>,
        ticket: Option<Ticket>,
    ) {
        let (host, pen) = (self.clone(), pen.clone());
        let Admission { entry, share, tracked } = admission;
        let seat = match entry {
            Entry::Now(seat) => seat,
            // A queued turn waits on disk, so that a long queue takes little memory.
            later => return host.resume(Admission { entry: later, share, tracked }, pen, stop),
        };
        let job = Job::new(host, pen, assignment.clone(), stop);
        tokio::spawn(async move {
            let _held = (seat, tracked);
            let past = match ticket {
                None => Some(Past::default()),
                Some(ticket) if job.pen.durable(ticket).await => Box::pin(job.recall()).await,
                Some(_) => None,
            };
            if let Some(past) = past {
                job.run(past, share).await;
            }
        });
    }
}

fn check_answerable(head: &Head, context_id: &str) -> Result<()> {
    if !context_id.is_empty() && context_id != head.context_id {
        return Err(Error::invalid(
            "message.contextId",
            "is not the task's context; leave it out or give the task's",
        ));
    }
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
