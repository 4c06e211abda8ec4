//! The lines of conversations, and agents' habits.

use rusqlite::{Connection, Result, Row, params};
use tonic::async_trait;
use uuid::Uuid;

use super::Sqlite;
use super::keys::key;
use super::sql::{all, run};
use crate::proto::TaskState;
use crate::store::*;

struct Line<'a> {
    context_id: &'a str,
    scope: &'a Scope,
    depth: u32,
}

impl<'a> Line<'a> {
    /// The line that a task is in or would enter. If it is in it, also says whether it waits.
    fn of(
        db: &Connection,
        scope: &'a Scope,
        context_id: &'a str,
        task: i64,
        least_depth: u32,
    ) -> Result<(Self, Option<bool>)> {
        let sql = "SELECT depth, is_waiting FROM conversation_turns WHERE task = ?1";
        if let Some((depth, is_waiting)) = all(db, sql, [task], |row| row.try_into())?.pop() {
            return Ok((Self { context_id, scope, depth }, Some(is_waiting)));
        }
        let depth = least_depth.max(count_ancestors(db, task)?);
        Ok((Self { context_id, scope, depth }, None))
    }

    fn first(&self, db: &Connection) -> Result<Option<i64>> {
        let sql =
            "SELECT task FROM conversation_turns WHERE context = ?1 AND scope = ?2 AND depth = ?3
                   ORDER BY position LIMIT 1";
        Ok(all(db, sql, params![self.context_id, self.scope, self.depth], |row| row.get(0))?.pop())
    }
}

/// The limit is beyond any tree's depth. It stops a cycle of damaged links.
fn count_ancestors(db: &Connection, task: i64) -> Result<u32> {
    let sql = "WITH RECURSIVE up (task) AS (
                   SELECT ?1 UNION ALL SELECT parent FROM up CROSS JOIN links ON child = up.task LIMIT 64)
               SELECT count(*) - 1 FROM up";
    db.prepare_cached(sql)?.query_row([task], |row| row.get(0))
}

/// Whether the write claims a conversation that another turn has.
pub(super) fn loses_claim(db: &Connection, write: &Write) -> Result<bool> {
    let Some(entry) = write.enters_line().filter(|it| it.kind == EntryKind::Claim) else {
        return Ok(false);
    };
    let Head { id, scope, context_id, .. } = &write.head;
    match Line::of(db, scope, context_id, key(*id), entry.depth)? {
        (_, Some(is_waiting)) => Ok(is_waiting),
        (line, None) => Ok(line.first(db)?.is_some()),
    }
}

/// Stores what a write that has won does to its line. Its turn must be stored already.
pub(super) fn put(db: &Connection, write: &Write) -> Result<()> {
    match write.enters_line() {
        Some(entry) => enter(db, &write.head, entry),
        None if write.leaves_line() => leave(db, &write.head),
        None => Ok(()),
    }
}

fn enter(db: &Connection, head: &Head, entry: LineEntry) -> Result<()> {
    let task = key(head.id);
    let (line, was_waiting) = Line::of(db, &head.scope, &head.context_id, task, entry.depth)?;
    let Line { context_id, scope, depth } = line;
    let is_waiting = entry.may_wait()
        && match was_waiting {
            Some(was_waiting) => was_waiting,
            None => line.first(db)?.is_some(),
        };
    let sql = "INSERT INTO conversation_turns (task, context, scope, depth, agent, due, is_waiting, position)
               VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7,
                       (SELECT coalesce(max(position), 0) + 1 FROM conversation_turns
                        WHERE context = ?2 AND scope = ?3 AND depth = ?4))
               ON CONFLICT DO UPDATE SET is_waiting = ?7";
    let due = head.turn.and_then(|turn| turn.due);
    run(db, sql, params![task, context_id, scope, depth, &*scope.agent, due, is_waiting])?;
    if !is_waiting {
        return Ok(());
    }
    run(db, "UPDATE turns SET phase = 3, due = ?2 WHERE task = ?1", params![task, entry.until])?;
    if entry.kind == EntryKind::Interrupt {
        let sql = "UPDATE conversation_turns SET cancel_due = 0
                   WHERE context = ?2 AND scope = ?3 AND depth = ?4 AND cancel_due IS NULL
                     AND position < (SELECT position FROM conversation_turns WHERE task = ?1)";
        run(db, sql, params![task, context_id, scope, depth])?;
    }
    Ok(())
}

/// Takes a turn out of its line, and queues the next unless that has been interrupted.
fn leave(db: &Connection, Head { id, scope, context_id, .. }: &Head) -> Result<()> {
    let sql = "DELETE FROM conversation_turns WHERE task = ?1 RETURNING depth";
    let Some(depth) = all(db, sql, [key(*id)], |row| row.get(0))?.pop() else { return Ok(()) };
    let Some(next) = (Line { context_id, scope, depth }).first(db)? else { return Ok(()) };
    let sql = "UPDATE conversation_turns SET is_waiting = false
               WHERE task = ?1 AND is_waiting AND cancel_due IS NULL RETURNING due";
    if let Some(due) = all(db, sql, [next], |row| row.get::<_, Option<i64>>(0))?.pop() {
        let sql = "UPDATE turns SET phase = 1, due = ?2 WHERE task = ?1 AND phase = 3";
        run(db, sql, params![next, due])?;
    }
    Ok(())
}

#[async_trait]
impl ConversationStore for Sqlite {
    async fn line(&self, scope: &Scope, context_id: &str, task: Uuid) -> StoreResult<LineView> {
        self.read_inline(|db| {
            let (line, is_waiting) = Line::of(db, scope, context_id, key(task), 0)?;
            let sql = "SELECT id FROM tasks WHERE key = ?1";
            let first = all(db, sql, [line.first(db)?], |row| row.get(0))?.pop();
            Ok(LineView { first: first.map(Uuid::from_bytes), is_waiting })
        })
    }

    async fn waiting_messages(&self, agent: &str, limit: i64) -> StoreResult<Vec<(Uuid, String)>> {
        let sql = "SELECT id, t.scope FROM conversation_turns c CROSS JOIN tasks t ON key = task
                   WHERE is_waiting AND depth = 0 AND agent = ?1 AND state = ?2 LIMIT +?3";
        let values = (agent.to_owned(), TaskState::Submitted as i32, limit);
        let message = |row: &Row<'_>| {
            let scope: Scope = row.get(1)?;
            Ok((Uuid::from_bytes(row.get(0)?), scope.caller.to_string()))
        };
        self.read_in_pool(move |db| all(db, sql, values, message)).await
    }

    async fn habits(&self, agent: &str) -> StoreResult<StoredHabits> {
        let sql = "SELECT memory_use, overlap FROM habits WHERE agent = ?1";
        let habits =
            |row: &Row<'_>| Ok(StoredHabits { memory_use: row.get(0)?, overlap: row.get(1)? });
        self.read_inline(|db| Ok(all(db, sql, [agent], habits)?.pop().unwrap_or_default()))
    }

    async fn put_habits(
        &self,
        agent: &str,
        memory_use: i32,
        overlap: Option<i32>,
    ) -> StoreResult<()> {
        let sql = "INSERT INTO habits (agent, memory_use, overlap) VALUES (?1, ?2, coalesce(?3, 0))
                   ON CONFLICT DO UPDATE SET memory_use = max(memory_use, ?2), overlap = coalesce(?3, overlap)";
        let agent = agent.to_owned();
        self.write(move |db| run(db, sql, (agent, memory_use, overlap)).map(drop)).await
    }
}
