//! Decides what a retry begins with. Nothing is written until this has refused what it must.

use std::sync::Arc;

use super::RetryFrom;
use super::earlier::{EarlierChildren, may_have_steps_below};
use super::past::Past;
use crate::basics::budget::{MemoryWait, Reservation};
use crate::error::{Kind, Result};
use crate::proto::TaskState;
use crate::runtime::{Replica, ServedAgent};
use crate::store::{ANY_POSITION, Head, Note, Subject};
use crate::task::{
    LastTurn, Parent, PlacedStep, StepHeader, TurnRequest, checkpoint_mark, reopen_failure,
    reopen_from, step_named,
};

/// How many copies of one event or step a retry may hold while it copies that.
const COPIES: usize = 3;

pub(super) struct Plan {
    pub(super) past: Past,
    /// The new task has the old one's log. Otherwise it has only the first message.
    pub(super) goes_on: bool,
    pub(super) request: TurnRequest,
    pub(super) context_id: String,
    pub(super) earlier: EarlierChildren,
    pub(super) checkpoint: Option<Vec<u8>>,
    pub(super) steps: Vec<PlacedStep>,
    /// When the last step began that the retry does not go back before.
    pub(super) last_step_began: i64,
    _reserved: Reservation,
}

impl Plan {
    /// Returns `None` if a client's task has nothing to carry over.
    pub(super) async fn read(
        replica: &Arc<Replica>,
        agent: &ServedAgent,
        old: &Head,
        from: &RetryFrom,
        parent: Option<Parent>,
    ) -> Result<Option<Self>> {
        let reader = &replica.reader;
        let count = reader.count_steps(old.id).await?.last as usize;
        let largest = (old.at.size as usize).min(reader.event_size_limit);
        let need = count * StepHeader::OVERHEAD + COPIES * largest;
        let mut reserved = reader.budget.open(&old.scope.caller);
        reserved.resize(need.min(reader.budget.largest_buffer()), MemoryWait::Brief).await?;
        let steps = reader.placed_steps(old.id).await?;
        let earlier = EarlierChildren::read(replica, old.id).await?;
        let has_steps = steps.iter().any(|it| !it.header.is_only_usage)
            || !earlier.children.is_empty()
            || may_have_steps_below(replica, old.id).await?;
        let is_from_failure =
            matches!(from, RetryFrom::Failure | RetryFrom::FailureDespiteLaterSteps);
        let is_completed = old.at.state == TaskState::Completed;
        if is_completed && has_steps && is_from_failure {
            return Err(Kind::UnsupportedOperation.because(
                "the task has completed, so a retry would repeat its steps or its children's; \
                 say which with --from-step or --from-start",
            ));
        }
        let first_step = match from {
            RetryFrom::Step(name) => Some(step_named(&steps, name)?),
            RetryFrom::Failure
            | RetryFrom::FailureDespiteLaterSteps
            | RetryFrom::Start
            | RetryFrom::Call(_) => None,
        };

        let mut past = Past::of_start(replica, old).await?;
        let stored = read_note(replica, old, Note::TurnRequest).await?;
        let stored: Option<TurnRequest> =
            stored.map(|body| prost::Message::decode(&*body)).transpose()?;
        // The checkpoint of an agent that rejoins only names work elsewhere, which has ended too.
        let may_go_on = has_steps || !(is_completed || agent.code.rejoins());
        let mut checkpoint = None;
        let mut has_progress = has_steps;
        if may_go_on {
            checkpoint = read_note(replica, old, Note::Checkpoint).await?;
            past.read_rest(replica, old).await?;
            has_progress |= checkpoint.is_some()
                || stored.as_ref().is_some_and(|it| it.wakes > 0)
                || past.answer.is_some()
                || past.was_asking
                || !past.calls.is_empty();
        }
        // This does not depend on `from`, so that all who retry one task compete for the same key.
        if !(has_progress || past.is_child || parent.is_some()) {
            return Ok(None);
        }

        let mut retried_task_ids =
            stored.as_ref().map(|it| it.retried_task_ids.clone()).unwrap_or_default();
        retried_task_ids.push(old.id.to_string());
        let mut plan = Self {
            request: past.first.clone(),
            past,
            goes_on: has_progress && (is_from_failure || first_step.is_some()),
            context_id: old.context_id.clone(),
            earlier,
            checkpoint,
            steps,
            last_step_began: 0,
            _reserved: reserved,
        };
        if plan.goes_on {
            plan.go_on(old, stored, from, first_step)?;
        } else {
            plan.start_over(stored);
            plan.earlier = plan.earlier.after(replica, old, &plan.past).await?;
        }
        if let RetryFrom::Call(request) = from {
            plan.replace_request(request);
        }
        plan.request.parent = parent.map(Box::new);
        plan.request.retried_task_ids = retried_task_ids;
        plan.request.dedupe_key = None;
        plan.request.tick = None;
        plan.request.webhook = None;
        Ok(Some(plan))
    }

