//! A failed call to the store, and whether trying it again can help.

use std::fmt;

use crate::error::{BoxError, Error, chain};

#[derive(Debug)]
pub(crate) struct StoreError(pub(super) BoxError);

pub(crate) type StoreResult<T> = Result<T, StoreError>;

impl StoreError {
    /// Whether the store's file was taken away, so that nothing can be stored until a restart.
    pub(crate) fn is_file_lost(&self) -> bool {
        self.0.is::<super::sqlite::FileLost>()
    }

    /// Whether the stored data is at fault, so that the same call will always fail. Every other
    /// error is transient: an outage, a timeout or a full disk can pass.
    pub(crate) fn is_permanent(&self) -> bool {
        #[cfg(feature = "postgres")]
        if let Some(cause) = self.0.downcast_ref() {
            return super::postgres::is_permanent(cause);
        }
        self.0.is::<super::checksum::Mismatch>()
            || self.0.downcast_ref().is_some_and(super::sqlite::is_permanent)
    }
}

impl<E: Into<BoxError>> From<E> for StoreError {
    fn from(cause: E) -> Self {
        Self(cause.into())
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&chain(&*self.0))
    }
}

impl From<StoreError> for Error {
    fn from(cause: StoreError) -> Self {
        if cause.is_permanent() {
            return Self::damaged(cause);
        }
        tracing::warn!(%cause, "a call to the store failed");
        Self::store_down()
    }
}
