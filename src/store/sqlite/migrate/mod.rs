//! Recognising a database's format, and bringing it up to date.

#[cfg(test)]
mod tests;

use rusqlite::{Connection, TransactionBehavior};

use crate::store::StoreResult;
use crate::store::format::{self, Migrations};

pub(super) const MIGRATIONS: Migrations = [
    include_str!("../migrations/1.sql"),
    include_str!("../migrations/2.sql"),
    include_str!("../migrations/3.sql"),
];

/// A write-ahead log that has grown past this is cut back to it when it starts over.
pub(super) const LOG_SIZE_LIMIT: u64 = 64 << 20;

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"a2ad");

/// Sets a connection up for writing, and applies the migrations that its database lacks.
///
/// A migration and the record of its format share a transaction, so a crash leaves the database in
/// one format or the next. The lock on the file keeps other servers out meanwhile.
pub(super) fn migrate(connection: &mut Connection, migrations: &[&str]) -> StoreResult<()> {
    let stored = format_of(connection)?;
    let missing = format::missing(migrations, stored)?;
    connection.execute_batch(&format!(
        "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {LOG_SIZE_LIMIT};"
    ))?;
    for (format, sql) in missing {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        transaction.execute_batch(sql)?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", format)?;
        transaction.commit()?;
        format::log_upgrade(stored, format);
    }
    Ok(())
}

/// Reads the store's format, which is 0 for an empty database.
pub(super) fn format_of(connection: &Connection) -> StoreResult<i32> {
    let (application, format, objects): (i32, i32, i64) = connection.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| row.try_into(),
    )?;
    match (application, objects) {
        (APPLICATION_ID, _) => Ok(format),
        (0, 0) => Ok(0),
        _ => Err("it is another program's database".into()),
    }
}
