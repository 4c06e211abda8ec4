//! Passes a batch as arguments to the function in `functions/commit/commit.sql`.

use std::time::Duration;

use prost::Message as _;
use uuid::Uuid;

use super::Postgres;
use super::call::RowArray;
use super::pool::{STATEMENT_TIMEOUT, column};
use super::rows::stored_checksum;
use crate::proto::TaskState;
use crate::store::*;
use crate::task::{ChildCounts, WaitChange};

/// The slowest transfer rate that the timeout of a large commit allows for.
const BYTES_PER_SECOND: usize = 2 << 20;

/// Pushes the rows that one write adds to an argument.
type Push = fn(&mut RowArray, &Write) -> StoreResult<()>;

/// The arguments that the writes fill, each with its row type.
const ARGUMENTS: [(&str, &str, Push); 16] = [
    ("writes", "a2ad_write", push_head),
    ("lines", "a2ad_line_change", super::conversations::push_line_change),
    ("approvers", "a2ad_approvers", push_approvers),
    ("events", "a2ad_events", push_events),
    ("notes", "a2ad_notes", push_notes),
    ("steps", "a2ad_steps", push_steps),
    ("usage", "a2ad_usage", push_usage),
    ("dedupe_keys", "a2ad_dedupe_keys", push_dedupe_key),
    ("freed_keys", "a2ad_task_bytes", push_freed_key),
    ("ticks", "a2ad_tick", push_tick),
    ("memories", "a2ad_memory_write", push_memory),
    ("links", "a2ad_new_link", push_links),
    ("adoptions", "a2ad_adoption", push_adoptions),
    ("waits", "a2ad_wait_change", push_wait),
    ("for_parents", "a2ad_change_for_parent", push_change_for_parent),
    ("webhooks", "a2ad_webhooks", push_webhook),
];

impl Postgres {
    pub(super) async fn commit_batch(&self, batch: &Batch) -> StoreResult<Vec<Uuid>> {
        if batch.writes.is_empty() && batch.cursors.is_empty() {
            return Ok(Vec::new());
        }
        let writes = Vec::from_iter(batch.writes.iter().flat_map(Write::with_children));
        let mut arguments = self.arguments().await?;
        arguments.value("me", self.replica.0);
        arguments.value("count_slot", self.slot());
        arguments.value("webhook_limit", WEBHOOKS_PER_TASK);
        arguments.value("terminal", states(TaskState::is_terminal));
        arguments.value("interrupted", states(TaskState::is_interrupted));
        for (name, row_type, push) in ARGUMENTS {
            arguments
                .rows(name, row_type, |rows| writes.iter().try_for_each(|it| push(rows, it)))?;
        }
        arguments.rows("cursors", "a2ad_cursor", |rows| push_cursors(rows, &batch.cursors))?;

        let bytes: usize = writes.iter().copied().map(body_bytes).sum();
        let limit = STATEMENT_TIMEOUT + Duration::from_secs((bytes / BYTES_PER_SECOND) as u64);
        let sql = format!("SELECT unnest(a2ad_commit({}))", arguments.text());
        Ok(column(&self.call_within(limit, &sql, &arguments).await?, |row| row.get(0)))
    }
}

fn body_bytes(write: &Write) -> usize {
    let memory = write.memory.as_ref().map(|it| &it.body);
    let notes = write.request.iter().chain(&write.checkpoint).chain(memory);
    let bodies = write.rows.iter().map(|row| &row.body).chain(notes).map(Vec::len);
    bodies.chain(write.steps.iter().map(StepRow::size)).sum()
}

fn push_head(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    let Write { head, base, .. } = write;
    rows.push(&[
        &head.id,
        &&*head.scope.agent,
        &&*head.scope.caller,
        &&*head.context_id,
        &(head.at.state as i32),
        &head.at.stamp,
        &head.at.seq,
        &head.at.size,
        &head.attempts.cast_signed(),
        &head.version.0,
        &stored_checksum(checksum::of_head(head)),
        &base.map(|base| base.version.0),
        &base.map(|base| base.state as i32),
        &head.has_ended(),
        &write.changes_turn(),
        &head.turn.map(|turn| turn.phase as i32),
        &head.turn.and_then(|turn| turn.due),
        &head.owner().map(|owner| owner.0),
        &head.turn.map(|turn| turn.losses.counted.cast_signed()),
        &head.turn.map(|turn| turn.losses.is_suspect),
        &head.turn.map(|turn| turn.losses.is_resumable),
        &i64::from(write.last_step()),
    ])
}

fn push_events(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    for Row { seq, only_chunks, body } in &write.rows {
        rows.push(&[&write.head.id, only_chunks, seq, body])?;
    }
    Ok(())
}

