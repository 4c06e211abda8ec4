//! A cursor over one task's committed events.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::broadcast::{self, error::RecvError};
use tokio::time::sleep;
use uuid::Uuid;

use super::Log;
use super::feed::Notice;
use crate::error::{Error, Kind, Result};
use crate::task::{Event, Run};

const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Gives every event once and in order, from memory while it keeps up and from the log otherwise.
pub(crate) struct Follower {
    log: Arc<Log>,
    task: Uuid,
    /// Taken only on drop.
    notices: Option<broadcast::Receiver<Notice>>,
    /// The last event handed out.
    cursor: i64,
    /// The last event known to be committed.
    known: i64,
    /// The first of these, if any, holds the event after the cursor.
    at_hand: VecDeque<Arc<Run>>,
}

impl Log {
    /// Follows a task from its start. To miss nothing, call this before reading the task's head.
    pub(crate) fn follow(self: &Arc<Self>, task: Uuid) -> Follower {
        let notices = Some(self.feeds.join(task));
        Follower { log: self.clone(), task, notices, cursor: 0, known: 0, at_hand: VecDeque::new() }
    }
}

impl Follower {
    /// Goes on after event `cursor`, in a log that has `known` events.
    pub(crate) fn seek(&mut self, cursor: i64, known: i64) {
        (self.cursor, self.known) = (cursor, known);
        self.log.feeds.saw(self.task, known);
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

    /// The next event, if it is at hand.
    pub(crate) fn ready(&mut self) -> Option<Event> {
        let run = self.at_hand.front_mut()?;
        let event = match Arc::get_mut(run) {
            Some(ours) => ours.take(self.cursor + 1)?,
            None => run.get(self.cursor + 1)?.clone(),
        };
        self.cursor += 1;
        if self.cursor == run.last() {
            self.at_hand.pop_front();
        }
        Some(event)
    }

    /// Waits until something has happened to the task, which need not be an event.
    /// Call it only when nothing is [`ready`](Self::ready). It is safe to cancel.
    pub(crate) async fn wait(&mut self) -> Result<()> {
        if self.is_behind() {
            // Boxed, so that an idle follower does not carry the space for a read.
            let runs = Box::pin(self.catch_up()).await?;
            self.at_hand.extend(runs.into_iter().map(Arc::new));
            // Retention may have removed the task from under a slow follower.
            let found = self.at_hand.front().is_some_and(|run| run.get(self.cursor + 1).is_some());
            return if found { Ok(()) } else { Err(Error::task_not_found()) };
        }
        let Some(notices) = &mut self.notices else { return Err(Error::draining()) };
        match notices.recv().await {
            Ok(notice) => {
                self.known = self.known.max(notice.seq);
                self.at_hand.extend(notice.run.filter(|run| run.get(self.cursor + 1).is_some()));
                Ok(())
            }
            // The next notice shows the gap.
            Err(RecvError::Lagged(_)) => Ok(()),
            Err(RecvError::Closed) => Err(Error::draining()),
        }
    }

    /// Reads what follows the cursor, through any outage of a shared database.
    async fn catch_up(&self) -> Result<Vec<Run>> {
        let log = &self.log;
        loop {
            match log.runs(self.task, self.cursor, self.known).await {
                Err(error) if error.kind == Kind::Unavailable && log.store.shared().is_some() => {}
                outcome => return outcome,
            }
            let recovery = async {
                sleep(RETRY_PAUSE).await;
                log.health.subscribe().wait_for(|health| health.reachable).await.is_ok()
            };
            log.halt.run_until_cancelled(recovery).await.ok_or_else(Error::draining)?;
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        if let Some(notices) = self.notices.take() {
            self.log.feeds.leave(self.task, notices);
        }
    }
}
