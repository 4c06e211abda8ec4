//! Notices a database file that ends within a page. SQLite would read the rest of that page as
//! zeros, and could then take the rows that were there for missing.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::lock::with_suffix;
use crate::store::StoreResult;

/// The sizes of the write-ahead log's header, and of the header before each page in it.
const LOG_HEADER_BYTES: u64 = 32;
const FRAME_HEADER_BYTES: u64 = 24;

pub(super) const CUT_SHORT: &str =
    "it has been cut short; use `a2ad restore`, or delete it to start with no tasks";

/// Fails if a part of the last page is lost. It does not open the database's own file, since closing
/// that would drop the locks of this process.
pub(super) fn check(path: &Path, page_size: u32) -> StoreResult<()> {
    let page_size = u64::from(page_size);
    let path = fs::canonicalize(path)?;
    let length = fs::metadata(&path)?.len();
    if length.is_multiple_of(page_size) {
        return Ok(());
    }
    // A checkpoint that met a full disk leaves such a file too, but then the log has the whole page.
    let log = File::open(with_suffix(&path, "-wal"));
    if log.is_ok_and(|log| has_page(&log, length.div_ceil(page_size), page_size)) {
        return Ok(());
    }
    Err(CUT_SHORT.into())
}

fn has_page(log: &File, number: u64, page_size: u64) -> bool {
    let read = |offset| {
        let mut header = [0; FRAME_HEADER_BYTES as usize];
        log.read_exact_at(&mut header, offset).ok().map(|()| header)
    };
    let Some(log_header) = read(0) else { return false };
    let offsets = (0..).map(|index| LOG_HEADER_BYTES + index * (FRAME_HEADER_BYTES + page_size));
    // A frame with other salts than the log's is left over from before the log started over.
    let mut frames = offsets.map_while(read).take_while(|frame| frame[8..16] == log_header[16..24]);
    frames.any(|frame| frame[..4] == number.to_be_bytes()[4..])
}
