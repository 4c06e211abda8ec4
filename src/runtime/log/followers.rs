//! Tells the followers of each task what has been committed.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::LogReader;
use super::reader::decode_run;
use crate::basics::budget::Reservation;
use crate::error::Error;
use crate::store::{Changed, LogRange, SharedStore};
use crate::task::{Event, Run};

/// How many commits a follower may lag before it has to read the log. A run is freed as soon as
/// every follower has had it.
const TAIL: usize = 16;

#[derive(Clone, Default)]
pub(super) struct Notice {
    /// The log has at least this many events.
    pub(super) seq: i64,
    pub(super) run: Option<Arc<SharedRun>>,
    pub(super) error: Option<Box<Error>>,
}

/// Events in memory, which count against their caller's share of the budget.
pub(super) struct SharedRun {
    pub(super) run: Run,
    pub(super) _reserved: Reservation,
}

struct Feed {
    caller: Arc<str>,
    sender: broadcast::Sender<Notice>,
    /// The highest sequence number that this replica knows the log to have.
    seen: i64,
}

pub(crate) struct Followers {
    pub(crate) reader: Arc<LogReader>,
    pub(super) closed: CancellationToken,
    /// A feed for each task that has followers. It is `None` once the server has stopped.
    feeds: Mutex<Option<HashMap<Uuid, Feed>>>,
}

impl Followers {
    pub(crate) fn new(reader: Arc<LogReader>) -> Arc<Self> {
        let feeds = Mutex::new(Some(HashMap::default()));
        Arc::new(Self { reader, closed: CancellationToken::new(), feeds })
    }

    pub(super) fn join(&self, task: Uuid, caller: &Arc<str>) -> broadcast::Receiver<Notice> {
        let fresh =
            || Feed { caller: caller.clone(), sender: broadcast::Sender::new(TAIL), seen: 0 };
        match &mut *self.feeds.lock() {
            Some(feeds) => feeds.entry(task).or_insert_with(fresh).sender.subscribe(),
            None => fresh().sender.subscribe(),
        }
    }

    pub(super) fn leave(&self, task: Uuid, receiver: broadcast::Receiver<Notice>) {
        drop(receiver);
        if let Some(feeds) = &mut *self.feeds.lock()
            && feeds.get(&task).is_some_and(|feed| feed.sender.receiver_count() == 0)
        {
            feeds.remove(&task);
        }
    }

    /// Hands events to a task's followers. If the budget has no room for them, the followers read them
    /// from the log instead.
    pub(super) fn publish(&self, task: Uuid, run: Run) {
        let open = |feed: &Feed| self.reader.budget.open(&feed.caller);
        let Some(mut reserved) = self.advance(task, 0, open) else { return };
        let seq = run.last();
        let size = run.events.iter().map(Event::size).sum();
        let fits = reserved.try_resize(size).is_ok();
        let run = fits.then(|| Arc::new(SharedRun { run, _reserved: reserved }));
        self.send(task, Notice { seq, run, error: None });
    }

    /// Wakes a task's followers, and tells them that its log has at least `seq` events.
    pub(crate) fn wake(&self, task: Uuid, seq: i64) {
        self.send(task, Notice { seq, ..Notice::default() });
    }

    /// Ends a task's followers with an error, because they might otherwise wait for ever.
    pub(crate) fn fail(&self, task: Uuid, error: Error) {
        self.send(task, Notice { error: Some(error.into()), ..Notice::default() });
    }

    /// Publishes what other replicas have committed. One read here spares each follower its own.
    pub(crate) async fn publish_stored(&self, store: &dyn SharedStore, changes: &[Changed]) {
        let mut ranges = Vec::new();
        for &Changed { task, seq, .. } in changes {
            match self.advance(task, 0, |it| it.seen).filter(|it| (1..seq).contains(it)) {
                Some(after) => ranges.push(LogRange::between(task, after, seq)),
                None => self.wake(task, seq),
            }
        }
        let mut unread = ranges.iter();
        while unread.len() > 0 {
            // Followers read from the log whatever they are not given, as after an error or a damaged row.
            let logs = store.read_many(unread.as_slice()).await.unwrap_or_else(|cause| {
                tracing::debug!(%cause, "cannot read other replicas' new events");
                vec![Vec::new(); unread.len()]
            });
            for (bodies, &LogRange { task, until, .. }) in logs.into_iter().zip(&mut unread) {
                let runs = bodies.iter().map_while(|body| decode_run(task, body).ok());
                runs.filter(|run| run.last() <= until).for_each(|run| self.publish(task, run));
                self.wake(task, until);
            }
        }
    }

    /// Every notice carries the highest number so far, so that missing some does no harm.
    fn send(&self, task: Uuid, notice: Notice) {
        let feed = self.advance(task, notice.seq, |feed| (feed.sender.clone(), feed.seen));
        if let Some((sender, seq)) = feed {
            // The last follower may have just left.
            let _ = sender.send(Notice { seq, ..notice });
        }
    }

    pub(super) fn record_seen(&self, task: Uuid, seq: i64) {
        self.advance(task, seq, |_| ());
    }

    fn advance<T>(&self, task: Uuid, seq: i64, read: impl FnOnce(&Feed) -> T) -> Option<T> {
        let mut feeds = self.feeds.lock();
        let feed = feeds.as_mut()?.get_mut(&task)?;
        feed.seen = feed.seen.max(seq);
        Some(read(feed))
    }

    pub(crate) fn tasks(&self) -> Vec<Uuid> {
        self.feeds.lock().iter().flat_map(HashMap::keys).copied().collect()
    }

    /// Ends every follower with an error.
    pub(in crate::runtime) fn close(&self) {
        self.closed.cancel();
        self.feeds.lock().take();
    }
}
