//! Reads everything in a store, and reports what is damaged.

use std::collections::HashMap;

use prost::Message as _;
use uuid::Uuid;

use super::memory::SavedMemory;
use super::retry::EarlierChildren;
use crate::error::{BoxError, SetupError};
use crate::proto::TaskState;
use crate::store::{
    BodyKind, Head, Inspector, LogRange, Note, Rows, StepRange, StepRow, Storage, Store,
    StoreResult, Subject,
};
use crate::task::{Phase, Run, TurnRequest, WebhookConfig};

/// How many headers of steps are read at a time.
const STEPS_AT_ONCE: u32 = 500;

/// What [`Storage::verify`] has found so far.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verification {
    /// How many tasks have been read.
    pub tasks: u64,
    /// How many tasks the store said it had when the check began.
    pub expected_tasks: u64,
    /// One line for each thing that is damaged.
    pub damage: Vec<String>,
}

impl Storage {
    /// Reads the whole store and reports what is damaged, even while its servers are running. It
    /// changes nothing, and calls `progress` as it goes.
    pub async fn verify(
        &self,
        mut progress: impl FnMut(&Verification),
    ) -> Result<Verification, SetupError> {
        let mut inspector = self.inspect().await?;
        let mut found = Verification::default();
        for part in [Part::Tasks, Part::Memories, Part::Structure] {
            match found.check(part, &mut *inspector, &mut progress).await {
                Ok(()) => {}
                Err(cause) if cause.is_permanent() => {
                    found.damage.push(format!("the store: {cause}"));
                }
                Err(cause) => {
                    return Err(SetupError::caused(
                        format!("cannot read {self}"),
                        cause.to_string(),
                    ));
                }
            }
        }
        found.damage.dedup();
        Ok(found)
    }
}

enum Part {
    Tasks,
    Memories,
    Structure,
}

impl Verification {
    async fn check(
        &mut self,
        part: Part,
        inspector: &mut dyn Inspector,
        progress: &mut impl FnMut(&Self),
    ) -> StoreResult<()> {
        match part {
            Part::Tasks => {
                let counts = inspector.store().count_by_state().await.unwrap_or_default();
                self.expected_tasks =
                    counts.iter().fold(0, |sum, it| sum.saturating_add_signed(it.1));
                while self.check_next_tasks(inspector).await? {
                    progress(self);
                }
            }
            Part::Memories => while self.check_next_memories(inspector).await? {},
            Part::Structure => {
                let lines = inspector.structure().await?;
                let lines =
                    lines.iter().flat_map(|it| it.lines()).filter(|it| !it.starts_with("***"));
                self.damage.extend(lines.map(|line| format!("the store: {line}")));
            }
        }
        Ok(())
    }

    /// Returns false once there are no more.
    async fn check_next_tasks(&mut self, inspector: &mut dyn Inspector) -> StoreResult<bool> {
        let found = inspector.next_heads().await?;
        let mut heads = Vec::new();
        if found.is_empty() {
            return Ok(false);
        }
        self.tasks += found.len() as u64;
        for head in found {
            match head {
                Ok(head) => heads.push(head),
                Err((task, reason)) => self.report(task, reason),
            }
        }
        let store = inspector.store();
        let mut logs = store.read_ahead(&heads, true).await.unwrap_or_else(|_| HashMap::new());
        for head in &heads {
            // Retention may have removed the task meanwhile.
            if let Some(reason) = damage_in_log(store, head, logs.remove(&head.id)).await?
                && store.head(head.id).await.is_ok_and(|it| it.is_some())
            {
                self.report(head.id, reason);
            }
            if inspector.has_current_format()
                && let Some(reason) = damage_in_steps(store, head.id).await?
                && store.head(head.id).await.is_ok_and(|it| it.is_some())
            {
                self.report(head.id, reason);
            }
            // The turn may have moved on since its head was read.
            if inspector.has_current_format()
                && let Some(reason) = damage_in_turn(store, head).await?
                && store.head(head.id).await.is_ok_and(|it| it.as_ref() == Some(head))
            {
                self.report(head.id, reason);
            }
        }
        if let Some((first, last)) = heads.first().zip(heads.last()) {
            for (task, kind, body) in inspector.bodies(first.id, last.id).await? {
                if let Err(cause) = check_body(task, kind, &body) {
                    self.report(task, format!("its {} cannot be read: {cause}", name_of(kind)));
                }
            }
        }
        Ok(true)
    }

    /// Returns false once there are no more.
    async fn check_next_memories(&mut self, inspector: &mut dyn Inspector) -> StoreResult<bool> {
        let memories = inspector.next_memories().await?;
        let has_any = !memories.is_empty();
        for (scope, context, stored) in memories {
            if let Err(cause) = SavedMemory::decode(Subject::Memory(&scope, &context), stored) {
                self.damage
                    .push(format!("context {context:?}: its memory cannot be read: {cause}"));
            }
        }
        Ok(has_any)
    }

    fn report(&mut self, task: Uuid, reason: String) {
        self.damage.push(format!("task {task}: {reason}"));
    }
}

