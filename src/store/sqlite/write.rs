//! The statements that change the database. The caller holds a transaction around each function.

use foldhash::HashMap;
use rusqlite::{Connection, Result, params};
use uuid::Uuid;

use super::keys::{founder, key};
use super::packing::pack;
use super::sql::{all, comma_separated, run};
use super::{approvers, conversations, links, memory, read, steps, turns, waits};
use crate::proto::TaskState;
use crate::store::*;

/// The largest compressed log row that fits on one page with its task's head.
const OPENING_BYTES: usize = 3 << 10;

/// What a transaction does to `counts`, summed so that each row is written once.
#[derive(Default)]
struct CountChanges<'a>(HashMap<(&'a Scope, TaskState), i64>);

impl<'a> CountChanges<'a> {
    fn add(&mut self, scope: &'a Scope, state: TaskState, n: i64) {
        *self.0.entry((scope, state)).or_default() += n;
    }

    fn save(self, db: &Connection) -> Result<()> {
        for ((scope, state), n) in self.0.into_iter().filter(|(_, n)| *n != 0) {
            let sql = "INSERT INTO counts (scope, state, n) VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET n = n + ?3";
            run(db, sql, params![scope, state as i32, n])?;
        }
        Ok(())
    }
}

/// Returns the tasks whose writes lost a race, and how many bytes of events and notes were stored.
pub(super) fn commit(db: &Connection, batch: &Batch) -> Result<(Vec<Uuid>, usize)> {
    let mut lost = Vec::new();
    let mut bytes = 0;
    let mut counts = CountChanges::default();
    for write in &batch.writes {
        if let Some(stored) = put_task(db, write, &mut counts)? {
            bytes += stored;
            for (_, child) in &write.children {
                bytes += put_task(db, child, &mut counts)?.unwrap_or_default();
            }
            continue;
        }
        for Write { head, .. } in write.with_children() {
            if !is_stored(db, head)? {
                lost.push(head.id);
            }
        }
    }
    counts.save(db)?;
    for Cursor { key, seq, finished } in &batch.cursors {
        let sql = "UPDATE webhooks SET cursor = max(cursor, ?4), owner = iif(?5, NULL, owner)
                   WHERE task = ?1 AND id = ?2 AND version = ?3";
        run(db, sql, params![key.task.as_bytes(), key.id, key.version.0, seq, finished])?;
    }
    Ok((lost, bytes))
}

/// Whether an earlier try of the same commit has stored this head.
fn is_stored(db: &Connection, head: &Head) -> Result<bool> {
    db.prepare_cached("SELECT 1 FROM tasks WHERE key = ?1 AND version = ?2")?
        .exists([key(head.id), head.version.0])
}

/// Returns how many bytes were stored, or `None` if the write has lost a race or was stored before.
fn put_task<'a>(
    db: &Connection,
    write: &'a Write,
    counts: &mut CountChanges<'a>,
) -> Result<Option<usize>> {
    let rows: Vec<_> = write.rows.iter().map(|row| Row { body: pack(&row.body), ..*row }).collect();
    let (opening, rest) = split_opening(write, &rows);
    if conversations::loses_claim(db, write)? || !put_head(db, write, opening)? {
        return Ok(None);
    }
    put_rest(db, write, rest)?;
    if write.changes_turn() {
        turns::put(db, &write.head)?;
    }
    conversations::put(db, write)?;
    waits::put(db, write)?;
    approvers::put(db, write)?;
    let step_bytes = steps::put(db, write)?;
    counts.add(&write.head.scope, write.head.at.state, 1);
    if let Some(base) = write.base {
        counts.add(&write.head.scope, base.state, -1);
    }
    let memory = write.memory.as_ref().map(|it| &it.body);
    let notes = write.request.iter().chain(&write.checkpoint).chain(memory);
    Ok(Some(
        step_bytes + rows.iter().map(|row| &row.body).chain(notes).map(Vec::len).sum::<usize>(),
    ))
}

/// Splits off the log's first row, if it is to be stored with the head. The rest go into `events`.
fn split_opening<'a>(write: &Write, rows: &'a [Row]) -> (Option<&'a Row>, &'a [Row]) {
    // A message is stored before its agent runs, so the log usually starts in a task's second write.
    let is_log_empty = write.base.is_none_or(|base| !base.has_events);
    match rows {
        [first, rest @ ..]
            if is_log_empty && !first.only_chunks && first.body.len() <= OPENING_BYTES =>
        {
            (Some(first), rest)
        }
        rows => (None, rows),
    }
}

