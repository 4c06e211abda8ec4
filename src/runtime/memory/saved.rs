//! A memory as the store has it, and the cheapest write that makes another of it.

use prost::Message as _;

use crate::error::BoxError;
use crate::proto::JsonText;
use crate::store::{MemoryWrite, StoredMemory, Subject, Version};
use crate::task::{MemoryChange, replay_changes};

/// However small they are, no more changes than this follow a snapshot.
const MOST_CHANGES: i64 = 1000;

/// The default is that of a conversation that has no memory.
#[derive(Default)]
pub(in crate::runtime) struct SavedMemory {
    pub(super) version: Option<Version>,
    text: Option<JsonText>,
    snapshot_bytes: usize,
    change_count: i64,
    change_bytes: usize,
}

impl SavedMemory {
    pub(in crate::runtime) fn decode(
        subject: Subject<'_>,
        stored: StoredMemory,
    ) -> Result<Self, BoxError> {
        let StoredMemory { version, snapshot, change_count, changes } = stored;
        if changes.len() as i64 != change_count {
            return Err(format!("it has {} of its {change_count} changes", changes.len()).into());
        }
        let change_bytes = changes.iter().map(Vec::len).sum();
        let decode = |body: Vec<u8>| Ok(MemoryChange::decode(subject.checked(&body)?)?);
        let changes = changes.into_iter().map(decode).collect::<Result<Vec<_>, BoxError>>()?;
        let text = replay_changes(subject.checked(&snapshot)?, &changes);
        let text = JsonText::stored(&text.ok_or("its changes do not fit together")?)?;
        let snapshot_bytes = snapshot.len();
        Ok(Self {
            version: Some(version),
            text: Some(text),
            snapshot_bytes,
            change_count,
            change_bytes,
        })
    }

    pub(in crate::runtime) fn text(&self) -> Option<&JsonText> {
        self.text.as_ref()
    }

    pub(super) fn text_or_empty(&self) -> &str {
        self.text().map_or("{}", JsonText::as_str)
    }

    /// A change, unless that would leave more than about twice the new text to be read.
    pub(super) fn write_of(&self, subject: Subject<'_>, new: &str) -> MemoryWrite {
        let new = new.as_bytes();
        if let Some(old) = self.text().filter(|_| self.change_count < MOST_CHANGES) {
            let change = MemoryChange::between(old.as_str().as_bytes(), new);
            let change_bytes = self.change_bytes + change.encoded_len();
            if change_bytes < self.snapshot_bytes
                && self.snapshot_bytes + change_bytes < 2 * new.len()
            {
                let body = subject.with_checksum(&change.encode_to_vec());
                let number = self.change_count + 1;
                return MemoryWrite {
                    base: self.version,
                    version: Version::random(),
                    number,
                    body,
                };
            }
        }
        MemoryWrite::snapshot(self.version, subject.with_checksum(new))
    }
}
