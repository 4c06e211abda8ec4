//! Reading the steps of any caller's task.

use std::sync::Arc;

use super::usage::to_usage;
use super::{Admin, LARGEST_PAGE, Operator, bad_page_token, page_size, time_of};
use crate::error::{Error, Kind, Result};
use crate::proto::TaskState;
use crate::proto::admin::*;
use crate::store::{ANY_POSITION, Head, StepRange, StepRow};
use crate::task::{Phase, StepHeader, StepStatus};

/// How many characters of an input, an output or an error a list has.
const EXCERPT: usize = 500;

/// A page ends once this many bytes of bodies have been read for it, one body at a time.
const BYTES_PER_PAGE: u64 = 16 << 20;

/// A task, with what is needed to say how its steps stand.
struct SteppedTask {
    head: Head,
    /// The position of the message whose turn has not ended.
    position: Option<i64>,
    /// The number of the step whose error has failed the task, or 0.
    failed_step: u32,
}

impl Admin {
    pub(super) async fn list_steps(
        self: &Arc<Self>,
        operator: &Operator,
        request: ListStepsRequest,
    ) -> Result<ListStepsResponse> {
        let size = page_size(request.page_size)?;
        let after = match &*request.page_token {
            "" => 0,
            token => token.parse().map_err(|_| bad_page_token())?,
        };
        let head = self.head(operator, &request.id).await?;
        let rows = self.step_rows(&head, after, size as u32 + 1).await?;
        if rows.is_empty() {
            return Ok(ListStepsResponse::default());
        }
        let task = self.stepped_task(operator, &request.id).await?;
        let mut steps = Vec::new();
        let mut bytes = 0;
        for row in rows.iter().take(size) {
            let mut step = self.step_with_content(operator, &task, row).await?;
            bytes += (step.input.len() + step.output.len() + step.error.len()) as u64;
            cut(&mut step);
            steps.push(step);
            if bytes >= BYTES_PER_PAGE {
                break;
            }
        }
        let last = steps.last().filter(|_| steps.len() < rows.len());
        let next_page_token = last.map(|step| step.number.to_string()).unwrap_or_default();
        Ok(ListStepsResponse { steps, next_page_token })
    }

    pub(super) async fn get_step(
        self: &Arc<Self>,
        operator: &Operator,
        request: GetStepRequest,
    ) -> Result<Step> {
        let task = self.stepped_task(operator, &request.id).await?;
        let rows = self.step_rows(&task.head, request.number.saturating_sub(1), 1).await?;
        let row = rows.first().filter(|row| row.number == request.number);
        let row = row.ok_or_else(|| Error::invalid("number", "names no step of this task"))?;
        self.step_with_content(operator, &task, row).await
    }

    /// Reads all of the task's headers, and no body.
    pub(super) async fn step_summary(
        &self,
        operator: &Operator,
        id: &str,
    ) -> Result<Option<StepSummary>> {
        let head = self.head(operator, id).await?;
        let usage = async |with_descendants| {
            let sums = self.store().usage_of_task(head.id, with_descendants).await?;
            Ok::<_, Error>(sums.into_iter().map(to_usage).collect())
        };
        let mut summary = StepSummary {
            usage: usage(false).await?,
            usage_with_descendants: usage(true).await?,
            ..StepSummary::default()
        };
        let mut rows = self.step_rows(&head, 0, LARGEST_PAGE).await?;
        if rows.is_empty() {
            return Ok((!summary.usage_with_descendants.is_empty()).then_some(summary));
        }
        let task = self.stepped_task(operator, id).await?;
        while let Some(last) = rows.last().map(|row| row.number) {
            for row in &rows {
                add_to_summary(&mut summary, task.describe(row).0);
            }
            rows = self.step_rows(&head, last, LARGEST_PAGE).await?;
        }
        Ok(Some(summary))
    }

    async fn step_rows(&self, head: &Head, after: u32, limit: u32) -> Result<Vec<StepRow>> {
        let range = StepRange { task: head.id, position: None, after, limit };
        Ok(self.replica().store.steps(range).await?)
    }

