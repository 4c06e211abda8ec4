//! A cursor over one task's committed events.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::broadcast::{self, error::RecvError};
use uuid::Uuid;

use super::followers::{Followers, Notice, SharedRun};
use crate::basics::backoff::Backoff;
use crate::basics::budget::{MemoryWait, Reservation};
use crate::basics::offload::HEAVY_BYTES;
use crate::error::{Error, Kind, Result};
use crate::task::{Event, Run};

/// How many copies of a large event its reader may hold while it sends it on.
const COPIES_OF_AN_EVENT: usize = 4;

/// Gives every event once and in order, from memory while it keeps up and from the log otherwise.
pub(crate) struct Follower {
    followers: Arc<Followers>,
    task: Uuid,
    /// This is `None` only while the follower is dropped.
    notices: Option<broadcast::Receiver<Notice>>,
    /// The last event handed out.
    cursor: i64,
    /// The last event known to be committed.
    known: i64,
    /// The first of these, if any, holds the event after the cursor.
    buffered: VecDeque<Arc<SharedRun>>,
    /// This covers a large event from when it is handed out until the follower next has to wait.
    reserved: Reservation,
}

impl Followers {
    /// Follows a task from its start. To miss nothing, call this before reading the task's head.
    pub(crate) fn follow(self: &Arc<Self>, task: Uuid, caller: &Arc<str>) -> Follower {
        let notices = Some(self.join(task, caller));
        Follower {
            followers: self.clone(),
            task,
            notices,
            cursor: 0,
            known: 0,
            buffered: VecDeque::new(),
            reserved: self.reader.budget.open(caller),
        }
    }
}

impl Follower {
    /// Goes on after event `cursor`, in a log that has `known` events.
    pub(crate) fn seek(&mut self, cursor: i64, known: i64) {
        self.cursor = cursor;
        self.known = known;
        self.followers.record_seen(self.task, known);
    }

    pub(crate) fn cursor(&self) -> i64 {
        self.cursor
    }

    /// Whether events are known to follow the cursor.
    pub(crate) fn is_behind(&self) -> bool {
        self.cursor < self.known
    }

    pub(crate) async fn next(&mut self) -> Result<Event> {
        loop {
            match self.ready() {
                Some(event) => return Ok(event),
                None => self.wait().await?,
            }
        }
    }

    /// The next event, if it is already in memory.
    pub(crate) fn ready(&mut self) -> Option<Event> {
        let shared = self.buffered.front_mut()?;
        let next = shared.run.get(self.cursor + 1)?;
        let need = room_to_send(next);
        if need > self.reserved.bytes() && self.reserved.try_resize(need).is_err() {
            self.release();
            return None;
        }
        let event = match Arc::get_mut(shared) {
            Some(ours) => ours.run.take(self.cursor + 1)?,
            None => shared.run.get(self.cursor + 1)?.clone(),
        };
        self.cursor += 1;
        if self.cursor == shared.run.last() {
            self.buffered.pop_front();
        }
        Some(event)
    }

    /// Gives up the memory that it holds. Events that it had not handed out are read again later.
    pub(crate) fn release(&mut self) {
        self.buffered.clear();
        self.reserved.force(0);
    }

    /// Gives up its memory too, and will hand out the last event again.
    pub(crate) fn step_back(&mut self) {
        self.release();
        self.cursor -= 1;
    }

    /// Waits until something has happened to the task, which need not be an event.
    /// Call it only when nothing is [`ready`](Self::ready). It is safe to cancel.
    pub(crate) async fn wait(&mut self) -> Result<()> {
        self.reserved.force(0);
        if self.is_behind() {
            // Boxed, so that an idle follower does not carry the space for a read.
            return Box::pin(self.catch_up()).await;
        }
        let Some(notices) = &mut self.notices else { return Err(Error::draining()) };
        match notices.recv().await {
            Ok(Notice { error: Some(error), .. }) => Err(*error),
            Ok(notice) => {
                self.known = self.known.max(notice.seq);
                self.buffered.extend(notice.run.filter(|it| it.run.get(self.cursor + 1).is_some()));
                Ok(())
            }
            // The next notice shows the gap.
            Err(RecvError::Lagged(_)) => Ok(()),
            Err(RecvError::Closed) => Err(Error::draining()),
        }
    }

    /// Reads what follows the cursor. If the budget has no room for it, it is dropped until there is.
    async fn catch_up(&mut self) -> Result<()> {
        loop {
            let runs = self.read_through_outage().await?;
            let sizes = runs.iter().map(|run| run.events.iter().map(Event::size).sum());
            let sizes: Vec<usize> = sizes.collect();
            let largest = runs.iter().flat_map(|run| &run.events).map(room_to_send).max();
            let need = sizes.iter().sum::<usize>() + largest.unwrap_or_default();
            let need = need.min(self.followers.reader.budget.largest_buffer());
            if need <= self.reserved.bytes() || self.reserved.try_resize(need).is_ok() {
                let share =
                    |(run, size)| SharedRun { run, _reserved: self.reserved.split_off(size) };
                self.buffered = runs.into_iter().zip(sizes).map(share).map(Arc::new).collect();
                return Ok(());
            }
            drop(runs);
            self.reserved.force(0);
            self.reserved.resize(need, MemoryWait::Unlimited).await?;
        }
    }

    async fn read_through_outage(&self) -> Result<Vec<Run>> {
        let reader = &self.followers.reader;
        let mut backoff = Backoff::short();
        let has_next =
            |runs: &[Run]| runs.first().is_some_and(|it| it.get(self.cursor + 1).is_some());
        loop {
            let error = match reader.runs(self.task, self.cursor, self.known).await {
                Ok(runs) if has_next(&runs) => return Ok(runs),
                failed => reader.explain(self.task, self.cursor + 1, failed.err()).await,
            };
            if error.kind != Kind::Unavailable || reader.store.shared().is_none() {
                return Err(error);
            }
            let recovery = async {
                backoff.wait().await;
                reader.health.until(|health| health.reachable).await;
            };
            self.followers
                .closed
                .run_until_cancelled(recovery)
                .await
                .ok_or_else(Error::draining)?;
        }
    }
}

/// The memory that it takes to send an event on, beyond what any stream has.
fn room_to_send(event: &Event) -> usize {
    if event.update.len() > HEAVY_BYTES { COPIES_OF_AN_EVENT * event.update.len() } else { 0 }
}

impl Drop for Follower {
    fn drop(&mut self) {
        if let Some(notices) = self.notices.take() {
            self.followers.leave(self.task, notices);
        }
    }
}
