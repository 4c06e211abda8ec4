//! The rows of a task's steps and usage.

use prost::Message as _;
use uuid::Uuid;

use super::Subject;
use crate::error::Result;
use crate::task::{StepBody, StepHeader, Usage};

/// The position of a step that a call for any of its task's messages may claim.
pub(crate) const ANY_POSITION: i64 = -1;

/// The usage of removed tasks is summed by the hour, which has this many microseconds.
pub(crate) const HOUR: i64 = 3_600_000_000;

/// One step. A task's steps are numbered from 1 with no gap.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StepRow {
    pub(crate) number: u32,
    /// How many events the task had before the message that the step belongs to.
    pub(crate) position: i64,
    pub(crate) header: Vec<u8>,
    /// A write without one keeps the stored body, and a list of steps has none.
    pub(crate) body: Option<Vec<u8>>,
}

impl StepRow {
    pub(crate) fn new(
        task: Uuid,
        number: u32,
        position: i64,
        header: &StepHeader,
        body: Option<&StepBody>,
    ) -> Self {
        let of_body = Subject::StepBody(&header.idempotency_key);
        let body = body.map(|it| of_body.with_checksum(&it.encode_to_vec()));
        let header = Subject::Step(task, number, position).with_checksum(&header.encode_to_vec());
        Self { number, position, header, body }
    }

    pub(crate) fn decode_header(&self, task: Uuid) -> Result<StepHeader> {
        let subject = Subject::Step(task, self.number, self.position);
        Ok(StepHeader::decode(subject.checked(&self.header)?)?)
    }

    pub(crate) fn decode_body(header: &StepHeader, body: &[u8]) -> Result<StepBody> {
        Ok(StepBody::decode(Subject::StepBody(&header.idempotency_key).checked(body)?)?)
    }

    pub(crate) fn size(&self) -> usize {
        self.header.len() + self.body.as_ref().map_or(0, Vec::len)
    }
}

/// Up to `limit` of a task's steps whose numbers follow `after`.
#[derive(Clone, Copy)]
pub(crate) struct StepRange {
    pub(crate) task: Uuid,
    /// With this, only the steps at that position.
    pub(crate) position: Option<i64>,
    pub(crate) after: u32,
    pub(crate) limit: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct StepCounts {
    pub(crate) stored: u32,
    /// The highest number that the task has had. It differs from `stored` only if rows have been lost.
    pub(crate) last: u32,
}

/// The tokens of one call to a model.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct UsageRow {
    /// When it was reported, in microseconds. No two rows of a task have the same.
    pub(crate) stamp: i64,
    pub(crate) usage: Usage,
}
