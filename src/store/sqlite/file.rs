//! Opening connections to the database file, and copying it to and from a backup.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rusqlite::{Connection, OpenFlags};
use tempfile::NamedTempFile;

use super::identity::mark_of;
use super::last_page;
use super::lock::{LockFile, with_suffix};
use super::migrate::{MIGRATIONS, format_of};
use crate::store::{StoreResult, format};

/// Opens a connection whose commits survive a loss of power.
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
    connection.set_prepared_statement_cache_capacity(128);
    Ok(connection)
}

/// Opens a store of any format that this build knows for reading, and returns that format too.
pub(super) fn unmigrated(path: &Path) -> StoreResult<(Connection, i32)> {
    fs::metadata(path)?;
    let connection = reader(path)?;
    match format_of(&connection)? {
        0 => Err("it is empty".into()),
        stored => {
            let page_size = connection.pragma_query_value(None, "page_size", |row| row.get(0))?;
            last_page::check(path, page_size)?;
            format::missing(&MIGRATIONS, stored).map(|_| (connection, stored))
        }
    }
}

/// Copies a store without migrating it, so that the copy can be used to roll back an upgrade.
pub(in crate::store) fn backup(path: &Path, target: &Path) -> StoreResult<()> {
    if target.try_exists()? {
        return Err("a file of that name exists".into());
    }
    let target = std::path::absolute(target)?;
    copy_beside(path, &target)?.persist_noclobber(&target).map_err(|refused| refused.error)?;
    sync_folder_of(&target)
}

/// Puts a copy of `backup` in the place of the store at `path`. Returns the new name of the old
/// store, if there was one.
///
/// A crash leaves the old store or the new one, or else files on which no server starts until this
/// has been run again.
pub(in crate::store) fn restore(backup: &Path, path: &Path) -> StoreResult<Option<PathBuf>> {
    let lock = LockFile::take(path)?;
    let path = lock.database();
    // A file that was moved away from under its server lacks the tasks that are still in the log.
    let left_log = fs::metadata(with_suffix(path, "-wal")).is_ok_and(|it| it.len() > 0)
        && !path.try_exists()?;
    if left_log && lock.last_run().is_some_and(|it| it.marks.contains(&mark_of(backup))) {
        return Err("that is the store's own file, whose newest tasks are still in the store's -wal; move it back instead".into());
    }
    let copy = copy_beside(backup, path)?;
    // A restore by root must leave files that the server's own user can open. Nobody else may give
    // a file away, and nobody else needs to.
    let old = fs::metadata(path).or_else(|_| fs::metadata(with_suffix(path, ".lock")))?;
    for file in [copy.path(), &with_suffix(path, ".lock")] {
        let _ = chown(file, Some(old.uid()), Some(old.gid()));
    }
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis();
    let kept = with_suffix(path, &format!(".replaced-{now}"));
    for suffix in ["", "-wal"] {
        unless_missing(fs::hard_link(with_suffix(path, suffix), with_suffix(&kept, suffix)))?;
    }
    sync_folder_of(path)?;
    copy.persist(path).map_err(|refused| refused.error)?;
    sync_folder_of(path)?;
    for suffix in ["-wal", "-shm"] {
        unless_missing(fs::remove_file(with_suffix(path, suffix)))?;
    }
    lock.record(None)?;
    sync_folder_of(path)?;
    Ok(kept.exists().then_some(kept))
}

/// Copies a store into the folder of `target`. The caller names the copy once it is whole, so that
/// an interrupted one is not taken for a store.
fn copy_beside(source: &Path, target: &Path) -> StoreResult<NamedTempFile> {
    let (source, _) = unmigrated(source)?;
    let copy = tempfile::Builder::new()
        .prefix(".a2ad-backup-")
        .suffix(".partial")
        .tempfile_in(folder_of(target)?)?;
    source.execute("VACUUM INTO ?1", [copy.path().to_string_lossy()])?;
    // The schema version holds the mark of the source, which the copy must not share.
    connect(copy.path(), OpenFlags::SQLITE_OPEN_READ_WRITE)?.pragma_update(
        None,
        "schema_version",
        1,
    )?;
    copy.as_file().sync_all()?;
    Ok(copy)
}

fn unless_missing(result: std::io::Result<()>) -> std::io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub(super) fn folder_of(path: &Path) -> StoreResult<&Path> {
    Ok(path.parent().ok_or("it is not a file")?)
}

fn sync_folder_of(path: &Path) -> StoreResult<()> {
    Ok(File::open(folder_of(path)?)?.sync_all()?)
}
