//! Fills a retry's draft with the old task's log and steps, and gives it its turn.

use std::collections::{HashMap, HashSet};

use prost::Message as _;

use super::children::inherit;
use super::draft::Draft;
use super::past::events;
use super::plan::Plan;
use crate::error::{Error, Result};
use crate::proto::stream_response::Payload;
use crate::proto::{TaskState, Update};
use crate::runtime::clock;
use crate::runtime::conversation::Arrival;
use crate::store::{AdoptedChild, Head, LineEntry, Note, StepRow, StoredTurn, Subject};
use crate::task::{
    AwaitedChildren, CHILD_KEY_PREFIX, Change, Event, Losses, News, Phase, PlacedStep, Position,
    Progress, Status, StepBody, StepStatus, Terms, TurnRequest, WaitChange, WaitState, WokenBy,
    mark_retry,
};

pub(super) async fn copy(draft: &mut Draft<'_>, old: &Head, mut plan: Plan) -> Result<()> {
    let replica = draft.replica;
    let id = draft.id();
    let has_past = plan.goes_on || !plan.steps.is_empty() || !plan.earlier.children.is_empty();
    let is_resumable =
        plan.checkpoint.is_some() || plan.steps.iter().any(|it| !it.header.is_only_usage);
    for step in std::mem::take(&mut plan.steps) {
        copy_step(draft, old, step).await?;
    }
    if !plan.earlier.children.is_empty() {
        for child in &mut plan.earlier.children {
            child.key = draft.renamed(&child.key);
        }
        plan.earlier.store(replica, id).await?;
    }
    let mut children = if plan.goes_on { inherit(draft, old, &plan).await? } else { Vec::new() };

    // The history says which task this retries. The agent gets its message as it was, since its steps
    // and calls may be made of that.
    let mut first = TurnRequest { parent: plan.request.parent.clone(), ..plan.past.first };
    mark_retry(&mut first.message, &old.id.to_string());
    let limit = replica.writer.task_size_limit;
    let mut progress = Progress::new(id.to_string(), plan.context_id, draft.at, limit);
    draft.add_event(progress.advance(Change::Create(first.into()), replica.stamps.next())?).await?;
    if plan.goes_on {
        copy_log(draft, old, &children).await?;
        progress.at = Position { state: plan.past.state, stamp: replica.stamps.next(), ..draft.at };
    }

    let has_turn = !(plan.goes_on && plan.past.was_asking);
    let waits = replica.store.wait_state(old.id).await?;
    let old_children: HashSet<_> = plan.past.calls.values().map(|call| call.child).collect();
    let has_new_tries = children.iter().any(|it| !old_children.contains(&it.id));
    let wait = wait_of(&plan.request, &waits, old, has_new_tries).filter(|_| has_turn);
    let is_parked = matches!(wait, Some(WaitChange::Begin { .. }));
    let waits_again = is_parked && waits.woken_by.is_some();
    if !waits_again && (waits.woken_by.is_none() || waits.children.news.all > waits.seen.all) {
        for child in &mut children {
            child.is_news = true;
        }
    }
    // Only a turn that has been started before looks for what an earlier run has left.
    let attempts = if has_past { old.attempts.max(1) } else { 0 };
    if plan.goes_on && has_turn {
        let state = if is_parked { TaskState::Working } else { TaskState::Submitted };
        progress.attempt = attempts;
        let status = Change::Status(Status::new(state, None));
        draft.add_event(progress.advance(status, replica.stamps.next())?).await?;
    }

    let mut last = draft.take_piece();
    last.head.at = progress.at;
    last.head.attempts = attempts;
    let note = |note, content: &[u8]| Subject::Note(id, note).with_checksum(content);
    let terms = if has_turn { Terms::default() } else { plan.past.terms };
    last.approvers = terms.approvers;
    if has_turn || terms.deadline.is_some() {
        let (phase, due) = match wait {
            _ if !has_turn => (Phase::Parked, terms.deadline),
            Some(WaitChange::Begin { awaited, .. }) => (Phase::Parked, awaited.until),
            _ => (Phase::Queued, Some(replica.stamps.next())),
        };
        let losses = Losses { is_resumable, ..Losses::default() };
        last.head.turn = Some(StoredTurn { phase, due, owner: None, losses });
        let agent = replica.agents.get(&old.scope.agent);
        let entry = agent.and_then(|it| it.line_entry(Arrival::Accepted));
        // A child's next try is linked to its parent only later.
        let depth = plan.request.parent.as_ref().map_or(0, |parent| parent.depth);
        last.line_entry = entry.map(|entry| LineEntry { depth, ..entry });
        if !plan.request.message.task_id.is_empty() {
            plan.request.message.task_id = id.to_string();
        }
        last.request = Some(note(Note::TurnRequest, &plan.request.encode_to_vec()));
    }
    last.checkpoint = plan.checkpoint.map(|json| note(Note::Checkpoint, &json));
    last.wait = wait;
    last.adopted = children;
    // What was read of a task that has been removed meanwhile may be incomplete.
    replica.store.head(old.id).await?.ok_or_else(Error::task_not_found)?;
    draft.finish(last).await
}