/// Stores the head. Returns false, and stores nothing, if the write has lost a race.
fn put_head(db: &Connection, write: &Write, opening: Option<&Row>) -> Result<bool> {
    if let Some(dedupe_key) = &write.dedupe_key
        && db
            .prepare_cached("SELECT 1 FROM dedupe_keys WHERE key = ?1")?
            .exists([&dedupe_key.key])?
    {
        return Ok(false);
    }
    if let Some(tick) = &write.tick
        && !db
            .prepare_cached("SELECT 1 FROM schedules WHERE name = ?1 AND version = ?2")?
            .exists(params![tick.schedule, tick.version])?
    {
        return Ok(false);
    }
    if let Some(webhook) = &write.webhook
        && !read::webhook_fits(db, &webhook.key)?
    {
        return Ok(false);
    }
    if let Some(memory) = &write.memory
        && !memory::is_current(db, &write.head, memory)?
    {
        return Ok(false);
    }
    let Head { id, scope, context_id, at, attempts, version, .. } = &write.head;
    let key = key(*id);
    let state = at.state as i32;
    let (opening_seq, opening) = opening.map(|row| (row.seq, &row.body)).unzip();
    let checksum = checksum::of_head(&write.head);
    let last_step = write.last_step();
    let Some(base) = write.base else {
        let is_founder = founder(context_id) == Some(key);
        let inserted = run(
            db,
            "INSERT OR IGNORE INTO tasks (key, state, stamp, seq, size, attempts, version, checksum, id, scope, context, founder, opening_seq, opening, last_step)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15)",
            params![key, state, at.stamp, at.seq, at.size, attempts, version.0, checksum, id.as_bytes(), scope, context_id, is_founder, opening_seq, opening, last_step],
        );
        return Ok(inserted? == 1);
    };
    // SQLite rewrites each index whose columns a statement sets, and a chunk changes none of them.
    if write.rows.iter().all(|row| row.only_chunks) {
        let updated = run(
            db,
            "UPDATE tasks SET seq = ?4, size = ?5, attempts = ?6, version = ?7, checksum = ?8, last_step = max(last_step, ?10)
             WHERE key = ?1 AND version = ?9 AND state = ?2 AND stamp = ?3",
            params![
                key,
                state,
                at.stamp,
                at.seq,
                at.size,
                attempts,
                version.0,
                checksum,
                base.version.0,
                last_step
            ],
        );
        if updated? == 1 {
            return Ok(true);
        }
    }
    let updated = run(
        db,
        "UPDATE tasks SET state = ?2, stamp = ?3, seq = ?4, size = ?5, attempts = ?6, version = ?7, checksum = ?8,
             opening_seq = coalesce(?10, opening_seq), opening = coalesce(?11, opening), last_step = max(last_step, ?12)
         WHERE key = ?1 AND version = ?9",
        params![key, state, at.stamp, at.seq, at.size, attempts, version.0, checksum, base.version.0, opening_seq, opening, last_step],
    );
    Ok(updated? == 1)
}

fn put_rest(db: &Connection, write: &Write, rows: &[Row]) -> Result<()> {
    let task = write.head.id.as_bytes();
    for Row { seq, only_chunks, body } in rows {
        run(
            db,
            "INSERT INTO events (task, only_chunks, seq, body) VALUES (?1, ?2, ?3, ?4)",
            params![task, only_chunks, seq, body],
        )?;
    }
    for (note, body) in [(Note::TurnRequest, &write.request), (Note::Checkpoint, &write.checkpoint)]
    {
        if let Some(body) = body {
            run(
                db,
                "INSERT OR REPLACE INTO notes (task, kind, body) VALUES (?1, ?2, ?3)",
                params![task, note as i32, body],
            )?;
        }
    }
    let is_turn_over = write.base.is_some() && write.head.turn.is_none();
    if is_turn_over && write.request.is_none() && !write.head.has_ended_badly() {
        run(
            db,
            "DELETE FROM notes WHERE task = ?1 AND kind = ?2 AND NOT EXISTS (SELECT 1 FROM steps WHERE steps.task = ?3)",
            params![task, Note::TurnRequest as i32, key(write.head.id)],
        )?;
    }
    if let Some(memory) = &write.memory {
        memory::put(db, &write.head, memory)?;
    }
    if let Some(tick) = &write.tick {
        let sql = "UPDATE schedules SET version = version + 1, position = ?2, last_tick = ?3, last_task = ?4 WHERE name = ?1";
        run(db, sql, params![tick.schedule, tick.position, tick.time, task])?;
    }
    if let Some(key) = &write.freed_key {
        run(db, "DELETE FROM dedupe_keys WHERE key = ?1 AND task = ?2", params![key, task])?;
    }
    if let Some(dedupe_key @ DedupeKey { key, task, after, stamp }) = &write.dedupe_key {
        let sql = "INSERT INTO dedupe_keys (key, task, after, stamp, checksum) VALUES (?1, ?2, ?3, ?4, ?5)";
        let checksum = checksum::of_dedupe_key(dedupe_key);
        run(db, sql, params![key, task.as_bytes(), after, stamp, checksum])?;
    }
    write.webhook.iter().try_for_each(|webhook| put_webhook(db, webhook))
}

