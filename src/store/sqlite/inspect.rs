//! Reading all of a SQLite store in order to check it.

use std::path::Path;

use rusqlite::{Connection, Row};
use tonic::async_trait;
use uuid::Uuid;

use super::read::{task_columns, to_dedupe_key, to_head};
use super::sql::all;
use super::{Database, Sqlite, file, links, old_formats};
use crate::store::format::FORMAT;
use crate::store::*;

struct SqliteInspector {
    store: Sqlite,
    format: i32,
    last_task: i64,
    last_memory: i64,
}

/// All its reads see the file as it was at one moment, while its server goes on.
pub(in crate::store) fn inspect(path: &Path) -> StoreResult<Box<dyn Inspector>> {
    let (connection, format) = file::unmigrated(path)?;
    if format < FORMAT {
        old_formats::show_as_current(&connection, format)?;
    }
    connection.execute_batch("BEGIN")?;
    let store = Sqlite::new(Database::of(connection))?;
    Ok(Box::new(SqliteInspector { store, format, last_task: i64::MIN, last_memory: i64::MIN }))
}

/// Reads the rows that follow the rowid `last`, and moves it on. The rowid is their first column.
fn next_rows<T>(
    db: &Connection,
    sql: &str,
    last: &mut i64,
    convert: impl Fn(&Row<'_>) -> rusqlite::Result<T>,
) -> rusqlite::Result<Vec<T>> {
    let after = *last;
    let rows = all(db, sql, [after, INSPECTED_AT_ONCE], |row| {
        *last = row.get::<_, i64>(0)?.max(*last);
        convert(row)
    })?;
    // In a damaged table, the same rows could otherwise be found for ever.
    Ok(if *last > after { rows } else { Vec::new() })
}

/// Describes the dedupe keys, links and cards that do not match their checksums.
fn damaged_records(db: &Connection) -> rusqlite::Result<Vec<String>> {
    let mut lines = Vec::new();
    let mut check = |sql: &str, describe: fn(&Row<'_>) -> Option<String>| -> rusqlite::Result<()> {
        let mut statement = db.prepare(sql)?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            lines.extend(describe(row).map(|what| format!("{what} does not match its checksum")));
        }
        Ok(())
    };
    check("SELECT * FROM dedupe_keys", |row| {
        to_dedupe_key(row).err()?;
        Some(format!("a deduplication record of task {}", id_in(row, "task")))
    })?;
    check("SELECT child_id, ancestry FROM links", |row| {
        links::to_ancestry(row).err()?;
        Some(format!("the list of ancestors of task {}", id_in(row, "child_id")))
    })?;
    check("SELECT agent, body FROM cards", |row| {
        let (agent, body): (String, Vec<u8>) = row.try_into().ok()?;
        Subject::Card(&agent).checked(&body).err()?;
        Some(format!("the card of the agent {agent:?}"))
    })?;
    Ok(lines)
}

/// Reads an id from a damaged row. It is nil if it cannot be read.
fn id_in(row: &Row<'_>, column: &str) -> Uuid {
    row.get(column).map(Uuid::from_bytes).unwrap_or_default()
}

#[async_trait]
impl Inspector for SqliteInspector {
    fn store(&self) -> &dyn Store {
        &self.store
    }

    fn has_current_format(&self) -> bool {
        self.format == FORMAT
    }

    async fn structure(&self) -> StoreResult<Vec<String>> {
        let pages =
            "SELECT integrity_check FROM pragma_integrity_check WHERE integrity_check <> 'ok'";
        let counts = "SELECT 'the count of the tasks of ' || quote(scope) || ' is wrong'
                      FROM (SELECT scope, state, n FROM counts UNION ALL SELECT scope, state, -count(*) FROM tasks GROUP BY 1, 2)
                      GROUP BY scope, state HAVING sum(n) <> 0";
        let lines = |db: &Connection, sql| {
            all(db, sql, [], |row| Ok(String::from_utf8_lossy(row.get_ref(0)?.as_bytes()?).into()))
        };
        let has_current_format = self.has_current_format();
        self.store
            .read_in_pool(move |db| {
                let records = if has_current_format { damaged_records(db)? } else { Vec::new() };
                Ok([lines(db, pages)?, lines(db, counts)?, records].concat())
            })
            .await
    }

    async fn next_heads(&mut self) -> StoreResult<Vec<Result<Head, (Uuid, String)>>> {
        let sql = concat!(
            "SELECT ",
            task_columns!(),
            " FROM tasks WHERE key > ?1 ORDER BY key LIMIT +?2"
        );
        let reason = "its head cannot be read, or does not match its checksum";
        self.store.read_inline(|db| {
            next_rows(db, sql, &mut self.last_task, |row| {
                Ok(to_head(db, row).map_err(|_| (id_in(row, "id"), reason.into())))
            })
        })
    }

    async fn bodies(&self, first: Uuid, last: Uuid) -> StoreResult<Vec<(Uuid, BodyKind, Vec<u8>)>> {
        let sql = "SELECT task, kind, body FROM notes WHERE task BETWEEN ?1 AND ?2
                   UNION ALL SELECT task, NULL, body FROM webhooks WHERE task BETWEEN ?1 AND ?2";
        let body = |row: &Row<'_>| {
            Ok((Uuid::from_bytes(row.get(0)?), BodyKind::numbered(row.get(1)?), row.get(2)?))
        };
        self.store.read_inline(|db| all(db, sql, [first.as_bytes(), last.as_bytes()], body))
    }

    async fn next_memories(&mut self) -> StoreResult<Vec<(Scope, String, StoredMemory)>> {
        let sql =
            "SELECT rowid, scope, context FROM memories WHERE rowid > ?1 ORDER BY rowid LIMIT +?2";
        self.store.read_inline(|db| {
            // The open statement keeps one snapshot of the database for the reads within it.
            let memory = |row: &Row<'_>| {
                let scope: Scope = row.get(1)?;
                let context: String = row.get(2)?;
                let stored = super::memory::read(db, &scope, &context)?;
                let lost = || super::sql::damaged("a memory is missing from its index");
                Ok((scope, context, stored.ok_or_else(lost)?))
            };
            next_rows(db, sql, &mut self.last_memory, memory)
        })
    }
}
