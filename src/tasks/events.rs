//! A task's events as a stream for a client.

use std::pin::Pin;
use std::sync::LazyLock;

use metrics::{Gauge, gauge};
use tokio_stream::Stream;

use super::{Caller, Tasks};
use crate::basics::budget::Reservation;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Error, Kind, Result};
use crate::proto::stream_response::Payload;
use crate::proto::{Struct, TaskIds, Update};
use crate::runtime::{Follower, LogReader, QuotaPermit, SEQUENCE_EXTENSION};
use crate::task::{Event, InlineLimit, PackedTask};

/// A task's events. If the stream is cut short, it ends with an error.
pub(crate) type EventStream = Pin<Box<dyn Stream<Item = Result<StreamItem>> + Send>>;

/// What a message or a stream gives. It stays encoded until a protocol sends it.
pub(crate) enum Output {
    Task(Box<PackedTask>),
    /// An agent's direct reply or, in a stream, a change to the task.
    Update(Update),
}

pub(crate) struct StreamItem {
    pub(crate) seq: i64,
    pub(crate) output: Output,
    /// No turn runs after this item, until the client sends another message.
    pub(crate) ends_turn: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Until {
    TurnEnds,
    TaskEnds,
    /// An approver sees nothing after the event that asked.
    QuestionCloses {
        asked: i64,
    },
}

static OPEN_STREAMS: LazyLock<Gauge> = LazyLock::new(|| gauge!("a2ad_subscribers"));

/// About what a stream takes in memory while nothing happens.
const STREAM_BYTES: usize = 12 << 10;

/// Counts a stream as open until it is dropped.
pub(super) struct StreamPermit {
    _quota: QuotaPermit,
    _reserved: Reservation,
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        OPEN_STREAMS.decrement(1);
    }
}

/// Returns the next event for the client whose message started the turn. Unlike a subscriber, that
/// client awaits an answer, so it gets an error when the store or the agent is unavailable.
pub(super) async fn next_of_turn(reader: &LogReader, follower: &mut Follower) -> Result<Event> {
    let event = match follower.ready() {
        Some(event) => event,
        None => reader.health.unless_down(follower.next()).await??,
    };
    if let Some(refusal) = &event.refusal {
        return Err(refusal.to_error());
    }
    match &event.declined {
        Some(reason) => Err(Kind::Unavailable.because(reason)),
        None => Ok(event),
    }
}

async fn next_up_to(asked: i64, follower: &mut Follower) -> Result<Event> {
    let event = follower.next().await?;
    if follower.cursor() > asked {
        return Err(Kind::TaskNotFound.because("the question has closed"));
    }
    Ok(event)
}

impl Tasks {
    /// Counts a new stream against its caller's quota and memory.
    pub(super) fn admit_stream(&self, caller: &Caller) -> Result<StreamPermit> {
        let quota = self.streams.take(&caller.name)?;
        let mut reserved = self.replica.reader.budget.open(&caller.name);
        reserved.try_resize(STREAM_BYTES)?;
        OPEN_STREAMS.increment(1);
        Ok(StreamPermit { _quota: quota, _reserved: reserved })
    }

    /// Streams `first`, and then the events from `rest`.
    pub(super) fn stream(
        &self,
        caller: &Caller,
        permit: StreamPermit,
        mut first: StreamItem,
        rest: Option<Follower>,
        until: Until,
        inline_limit: Option<InlineLimit>,
    ) -> Result<EventStream> {
        let numbered = caller.active_extensions().iter().any(|uri| uri == SEQUENCE_EXTENSION);
        let mut ids = TaskIds::default();
        let mut links = None;
        // Nothing follows a direct reply.
        if let Output::Task(task) = &mut first.output {
            ids = TaskIds::new(task.id().into(), task.context_id().into());
            links = inline_limit.map(|limit| Box::new((limit, task.id().to_owned())));
            if numbered {
                task.merge_metadata(&Struct::from_iter([(SEQUENCE_EXTENSION, first.seq)]))?;
            }
        }
        let finish = move |seq, event: Event| {
            let ends_turn = event.ends_turn;
            let mut update = event.into_update()?;
            if let Some((limit, task_id)) = links.as_deref() {
                update = limit.apply(task_id, seq, update)?;
            }
            let update = update.with_ids(&ids);
            let update = if numbered { number(seq, update)? } else { update };
            Ok::<_, Error>(StreamItem { seq, output: Output::Update(update), ends_turn })
        };
        let reader = self.replica.reader.clone();
        Ok(Box::pin(async_stream::try_stream! {
            let _permit = permit;
            let mut rest = rest;
            yield first;
            while let Some(follower) = &mut rest {
                let event = match until {
                    Until::TurnEnds => next_of_turn(&reader, follower).await?,
                    Until::TaskEnds => follower.next().await?,
                    Until::QuestionCloses { asked } => next_up_to(asked, follower).await?,
                };
                let last = if until == Until::TurnEnds { event.ends_turn } else { event.ends_task() };
                let seq = follower.cursor();
                let is_heavy = numbered && event.update.len() > HEAVY_BYTES;
                yield match is_heavy {
                    false => finish(seq, event)?,
                    true => Box::pin(compute_if(true, || finish(seq, event))).await?,
                };
                if last {
                    break;
                }
            }
        }))
    }
}

fn number(seq: i64, update: Update) -> Result<Update> {
    let Some(mut payload) = update.payload()? else { return Ok(update) };
    let metadata = match &mut payload {
        Payload::Task(task) => &mut task.metadata,
        Payload::StatusUpdate(update) => &mut update.metadata,
        Payload::ArtifactUpdate(update) => &mut update.metadata,
        Payload::Message(_) => return Ok(update),
    };
    metadata.get_or_insert_default().insert(SEQUENCE_EXTENSION, seq);
    Ok(Update::from(&payload))
}
