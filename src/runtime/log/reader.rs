//! Reading heads, events and notes back from the store, and noticing when a log is damaged.

use std::collections::HashMap;
use std::sync::Arc;

use prost::Message as _;
use tokio::sync::mpsc;
use uuid::Uuid;

use crate::basics::budget::{Budget, MemoryWait, Reservation};
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::{Error, Kind, Result};
use crate::proto::JsonText;
use crate::store::{Head, LogRange, Note, Rows, Scope, Store, StoreHealth, Subject};
use crate::task::{Event, Run, TurnRequest, Weight};

/// The status message of a task that cannot be read.
pub(crate) const DAMAGED: &str = "The task's stored data is damaged.";

/// How many copies of what it is given a turn may hold, as when it passes that on to a worker.
pub(crate) const COPIES_IN_A_TURN: usize = 3;

pub(crate) struct LogReader {
    pub(crate) budget: Arc<Budget>,
    /// The most bytes in one event.
    pub(crate) event_size_limit: usize,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) health: StoreHealth,
    /// Takes unfinished tasks whose logs are damaged to the damage handler, which fails them.
    damaged: mpsc::Sender<Head>,
}

/// Ids are opaque to clients, so only the exact text that the server gave out names a task.
pub(crate) fn parse_task_id(id: &str) -> Result<Uuid> {
    let exact = |parsed: &Uuid| parsed.hyphenated().encode_lower(&mut Uuid::encode_buffer()) == id;
    Uuid::try_parse(id).ok().filter(exact).ok_or_else(Error::task_not_found)
}

/// A caller sees only its own tasks, and not the heads of messages that never became tasks.
fn is_visible(head: &Head, scope: &Scope) -> bool {
    head.scope == *scope && head.is_task()
}

pub(super) fn decode_run(task: Uuid, body: &[u8]) -> Result<Run> {
    Ok(Run::decode(Subject::Log(task).checked(body)?)?)
}

fn decode_json(subject: Subject<'_>, body: &[u8]) -> Result<JsonText> {
    JsonText::stored(subject.checked(body)?).map_err(Error::damaged)
}

impl LogReader {
    pub(crate) fn new(
        store: Arc<dyn Store>,
        budget: Arc<Budget>,
        event_size_limit: usize,
        damaged: mpsc::Sender<Head>,
    ) -> Arc<Self> {
        Arc::new(Self { budget, event_size_limit, store, health: StoreHealth::new(), damaged })
    }

    pub(crate) async fn head(&self, scope: &Scope, task: Uuid) -> Result<Head> {
        self.health.check_reachable()?;
        let found = self.store.head(task).await?;
        found.filter(|head| is_visible(head, scope)).ok_or_else(Error::task_not_found)
    }

    /// Reads the head, and also the log if it is short and that is cheaper than a separate read.
    pub(crate) async fn find(&self, scope: &Scope, task: Uuid) -> Result<(Head, Option<Rows>)> {
        self.health.check_reachable()?;
        let found = self.store.head_and_short_log(task).await?;
        found.filter(|(head, _)| is_visible(head, scope)).ok_or_else(Error::task_not_found)
    }

    /// Reads the small logs among `heads` together.
    pub(crate) async fn read_ahead(
        &self,
        heads: &[Head],
        with_artifacts: bool,
    ) -> Result<HashMap<Uuid, Rows>> {
        match self.store.read_ahead(heads, with_artifacts).await {
            // Each task is then read on its own, so that only the damaged one is affected.
            Err(cause) if cause.is_permanent() => Ok(HashMap::new()),
            read => Ok(read?),
        }
    }

    /// Gives `each` the events of `scan` in order, and reports the task if its log is damaged.
    pub(super) async fn scan(
        &self,
        mut scan: Scan,
        mut each: impl FnMut(i64, Event) -> Result<()>,
    ) -> Result<()> {
        while !scan.is_done() {
            self.step(&mut scan, &mut each).await?;
        }
        Ok(())
    }

    /// As [`scan`](Self::scan), for only the events that one read of the store gives.
    pub(super) async fn step(
        &self,
        scan: &mut Scan,
        each: impl FnMut(i64, Event) -> Result<()>,
    ) -> Result<()> {
        let rows = match scan.read_ahead.take() {
            Some(rows) => Ok(rows),
            None => self.store.read(scan.range).await.map_err(Error::from),
        };
        match rows.and_then(|rows| scan.advance(rows, each)) {
            Ok(true) => Ok(()),
            broken => Err(Box::pin(self.explain(scan.range.task, scan.last, broken.err())).await),
        }
    }

