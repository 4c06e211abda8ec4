//! The rows of a log are stored as LZ4 blocks. SQLite writes each byte twice, to its log and to
//! the database, which costs more than packing it, and the events of a task repeat much.

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};

pub(super) fn pack(body: &[u8]) -> Vec<u8> {
    lz4_flex::block::compress_prepend_size(body)
}

/// A packed column, as it was before [`pack`].
pub(super) struct Unpacked(pub(super) Vec<u8>);

impl FromSql for Unpacked {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let body = lz4_flex::block::decompress_size_prepended(value.as_blob()?);
        body.map(Self).map_err(FromSqlError::other)
    }
}
