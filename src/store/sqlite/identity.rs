//! Notices when the database file is deleted, replaced or cut short, which SQLite does not.
//!
//! Each start gives the file a random mark, in the upper bits of its header's schema version. No
//! other file has that mark, unless it was copied from this one during this run by another program.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;
use rusqlite::Connection;
use rusqlite::ffi::SQLITE_IOERR_SHORT_READ;
use uuid::Uuid;

use super::last_page::{self, CUT_SHORT};
use super::lock::{LastRun, LockFile, with_suffix};
use super::migrate::LOG_SIZE_LIMIT;
use super::stat::Stat;
use crate::store::StoreResult;

/// The lower bits of the schema version are left for SQLite to count changes in.
const COUNTER_BITS: u32 = 10;

/// The server must not use its file any more.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error(
    "the store's file {0} while the server was running; stop the server, and then put the file back if you still have it, or else use `a2ad restore`"
)]
pub(in crate::store) struct FileLost(&'static str);

const LOG_CUT_SHORT: FileLost = FileLost("had its write-ahead log cut short");

/// The database file that this server has opened.
pub(super) struct OpenFile {
    /// This stays open for as long as the connections do, since closing it drops their locks.
    pub(super) handle: File,
    lock: LockFile,
    /// The last server must have left a log, and there is none.
    misses_log: bool,
    /// This is set once the file has its mark.
    seen: Option<Mutex<LastCheck>>,
    lost: OnceLock<FileLost>,
}

/// What the database and its write-ahead log were like at the last check.
struct LastCheck {
    /// The marks that the header may have. They differ only if the new one was left in the log.
    marks: [u32; 2],
    database: Stat,
    /// After a `VACUUM`, the checkpoint that completes it may cut the database down to this size.
    may_shrink_to: Option<u64>,
    log: Stat,
    log_path: PathBuf,
    log_handle: File,
    /// SQLite writes another header each time it starts the log over.
    log_header: [u8; 32],
}

/// What matters here of the first bytes of a database.
struct Header {
    /// This is `None` if the file is no SQLite database.
    page_size: Option<u32>,
    uses_log: bool,
    mark: u32,
}

impl Header {
    fn of(file: &File) -> Option<Self> {
        let mut bytes = [0; 44];
        file.read_exact_at(&mut bytes, 0).ok()?;
        let version = u32::from_be_bytes(*bytes.last_chunk()?);
        let page_size = match u16::from_be_bytes([bytes[16], bytes[17]]) {
            1 => 1 << 16,
            size => u32::from(size),
        };
        let is_database = bytes.starts_with(b"SQLite format 3\0") && page_size.is_power_of_two();
        Some(Self {
            page_size: is_database.then_some(page_size),
            uses_log: bytes[18] == 2,
            mark: version >> COUNTER_BITS,
        })
    }
}

/// The mark of a database that is not open, or 0 if it has none.
pub(super) fn mark_of(path: &Path) -> u32 {
    File::open(path).ok().and_then(|file| Header::of(&file)).map_or(0, |header| header.mark)
}

impl OpenFile {
    /// Locks the file, and makes it if it is missing. It refuses one that SQLite would misread.
    pub(super) fn open(path: &Path) -> StoreResult<Self> {
        let lock = LockFile::take(path)?;
        let path = lock.database();
        let log = with_suffix(lock.database(), "-wal");
        let log_size = fs::metadata(&log).ok().map(|it| it.len());
        let has_log = log_size > Some(0);
        let log = log.display();
        if !path.try_exists()? {
            if has_log {
                return Err(format!("it is gone, but its newest tasks are still in {log}; put it back, or delete that log to start with no tasks").into());
            }
            if lock.last_run().is_some() {
                tracing::warn!(path = %path.display(), "the store's file is gone, so this server starts with no tasks");
            }
            lock.record(None)?;
            // Only the server's user may read it, since it holds tasks and webhook credentials.
            OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
        }
        let handle = File::open(path)?;
        let last_run = lock.last_run();
        if handle.metadata()?.nlink() > 1 {
            return Err("it has another hard link, through which a second server could corrupt it; remove that link".into());
        }
        let is_foreign = |header: &Header| {
            !header.uses_log || last_run.is_some_and(|it| !it.marks.contains(&header.mark))
        };
        match Header::of(&handle) {
            None if has_log || last_run.is_some() => {
                return Err(CUT_SHORT.into());
            }
            Some(header) if has_log && is_foreign(&header) => {
                return Err(format!(
                    "{log} is the write-ahead log of the file that this one has replaced; use `a2ad restore`, or delete \
                     that log. If you put both files in place together, delete {}",
                    with_suffix(path, ".lock").display()
                )
                .into());
            }
            Some(Header { page_size: Some(page_size), .. }) => last_page::check(path, page_size)?,
            _ => {}
        }
        let misses_log = log_size.is_none() && last_run.is_some_and(|it| !it.has_closed);
        Ok(Self { handle, lock, misses_log, seen: None, lost: OnceLock::new() })
    }

    pub(super) fn path(&self) -> &Path {
        self.lock.database()
    }

    /// Runs `change`, which may change the schema or shrink the file, and then gives the file a new mark.
    pub(super) fn mark_after(
        &mut self,
        writer: &mut Connection,
        change: impl FnOnce(&mut Connection) -> StoreResult<()>,
    ) -> StoreResult<()> {
        self.lock.record(None)?;
        change(writer)?;
        if std::mem::take(&mut self.misses_log) {
            tracing::warn!(
                "the last server crashed, and its write-ahead log is gone; unless a SQLite program has merged that, the newest tasks are lost"
            );
        }
        // The version is a positive 32-bit number.
        let mark = Uuid::new_v4().as_fields().0 >> (COUNTER_BITS + 1);
        writer.pragma_update(None, "schema_version", mark << COUNTER_BITS)?;
        // If a reader or a full disk keeps the mark in the log, a later checkpoint moves it.
        let _ = writer.pragma(None, "wal_checkpoint", "PASSIVE", |_| Ok(()));
        let marks = [mark, Header::of(&self.handle).map_or(mark, |it| it.mark)];
        self.lock.record(Some(LastRun { marks, has_closed: false }))?;
        let log_path = with_suffix(self.path(), "-wal");
        let log_handle = File::open(&log_path)?;
        let [database, log] = [self.handle.metadata()?, log_handle.metadata()?].map(Stat::from);
        // The last server may have been killed with a `VACUUM` still in the log.
        let may_shrink_to = Some(size_in_use(writer)?).filter(|size| *size < database.size);
        let seen = LastCheck {
            marks,
            database,
            may_shrink_to,
            log,
            log_path,
            log_handle,
            log_header: [0; 32],
        };
        self.seen = Some(seen.into());
        Ok(self.check()?)
    }

    /// Fails, now and for good, unless the next start would find what this server has written.
    pub(super) fn check(&self) -> Result<(), FileLost> {
        self.check_not_lost()?;
        let seen = self.seen.as_ref().map(Mutex::lock);
        let Some(Err(change)) = seen.map(|mut it| it.update(self.path(), &self.handle)) else {
            return Ok(());
        };
        Err(self.lose(change))
    }

    /// As [`check`](Self::check), after a read has failed. A log that another program has emptied
    /// looks as it does after a checkpoint, until SQLite misses a page in it.
    pub(super) fn check_after(&self, cause: &rusqlite::Error) -> Result<(), FileLost> {
        self.check()?;
        match cause.sqlite_error() {
            Some(error) if error.extended_code.get() == SQLITE_IOERR_SHORT_READ => {
                Err(self.lose(LOG_CUT_SHORT))
            }
            _ => Ok(()),
        }
    }

    fn lose(&self, change: FileLost) -> FileLost {
        *self.lost.get_or_init(|| {
            tracing::error!(path = %self.path().display(), "{change}");
            change
        })
    }

    /// Fails if an earlier [`check`](Self::check) has.
    pub(super) fn check_not_lost(&self) -> Result<(), FileLost> {
        self.lost.get().copied().map_or(Ok(()), Err)
    }
}

#[cfg(feature = "admin")]
impl OpenFile {
    /// Rewrites the database. It keeps its mark, so the lock file stays true wherever this is interrupted.
    pub(super) fn vacuum(&self, writer: &Connection) -> StoreResult<()> {
        // Each `VACUUM` adds one to the schema version, which must not carry into the mark.
        let version: u32 = writer.pragma_query_value(None, "schema_version", |row| row.get(0))?;
        let changes = version % (1 << COUNTER_BITS);
        if changes >= 1 << (COUNTER_BITS - 1) {
            writer.pragma_update(None, "schema_version", version - changes)?;
        }
        self.allow_shrinking_to(Some(0));
        let rewritten = writer.execute_batch("VACUUM");
        self.allow_shrinking_to(Some(size_in_use(writer)?));
        Ok(rewritten?)
    }

    /// Notes the file's size once the whole log has been copied. From then on it may not shrink.
    pub(super) fn finish_shrinking(&self) -> Result<(), FileLost> {
        self.check().map(|()| self.allow_shrinking_to(None))
    }

    fn allow_shrinking_to(&self, size: Option<u64>) {
        if let Some(seen) = &self.seen {
            seen.lock().may_shrink_to = size;
        }
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if let Some(seen) = self.seen.as_mut().filter(|_| self.lost.get().is_none()) {
            let _ =
                self.lock.record(Some(LastRun { marks: seen.get_mut().marks, has_closed: true }));
        }
    }
}

impl LastCheck {
    /// Looks at both files again, and fails if they have changed as SQLite would not change them.
    fn update(&mut self, path: &Path, handle: &File) -> Result<(), FileLost> {
        if size_change(path, &mut self.database)? < 0
            && self.may_shrink_to.is_none_or(|size| self.database.size < size)
        {
            return Err(FileLost("was cut short or overwritten"));
        }
        if Header::of(handle).is_some_and(|it| !it.uses_log || !self.marks.contains(&it.mark)) {
            return Err(FileLost("was overwritten"));
        }
        // A checkpoint may empty the log, or cut it to its limit. If anything else has emptied it,
        // SQLite goes on writing where it was, and leaves a hole in place of the header.
        let has_shrunk = size_change(&self.log_path, &mut self.log)? < 0;
        let mut header = [0; 32];
        if self.log_handle.read_exact_at(&mut header, 0).is_ok() {
            let is_same_log = std::mem::replace(&mut self.log_header, header) == header;
            if header == [0; 32] || is_same_log && has_shrunk && self.log.size < LOG_SIZE_LIMIT {
                return Err(LOG_CUT_SHORT);
            }
        }
        Ok(())
    }
}

/// The size that the database file has once it has taken the whole log.
fn size_in_use(writer: &Connection) -> rusqlite::Result<u64> {
    let sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
    writer.query_row(sql, [], |row| row.get(0).map(i64::unsigned_abs))
}

/// How much the file at `path` has grown. It must still be the one that is `known`.
fn size_change(path: &Path, known: &mut Stat) -> Result<i64, FileLost> {
    match Stat::of(path) {
        Ok(found) if found.id == known.id => {
            Ok(found.size as i64 - std::mem::replace(known, found).size as i64)
        }
        Ok(_) => Err(FileLost("was replaced")),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            Err(FileLost("or its write-ahead log was deleted or moved"))
        }
        // Any other error, such as a lack of memory, says nothing about the file.
        Err(_) => Ok(0),
    }
}
