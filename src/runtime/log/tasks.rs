//! Reading a task within the memory budget, at a cost that follows what is returned.
//!
//! A short log is folded from its start. A long one is read through its two indexes, which the reader
//! brings up to date, and stores again once that has taken much more reading than they save.

use std::pin::pin;

use prost::Message;

use super::reader::Scan;
use super::{COPIES_IN_A_TURN, DAMAGED, LogReader};
use crate::basics::budget::{MemoryWait, Reservation};
use crate::basics::offload::offload_if;
use crate::error::{Kind, Result};
use crate::proto::{self, Role, Task, TaskState};
use crate::store::{Head, Note, READ_BYTES, Rows, Subject};
use crate::task::*;

/// A log of up to this many bytes is read without indexes.
const SHORT_LOG_BYTES: i64 = 128 << 10;

/// An index is stored again once this much of the log follows it, and twice its own size.
const REINDEX_BYTES: i64 = 32 << 10;

/// What to read of a task.
pub(crate) struct Read<'a> {
    pub(crate) head: &'a Head,
    /// The task is read as it was after this event.
    pub(crate) seq: i64,
    pub(crate) view: &'a View,
    pub(crate) memory_wait: MemoryWait,
    /// The log's rows, if they have been read already.
    pub(crate) rows: Option<Rows>,
}

impl<'a> Read<'a> {
    /// The task as `head` has it, for a call that may be refused.
    pub(crate) fn of(head: &'a Head, view: &'a View) -> Self {
        Self { head, seq: head.at.seq, view, memory_wait: MemoryWait::Brief, rows: None }
    }
}

/// What the indexes give of a task, and what is left to read from the log.
struct Plan {
    fold: TaskFold,
    /// The first and last events of each artifact that is shown.
    spans: Vec<(i64, i64)>,
    lacks_history: bool,
    /// The memory that the whole task will take.
    bytes: usize,
}

/// An index as it is stored.
#[derive(Clone, PartialEq, Message)]
struct StoredIndex {
    /// The last event that it covers, and the size of the log up to there.
    #[prost(int64, tag = "1")]
    seq: i64,
    #[prost(int64, tag = "2")]
    log_size: i64,
    #[prost(bytes = "vec", tag = "3")]
    index: Vec<u8>,
}

impl LogReader {
    pub(crate) async fn task(&self, read: Read<'_>) -> Result<PackedTask> {
        let Read { head, seq, view, memory_wait, .. } = read;
        let size = head.at.size;
        if size > SHORT_LOG_BYTES
            || view.inline_limit.as_ref().is_some_and(|it| size as usize > it.bytes)
        {
            return offload_if(size > SHORT_LOG_BYTES, Box::pin(self.indexed_task(read))).await;
        }
        let mut fold = TaskFold::default();
        let mut reserved = self.budget.open(&head.scope.caller);
        reserved.resize(2 * size.max(0) as usize, memory_wait).await?;
        let with_artifacts = view.artifacts != Artifacts::None;
        let scan = Scan::new(head, 0, seq, with_artifacts).starting_with(read.rows);
        let is_wanted = |event: &Event| with_artifacts || !event.is_artifact();
        self.scan(scan, |_, event| if is_wanted(&event) { fold.apply(event) } else { Ok(()) })
            .await?;
        self.check_state(head, seq, &fold.statuses).await?;
        Ok(fold.finish(view, reserved))
    }

    /// Reads a task. One that is damaged is given with only what its head holds.
    pub(crate) async fn task_or_placeholder(&self, read: Read<'_>) -> Result<PackedTask> {
        let head = read.head;
        match self.task(read).await {
            Err(error) if error.kind == Kind::Damaged => self.placeholder(head, Some(DAMAGED)),
            read => read,
        }
    }

    /// Reads a task for an agent, and adds what it takes in that form to `reserved`.
    pub(crate) async fn decoded(&self, read: Read<'_>, reserved: &mut Reservation) -> Result<Task> {
        let is_heavy = read.head.at.size > SHORT_LOG_BYTES;
        let decode = Box::pin(async {
            let mut packed = self.task(read).await?;
            let held = reserved.bytes();
            let size = packed.decoded_size();
            // The largest task can be handed over too, though only while little else is held.
            let most = (held + size).max(self.budget.largest_estimate());
            reserved.absorb(packed.reserved.split_off(usize::MAX));
            reserved.resize(most.min(held + COPIES_IN_A_TURN * size), MemoryWait::Brief).await?;
            Ok(packed.decode()?.0)
        });
        offload_if(is_heavy, decode).await
    }

