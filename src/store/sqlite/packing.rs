//! Large rows are stored as LZ4 blocks. SQLite writes each byte twice, to its log and to the
//! database, which costs more than packing it, and a burst of chunks repeats most of its bytes.

use lz4_flex::block::{compress_prepend_size, decompress_size_prepended};
use rusqlite::Result;
use rusqlite::types::FromSqlError;

/// Up to a page, there is no write to save.
const PLAIN_BYTES: usize = 4 << 10;

/// `None` if the body is better stored as it is.
pub(super) fn pack(body: &[u8]) -> Option<Vec<u8>> {
    let packed = (body.len() > PLAIN_BYTES).then(|| compress_prepend_size(body));
    packed.filter(|packed| packed.len() < body.len())
}

pub(super) fn unpack(packed: &[u8]) -> Result<Vec<u8>> {
    Ok(decompress_size_prepended(packed).map_err(FromSqlError::other)?)
}
