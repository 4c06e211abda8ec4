//! A task's row in the table of unfinished turns.

use rusqlite::{Connection, OptionalExtension, Result, params};

use super::keys::key;
use super::sql::run;
use crate::store::*;
use crate::task::Losses;

pub(super) fn of_task(db: &Connection, task: i64) -> Result<Option<StoredTurn>> {
    db.prepare_cached(
        "SELECT phase, due, owner, losses, is_suspect, is_resumable FROM turns WHERE task = ?1",
    )?
    .query_row([task], |row| {
        let (phase, due, owner, counted, is_suspect, is_resumable): (_, _, Option<i64>, _, _, _) =
            row.try_into()?;
        Ok(StoredTurn {
            phase,
            due,
            owner: owner.map(ReplicaId),
            losses: Losses { counted, is_suspect, is_resumable },
        })
    })
    .optional()
}

/// Stores or removes the head's turn. If the task is a child, its link must be stored already.
pub(super) fn put(db: &Connection, Head { id, scope, turn, .. }: &Head) -> Result<()> {
    let Some(StoredTurn { phase, due, owner, losses }) = *turn else {
        return run(db, "DELETE FROM turns WHERE task = ?1", [key(*id)]).map(drop);
    };
    let sql = "INSERT INTO turns (task, agent, caller, phase, due, owner, losses, is_suspect, is_resumable, is_child)
               VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9,
                       iif(?6 IS NULL, EXISTS (SELECT 1 FROM links WHERE child = ?1), false))
               ON CONFLICT DO UPDATE SET phase = ?4, due = ?5, owner = ?6, losses = ?7, is_suspect = ?8,
                                         is_resumable = ?9, is_child = excluded.is_child";
    let owner = owner.map(|owner| owner.0);
    let Losses { counted, is_suspect, is_resumable } = losses;
    run(
        db,
        sql,
        params![
            key(*id),
            &*scope.agent,
            &*scope.caller,
            phase as i32,
            due,
            owner,
            counted,
            is_suspect,
            is_resumable
        ],
    )
    .map(drop)
}
