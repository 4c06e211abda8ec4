//! An ending that the store may refuse without harm to its turn.
//!
//! It is applied to a draft of the writer, and the turn stays running until that is committed. An input that
//! comes meanwhile, such as a cancel, races with it as one from another replica would.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{PendingTask, Refused, TaskWriter, WriteId};
use crate::runtime::log::{Staged, StopSignal};
use crate::task::{Input, StopReason};

pub(in crate::runtime::log) struct Proposal {
    pub(super) draft: Arc<TaskWriter>,
    /// A later write overtakes the proposal.
    pub(super) write: WriteId,
}

impl TaskWriter {
    /// Queues an input that ends the turn, unless an earlier write is still uncommitted. Once the writer is
    /// [flushed](Self::flushed), the turn is either stopped or as it was before.
    pub(crate) fn propose(
        self: &Arc<Self>,
        from: &StopSignal,
        input: Input,
        staged: Staged,
    ) -> Result<(), Refused> {
        let mut task = self.task.lock();
        if from.reason().is_some() {
            return Err(Refused::NotAllowed);
        }
        if task.last_committed < task.last_write {
            return Ok(());
        }
        let draft = self.draft(&task);
        draft.apply(None, input, staged)?;
        let bytes = draft.read(|it| it.pending.as_ref().map_or(0, |pending| pending.bytes));
        task.write(bytes);
        let proposal = Proposal { draft, write: task.last_write };
        task.pending.get_or_insert_default().proposal = Some(proposal);
        self.enqueue(&mut task);
        Ok(())
    }

    /// Whether no client can have seen an event of the task, or will before the next input.
    pub(crate) fn is_unseen(&self) -> bool {
        let task = self.task.lock();
        let is_all_held = task.is_held_back && !task.in_queue;
        task.progress.at.seq == 0 || (is_all_held && task.base.is_none_or(|it| !it.has_events))
    }

    /// A copy that is held back, and so never joins the queue itself.
    fn draft(&self, task: &PendingTask) -> Arc<Self> {
        let task = Mutex::new(PendingTask {
            turn: task.turn.clone(),
            progress: task.progress.clone(),
            stop: StopSignal::new(&self.replica.shutdown.halt),
            pending: None,
            proposal: None,
            counted_bytes: 0,
            is_held_back: true,
            in_queue: false,
            ..*task
        });
        Arc::new(Self {
            replica: self.replica.clone(),
            id: self.id,
            scope: self.scope.clone(),
            client_left: Notify::new(),
            task,
            changed: Notify::new(),
        })
    }

    /// Ends the turn as its committed proposal says.
    pub(super) fn adopt(&self, task: &mut PendingTask, Proposal { draft, write }: Proposal) {
        if task.last_write != write {
            return self.abort_locked(task, StopReason::Ended);
        }
        task.stop.stop(StopReason::Ended);
        std::mem::swap(task, &mut draft.task.lock());
        task.last_write = write;
    }

    /// Forgets the proposal whose write has lost. Returns false if the write was an ordinary one.
    pub(in crate::runtime::log) fn withdraw_proposal(&self) -> bool {
        let mut task = self.task.lock();
        let Some(proposal) = task.proposal.take() else { return false };
        task.last_committed = proposal.write;
        self.changed.notify_waiters();
        true
    }
}
