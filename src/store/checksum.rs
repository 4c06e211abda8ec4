//! The checksums by which damaged rows are told from whole ones.
//!
//! A body starts with a marker and the CRC-32 of its subject and content. Together they are a
//! protobuf field that no message declares, so no content starts that way. A body without the
//! marker was written in format 1, and is taken as it is.

use crc32fast::Hasher;
use uuid::Uuid;

use super::{DedupeKey, Head, Note, Scope};
use crate::error::Error;
use crate::task::Awaited;

/// The tag of field 2047 with the type `fixed32`. No JSON text starts this way either.
const MARKER: [u8; 2] = [0xfd, 0x7f];

/// What a body belongs to. It is part of the checksum, so a body in the wrong place is damaged too.
#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    Log(Uuid),
    Note(Uuid, Note),
    Webhook(Uuid),
    Memory(&'a Scope, &'a str),
    Ancestry(Uuid),
    Card(&'a str),
    /// A step's header, with the step's number and position.
    Step(Uuid, u32, i64),
    /// A step's body, with its idempotency key. A retry of the task can thus copy the body as it is.
    StepBody(&'a str),
}

#[derive(Debug, thiserror::Error)]
#[error("a row does not match its checksum")]
pub(crate) struct Mismatch;

impl From<Mismatch> for Error {
    fn from(cause: Mismatch) -> Self {
        Self::damaged(cause)
    }
}

impl Subject<'_> {
    /// Makes the body in which `content` is stored.
    pub(crate) fn with_checksum(self, content: &[u8]) -> Vec<u8> {
        [&MARKER, &self.checksum(content)[..], content].concat()
    }

    /// Returns the content of a stored body.
    pub(crate) fn checked(self, body: &[u8]) -> Result<&[u8], Mismatch> {
        let Some(rest) = body.strip_prefix(&MARKER) else { return Ok(body) };
        let (stored, content) = rest.split_first_chunk().ok_or(Mismatch)?;
        if *stored == self.checksum(content) { Ok(content) } else { Err(Mismatch) }
    }

    fn checksum(self, content: &[u8]) -> [u8; 4] {
        let crc = match self {
            Self::Log(task) => crc(&[b"l", task.as_bytes(), content]),
            Self::Note(task, note) => crc(&[&[note as u8], task.as_bytes(), content]),
            Self::Webhook(task) => crc(&[b"w", task.as_bytes(), content]),
            Self::Memory(Scope { agent, caller }, context) => {
                crc(&[agent.as_bytes(), caller.as_bytes(), context.as_bytes(), content])
            }
            Self::Ancestry(child) => crc(&[b"a", child.as_bytes(), content]),
            Self::Card(agent) => crc(&[b"c", agent.as_bytes(), content]),
            Self::Step(task, number, position) => {
                let place = [i64::from(number), position].map(i64::to_le_bytes);
                crc(&[b"s", task.as_bytes(), place.as_flattened(), content])
            }
            Self::StepBody(key) => crc(&[b"b", key.as_bytes(), content]),
        };
        crc.to_le_bytes()
    }
}

/// The checksum of what a head says about its task. It leaves out who runs the task, which a
/// takeover changes without a commit.
pub(super) fn of_head(Head { id, scope, context_id, at, .. }: &Head) -> u32 {
    let numbers = [at.state as i64, at.stamp, at.seq, at.size].map(i64::to_le_bytes);
    let agent = scope.agent.as_bytes();
    let caller = scope.caller.as_bytes();
    crc(&[id.as_bytes(), numbers.as_flattened(), agent, b"/", caller, context_id.as_bytes()])
}

pub(super) fn of_dedupe_key(DedupeKey { key, task, after, stamp }: &DedupeKey) -> u32 {
    crc(&[key, task.as_bytes(), &after.to_le_bytes(), &stamp.to_le_bytes()])
}

pub(super) fn of_wait(task: Uuid, Awaited { children, until }: Awaited) -> u32 {
    crc(&[task.as_bytes(), &[children as u8], &until.unwrap_or(i64::MIN).to_le_bytes()])
}

fn crc(pieces: &[&[u8]]) -> u32 {
    let mut hasher = Hasher::new();
    pieces.iter().for_each(|piece| hasher.update(piece));
    hasher.finalize()
}

#[cfg(test)]
mod tests {
    use prost::Message as _;

    use super::*;
    use crate::task::{Event, Run};

    #[test]
    fn no_flipped_bit_gives_other_events() {
        let subject = Subject::Log(Uuid::from_u128(1));
        let event = Event { declined: Some("busy".into()), ..Event::default() };
        let run = Run { first: 3, events: vec![event] };
        let body = subject.with_checksum(&run.encode_to_vec());
        assert_eq!(
            Run::decode(&*body).unwrap(),
            run,
            "the checksum must be no field of the content"
        );
        assert!(Subject::Log(Uuid::from_u128(2)).checked(&body).is_err());
        for bit in 0..body.len() * 8 {
            let mut damaged = body.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let read = subject.checked(&damaged).ok().and_then(|it| Run::decode(it).ok());
            assert!(read.is_none_or(|read| read == run || read.first != run.first), "bit {bit}");
        }
    }
}
