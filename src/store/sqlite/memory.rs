//! The statements for memories. A trigger removes a memory's changes with it.

use rusqlite::{Connection, OptionalExtension, Result, Row, params};

use super::keys::founder;
use super::sql::{all, run};
use crate::store::{Head, MemoryWrite, Scope, StoredMemory, Version};

/// The caller holds a transaction, so that the changes belong to the snapshot.
pub(super) fn read(db: &Connection, scope: &Scope, context: &str) -> Result<Option<StoredMemory>> {
    let changes =
        "SELECT body FROM memory_changes WHERE context = ?1 AND scope = ?2 ORDER BY number";
    let memory = |row: &Row<'_>| {
        Ok(StoredMemory {
            version: Version(row.get(0)?),
            change_count: row.get(1)?,
            snapshot: row.get(2)?,
            changes: all(db, changes, params![context, scope], |row| row.get(0))?,
        })
    };
    let sql = "SELECT version, change_count, body FROM memories WHERE context = ?1 AND scope = ?2";
    db.prepare_cached(sql)?.query_row(params![context, scope], memory).optional()
}

/// Whether the memory is the one that the write expects.
pub(super) fn is_current(db: &Connection, head: &Head, write: &MemoryWrite) -> Result<bool> {
    let stored = db
        .prepare_cached("SELECT version FROM memories WHERE context = ?1 AND scope = ?2")?
        .query_row(params![head.context_id, head.scope], |row| row.get(0));
    Ok(stored.optional()?.map(Version) == write.base)
}

pub(super) fn put(db: &Connection, head: &Head, write: &MemoryWrite) -> Result<()> {
    let Head { scope, context_id, at, .. } = head;
    let MemoryWrite { version, number, body, .. } = write;
    if *number == 0 {
        run(
            db,
            "DELETE FROM memories WHERE context = ?1 AND scope = ?2",
            params![context_id, scope],
        )?;
        let sql = "INSERT INTO memories (context, scope, founder, stamp, body, version) VALUES (?1, ?2, ?3, ?4, ?5, ?6)";
        run(db, sql, params![context_id, scope, founder(context_id), at.stamp, body, version.0])?;
        return Ok(());
    }
    // The row keeps its size, so SQLite writes only those of its pages that differ.
    let sql = "UPDATE memories SET stamp = ?3, version = ?4, change_count = ?5 WHERE context = ?1 AND scope = ?2";
    run(db, sql, params![context_id, scope, at.stamp, version.0, number])?;
    let sql = "INSERT OR REPLACE INTO memory_changes (context, scope, number, body) VALUES (?1, ?2, ?3, ?4)";
    run(db, sql, params![context_id, scope, number, body]).map(drop)
}
