//! Handing out stored work. Each query names its index, and reads no further than what it takes.
//!
//! A phase is a literal in these statements, since only then does SQLite use a partial index:
//! 1 is queued, and 3 is parked.

mod queue;
#[cfg(test)]
mod tests;

use rusqlite::{Connection, Params, Result, params};

use super::read::{self, to_webhook_key};
use super::sql::{all, run};
use crate::store::*;

/// Answers by reading alone, or returns `None` if there is something to queue or to take. It does
/// not look for lost work.
pub(super) fn if_idle(db: &Connection, demand: &Demand) -> Result<Option<Work>> {
    if !timed_out(db, demand.now, 1)?.is_empty()
        || !at_mark(db, 1)?.is_empty()
        || !due_orphans(db, demand, 1)?.is_empty()
    {
        return Ok(None);
    }
    let mut work = Work::default();
    for agent in &demand.agents {
        let waiting = queue::count(db, agent)?;
        if waiting > 0 && !queue::next(db, agent, agent.slots.min(1))?.is_empty() {
            return Ok(None);
        }
        work.agents.push(AgentWork { turns: Vec::new(), waiting });
    }
    Ok(Some(work))
}

/// The caller holds a transaction.
pub(super) fn acquire(db: &Connection, me: ReplicaId, demand: &Demand) -> Result<Work> {
    let mut work = Work::default();
    if demand.lists_own {
        list_own(db, me, &mut work)?;
    }
    work.has_more = queue_parked(db, demand.now)?;
    for agent in &demand.agents {
        let turns = take(db, me, &queue::next(db, agent, agent.slots)?)?;
        work.agents.push(AgentWork { turns, waiting: queue::count(db, agent)? });
    }
    if demand.takes_over {
        take_over(db, me, demand, &mut work)?;
    }
    hand_out_orphans(db, demand, &mut work)?;
    Ok(work)
}

fn task_keys(db: &Connection, sql: &str, values: impl Params) -> Result<Vec<i64>> {
    all(db, sql, values, |row| row.get(0))
}

fn is_at_limit<T>(found: &[T]) -> bool {
    found.len() as i64 >= ACQUIRE_LIMIT
}

fn list_own(db: &Connection, me: ReplicaId, work: &mut Work) -> Result<()> {
    let sql = "SELECT task FROM turns INDEXED BY turns_by_owner WHERE owner = ?1";
    for task in task_keys(db, sql, [me.0])? {
        work.lost.extend(read::whole_head(db, task)?);
    }
    let sql =
        "SELECT task, id, version FROM webhooks INDEXED BY webhooks_by_owner WHERE owner = ?1";
    work.webhooks.extend(all(db, sql, [me.0], to_webhook_key)?);
    Ok(())
}

fn timed_out(db: &Connection, now: i64, limit: i64) -> Result<Vec<i64>> {
    let sql = "SELECT task FROM turns INDEXED BY turns_parked WHERE phase = 3 AND due <= ?1 ORDER BY due LIMIT +?2";
    task_keys(db, sql, [now, limit])
}

fn at_mark(db: &Connection, limit: i64) -> Result<Vec<i64>> {
    let sql = "SELECT task FROM waits INDEXED BY waits_at_mark
               WHERE news >= mark_news OR questions >= mark_questions LIMIT +?1";
    task_keys(db, sql, [limit])
}

/// Queues the parked turns whose time has come or whose mark is reached. Returns whether there may be more.
fn queue_parked(db: &Connection, now: i64) -> Result<bool> {
    let timed_out = timed_out(db, now, ACQUIRE_LIMIT)?;
    for task in &timed_out {
        run(db, "UPDATE turns SET phase = 1 WHERE task = ?1", [task])?;
    }
    let at_mark = at_mark(db, ACQUIRE_LIMIT)?;
    for &task in &at_mark {
        run(
            db,
            "UPDATE waits SET mark_news = NULL, mark_questions = NULL WHERE task = ?1",
            [task],
        )?;
        run(db, "UPDATE turns SET phase = 1, due = ?2 WHERE task = ?1 AND phase = 3", [task, now])?;
    }
    Ok(is_at_limit(&timed_out) || is_at_limit(&at_mark))
}

