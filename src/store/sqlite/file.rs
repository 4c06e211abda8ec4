//! Opening, recognising, locking and copying the database file.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use crate::store::{FORMAT, StoreResult, refuse_newer};

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"a2ad");

/// Makes the file if it is missing, and holds it against other servers until the lock is dropped.
pub(super) fn lock(path: &Path) -> StoreResult<File> {
    match create_private(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
        _ if path.is_dir() => return Err("it is a directory".into()),
        _ => {}
    }
    // A file of its own, because closing any handle on the database drops SQLite's locks.
    let mut name = fs::canonicalize(path)?.into_os_string();
    name.push(".lock");
    let lock = OpenOptions::new().append(true).create(true).open(name)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err("another a2ad server is using it".into()),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// Tasks and webhook credentials are for the server's user alone.
fn create_private(path: &Path) -> io::Result<()> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).map(drop)
}

pub(super) fn writer(path: &Path) -> StoreResult<Connection> {
    prepare(synced(path)?)
}

/// A connection whose writes survive a loss of power.
pub(super) fn synced(path: &Path) -> rusqlite::Result<Connection> {
    let connection = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;")?;
    Ok(connection)
}

pub(super) fn reader(path: &Path) -> rusqlite::Result<Connection> {
    let connection = connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    connection.pragma_update(None, "cache_size", -8192)?;
    Ok(connection)
}

fn connect(path: &Path, mode: OpenFlags) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(path, mode | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.set_prepared_statement_cache_capacity(64);
    Ok(connection)
}

/// Sets a connection up for writing, and gives an empty database its schema.
pub(super) fn prepare(mut connection: Connection) -> StoreResult<Connection> {
    let format = format_of(&connection)?;
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 67108864;")?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    if format == 0 {
        transaction.execute_batch(include_str!("schema.sql"))?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    }
    // Always a write, so that a file that cannot be written is noticed now.
    transaction.pragma_update(None, "user_version", FORMAT)?;
    transaction.commit()?;
    Ok(connection)
}

/// The store's format, or 0 for an empty database. Only reads.
fn format_of(connection: &Connection) -> StoreResult<i32> {
    let (application, format, objects): (i32, i32, i64) = connection.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| row.try_into(),
    )?;
    match (application, objects) {
        (APPLICATION_ID, _) => refuse_newer(format).map(|()| format),
        (0, 0) => Ok(0),
        _ => Err("it is another program's database".into()),
    }
}

pub(in crate::store) fn backup(path: &Path, target: &Path) -> StoreResult<()> {
    fs::metadata(path)?;
    let source = reader(path)?;
    if format_of(&source)? == 0 {
        return Err("it is empty".into());
    }
    create_private(target)?;
    let name = std::path::absolute(target)?;
    if let Err(error) = source.execute("VACUUM INTO ?1", [name.to_string_lossy()]) {
        // Half a copy must not pass for a backup.
        fs::remove_file(target)?;
        return Err(error.into());
    }
    Ok(File::open(target)?.sync_all()?)
}
