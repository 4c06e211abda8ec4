//! Ends a turn together with its change to the memory. If another turn saves first, the ending is not
//! committed, and is proposed again with the two changes merged.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tracing::Instrument;

use super::{COPIES, SavedMemory};
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Error, Result};
use crate::proto::JsonText;
use crate::runtime::Staged;
use crate::runtime::attempt::Attempt;
use crate::store::MemoryWrite;
use crate::task::{Input, StopReason, merge_memories};

impl Attempt {
    /// Gives the turn the ending that its agent has chosen. A turn that was stopped already has one.
    pub(in crate::runtime) fn end(self: &Arc<Self>, input: Input, mut staged: Staged) {
        let Some(written) = self.memory.written.lock().take() else {
            let _ = self.write(input, staged);
            return;
        };
        // No other turn can be in a context whose id nobody has been told.
        if written.len() <= HEAVY_BYTES && self.has_begun_context() && self.turn.writer.is_unseen()
        {
            if self.accepts(self.check_memory(&written)).is_some() {
                staged.memory =
                    Some(SavedMemory::default().write_of(self.memory_subject(), &written));
                let _ = self.write(input, staged);
            }
            return;
        }
        let attempt = self.clone();
        let save = async move {
            attempt.save(input, staged, &written).await;
        };
        *self.memory.saving.lock() = Some(self.memory.runtime.spawn(save.in_current_span()));
    }

    /// Waits until an ending that has a memory is decided.
    pub(in crate::runtime) async fn finish_saving(&self) {
        let saving = self.memory.saving.lock().take();
        if let Some(saving) = saving
            && saving.await.is_err()
        {
            self.turn.writer.abort_after_panic();
        }
    }

    /// Returns once the turn is over, in whichever way.
    async fn save(&self, input: Input, staged: Staged, written: &str) -> Option<()> {
        let writer = &self.turn.writer;
        writer.hold_back(false);
        let given = self.given_memory().await?;
        if given.text().is_some_and(|it| it.as_str() == written) {
            return self.write(input, staged).ok();
        }
        self.only_reads_memory.store(false, Ordering::Relaxed);
        let size = written.len().max(given.text_or_empty().len());
        self.accepts(compute_if(size > HEAVY_BYTES, || self.check_memory(written)).await)?;
        let allowance = &self.allowances().memory;
        self.read_within_budget(|| allowance.wait_for(self.capped(COPIES * size))).await?;

        let mut newer: Option<SavedMemory> = None;
        loop {
            let saved = newer.as_ref().unwrap_or(given);
            let is_heavy = size.max(saved.text_or_empty().len()) > HEAVY_BYTES;
            let memory = compute_if(is_heavy, || self.write_over(saved, given, written)).await;
            drop(newer);
            let Some(memory) = memory else { return self.write(input, staged).ok() };
            writer.flushed().await.then_some(())?;
            let ending = Staged { memory: Some(memory), ..staged.copy_of_ending() };
            let propose = |input, staged| writer.propose(&self.turn.stop, input, staged);
            self.write_by(input.clone(), ending, propose).ok()?;
            if self.flush().await.is_err() {
                return Some(());
            }
            // The write may have lost to a change of the task, and not of the memory.
            writer.verify_ownership();
            // The newer memory and the merged one are held beside the turn's own two.
            newer =
                Some(self.read_within_budget(|| self.read_memory(allowance, 2 * COPIES)).await?);
        }
    }

    /// The write that adds the turn's change to `saved`. If there is none, this fails the task, unless the
    /// change is dispensable.
    fn write_over(
        &self,
        saved: &SavedMemory,
        given: &SavedMemory,
        written: &str,
    ) -> Option<MemoryWrite> {
        if saved.version == given.version {
            return Some(saved.write_of(self.memory_subject(), written));
        }
        match merge_memories(given.text_or_empty(), saved.text_or_empty(), written) {
            Ok(merged) => {
                self.accepts(self.check_memory(&merged))?;
                Some(saved.write_of(self.memory_subject(), &merged))
            }
            Err(_) if self.memory.is_dispensable.load(Ordering::Relaxed) => None,
            Err(conflict) => {
                let place = conflict.place();
                let reason = format!(
                    "This turn and another both changed {place} of the conversation's memory, so this one's changes \
                     were not saved. With --overlap queue, a conversation's turns run one at a time."
                );
                self.turn.fail(StopReason::Failed, reason);
                None
            }
        }
    }

    fn check_memory(&self, text: &str) -> Result<()> {
        let limit = self.turn.replica().reader.event_size_limit;
        if text.len() > limit {
            return Err(Error::too_large("request", limit));
        }
        // What cannot be read back must not be stored.
        if !JsonText::is_readable(text.as_bytes()) {
            return Err(Error::invalid("memory", "is nested beyond the limit of 127 levels"));
        }
        Ok(())
    }

    /// Fails the task if a check of its memory has failed.
    fn accepts(&self, checked: Result<()>) -> Option<()> {
        checked.map_err(|error| self.refuse("output", error)).ok()
    }
}
