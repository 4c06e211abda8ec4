//! A retry that is being copied. No client sees it, and one that is left unfinished is swept.

use std::sync::Arc;
use std::time::Duration;

use prost::Message as _;
use tokio::time::Instant;
use uuid::Uuid;

use super::{EarlierRetry, earlier_retry};
use crate::basics::backoff::Backoff;
use crate::error::Result;
use crate::runtime::clock::clock_after;
use crate::runtime::intake::contended;
use crate::runtime::{Replica, log_rows};
use crate::store::{Base, DedupeKey, Head, Note, StepRow, Subject, Version, Write};
use crate::task::{Event, Position, Run};

/// A piece is stored once it is this large or this old.
const PIECE_BYTES: usize = 1 << 20;
const PIECE_TIME: Duration = Duration::from_secs(1);

/// A draft that has not changed for this long is taken to have lost its maker.
const STALLED: Duration = Duration::from_secs(10);

/// A draft and its key are stamped this far ahead, so that no sweep takes them while they are in use.
const KEPT: Duration = Duration::from_secs(600);

pub(super) struct Draft<'a> {
    pub(super) replica: &'a Arc<Replica>,
    stored: Head,
    old: Uuid,
    /// The log's length and size, with the events that are not stored yet.
    pub(super) at: Position,
    events: Vec<Event>,
    steps: Vec<StepRow>,
    bytes: usize,
    last_stored: Instant,
}

pub(super) enum Claim<'a> {
    Won(Box<Draft<'a>>),
    /// This task is the retry.
    Taken(Uuid),
}

/// The deduplication key that all retries of a task have. It is part of the stored format.
fn key_of(old: Uuid) -> Vec<u8> {
    [b"retry of ", &old.as_bytes()[..]].concat()
}

/// Frees a draft's key and changes its version, so that it can never become a task.
async fn fence(replica: &Replica, draft: &Head, old: Uuid) -> Result<()> {
    let head = Head { version: Version::random(), ..draft.clone() };
    let write =
        Write { freed_key: Some(key_of(old)), ..Write::of_head(head, Some(Base::of(draft))) };
    replica.store.commit(&write.into()).await?;
    Ok(())
}

impl<'a> Draft<'a> {
    /// Begins the one draft of a task's retry, or waits for whoever has begun it.
    pub(super) async fn claim(
        replica: &'a Arc<Replica>,
        old: &Head,
        context_id: &str,
    ) -> Result<Claim<'a>> {
        let store = &replica.store;
        let key = key_of(old.id);
        let mut backoff = Backoff::short();
        let mut watched: Option<(Version, Instant)> = None;
        loop {
            if let EarlierRetry::Task(retry) = earlier_retry(replica, old.id).await? {
                return Ok(Claim::Taken(retry.id));
            }
            let Some(known) = store.dedupe_key(&key).await? else {
                match Self::begin(replica, old, context_id).await? {
                    Some(draft) => return Ok(Claim::Won(draft.into())),
                    None => continue,
                }
            };
            match (store.head(known.task).await?, watched) {
                (None, _) => store.delete_dedupe_key(&key, known.stamp).await?,
                (Some(head), _) if head.is_task() => return Ok(Claim::Taken(head.id)),
                (Some(head), Some((version, since))) if version == head.version => {
                    if since.elapsed() > STALLED {
                        fence(replica, &head, old.id).await?;
                    }
                }
                (Some(head), _) => watched = Some((head.version, Instant::now())),
            }
            backoff.wait().await;
        }
    }

    async fn begin(
        replica: &'a Arc<Replica>,
        old: &Head,
        context_id: &str,
    ) -> Result<Option<Self>> {
        let id = replica.store.new_task_id();
        let stamp = clock_after(KEPT);
        let at = Position { stamp, ..Position::default() };
        let version = Version::random();
        let context_id = context_id.into();
        let stored = Head { id, context_id, at, attempts: 0, turn: None, version, ..old.clone() };
        let dedupe_key = Some(DedupeKey { key: key_of(old.id), task: id, after: 0, stamp });
        let write = Write { dedupe_key, ..Write::of_head(stored.clone(), None) };
        let has_won = replica.store.commit(&write.into()).await?.is_empty();
        Ok(has_won.then(|| Self {
            replica,
            stored,
            old: old.id,
            at: Position::default(),
            events: Vec::new(),
            steps: Vec::new(),
            bytes: 0,
            last_stored: Instant::now(),
        }))
    }

    pub(super) fn id(&self) -> Uuid {
        self.stored.id
    }

    /// The new task's form of a step's name or a child's key, which the agent may have made of its task's id.
    pub(super) fn renamed(&self, name: &str) -> String {
        name.replace(&self.old.to_string(), &self.id().to_string())
    }

    pub(super) async fn add_event(&mut self, event: Event) -> Result<()> {
        let size = event.encoded_len();
        self.at.seq += 1;
        self.at.size += size as i64;
        self.bytes += size + size_of::<Event>();
        self.events.push(event);
        self.store_if_due().await
    }

    pub(super) async fn add_step(&mut self, row: StepRow) -> Result<()> {
        self.bytes += row.size();
        self.steps.push(row);
        self.store_if_due().await
    }

    /// Stores a piece, which also shows that the draft's maker is alive.
    pub(super) async fn store_if_due(&mut self) -> Result<()> {
        if self.bytes < PIECE_BYTES && self.last_stored.elapsed() < PIECE_TIME {
            return Ok(());
        }
        let piece = self.take_piece();
        self.store(piece).await
    }

    /// The write of all that has been added since the last one.
    pub(super) fn take_piece(&mut self) -> Write {
        let at = Position { stamp: clock_after(KEPT), ..self.at };
        let head = Head { at, version: Version::random(), ..self.stored.clone() };
        let run = Run { first: self.stored.at.seq + 1, events: std::mem::take(&mut self.events) };
        Write {
            rows: log_rows(head.id, &run, std::mem::take(&mut self.bytes)),
            steps: std::mem::take(&mut self.steps),
            ..Write::of_head(head, Some(Base::of(&self.stored)))
        }
    }

    /// Stores the write that makes the draft a task. The old task names it first, so that no crash can
    /// leave a retry that the old task does not know of.
    pub(super) async fn finish(&mut self, last: Write) -> Result<()> {
        let link = Subject::Note(self.old, Note::RetriedAs).with_checksum(self.id().as_bytes());
        self.replica.store.put_note(self.old, Note::RetriedAs, link).await?;
        self.store(last).await?;
        self.replica.look_for_work.notify_one();
        Ok(())
    }

    async fn store(&mut self, write: Write) -> Result<()> {
        let head = write.head.clone();
        if !self.replica.store.commit(&write.into()).await?.is_empty() {
            return Err(contended());
        }
        self.stored = head;
        self.last_stored = Instant::now();
        Ok(())
    }

    /// Lets the next retry begin without waiting for this one.
    pub(super) async fn give_up(&self) {
        if let Err(cause) = fence(self.replica, &self.stored, self.old).await {
            tracing::warn!(%cause, task = %self.old, "cannot give up an unfinished retry");
        }
    }
}