/// What becomes of the wait that came before the old task's last turn, if one did.
fn wait_of(
    request: &TurnRequest,
    waits: &WaitState,
    old: &Head,
    has_new_tries: bool,
) -> Option<WaitChange> {
    if request.wakes == 0 {
        return None;
    }
    let woken = |woken_by| Some(WaitChange::End { woken_by, seen: News::default() });
    let Some(wait) = &request.wait else { return woken(waits.woken_by.unwrap_or(WokenBy::Timer)) };
    let mut awaited = wait.awaited();
    let is_for_children = awaited.children != AwaitedChildren::None;
    let is_early = awaited.until.is_some_and(|until| until > old.at.stamp);
    match waits.woken_by {
        None => {}
        Some(WokenBy::Timer) if is_early => {}
        // The turn counts on what ended its wait, and that has to happen again.
        Some(_) if is_for_children && has_new_tries => {
            awaited.until = wait.until.map(|until| clock().saturating_add(until - wait.began));
        }
        Some(woken_by) => return woken(woken_by),
    }
    // This mark is reached at once, so whoever acquires the turn looks at the children.
    Some(WaitChange::Begin { awaited, mark: is_for_children.then(News::default) })
}

async fn copy_step(draft: &mut Draft<'_>, old: &Head, step: PlacedStep) -> Result<()> {
    let PlacedStep { number, position, mut header } = step;
    let reader = &draft.replica.reader;
    let mut reserved = reader.budget.open(&old.scope.caller);
    let mut body = reader.step_body(old.id, number, &header, &mut reserved).await?;
    if header.status() == StepStatus::Reopened {
        body = StepBody { input: body.input, ..StepBody::default() };
        header.body_size = body.encoded_len() as u64;
    }
    header.is_inherited = true;
    draft.add_step(StepRow::new(draft.id(), number, position, &header, Some(&body))).await
}

/// Copies the events between the first and the ending. Each keeps its number, and so each message its position.
async fn copy_log(draft: &mut Draft<'_>, old: &Head, children: &[AdoptedChild]) -> Result<()> {
    let by_name = |child| (name_of(child), child);
    let children: HashMap<_, _> = children.iter().map(by_name).collect();
    let mut events = events(draft.replica, old);
    events.next().await?;
    for _ in 2..old.at.seq {
        let mut event = events.next().await?;
        if !event.is_artifact() {
            readdress(&mut event, draft, &children)?;
        }
        draft.add_event(event).await?;
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}

fn name_of(child: &AdoptedChild) -> String {
    format!("{CHILD_KEY_PREFIX}{}", child.key)
}

/// Makes a status name the new task and its children.
fn readdress(
    event: &mut Event,
    draft: &Draft<'_>,
    children: &HashMap<String, &AdoptedChild>,
) -> Result<()> {
    let Some(Payload::StatusUpdate(mut update)) = event.update.payload()? else { return Ok(()) };
    let said = update.status.as_mut().and_then(|status| status.message.as_mut());
    for message in said.into_iter().chain(event.answer.as_deref_mut()) {
        message.task_id = draft.id().to_string();
    }
    if let Some(metadata) = &mut update.metadata {
        for name in Vec::from_iter(metadata.0.fields.keys().cloned()) {
            let Some(child) = children.get(&draft.renamed(&name)) else { continue };
            metadata.0.fields.remove(&name);
            let link = serde_json::json!({"taskId": child.id.to_string(), "agent": &*child.agent});
            metadata.insert(name_of(child), link);
        }
    }
    event.update = Update::from(&Payload::StatusUpdate(update));
    Ok(())
}
