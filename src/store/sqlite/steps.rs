//! A task's steps and usage.

use rusqlite::{Connection, OptionalExtension, Result, params};
use uuid::Uuid;

use super::keys::key;
use super::packing::{Unpacked, pack};
use super::sql::{all, run};
use crate::store::*;

/// Returns how many bytes were stored.
pub(super) fn put(db: &Connection, Write { head, steps, usage, .. }: &Write) -> Result<usize> {
    let task = key(head.id);
    let mut bytes = 0;
    for StepRow { number, position, header, body } in steps {
        let body = body.as_deref().map(pack);
        bytes += header.len() + body.as_ref().map_or(0, Vec::len);
        let sql = "INSERT INTO steps (task, number, position, header, body) VALUES (?1, ?2, ?3, ?4, coalesce(?5, x''))
                   ON CONFLICT DO UPDATE SET position = ?3, header = ?4, body = coalesce(?5, body)";
        run(db, sql, params![task, number, position, header, body])?;
    }
    for UsageRow { stamp, usage } in usage {
        let sql = "INSERT OR IGNORE INTO usage (task, stamp, agent, caller, model, input_tokens, output_tokens)
                   VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)";
        let Scope { agent, caller } = &head.scope;
        let input = usage.input_tokens.cast_signed();
        let output = usage.output_tokens.cast_signed();
        run(db, sql, params![task, stamp, &**agent, &**caller, usage.model, input, output])?;
    }
    Ok(bytes)
}

pub(super) fn count(db: &Connection, task: Uuid) -> Result<StepCounts> {
    let sql = "SELECT count(*), max(coalesce(max(number), 0), coalesce((SELECT last_step FROM tasks WHERE key = ?1), 0))
                   FROM steps WHERE task = ?1";
    let (stored, last) = db.prepare_cached(sql)?.query_row([key(task)], |row| row.try_into())?;
    Ok(StepCounts { stored, last })
}

pub(super) fn list(db: &Connection, range: StepRange) -> Result<Vec<StepRow>> {
    let sql = match range.position {
        Some(_) => {
            "SELECT number, position, header FROM steps INDEXED BY steps_by_position
             WHERE task = ?1 AND position = ?2 AND number > ?3 ORDER BY number LIMIT +?4"
        }
        None => {
            "SELECT number, position, header FROM steps WHERE task = ?1 AND number > ?3 ORDER BY number LIMIT +?4"
        }
    };
    all(db, sql, params![key(range.task), range.position, range.after, range.limit], |row| {
        let (number, position, header) = row.try_into()?;
        Ok(StepRow { number, position, header, body: None })
    })
}

pub(super) fn body(db: &Connection, task: Uuid, number: u32) -> Result<Option<Vec<u8>>> {
    db.prepare_cached("SELECT body FROM steps WHERE task = ?1 AND number = ?2")?
        .query_row(params![key(task), number], |row| row.get(0).map(|Unpacked(body)| body))
        .optional()
}

/// Moves the usage of a removed task into the hourly totals, unless a link still names it as a child.
pub(super) fn fold_usage(db: &Connection, task: i64) -> Result<()> {
    let sql = "INSERT INTO usage_totals (stamp, agent, caller, model, calls, input_tokens, output_tokens)
               SELECT stamp - stamp % ?2, agent, caller, model, count(*), sum(input_tokens), sum(output_tokens)
               FROM usage WHERE task = ?1 AND NOT EXISTS (SELECT 1 FROM links WHERE child = ?1) GROUP BY 1, 2, 3, 4
               ON CONFLICT DO UPDATE SET calls = calls + excluded.calls,
                   input_tokens = input_tokens + excluded.input_tokens,
                   output_tokens = output_tokens + excluded.output_tokens";
    if run(db, sql, [task, HOUR])? > 0 {
        run(db, "DELETE FROM usage WHERE task = ?1", [task])?;
    }
    Ok(())
}
