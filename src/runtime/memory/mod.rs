//! A turn's use of its conversation's memory: the one that it was given, and saving what it changed.

mod save;
mod saved;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;
use tokio::task::JoinHandle;
use tracing::Instrument;

pub(super) use self::saved::SavedMemory;
use super::attempt::Attempt;
use crate::basics::allowance::Allowance;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Error, Result};
use crate::store::{Subject, is_named_after};

/// A turn holds the memory that it was given, and one copy on its way to the agent or back to the store.
const COPIES: usize = 2;

pub(super) struct TurnMemory {
    /// It is read once, so whatever the agent writes has come from this one.
    given: OnceCell<SavedMemory>,
    written: Mutex<Option<String>>,
    /// In a conflict, the turn leaves the memory as it is and does not fail.
    pub(super) is_dispensable: AtomicBool,
    /// The agent may end its turn on a thread of its own.
    runtime: Handle,
    saving: Mutex<Option<JoinHandle<()>>>,
}

impl TurnMemory {
    pub(super) fn new() -> Self {
        Self {
            given: OnceCell::new(),
            written: Mutex::default(),
            is_dispensable: false.into(),
            runtime: Handle::current(),
            saving: Mutex::default(),
        }
    }
}

impl Attempt {
    /// The memory that this turn is given. Returns `None` once the turn is over.
    pub(super) async fn given_memory(&self) -> Option<&SavedMemory> {
        let read = || async {
            if self.has_begun_context() {
                return Ok(SavedMemory::default());
            }
            let read = || self.read_memory(&self.allowances().memory, COPIES);
            let memory = Box::pin(self.turn.retry_or_fail(read)).await.ok_or(())?;
            self.only_reads_memory.store(memory.text().is_some(), Ordering::Relaxed);
            Ok::<_, ()>(memory)
        };
        self.memory.given.get_or_try_init(read).await.ok()
    }

    /// Keeps `text` for the end of the turn. An agent that has not read the memory is given it now.
    pub(super) fn remember(self: &Arc<Self>, text: String) {
        let is_first = self.memory.written.lock().replace(text).is_none();
        if is_first && !self.memory.given.initialized() && !self.has_begun_context() {
            let attempt = self.clone();
            let read = async move { attempt.given_memory().await.is_some() };
            self.memory.runtime.spawn(read.in_current_span());
        }
    }

    /// A context that this very message has begun has no past.
    fn has_begun_context(&self) -> bool {
        !self.has_past && is_named_after(&self.request.message.context_id, self.turn.writer.id)
    }

    /// Reads the memory as it is now. Its size is known only then, so one that finds no room in `allowance`
    /// is dropped, and read again when there is some.
    async fn read_memory(&self, allowance: &Allowance, copies: usize) -> Result<SavedMemory> {
        let writer = &self.turn.writer;
        loop {
            let stored =
                writer.replica.store.memory(&writer.scope, &self.request.message.context_id);
            let Some(stored) = stored.await? else { return Ok(SavedMemory::default()) };
            let is_heavy = stored.snapshot.len() > HEAVY_BYTES;
            let memory =
                compute_if(is_heavy, || SavedMemory::decode(self.memory_subject(), stored));
            let memory = memory.await.map_err(Error::damaged)?;
            let need = self.capped(copies * memory.text_or_empty().len());
            if allowance.try_resize(need).is_ok() {
                return Ok(memory);
            }
            drop(memory);
            allowance.wait_for(need).await?;
        }
    }

    /// What was stored must stay usable, so no memory is charged more than this.
    fn capped(&self, bytes: usize) -> usize {
        bytes.min(self.turn.replica().reader.budget.largest_buffer())
    }

    fn memory_subject(&self) -> Subject<'_> {
        Subject::Memory(&self.turn.writer.scope, &self.request.message.context_id)
    }
}
