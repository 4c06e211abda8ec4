//! A conversation's memory is stored as a snapshot and the changes since, under one version.

use super::Version;

pub(crate) struct StoredMemory {
    pub(crate) version: Version,
    pub(crate) snapshot: Vec<u8>,
    /// How many changes were written, so that the loss of the last ones shows.
    pub(crate) change_count: i64,
    /// The changes that were found, in order.
    pub(crate) changes: Vec<Vec<u8>>,
}

/// What a write does to the memory of its task's scope and context.
pub(crate) struct MemoryWrite {
    /// The whole write loses unless the memory has this version. `None` expects no memory.
    pub(crate) base: Option<Version>,
    pub(crate) version: Version,
    /// Changes are numbered from 1. Number 0 is a snapshot, which replaces all that was stored.
    pub(crate) number: i64,
    pub(crate) body: Vec<u8>,
}

impl MemoryWrite {
    pub(crate) fn snapshot(base: Option<Version>, body: Vec<u8>) -> Self {
        Self { base, version: Version::random(), number: 0, body }
    }
}