    /// A task whose log or request is damaged still shows its steps.
    async fn stepped_task(&self, operator: &Operator, id: &str) -> Result<SteppedTask> {
        let head = self.head(operator, id).await?;
        let tasks = self.tasks(operator);
        let mut task = SteppedTask { head, position: None, failed_step: 0 };
        let rest = async {
            if task.head.turn.is_some() {
                task.position = tasks.position_of_turn(&task.head).await?;
            }
            if task.head.at.state == TaskState::Failed {
                let event = tasks.event(&task.head, task.head.at.seq).await?;
                task.failed_step = event.failed_step.unwrap_or_default();
            }
            Ok::<_, Error>(())
        };
        match rest.await {
            Err(error) if error.kind != Kind::Damaged => Err(error),
            _ => Ok(task),
        }
    }

    async fn step_with_content(
        &self,
        operator: &Operator,
        task: &SteppedTask,
        row: &StepRow,
    ) -> Result<Step> {
        let (mut step, header) = task.describe(row);
        let Some(header) = header else { return Ok(step) };
        let mut reserved = self.handler.reserve_for(&operator.name);
        let reader = &self.replica().reader;
        match reader.step_body(task.head.id, row.number, &header, &mut reserved).await {
            Err(error) if error.kind == Kind::Damaged => step.set_state(StepState::Damaged),
            body => {
                let body = body?;
                let error = body.error.unwrap_or_default();
                step.input = body.input;
                step.output = body.output;
                step.error_type = error.error_type;
                step.error = error.message;
            }
        }
        Ok(step)
    }
}

impl SteppedTask {
    /// The step without its content, and its header unless that is damaged.
    fn describe(&self, row: &StepRow) -> (Step, Option<StepHeader>) {
        let mut step = Step { number: row.number, ..Step::default() };
        let Ok(header) = row.decode_header(self.head.id) else {
            step.set_state(StepState::Damaged);
            return (step, None);
        };
        let state = self.state_of(&header, row.position);
        let has_outcome = !matches!(header.status(), StepStatus::Running | StepStatus::Reopened);
        let tokens = header.usage.iter().map(|usage| StepTokens {
            model: usage.model.clone(),
            input_tokens: usage.input_tokens,
            output_tokens: usage.output_tokens,
        });
        let step = Step {
            parent: header.parent,
            message_sequence: if row.position == ANY_POSITION { 0 } else { row.position + 1 },
            name: header.name.clone(),
            key: header.key.clone(),
            state: state.into(),
            tries: header.tries,
            start_time: time_of(header.started),
            end_time: time_of(header.ended).filter(|_| has_outcome),
            due_time: time_of(header.due).filter(|_| state == StepState::Pausing),
            tokens: tokens.collect(),
            failed_task: row.number == self.failed_step,
            is_inherited: header.is_inherited,
            idempotency_key: header.idempotency_key.clone(),
            ..step
        };
        (step, Some(header))
    }

    fn state_of(&self, header: &StepHeader, position: i64) -> StepState {
        let turn = self.head.turn.filter(|_| self.position == Some(position));
        let phase = turn.map(|turn| turn.phase);
        let is_of_this_attempt = !header.is_inherited && header.attempt == self.head.attempts;
        match header.status() {
            _ if header.is_only_usage => StepState::Usage,
            StepStatus::Done => StepState::Done,
            StepStatus::Failed => StepState::Failed,
            StepStatus::Reopened => StepState::Reopened,
            StepStatus::Running if phase == Some(Phase::Running) && is_of_this_attempt => {
                StepState::Running
            }
            StepStatus::Pausing if phase.is_some_and(|it| it != Phase::Canceling) => {
                StepState::Pausing
            }
            StepStatus::Running | StepStatus::Pausing => StepState::Unfinished,
        }
    }
}

fn add_to_summary(summary: &mut StepSummary, step: Step) {
    if step.state() != StepState::Usage {
        summary.count += 1;
    }
    let due = |step: &Step| step.due_time.and_then(|time| time.to_system_time());
    let is_due_first = summary.pausing_step.as_ref().is_none_or(|other| due(&step) < due(other));
    if step.failed_task {
        summary.failed_step = Some(step);
    } else if step.state() == StepState::Pausing && is_due_first {
        summary.pausing_step = Some(step);
    }
}

/// Each excerpt is a new string, so that the memory of the whole text is freed.
fn cut(step: &mut Step) {
    for text in [&mut step.input, &mut step.output, &mut step.error_type, &mut step.error] {
        if let Some((end, _)) = text.char_indices().nth(EXCERPT) {
            *text = text[..end].to_owned();
            step.is_cut = true;
        }
    }
}