/// Makes this replica the owner of the tasks' turns. A turn with a damaged head is taken too, so that
/// it stands in no other's way, but it is not returned.
fn take(db: &Connection, me: ReplicaId, tasks: &[i64]) -> Result<Vec<Head>> {
    let mut heads = Vec::new();
    for &task in tasks {
        run(db, "UPDATE turns SET owner = ?2 WHERE task = ?1", [task, me.0])?;
        run(db, "UPDATE tasks SET version = ?2 WHERE key = ?1", [task, Version::random().0])?;
        heads.extend(read::whole_head(db, task)?);
    }
    Ok(heads)
}

/// Only one server uses the file at a time, so any other owner is gone.
fn take_over(db: &Connection, me: ReplicaId, demand: &Demand, work: &mut Work) -> Result<()> {
    let served = serde_json::Value::from_iter(demand.agents.iter().map(|it| &*it.agent));
    let sql = "SELECT task FROM (SELECT task, agent FROM turns INDEXED BY turns_by_owner WHERE owner < ?1
                       UNION ALL SELECT task, agent FROM turns INDEXED BY turns_by_owner WHERE owner > ?1)
               WHERE agent IN (SELECT value FROM json_each(?2)) LIMIT +?3";
    let lost = task_keys(db, sql, params![me.0, served.to_string(), ACQUIRE_LIMIT])?;
    work.lost.extend(take(db, me, &lost)?);

    let sql = "UPDATE webhooks SET owner = ?1, version = ?2 WHERE rowid IN (
                   SELECT rowid FROM webhooks INDEXED BY webhooks_by_owner WHERE owner < ?1
                   UNION ALL SELECT rowid FROM webhooks INDEXED BY webhooks_by_owner WHERE owner > ?1
                   LIMIT +?3)
               RETURNING task, id, version";
    let webhooks = all(db, sql, [me.0, Version::random().0, ACQUIRE_LIMIT], to_webhook_key)?;
    work.has_more |= is_at_limit(&lost) || is_at_limit(&webhooks);
    work.webhooks.extend(webhooks);
    Ok(())
}

/// Finds none unless the demand asks for orphans.
fn due_orphans(db: &Connection, demand: &Demand, limit: i64) -> Result<Vec<i64>> {
    let sql = "SELECT child FROM links INDEXED BY links_by_cancel_due
               WHERE agent = ?1 AND cancel_due <= ?2 ORDER BY cancel_due LIMIT +?3";
    let interrupted =
        "SELECT task FROM conversation_turns INDEXED BY conversation_turns_by_cancel_due
                       WHERE agent = ?1 AND cancel_due <= ?2 ORDER BY cancel_due LIMIT +?3";
    let mut orphans = Vec::new();
    if demand.orphans_retry_at.is_some() {
        for AgentDemand { agent, .. } in &demand.agents {
            for sql in [sql, interrupted] {
                let left = limit - orphans.len() as i64;
                orphans.extend(task_keys(db, sql, params![&**agent, demand.now, left])?);
            }
        }
    }
    Ok(orphans)
}

fn hand_out_orphans(db: &Connection, demand: &Demand, work: &mut Work) -> Result<()> {
    let due = due_orphans(db, demand, ACQUIRE_LIMIT)?;
    work.has_more |= is_at_limit(&due);
    for child in due {
        let orphan = read::whole_head(db, child)?.filter(|head| !head.has_ended());
        let again = demand.orphans_retry_at.filter(|_| orphan.is_some());
        run(db, "UPDATE links SET cancel_due = ?2 WHERE child = ?1", params![child, again])?;
        let sql = "UPDATE conversation_turns SET cancel_due = ?2 WHERE task = ?1 AND cancel_due IS NOT NULL";
        run(db, sql, params![child, again])?;
        work.orphans.extend(orphan);
    }
    Ok(())
}
