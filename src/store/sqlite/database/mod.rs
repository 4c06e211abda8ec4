//! The connections to one database, and the checks around each transaction.

#[cfg(feature = "admin")]
mod vacuum;

use std::path::Path;

use parking_lot::Mutex;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, Result, TransactionBehavior};

use super::checkpoint::Checkpointer;
use super::file;
use super::identity::OpenFile;
use super::migrate::{MIGRATIONS, migrate};
use super::room::GrowthLimit;
use crate::store::StoreResult;

/// The order of the fields matters: the writer closes after the other connections, so that it
/// cleans up the WAL, and the file lock is released last.
pub(super) struct Database {
    idle_readers: Mutex<Vec<Connection>>,
    checkpointer: Option<Checkpointer>,
    writer: Mutex<Connection>,
    growth: GrowthLimit,
    /// Without a file of its own, the database reads through the writer.
    file: Option<OpenFile>,
}

impl Database {
    pub(super) fn open(path: &Path) -> StoreResult<Self> {
        let mut file = OpenFile::open(path)?;
        let mut writer = file::synced(file.path())?;
        file.mark_after(&mut writer, |writer| migrate(writer, &MIGRATIONS))?;
        let mut database = Self::of(writer);
        database.checkpointer = Some(Checkpointer::open(file.path())?);
        database.file = Some(file);
        Ok(database)
    }

    /// A database that has only this connection.
    pub(super) fn of(connection: Connection) -> Self {
        let (idle_readers, checkpointer, growth, file) = Default::default();
        Self { idle_readers, checkpointer, writer: Mutex::new(connection), growth, file }
    }

    pub(super) fn read<T>(&self, query: impl FnOnce(&Connection) -> Result<T>) -> StoreResult<T> {
        let Some(file) = &self.file else { return Ok(query(&self.writer.lock())?) };
        file.check_not_lost()?;
        let idle = self.idle_readers.lock().pop();
        let connection = match idle {
            Some(connection) => connection,
            None => match file.check().map(|()| file::reader(file.path()))? {
                // The process is out of file descriptors, and the writer already has its own.
                Err(cause) if cause.sqlite_error_code() == Some(ErrorCode::CannotOpen) => {
                    return Ok(query(&self.writer.lock())?);
                }
                connection => connection?,
            },
        };
        let answer = query(&connection).map_err(|cause| match file.check_after(&cause) {
            Ok(()) => crate::store::StoreError::from(cause),
            Err(lost) => lost.into(),
        })?;
        self.idle_readers.lock().push(connection);
        Ok(answer)
    }

    pub(super) fn write<T>(&self, change: impl FnOnce(&Connection) -> Result<T>) -> StoreResult<T> {
        let mut writer = self.writer.lock();
        let Some(file) = &self.file else { return Ok(transact(&mut writer, change)?) };
        file.check()?;
        self.growth.update(&writer, &file.handle)?;
        let answer = transact(&mut writer, change);
        // A commit counts only if its file is still the one that the next start would open.
        file.check()?;
        if answer.is_err() {
            // If the log had no room to grow, this lets the next write start it over.
            self.checkpoint();
        }
        Ok(answer?)
    }

    /// Counts the bytes of a commit, and says whether that makes a checkpoint due.
    pub(super) fn is_checkpoint_due_after(&self, bytes: usize) -> bool {
        self.checkpointer.as_ref().is_some_and(|it| it.is_due_after(bytes))
    }

    pub(super) fn checkpoint(&self) {
        if let Some(checkpointer) = &self.checkpointer {
            checkpointer.step();
        }
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // The last checkpoint must not write this server's pages into someone else's file.
        if self.file.as_ref().is_some_and(|file| file.check().is_err()) {
            let _ =
                self.writer.lock().set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
        }
    }
}

fn transact<T>(
    writer: &mut Connection,
    change: impl FnOnce(&Connection) -> Result<T>,
) -> Result<T> {
    let transaction = writer.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let answer = change(&transaction)?;
    transaction.commit()?;
    Ok(answer)
}
