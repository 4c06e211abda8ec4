//! Reading an artifact's bytes from the log, in constant memory.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use prost::Message as _;
use tokio_stream::Stream;

use super::LogReader;
use super::reader::Scan;
use crate::basics::budget::MemoryWait;
use crate::basics::offload::{HEAVY_BYTES, offload_if};
use crate::error::{Kind, Result};
use crate::proto::TaskState;
use crate::store::Head;
use crate::task::{ArtifactEntry, Content, Event, INCOMPLETE_FILE, RawPart};

/// Which content of a task to download.
#[derive(Clone)]
pub(crate) struct Selection {
    pub(crate) artifact_id: String,
    /// Only the parts that this event holds, in place of the artifact's current ones.
    pub(crate) event: Option<i64>,
    /// Only the part with this index.
    pub(crate) part: Option<u64>,
    /// Whether the client wants what there is of a file that was cut short.
    pub(crate) accepts_partial: bool,
}

/// Content that has been found and measured, and can now be read.
pub(crate) struct Download {
    pub(crate) content: Content,
    /// The first and last events that it comes from. They identify this version of it.
    pub(crate) events: (i64, i64),
    /// It has had its last chunk, or its task has completed and it was not cut short.
    pub(crate) is_complete: bool,
    pub(crate) head: Head,
    reader: Arc<LogReader>,
    selection: Selection,
}

impl LogReader {
    pub(crate) async fn download(
        self: &Arc<Self>,
        head: Head,
        selection: Selection,
    ) -> Result<Download> {
        let missing =
            || Kind::TaskNotFound.because("the task has no artifact with this id, or no such part");
        let mut is_cut_short = false;
        let entry = match selection.event {
            Some(seq) if (1..=head.at.seq).contains(&seq) => ArtifactEntry {
                first_seq: seq,
                last_seq: seq,
                is_closed: true,
                ..Default::default()
            },
            Some(_) => return Err(missing()),
            None => {
                let index = self.artifact_index(&head).await?;
                is_cut_short = index.open_files.is_cut_short(&selection.artifact_id, head.at.state);
                let is_selected = |entry: &ArtifactEntry| entry.header.id == selection.artifact_id;
                index.entries.into_iter().find(is_selected).ok_or_else(missing)?
            }
        };
        if is_cut_short && !selection.accepts_partial {
            return Err(Kind::UnsupportedOperation.because(
                "the file is incomplete, since its writing was cut short; \
                 add ?partial=true to get what was written",
            ));
        }
        if Box::pin(self.stands_for_incomplete_file(&head, &entry)).await? {
            return Err(Kind::UnsupportedOperation.because(
                "the file is incomplete, since its writing was cut short, and none of it was kept",
            ));
        }
        let ArtifactEntry { mut content, first_seq, last_seq, is_closed, .. } = entry;
        if !selection.is_whole() {
            let mut reserved = self.budget.open(&head.scope.caller);
            reserved.resize(self.scan_bytes(head.at.size), MemoryWait::Brief).await?;
            let mut picker = PartFinder::new(&selection);
            let scan = Scan::new(&head, first_seq - 1, last_seq, true);
            {
                let measure = pin!(self.scan(scan, |_, event| picker.pick(event, drop)));
                offload_if(head.at.size as usize > HEAVY_BYTES, measure).await?;
            }
            content = Some(picker.picked).filter(|it| it.parts > 0).ok_or_else(missing)?;
        }
        let events = (first_seq, last_seq);
        let is_complete = is_closed || (head.at.state == TaskState::Completed && !is_cut_short);
        Ok(Download { content, events, is_complete, reader: self.clone(), head, selection })
    }

    /// Whether the artifact is the text that has replaced a file which was cut short.
    async fn stands_for_incomplete_file(&self, head: &Head, entry: &ArtifactEntry) -> Result<bool> {
        if !entry.content.is_text() || entry.content.length != INCOMPLETE_FILE.len() as u64 {
            return Ok(false);
        }
        let mut reserved = self.budget.open(&head.scope.caller);
        reserved.resize(self.scan_bytes(head.at.size), MemoryWait::Brief).await?;
        let artifact_id = entry.header.id.clone();
        let whole = Selection { artifact_id, event: None, part: None, accepts_partial: false };
        let mut finder = PartFinder::new(&whole);
        let mut text = Vec::new();
        let scan = Scan::new(head, entry.first_seq - 1, entry.last_seq, true);
        self.scan(scan, |_, event| finder.pick(event, |bytes| text.extend(bytes))).await?;
        Ok(text == INCOMPLETE_FILE.as_bytes())
    }
}

impl Selection {
    fn is_whole(&self) -> bool {
        self.event.is_none() && self.part.is_none()
    }
}

impl Download {
    /// The bytes in `range`, which is read from the nearest mark before it.
    pub(crate) fn bytes(self, range: Range<u64>) -> impl Stream<Item = Result<Vec<u8>>> + Send {
        let Self { content, events: (first, last), reader, head, selection, .. } = self;
        let mark = content.mark_before(range.start);
        let (first, mut offset) = mark.map_or((first, 0), |mark| (mark.seq, mark.offset));
        // A file is only copied, and each thread that takes part in that keeps memory of its own.
        let is_heavy = head.at.size as usize > HEAVY_BYTES && !content.is_file();
        async_stream::try_stream! {
            let mut reserved = reader.budget.open(&head.scope.caller);
            let mut picker = PartFinder::new(&selection);
            let mut scan = Scan::new(&head, first - 1, last, true);
            while offset < range.end && !scan.is_done() {
                reserved.force(0);
                reserved.resize(reader.scan_bytes(head.at.size), MemoryWait::Unlimited).await?;
                let mut out = Vec::new();
                let mut keep = |bytes: Vec<u8>| {
                    let within = |at: u64| at.saturating_sub(offset).min(bytes.len() as u64) as usize;
                    out.extend_from_slice(&bytes[within(range.start)..within(range.end)]);
                    offset += bytes.len() as u64;
                };
                let step = Box::pin(reader.step(&mut scan, |_, event| picker.pick(event, &mut keep)));
                offload_if(is_heavy, step).await?;
                reserved.force(out.len());
                yield out;
            }
        }
    }
}

/// Finds the selected parts among the events that it is shown.
struct PartFinder<'a> {
    selection: &'a Selection,
    /// All of the artifact's parts so far, which numbers them.
    seen: Content,
    picked: Content,
}

impl<'a> PartFinder<'a> {
    fn new(selection: &'a Selection) -> Self {
        Self { selection, seen: Content::default(), picked: Content::default() }
    }

    fn pick(&mut self, event: Event, mut keep: impl FnMut(Vec<u8>)) -> Result<()> {
        let Selection { artifact_id, event: only_event, part: only_part, .. } = self.selection;
        let joins = event.joins_text && only_event.is_none();
        let update = event.into_artifact()?.filter(|update| update.artifact.id == *artifact_id);
        for encoded in update.into_iter().flat_map(|update| update.artifact.parts) {
            let part = RawPart::decode(&*encoded)?;
            if only_part.is_some() {
                self.seen.add(part.clone(), joins)?;
            }
            if only_part.is_none_or(|index| self.seen.parts - 1 == index) {
                keep(self.picked.add(part, joins)?);
            }
        }
        Ok(())
    }
}