    /// As [`decoded`](Self::decoded), but a task that is damaged is given with only what its head holds.
    pub(crate) async fn decoded_or_placeholder(
        &self,
        read: Read<'_>,
        reserved: &mut Reservation,
    ) -> Result<Task> {
        let head = read.head;
        match self.decoded(read, reserved).await {
            Err(error) if error.kind == Kind::Damaged => {
                self.placeholder(head, Some(DAMAGED))?.decode_header()
            }
            read => read,
        }
    }

    /// Whether the task's last event refused the message that followed event `after`.
    pub(crate) async fn ends_with_refusal(&self, head: &Head, after: i64) -> Result<bool> {
        if head.at.state != TaskState::Failed && !head.at.state.is_interrupted() {
            return Ok(false);
        }
        let mut refusal = None;
        let keep = |_, event: Event| {
            refusal = event.refusal;
            Ok(())
        };
        self.scan(Scan::new(head, head.at.seq - 1, head.at.seq, false), keep).await?;
        Ok(refusal.is_some_and(|it| it.after == after))
    }

    /// The answers that the task has been given, oldest first.
    pub(crate) async fn past_answers(&self, head: &Head) -> Result<Vec<PastAnswer>> {
        let mut reserved = self.budget.open(&head.scope.caller);
        // The scan is brief. Waiting would hold up the parent's reports, and so its worker's other turns.
        reserved.force(self.scan_bytes(head.at.size));
        let mut answers = Vec::new();
        let keep = |_, event: Event| {
            if let Some(answer) = event.answer {
                answers.push(PastAnswer { message_id: answer.message_id, was_declined: false });
            } else if let Some(last) = answers.last_mut() {
                last.was_declined |= event.declined.is_some();
            }
            Ok(())
        };
        self.scan(Scan::new(head, 0, head.at.seq, false), keep).await?;
        Ok(answers)
    }

    /// A task with only what its head holds, and this status message.
    pub(crate) fn placeholder(&self, head: &Head, said: Option<&str>) -> Result<PackedTask> {
        let id = head.id.to_string();
        let context_id = head.context_id.clone();
        let message = said.map(|text| proto::Message {
            message_id: id.clone(),
            task_id: id.clone(),
            context_id: context_id.clone(),
            role: Role::Agent.into(),
            ..text.into()
        });
        let task =
            Task { id, context_id, status: Some(head.at.status(message)), ..Task::default() };
        PackedTask::of(&task, self.budget.open(&head.scope.caller))
    }

    async fn indexed_task(&self, read: Read<'_>) -> Result<PackedTask> {
        let Read { head, seq, view, memory_wait, .. } = read;
        let mut reserved = self.budget.open(&head.scope.caller);
        let least = self.scan_bytes(head.at.size);
        let mut need = least;
        // A reader that has to wait for memory first drops all that it has, and then starts over.
        let Plan { mut fold, spans, lacks_history, .. } = loop {
            reserved.force(0);
            reserved.resize(need.max(least), memory_wait).await?;
            let plan = self.plan(head, seq, view).await?;
            // The room for the scan is an upper bound, which must not make a task unreadable for good.
            let most = plan.bytes.max(self.budget.largest_estimate());
            need = most.min(plan.bytes + self.scan_bytes(plan.bytes as i64));
            if reserved.try_resize(need).is_ok() {
                break plan;
            }
        };
        if lacks_history {
            let statuses = &mut fold.statuses;
            let mut events = 0_usize;
            *statuses = StatusIndex::default();
            let apply = |_, event| {
                events += 1;
                if events.is_multiple_of(1024) {
                    statuses.trim(view.history.map(|length| length.max(1)));
                }
                statuses.apply(event)
            };
            self.scan(Scan::new(head, 0, seq, false), apply).await?;
        }
        for (first, last) in merged(spans) {
            let scan = Scan::new(head, first - 1, last, true);
            self.scan(scan, |seq, event| fold.apply_indexed(seq, event)).await?;
        }
        Ok(fold.finish(view, reserved))
    }

    async fn plan(&self, head: &Head, seq: i64, view: &View) -> Result<Plan> {
        let mut fold = TaskFold::default();
        let mut spans = Vec::new();
        fold.statuses = self.status_index(head, seq).await?;
        fold.statuses.trim(view.history);
        let lacks_history = !fold.statuses.has_history(view.history);
        let mut bytes = fold.statuses.encoded_len();
        bytes += if lacks_history { fold.statuses.history_bytes as usize } else { 0 };
        let ArtifactIndex { entries, open_files } = match view.artifacts {
            Artifacts::None => ArtifactIndex::default(),
            _ => self.update_artifact_index(head, seq).await?,
        };
        fold.open_files = open_files;
        for entry in entries.into_iter().filter(|entry| view.shows(&entry.header)) {
            let span = (entry.first_seq, entry.last_seq);
            let stored = entry.stored_bytes as usize;
            bytes += ARTIFACT_OVERHEAD + entry.header.encoded_len();
            if fold.add_indexed(entry, view.inline_limit.as_ref()) {
                bytes += stored;
                spans.push(span);
            }
        }
        Ok(Plan { fold, spans, lacks_history, bytes })
    }

