//! Parked tasks, and the ties between parents and children.

use rusqlite::{Connection, OptionalExtension, Result, params};
use uuid::Uuid;

use super::keys::key;
use super::read::{self, to_head};
use super::sql::{all, comma_separated, run};
use crate::proto::TaskState;
use crate::store::*;

/// Stores what a write that has won does to its own wait, to its parent's and to its children.
pub(super) fn put(db: &Connection, write: &Write) -> Result<()> {
    let task = key(write.head.id);
    let state = write.head.at.state;
    if write.wait.is_some() || !write.children.is_empty() {
        let sql =
            "INSERT INTO waits (task, tenant, working, awaited, until, caller) VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                   ON CONFLICT DO UPDATE SET working = working + ?3, awaited = ?4, until = ?5";
        let (awaited, until) = write.wait.map(|it| (it.children as i32, it.until)).unzip();
        let tenant = &*write.head.scope.tenant;
        let calls = write.children.len() as i64;
        run(
            db,
            sql,
            params![task, tenant, calls, awaited, until.flatten(), &*write.head.scope.caller],
        )?;
    }
    for (link, child) in &write.children {
        let sql = "INSERT INTO children VALUES (?1, ?2, ?3, ?4)";
        run(db, sql, params![key(child.head.id), task, link.key, link.detached])?;
        run(
            db,
            "UPDATE waits SET descendants = descendants + 1 WHERE task = ?1",
            [key(link.root)],
        )?;
    }
    for (child, body) in write.ancestry_notes() {
        super::write::put_note(db, child, Note::Ancestry, &body)?;
    }
    if let Some(before) = write.settled_change_from() {
        let sql = "UPDATE waits SET working = working + ?2, asking = asking + ?3,
                       has_news = has_news OR ?4, has_question = has_question OR ?5
                   WHERE task = (SELECT parent FROM children WHERE child = ?1)";
        let gained = |is: fn(TaskState) -> bool| i32::from(is(state)) - i32::from(is(before));
        let working = -gained(TaskState::is_settled);
        let asking = gained(TaskState::is_interrupted);
        run(db, sql, params![task, working, asking, state.is_settled(), state.is_interrupted()])?;
    }
    if state.is_terminal()
        && (write.base.is_some() || !write.children.is_empty())
        && run(db, "UPDATE waits SET awaited = NULL, until = NULL WHERE task = ?1", [task])? > 0
    {
        run(db, "DELETE FROM waits WHERE task = ?1 AND descendants = 0", [task])?;
        let sql = format!(
            "INSERT INTO orphans SELECT child, substr(scope, 1, instr(scope, '/') - 1), 0
             FROM children CROSS JOIN tasks ON key = child
             WHERE parent = ?1 AND NOT detached AND state NOT IN ({})",
            comma_separated(&states(TaskState::is_terminal))
        );
        run(db, &sql, [task])?;
        run(db, "DELETE FROM children WHERE parent = ?1", [task])?;
    }
    Ok(())
}

/// The first waits that are due for each agent that is ready, except those of its busy callers.
fn due_waits(db: &Connection, query: &DueQuery, most: i64) -> Result<Vec<i64>> {
    let sql = "SELECT task FROM waits WHERE tenant = ?1 AND due <= ?2
                 AND tenant || '/' || caller NOT IN (SELECT value FROM json_each(?4)) ORDER BY due LIMIT +?3";
    let busy = serde_json::Value::from(query.busy_names()).to_string();
    let of_tenant = |tenant| all(db, sql, params![tenant, query.now, most, busy], |row| row.get(0));
    Ok(query.ready.iter().map(of_tenant).collect::<Result<Vec<_>>>()?.concat())
}

fn due_orphans(db: &Connection, query: &DueQuery, most: i64) -> Result<Vec<i64>> {
    let sql = "SELECT task FROM orphans WHERE tenant = ?1 AND due <= ?2 ORDER BY due LIMIT +?3";
    let of_tenant = |tenant| all(db, sql, params![tenant, query.now, most], |row| row.get(0));
    Ok(query.served.iter().map(of_tenant).collect::<Result<Vec<_>>>()?.concat())
}

pub(super) fn is_any_due(db: &Connection, query: &DueQuery) -> Result<bool> {
    Ok(!due_waits(db, query, 1)?.is_empty() || !due_orphans(db, query, 1)?.is_empty())
}

pub(super) fn take_due(db: &Connection, me: Replica, query: &DueQuery) -> Result<DueWork> {
    let mut work = DueWork::default();
    for task in due_waits(db, query, CLAIM_LIMIT)? {
        let sql = "UPDATE waits SET was_woken_by_children = due = 0, awaited = NULL, until = NULL,
                       has_news = has_news AND awaited = 0, has_question = has_question AND awaited = 0
                   WHERE task = ?1";
        run(db, sql, [task])?;
        let sql =
            "UPDATE tasks SET owner = ?2, version = ?3, attempt = 0 WHERE key = ?1 RETURNING *";
        work.woken.extend(read::heads(db, sql, [task, me.0, Version::random().0], 1)?);
    }
    for task in due_orphans(db, query, CLAIM_LIMIT)? {
        let mut heads = read::heads(db, "SELECT * FROM tasks WHERE key = ?1", [task], 1)?;
        heads.retain(|head| !head.at.state.is_terminal());
        match heads.is_empty() {
            true => run(db, "DELETE FROM orphans WHERE task = ?1", [task])?,
            false => {
                run(db, "UPDATE orphans SET due = ?2 WHERE task = ?1", [task, query.retry_at])?
            }
        };
        work.orphans.extend(heads);
    }
    Ok(work)
}

pub(super) fn children(db: &Connection, parent: Uuid) -> Result<Vec<(String, Head)>> {
    let sql =
        "SELECT tasks.*, call_key FROM children CROSS JOIN tasks ON key = child WHERE parent = ?1";
    all(db, sql, [key(parent)], |row| Ok((row.get("call_key")?, to_head(row)?)))
}

/// Unties up to `limit` detached children that ended before `stamp`, so that a sweep can remove them.
pub(super) fn release_detached(db: &Connection, stamp: i64, limit: i64) -> Result<()> {
    let sql = format!(
        "DELETE FROM children WHERE child IN (
             SELECT child FROM children CROSS JOIN tasks ON key = child
             WHERE detached AND state IN ({}) AND stamp < ?1 LIMIT +?2)",
        comma_separated(&states(TaskState::is_terminal))
    );
    run(db, &sql, [stamp, limit]).map(drop)
}

pub(super) fn summary(db: &Connection, task: Uuid) -> Result<WaitSummary> {
    db.prepare_cached("SELECT was_woken_by_children, descendants FROM waits WHERE task = ?1")?
        .query_row([key(task)], |row| {
            Ok(WaitSummary { was_woken_by_children: row.get(0)?, descendants: row.get(1)? })
        })
        .optional()
        .map(Option::unwrap_or_default)
}