/// A row with an empty name removes the approvers of a question that has closed.
fn push_approvers(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    let removal = write.closes_question().then_some("");
    for approver in removal.into_iter().chain(write.approvers.iter().map(String::as_str)) {
        rows.push(&[&approver, &&*write.head.scope.agent, &write.head.id])?;
    }
    Ok(())
}

fn push_notes(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    for (note, body) in [(Note::TurnRequest, &write.request), (Note::Checkpoint, &write.checkpoint)]
    {
        if let Some(body) = body {
            rows.push(&[&write.head.id, &(note as i32), body])?;
        }
    }
    Ok(())
}

fn push_steps(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    for StepRow { number, position, header, body } in &write.steps {
        rows.push(&[&write.head.id, &i64::from(*number), position, header, body])?;
    }
    Ok(())
}

fn push_usage(rows: &mut RowArray, Write { head, usage, .. }: &Write) -> StoreResult<()> {
    for UsageRow { stamp, usage } in usage {
        rows.push(&[
            &head.id,
            stamp,
            &&*head.scope.agent,
            &&*head.scope.caller,
            &&*usage.model,
            &usage.input_tokens.cast_signed(),
            &usage.output_tokens.cast_signed(),
        ])?;
    }
    Ok(())
}

fn push_dedupe_key(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    let Some(key) = &write.dedupe_key else { return Ok(()) };
    let checksum = stored_checksum(checksum::of_dedupe_key(key));
    rows.push(&[&key.key, &key.task, &key.after, &key.stamp, &checksum])
}

fn push_freed_key(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    let Some(key) = &write.freed_key else { return Ok(()) };
    rows.push(&[&write.head.id, key])
}

fn push_tick(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    let Some(tick) = &write.tick else { return Ok(()) };
    rows.push(&[&write.head.id, &&*tick.schedule, &tick.version, &tick.time, &tick.position])
}

fn push_memory(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    let Some(memory) = &write.memory else { return Ok(()) };
    let head = &write.head;
    rows.push(&[
        &head.id,
        &&*head.context_id,
        &&*head.scope.agent,
        &&*head.scope.caller,
        &head.at.stamp,
        &memory.base.map(|base| base.0),
        &memory.version.0,
        &memory.number,
        &memory.body,
    ])
}

fn push_links(rows: &mut RowArray, parent: &Write) -> StoreResult<()> {
    for (link, Write { head: child, .. }) in &parent.children {
        rows.push(&[
            &child.id,
            &parent.head.id,
            &link.root,
            &&*link.key,
            &&*child.scope.agent,
            &link.fingerprint,
            &link.detached,
            &Subject::Ancestry(child.id).with_checksum(&link.ancestry.encode_to_vec()),
        ])?;
    }
    Ok(())
}

fn push_adoptions(rows: &mut RowArray, parent: &Write) -> StoreResult<()> {
    for child in &parent.adopted {
        rows.push(&[
            &child.id,
            &parent.head.id,
            &child.root,
            &&*child.key,
            &&*child.agent,
            &child.fingerprint,
            &child.detached,
            &Subject::Ancestry(child.id).with_checksum(&child.ancestry.encode_to_vec()),
            &child.is_news,
        ])?;
    }
    Ok(())
}

fn push_wait(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    let task = write.head.id;
    let (awaited, mark, woken_by, seen) = match write.wait {
        None => return Ok(()),
        Some(WaitChange::Begin { awaited, mark }) => (Some(awaited), mark, None, None),
        Some(WaitChange::End { woken_by, seen }) => (None, None, Some(woken_by), Some(seen)),
    };
    rows.push(&[
        &task,
        &awaited.map(|awaited| awaited.children as i32),
        &awaited.and_then(|awaited| awaited.until),
        &awaited.map(|awaited| stored_checksum(checksum::of_wait(task, awaited))),
        &mark.map(|mark| mark.all),
        &mark.map(|mark| mark.questions),
        &woken_by.map(|it| it.number()),
        &seen.map(|seen| seen.all),
        &seen.map(|seen| seen.questions),
    ])
}

fn push_change_for_parent(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    let Some(ChildCounts { working, asking, news }) = write.change_for_parent() else {
        return Ok(());
    };
    rows.push(&[&write.head.id, &working, &asking, &news.all, &news.questions])
}

fn push_webhook(rows: &mut RowArray, write: &Write) -> StoreResult<()> {
    let Some(Webhook { key, body, cursor, owner }) = &write.webhook else { return Ok(()) };
    rows.push(&[&key.task, &&*key.id, &key.version.0, cursor, &owner.map(|owner| owner.0), body])
}

fn push_cursors(rows: &mut RowArray, cursors: &[Cursor]) -> StoreResult<()> {
    for Cursor { key, seq, finished } in cursors {
        rows.push(&[&key.task, &&*key.id, &key.version.0, seq, finished])?;
    }
    Ok(())
}