    /// The task after event `seq`, without its artifacts and with only its recent history.
    async fn status_index(&self, head: &Head, seq: i64) -> Result<StatusIndex> {
        let (stored, mut index): (_, StatusIndex) =
            self.load_index(head, seq, Note::StatusIndex).await?;
        let mut scan = Scan::new(head, stored.seq, seq, false);
        while !scan.is_done() {
            self.step(&mut scan, |_, event| index.apply(event)).await?;
            index.trim_for_storage();
        }
        self.check_state(head, seq, &index).await?;
        self.store_index(head, seq, Note::StatusIndex, &stored, &index).await;
        Ok(index)
    }

    /// Where the task's artifacts are.
    pub(crate) async fn artifact_index(&self, head: &Head) -> Result<ArtifactIndex> {
        let mut reserved = self.budget.open(&head.scope.caller);
        reserved.resize(self.scan_bytes(head.at.size), MemoryWait::Brief).await?;
        offload_if(
            head.at.size > SHORT_LOG_BYTES,
            pin!(self.update_artifact_index(head, head.at.seq)),
        )
        .await
    }

    async fn update_artifact_index(&self, head: &Head, seq: i64) -> Result<ArtifactIndex> {
        let (stored, mut index): (_, ArtifactIndex) =
            self.load_index(head, seq, Note::ArtifactIndex).await?;
        let scan = Scan::new(head, stored.seq, seq, true);
        let mut places = index.places();
        self.scan(scan, |seq, event| index.apply(&mut places, seq, event)).await?;
        self.store_index(head, seq, Note::ArtifactIndex, &stored, &index).await;
        Ok(index)
    }

    /// Returns the stored index, or an empty one if that is missing, damaged or past event `seq`.
    async fn load_index<T: Message + Default>(
        &self,
        head: &Head,
        seq: i64,
        note: Note,
    ) -> Result<(StoredIndex, T)> {
        let bytes = match head.at.size > SHORT_LOG_BYTES {
            true => self.store.note(head.id, note).await?,
            false => None,
        };
        let usable = bytes.and_then(|bytes| {
            let mut stored =
                StoredIndex::decode(Subject::Note(head.id, note).checked(&bytes).ok()?)
                    .ok()
                    .filter(|it| (1..=seq).contains(&it.seq))?;
            let index = T::decode(&*std::mem::take(&mut stored.index)).ok()?;
            Some((stored, index))
        });
        Ok(usable.unwrap_or_default())
    }

    async fn store_index(
        &self,
        head: &Head,
        seq: i64,
        note: Note,
        old: &StoredIndex,
        index: &impl Message,
    ) {
        let log_size = head.at.size;
        let is_writable = self.health.check_writable().is_ok();
        let is_due = log_size - old.log_size >= REINDEX_BYTES.max(2 * index.encoded_len() as i64);
        if is_due && is_writable && seq == head.at.seq && log_size > SHORT_LOG_BYTES {
            let stored = StoredIndex { seq, log_size, index: index.encode_to_vec() };
            let body = Subject::Note(head.id, note).with_checksum(&stored.encode_to_vec());
            if let Err(cause) = self.store.put_note(head.id, note, body).await {
                tracing::debug!(%cause, task = %head.id, "cannot store an index");
            }
        }
    }

    /// The memory that it takes to read through this much of a log.
    pub(super) fn scan_bytes(&self, log_bytes: i64) -> usize {
        let bytes = 2 * (log_bytes.max(0) as usize).min(READ_BYTES + self.event_size_limit);
        bytes.min(self.budget.largest_buffer())
    }

    /// A scan that skips artifacts cannot notice that the last events are missing, but the state does.
    async fn check_state(&self, head: &Head, seq: i64, statuses: &StatusIndex) -> Result<()> {
        match seq < head.at.seq || statuses.state() == head.at.state {
            true => Ok(()),
            false => Err(Box::pin(self.explain(head.id, seq, None)).await),
        }
    }
}

/// Joins the spans of events that overlap or lie close together, since each costs a read of the store.
fn merged(mut spans: Vec<(i64, i64)>) -> Vec<(i64, i64)> {
    const NEAR: i64 = 100;
    spans.sort_unstable();
    spans.dedup_by(|next, kept| {
        let is_near = next.0 <= kept.1 + NEAR;
        kept.1 = if is_near { kept.1.max(next.1) } else { kept.1 };
        is_near
    });
    spans
}