    /// The first runs after event `after`, of a log that has `known` events.
    pub(super) async fn runs(&self, task: Uuid, after: i64, known: i64) -> Result<Vec<Run>> {
        let rows = self.store.read(LogRange::between(task, after, known)).await?;
        rows.bodies.iter().map(|body| decode_run(task, body)).collect()
    }

    /// The error for a read up to event `seq` that failed with `cause`, or found events missing.
    /// Either the task has just been removed, or its log is damaged and the task must fail.
    pub(super) async fn explain(&self, task: Uuid, seq: i64, mut cause: Option<Error>) -> Error {
        if let Some(other) = cause.take_if(|cause| cause.kind != Kind::Damaged) {
            return other;
        }
        match self.store.head(task).await {
            Ok(Some(head)) if head.at.seq >= seq => {
                if !head.at.state.is_terminal() {
                    // If the channel is full, the next read reports the task again.
                    let _ = self.damaged.try_send(head);
                }
                tracing::error!(%task, "a task cannot be read");
                cause.unwrap_or_else(|| Error::damaged("events are missing from a log"))
            }
            Ok(_) => Error::task_not_found(),
            Err(cause) => cause.into(),
        }
    }

    pub(crate) async fn checkpoint(&self, task: Uuid) -> Result<Option<JsonText>> {
        let stored = self.store.note(task, Note::Checkpoint).await?;
        stored.map(|body| decode_json(Subject::Note(task, Note::Checkpoint), &body)).transpose()
    }

    /// The request of the task's current turn, and the reservation for it. If there is no room for it,
    /// this waits for that without holding the request.
    pub(crate) async fn request(
        &self,
        scope: &Scope,
        task: Uuid,
    ) -> Result<(Arc<TurnRequest>, Reservation)> {
        let mut reserved = self.budget.open(&scope.caller);
        loop {
            let body = self.store.note(task, Note::TurnRequest).await?;
            let body = body.ok_or_else(Error::task_not_found)?;
            let mut need = 0;
            let decode_if_it_fits = || {
                let stored = Subject::Note(task, Note::TurnRequest).checked(&body)?;
                let weight = Weight::of_turn_request(stored);
                // A request that was accepted must be able to run, even if the budget has been lowered.
                need = self
                    .budget
                    .largest_buffer()
                    .min(COPIES_IN_A_TURN * (stored.len() + weight.bytes()));
                let fits = need <= reserved.bytes() || reserved.try_resize(need).is_ok();
                Ok::<_, Error>(fits.then(|| TurnRequest::decode(stored)).transpose()?)
            };
            if let Some(request) = compute_if(body.len() > HEAVY_BYTES, decode_if_it_fits).await? {
                return Ok((Arc::new(request), reserved));
            }
            drop(body);
            reserved.force(0);
            while let Err(refusal) = reserved.resize(need, MemoryWait::Brief).await {
                if refusal.kind != Kind::TooMany {
                    return Err(refusal);
                }
            }
        }
    }
}

/// A pass over some of a log's events.
pub(super) struct Scan {
    /// Its `after` is the last event that has been passed.
    range: LogRange,
    last: i64,
    read_ahead: Option<Rows>,
}

impl Scan {
    /// The events that follow `after`, up to `last`. Without artifacts, most of their events are skipped.
    pub(super) fn new(head: &Head, after: i64, last: i64, with_artifacts: bool) -> Self {
        let range = LogRange { after, ..LogRange::whole(head, with_artifacts) };
        Self { range, last, read_ahead: None }
    }

    pub(super) fn starting_with(self, read_ahead: Option<Rows>) -> Self {
        Self { read_ahead, ..self }
    }

    pub(super) fn is_done(&self) -> bool {
        self.range.after >= self.last
    }

    /// Returns false if events are missing or misplaced.
    fn advance(
        &mut self,
        rows: Rows,
        mut each: impl FnMut(i64, Event) -> Result<()>,
    ) -> Result<bool> {
        let LogRange { task, after, until, with_artifacts, .. } = &mut self.range;
        for body in rows.bodies {
            let run = decode_run(*task, &body)?;
            let follows = run.first >= 1 && (run.first <= *after + 1 || !*with_artifacts);
            if !follows || !(*after + 1..=*until).contains(&run.last()) || run.events.is_empty() {
                return Ok(false);
            }
            let passed = std::mem::replace(after, run.last());
            let last = self.last;
            let mut events = (run.first..=last).zip(run.events).filter(|(seq, _)| *seq > passed);
            events.try_for_each(|(seq, event)| each(seq, event))?;
            if *after >= last {
                break;
            }
        }
        if !rows.cut && !*with_artifacts {
            *after = self.last;
        }
        Ok(rows.cut || *after >= self.last)
    }
}