/// Says why an unfinished task would never run again, or would wake at another time than it asked for.
async fn damage_in_turn(store: &dyn Store, head: &Head) -> StoreResult<Option<String>> {
    let Some(turn) = head.turn else {
        let needs_turn = head.is_task() && !head.at.state.is_settled();
        return Ok(needs_turn.then(|| "it is unfinished, but has no turn".into()));
    };
    let awaited = match store.wait_state(head.id).await {
        Err(cause) if cause.is_permanent() => {
            return Ok(Some(format!("its wait cannot be read: {cause}")));
        }
        state => state?.awaited,
    };
    let disagrees = turn.phase == Phase::Parked && awaited.is_some_and(|it| it.until != turn.due);
    if disagrees {
        // A turn whose wait is over is parked again while it waits for its conversation.
        let line = store.conversations().line(&head.scope, &head.context_id, head.id).await?;
        if line.waits_for().is_some() {
            return Ok(None);
        }
    }
    Ok(disagrees.then(|| "its timer does not agree with its wait".into()))
}

/// Names the first of a task's steps that is missing or cannot be read.
async fn damage_in_steps(store: &dyn Store, task: Uuid) -> StoreResult<Option<String>> {
    let last = match store.count_steps(task).await {
        Err(cause) if cause.is_permanent() => {
            return Ok(Some(format!("its steps cannot be read: {cause}")));
        }
        counts => counts?.last,
    };
    let mut range = StepRange { task, position: None, after: 0, limit: STEPS_AT_ONCE };
    loop {
        let rows = match store.steps(range).await {
            Err(cause) if cause.is_permanent() => {
                return Ok(Some(format!("its steps cannot be read: {cause}")));
            }
            rows => rows?,
        };
        for row in &rows {
            let number = range.after + 1;
            if row.number != number {
                return Ok(Some(format!("its step {number} is missing")));
            }
            let body = match store.step_body(task, number).await {
                Err(cause) if cause.is_permanent() => {
                    return Ok(Some(format!("its step {number} cannot be read: {cause}")));
                }
                body => body?.unwrap_or_default(),
            };
            if row.decode_header(task).and_then(|it| StepRow::decode_body(&it, &body)).is_err() {
                return Ok(Some(format!("its step {number} does not match its checksum")));
            }
            range.after = number;
        }
        if rows.len() < STEPS_AT_ONCE as usize {
            let next = range.after + 1;
            return Ok((next <= last).then(|| format!("its step {next} is missing")));
        }
    }
}

/// Says why the log is not the one that its head describes. `first_rows` may have been read ahead.
async fn damage_in_log(
    store: &dyn Store,
    head: &Head,
    mut first_rows: Option<Rows>,
) -> StoreResult<Option<String>> {
    let mut range = LogRange::whole(head, true);
    let mut state = None;
    while range.after < range.until {
        let rows = match first_rows.take() {
            Some(rows) => rows,
            None => match store.read(range).await {
                Err(cause) if cause.is_permanent() => {
                    return Ok(Some(format!("its log cannot be read: {cause}")));
                }
                rows => rows?,
            },
        };
        if rows.bodies.is_empty() {
            return Ok(Some(format!("its events from {} on are missing", range.after + 1)));
        }
        for body in rows.bodies {
            if let Err(cause) = check_run(&mut range, &mut state, &body) {
                return Ok(Some(format!("its event {} cannot be read: {cause}", range.after + 1)));
            }
        }
    }
    // The head of a retry that is still being copied has no state yet.
    let has_state = state.is_none_or(|it| it == head.at.state || !head.is_task());
    let agrees = range.after == range.until && has_state;
    Ok((!agrees).then(|| "its head does not agree with its log".into()))
}

/// Moves `range` past a row of the log, and notes the last state that the row gives its task.
fn check_run(
    range: &mut LogRange,
    state: &mut Option<TaskState>,
    body: &[u8],
) -> Result<(), BoxError> {
    let run = Run::decode(Subject::Log(range.task).checked(body)?)?;
    if run.first != range.after + 1 || run.events.is_empty() {
        return Err("it is missing".into());
    }
    for event in &run.events {
        event.update.payload()?;
        *state = event.state().or(*state);
    }
    range.after = run.last();
    Ok(())
}

fn check_body(task: Uuid, kind: BodyKind, body: &[u8]) -> Result<(), BoxError> {
    match kind {
        BodyKind::Webhook => drop(WebhookConfig::decode(Subject::Webhook(task).checked(body)?)?),
        BodyKind::Note(note) => check_note(Subject::Note(task, note), note, body)?,
        BodyKind::UnknownNote(number) => return Err(format!("its kind {number} is unknown").into()),
    }
    Ok(())
}

fn check_note(subject: Subject<'_>, note: Note, body: &[u8]) -> Result<(), BoxError> {
    match note {
        Note::TurnRequest => drop(TurnRequest::decode(subject.checked(body)?)?),
        Note::Checkpoint => check_json(subject, body)?,
        Note::RetriedAs => drop(Uuid::from_slice(subject.checked(body)?)?),
        Note::EarlierChildren => drop(EarlierChildren::decode(subject.checked(body)?)?),
        // A reader rebuilds a damaged index from the log.
        Note::StatusIndex | Note::ArtifactIndex => {}
    }
    Ok(())
}

fn check_json(subject: Subject<'_>, body: &[u8]) -> Result<(), BoxError> {
    Ok(serde_json::from_slice::<serde::de::IgnoredAny>(subject.checked(body)?).map(drop)?)
}

fn name_of(kind: BodyKind) -> &'static str {
    match kind {
        BodyKind::Webhook => "webhook",
        BodyKind::Note(Note::TurnRequest) => "request",
        BodyKind::Note(Note::Checkpoint) => "checkpoint",
        BodyKind::Note(Note::RetriedAs) => "link to its retry",
        BodyKind::Note(Note::EarlierChildren) => "list of earlier children",
        BodyKind::Note(Note::StatusIndex | Note::ArtifactIndex) => "index",
        BodyKind::UnknownNote(_) => "note",
    }
}
