//! What waits in a task's writer for the next commit.

use std::collections::BTreeMap;
use std::sync::Arc;

use uuid::Uuid;

use super::TaskWriter;
use super::task_writer::Proposal;
use crate::runtime::queue::Place;
use crate::store::{
    AdoptedChild, ChildLink, DedupeKey, LineEntry, MemoryWrite, StepRow, UsageRow, Webhook,
};
use crate::task::{Event, StopReason, Tick, TurnRequest, WaitChange};

/// What the next commit stores beside the head.
#[derive(Default)]
pub(super) struct Pending {
    pub(super) line_entry: Option<LineEntry>,
    pub(super) may_be_in_line: bool,
    pub(super) events: Vec<Event>,
    pub(super) request: Option<Arc<TurnRequest>>,
    pub(super) checkpoint: Option<Vec<u8>>,
    pub(super) memory: Option<MemoryWrite>,
    pub(super) proposal: Option<Proposal>,
    pub(super) dedupe_key: Option<DedupeKey>,
    pub(super) freed_key: Option<Vec<u8>>,
    pub(super) tick: Option<Box<Tick>>,
    pub(super) webhook: Option<Webhook>,
    pub(super) wait: Option<WaitChange>,
    pub(super) steps: BTreeMap<u32, StepRow>,
    pub(super) usage: Vec<UsageRow>,
    pub(super) children: Vec<NewChild>,
    pub(super) adopted: Vec<AdoptedChild>,
    pub(super) place: Option<Place>,
    pub(super) bytes: usize,
}

impl Pending {
    pub(super) fn add_step(&mut self, StagedStep { mut row, usage }: StagedStep) {
        let earlier = self.steps.remove(&row.number);
        row.body = row.body.or(earlier.and_then(|it| it.body));
        self.steps.insert(row.number, row);
        self.usage.extend(usage);
    }
}

/// What goes into the same commit as an input.
#[derive(Default)]
pub(crate) struct Staged {
    pub(crate) line_entry: Option<LineEntry>,
    pub(crate) checkpoint: Option<Vec<u8>>,
    pub(crate) memory: Option<MemoryWrite>,
    pub(crate) child: Option<Box<NewChild>>,
    pub(crate) adopted: Option<Box<AdoptedChild>>,
    pub(crate) step: Option<Box<StagedStep>>,
    /// Makes the turn resumable, if the input leaves it running.
    pub(crate) is_resumable: bool,
    /// A message's place in the queue, which is given back if the write is lost.
    pub(in crate::runtime) place: Option<Place>,
}

impl Staged {
    /// What an agent can stage for the end of its turn, which may have to be proposed several times.
    pub(crate) fn copy_of_ending(&self) -> Self {
        let Self {
            checkpoint,
            is_resumable,
            memory: _,
            child: _,
            adopted: _,
            step: _,
            place: _,
            line_entry: _,
        } = self;
        Self { checkpoint: checkpoint.clone(), is_resumable: *is_resumable, ..Self::default() }
    }
}

/// A change to a step, with any usage that it adds.
pub(crate) struct StagedStep {
    pub(crate) row: StepRow,
    pub(crate) usage: Option<UsageRow>,
}

/// A child whose first write goes into its parent's commit. If this is dropped before that, the child
/// never exists.
pub(crate) struct NewChild {
    pub(crate) id: Uuid,
    unsent: Option<(ChildLink, Arc<TaskWriter>)>,
}

impl NewChild {
    pub(crate) fn new(link: ChildLink, writer: Arc<TaskWriter>) -> Self {
        writer.hold_back(true);
        Self { id: writer.id, unsent: Some((link, writer)) }
    }

    pub(super) fn writer(&self) -> Option<&Arc<TaskWriter>> {
        self.unsent.as_ref().map(|(_, writer)| writer)
    }

    pub(super) fn take(mut self) -> Option<(ChildLink, Arc<TaskWriter>)> {
        self.unsent.take()
    }
}

impl Drop for NewChild {
    fn drop(&mut self) {
        if let Some(writer) = self.writer() {
            writer.abort(StopReason::Superseded);
        }
    }
}