    fn start_over(&mut self, stored: Option<TurnRequest>) {
        if let Some(stored) = stored.filter(|it| it.after == 0) {
            let first_task_id = String::new();
            self.request = TurnRequest { wakes: 0, wait: None, first_task_id, ..stored };
            self.request.has_timed_out = false;
        }
        self.checkpoint = None;
        for step in &mut self.steps {
            step.reopen();
            step.position = ANY_POSITION;
        }
    }

    fn replace_request(&mut self, request: &TurnRequest) {
        self.request = request.clone();
        if !request.message.context_id.is_empty() {
            self.context_id.clone_from(&request.message.context_id);
        }
        self.request.message.context_id.clone_from(&self.context_id);
        self.past.first = self.request.clone();
    }

    fn go_on(
        &mut self,
        old: &Head,
        stored: Option<TurnRequest>,
        from: &RetryFrom,
        first: Option<u32>,
    ) -> Result<()> {
        // A task that ended in format 2 has only what its log says of its last request.
        if let Some(answer) = self.past.answer.take() {
            self.request = answer;
        }
        // After a timeout, the last answer in the log may be one that the agent did not take.
        if let Some(stored) = stored.filter(|it| it.after == self.request.after || it.wakes > 0) {
            self.request = stored;
        }
        if self.request.first_task_id.is_empty() {
            self.request.first_task_id = old.id.to_string();
        }
        let is_passed =
            |it: &&PlacedStep| it.has_run() && first.is_none_or(|first| it.number < first);
        let began = self.steps.iter().filter(is_passed).map(|it| it.header.started);
        self.last_step_began = began.max().unwrap_or_default();

        let turn = LastTurn { position: self.request.after, wakes: self.request.wakes };
        let Some(first) = first else {
            // No step's error is the cause of a cancel.
            let is_canceled = old.at.state == TaskState::Canceled;
            let blamed = if is_canceled { Some(0) } else { self.past.failed_step };
            let later = reopen_failure(&mut self.steps, turn, blamed);
            let Some(later) = later.filter(|_| *from == RetryFrom::Failure) else { return Ok(()) };
            return Err(Kind::UnsupportedOperation.because(format!(
                "step {} ({:?}) of task {} began after the failed one had ended, and may have undone earlier \
                 steps; if it has not, retry that task with --despite-later-steps",
                later.number, later.header.name, old.id
            )));
        };
        let refuse = |why: &str| {
            Err(Kind::UnsupportedOperation
                .because(format!("{why} after step {first} began; use --from-start")))
        };
        if self.past.was_asking {
            return refuse("the task's turn ended with a question");
        }
        match reopen_from(&mut self.steps, turn, first)? {
            Some(0) => self.checkpoint = None,
            Some(mark) if mark != checkpoint_mark(self.checkpoint.as_deref()) => {
                return refuse("the task's state was replaced");
            }
            _ => {}
        }
        Ok(())
    }
}

async fn read_note(replica: &Replica, task: &Head, note: Note) -> Result<Option<Vec<u8>>> {
    let Some(body) = replica.store.note(task.id, note).await? else { return Ok(None) };
    Ok(Some(Subject::Note(task.id, note).checked(&body)?.into()))
}