pub(super) fn put_note(db: &Connection, task: Uuid, note: Note, body: &[u8]) -> Result<()> {
    let sql = "INSERT OR REPLACE INTO notes (task, kind, body) SELECT id, ?3, ?4 FROM tasks WHERE key = ?1 AND id = ?2";
    run(db, sql, params![key(task), task.as_bytes(), note as i32, body]).map(drop)
}

pub(super) fn delete_dedupe_key(db: &Connection, key: &[u8], stamp: i64) -> Result<()> {
    run(db, "DELETE FROM dedupe_keys WHERE key = ?1 AND stamp <= ?2", params![key, stamp]).map(drop)
}

pub(super) fn put_webhook(db: &Connection, webhook: &Webhook) -> Result<()> {
    let sql = "INSERT INTO webhooks (task, id, version, cursor, owner, body) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
               ON CONFLICT DO UPDATE SET version = ?3, body = ?6,
                   owner = iif(owner IS NULL AND cursor >= ?4, ?5, coalesce(?5, 0))";
    let Webhook { key, body, cursor, owner } = webhook;
    let owner = owner.map(|owner| owner.0);
    run(db, sql, params![key.task.as_bytes(), key.id, key.version.0, cursor, owner, body]).map(drop)
}

pub(super) fn delete_webhook(db: &Connection, task: Uuid, id: &str) -> Result<()> {
    run(db, "DELETE FROM webhooks WHERE task = ?1 AND id = ?2", params![task.as_bytes(), id])
        .map(drop)
}

pub(super) fn sweep(db: &Connection, what: Sweep, stamp: i64, limit: i64) -> Result<i64> {
    if let Sweep::Memories = what {
        let sql = "DELETE FROM memories WHERE rowid IN (
                       SELECT rowid FROM memories m WHERE stamp < ?1
                         AND NOT EXISTS (SELECT 1 FROM tasks WHERE key = m.founder AND context = m.context AND scope = m.scope)
                         AND NOT EXISTS (SELECT 1 FROM tasks WHERE founder = 0 AND context = m.context AND scope = m.scope)
                       LIMIT +?2)";
        return Ok(run(db, sql, [stamp, limit])? as i64);
    }
    if let Sweep::EmptyCounts = what {
        let sql = "DELETE FROM counts WHERE (scope, state) IN (SELECT scope, state FROM counts WHERE n = 0 LIMIT +?1)";
        return Ok(run(db, sql, [limit])? as i64);
    }
    if let Sweep::DedupeKeys = what {
        let sql = "DELETE FROM dedupe_keys WHERE key IN (SELECT key FROM dedupe_keys WHERE stamp < ?1 LIMIT +?2)";
        return Ok(run(db, sql, [stamp, limit])? as i64);
    }
    let sql = format!(
        "SELECT t.key, t.id, c.scope, c.state FROM counts c CROSS JOIN tasks t INDEXED BY tasks_by_state USING (scope, state)
         WHERE c.state IN ({}) AND t.stamp < ?1
           AND NOT EXISTS (SELECT 1 FROM turns WHERE task = t.key)
           AND NOT EXISTS (SELECT 1 FROM webhooks WHERE task = t.id AND owner IS NOT NULL)
           AND NOT EXISTS (SELECT 1 FROM links WHERE child = t.key AND is_needed)
         LIMIT +?2",
        comma_separated(&what.states())
    );
    // The heads are not checked, so that a damaged task goes at its time too.
    let tasks = all(db, &sql, [stamp, limit], |row| row.try_into())?;
    remove(db, &tasks)?;
    Ok(tasks.len() as i64)
}

/// Removes tasks, each given by its key, id, scope and state.
pub(super) fn remove(db: &Connection, tasks: &[(i64, Vec<u8>, Scope, i32)]) -> Result<()> {
    let mut counts = CountChanges::default();
    for (key, id, scope, state) in tasks {
        run(db, "DELETE FROM tasks WHERE key = ?1", [key])?;
        run(db, "DELETE FROM waits WHERE task = ?1", [key])?;
        run(db, "DELETE FROM steps WHERE task = ?1", [key])?;
        run(db, "DELETE FROM approvers WHERE task = ?1", [key])?;
        for child in links::forget(db, *key)? {
            steps::fold_usage(db, child)?;
        }
        steps::fold_usage(db, *key)?;
        for table in ["events", "notes", "webhooks"] {
            run(db, &format!("DELETE FROM {table} WHERE task = ?1"), [id])?;
        }
        counts.add(scope, state_from(*state), -1);
    }
    counts.save(db)
}
