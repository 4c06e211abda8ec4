//! The runtime's parts on a store in memory, with each commit made when the test says so.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::*;
use crate::agents::Demo;
use crate::auth::Authenticator;
use crate::basics::budget::Budget;
use crate::error::{Error, Kind};
use crate::proto::{Message, TaskState};
use crate::store::{Base, Head, Row, Scope, Storage, Version, Write};
use crate::task::{Change, Input, Status, StopReason, TurnRequest, View};

struct Log {
    replica: Arc<Replica>,
    reader: Arc<LogReader>,
    followers: Arc<Followers>,
    damaged: mpsc::Receiver<Head>,
}

fn scope() -> Scope {
    Scope { agent: "".into(), caller: "alice".into() }
}

fn status(state: TaskState) -> Input {
    Input::Output(Change::Status(Status::new(state, None)))
}

fn allows(writer: &Arc<TaskWriter>, input: Input) -> bool {
    writer.apply(None, input, Staged::default()).is_ok()
}

impl Log {
    async fn new() -> Self {
        let (report, damaged) = mpsc::channel(8);
        let reader = LogReader::new(
            Storage::memory().open().await.unwrap().into(),
            Budget::new(1 << 30),
            1 << 20,
            report,
        );
        let limits =
            ReplicaLimits { task_size: 1 << 20, caller_turns: Some(1), caller_webhooks: None };
        let replica = Replica::new(reader.clone(), limits, mpsc::unbounded_channel().0);
        Self { followers: replica.followers.clone(), replica, reader, damaged }
    }

    /// Commits what is queued.
    async fn commit(&self) {
        let stop = CancellationToken::new();
        stop.cancel();
        CommitLoop { replica: self.replica.clone(), retry_limit: Duration::ZERO }.run(stop).await;
    }

    /// The demo agent, with one slot and one place in its queue.
    fn agent(&self) -> Arc<ServedAgent> {
        let capacity = Capacity::new("".into(), 1, Arc::default());
        capacity.configure(1, false);
        let code = Arc::new(Demo);
        let store = self.replica.store.clone();
        let description =
            Description::new("".into(), code.clone(), None, store, <_>::default(), None);
        Arc::new(ServedAgent {
            name: "".into(),
            code,
            rules: Rules { concurrency: 1, queue: 1, ..Rules::default() },
            callers: Authenticator::new(Vec::new(), false).allowed_callers("", Vec::new()),
            callees: Vec::new(),
            description: description.into(),
            capacity,
            habits: super::Habits::new(&self.replica),
            workers: None,
            standing: Standing::Served.into(),
        })
    }

    fn undecided(&self) -> Arc<TaskWriter> {
        let writer =
            TaskWriter::new(&self.replica, self.replica.store.new_task_id(), scope(), "c".into());
        let request = Arc::new(TurnRequest { message: Message::user("hi"), ..Default::default() });
        assert!(allows(&writer, Input::Message { request, after: 0, has_slot: true }));
        writer
    }

    async fn running(&self) -> (Arc<TaskWriter>, Head) {
        let writer = self.undecided();
        assert!(allows(&writer, Input::Accept));
        self.commit().await;
        let head = self.head(&writer).await;
        (writer, head)
    }

    async fn head(&self, writer: &TaskWriter) -> Head {
        self.reader.head(&scope(), writer.id).await.unwrap()
    }

    /// Changes a task behind its writer's back, as another replica or a bad disk would.
    async fn overwrite(&self, head: Head, rows: Vec<Row>, change: impl FnOnce(&mut Head)) {
        let base = Base::of(&head);
        let mut write = Write { rows, ..Write::of_head(head, Some(base)) };
        change(&mut write.head);
        assert!(self.replica.store.commit(&write.into()).await.unwrap().is_empty());
    }
}

#[tokio::test]
async fn a_follower_sees_an_event_only_once_it_is_committed() {
    let log = Log::new().await;
    let writer = log.undecided();
    let mut follower = log.followers.follow(writer.id, &scope().caller);
    assert!(allows(&writer, Input::Accept));
    assert!(follower.next().now_or_never().is_none() && writer.flushed().now_or_never().is_none());
    log.commit().await;
    assert!(follower.next().now_or_never().is_some_and(|event| event.is_ok()));
    assert_eq!(writer.flushed().now_or_never(), Some(true));
}

#[tokio::test]
async fn a_direct_reply_is_stored_before_its_client_has_it_and_is_no_task() {
    let log = Log::new().await;
    let writer = log.undecided();
    let mut follower = log.followers.follow(writer.id, &scope().caller);
    assert!(allows(&writer, Input::Reply(Box::new("hello".into()))));
    assert!(follower.next().now_or_never().is_none());
    log.commit().await;
    assert!(follower.next().await.unwrap().ends_turn);
    assert!(!log.reader.store.head(writer.id).await.unwrap().unwrap().is_task());
}

#[tokio::test]
async fn a_follower_that_lags_far_behind_reads_what_it_missed() {
    let log = Log::new().await;
    let (writer, head) = log.running().await;
    let mut follower = log.followers.follow(writer.id, &scope().caller);
    follower.seek(head.at.seq, head.at.seq);
    for state in [TaskState::Working; 39].into_iter().chain([TaskState::Completed]) {
        assert!(allows(&writer, status(state)));
        log.commit().await;
    }
    while !follower.next().await.unwrap().ends_turn {}
    assert_eq!(follower.cursor(), head.at.seq + 40);
    assert!(log.replica.writer.active_tasks().is_empty());
}

#[tokio::test]
async fn a_write_on_a_stale_head_loses_and_stops_its_turn() {
    let log = Log::new().await;
    let (writer, head) = log.running().await;
    log.overwrite(head.clone(), Vec::new(), |head| head.version = Version::random()).await;
    assert!(allows(&writer, status(TaskState::Working)));
    log.commit().await;
    assert!(!writer.flushed().await && !allows(&writer, status(TaskState::Completed)));
    assert_eq!(writer.read(|task| task.stop.reason()), Some(StopReason::Superseded));
    assert_eq!(log.head(&writer).await.at.seq, head.at.seq);
    assert!(log.replica.take_rescan_request());
}

#[tokio::test]
async fn missing_data_fails_a_turn_only_if_its_task_is_still_this_replicas() {
    let log = Log::new().await;
    for (is_taken, reason) in [(true, StopReason::Superseded), (false, StopReason::Failed)] {
        let (writer, head) = log.running().await;
        if is_taken {
            log.overwrite(head, Vec::new(), |head| head.version = Version::random()).await;
        }
        let turn = driver::TurnDriver::new(log.agent(), writer);
        let missing = || async { Err::<(), _>(Error::task_not_found()) };
        let (read, ()) = tokio::join!(biased; turn.retry_or_fail(missing), log.commit());
        assert_eq!((read, turn.stop.reason()), (None, Some(reason)));
    }
}

#[tokio::test]
async fn a_log_that_takes_no_more_events_fails_its_task_and_not_the_rest_of_the_batch() {
    let log = Log::new().await;
    let (damaged, head) = log.running().await;
    let (healthy, _) = log.running().await;
    let junk = Row { seq: head.at.seq + 1, only_chunks: false, body: b"junk".into() };
    let mut follower = log.followers.follow(head.id, &scope().caller);
    log.overwrite(head, vec![junk], |_| ()).await;
    assert!([&damaged, &healthy].iter().all(|it| allows(it, status(TaskState::Completed))));
    log.commit().await;

    assert_eq!((damaged.flushed().await, healthy.flushed().await), (false, true));
    assert_eq!(follower.next().await.unwrap_err().kind, Kind::Damaged);
    let head = log.head(&damaged).await;
    assert_eq!((head.at.state, head.turn), (TaskState::Failed, None));
    assert_eq!(
        log.reader.task(Read::of(&head, &View::default())).await.err().unwrap().kind,
        Kind::Damaged
    );
    assert!(log.reader.health.check_writable().is_ok());
}

#[tokio::test]
async fn a_log_with_a_row_that_is_missing_empty_or_junk_is_reported_as_damaged() {
    let mut log = Log::new().await;
    for body in [None, Some(&b""[..]), Some(b"junk"), Some(b"\x08\x7f\x12\x00")] {
        let (writer, head) = log.running().await;
        let row =
            body.map(|body| Row { seq: head.at.seq + 1, only_chunks: false, body: body.into() });
        log.overwrite(head, Vec::from_iter(row), |head| head.at.seq += 1).await;
        let head = log.head(&writer).await;
        let mut follower = log.followers.follow(head.id, &scope().caller);
        follower.seek(head.at.seq - 1, head.at.seq);
        for error in [
            log.reader.task(Read::of(&head, &View::default())).await.err(),
            follower.next().await.err(),
        ] {
            assert_eq!(error.map(|error| error.kind), Some(Kind::Damaged), "{body:?}");
            assert_eq!(log.damaged.try_recv().unwrap(), head);
        }
    }
}

#[tokio::test]
async fn a_message_starts_or_queues_and_only_a_replacement_passes_the_limits() {
    use queue::Admission::{Queue, Start};
    let log = Log::new().await;
    let agent = log.agent();
    let admit = |caller: &str, replaces| {
        let scope = Scope { caller: caller.into(), ..scope() };
        let reserved = log.reader.budget.open(&scope.caller).into();
        let task =
            TaskWriter::new(&log.replica, log.replica.store.new_task_id(), scope, "c".into());
        queue::admit(&agent, &task, replaces, &reserved)
    };
    let refusal = |caller| admit(caller, false).err().unwrap().message;

    let running = admit("a", false).unwrap();
    let queued = admit("b", false).unwrap();
    assert!(matches!((&running, &queued), (Start(_), Queue(Some(_)))));
    assert!(refusal("a").contains("per caller") && refusal("b").contains("per caller"));
    assert!(refusal("c").contains("queue limit of 1"));
    assert!(matches!(admit("a", true), Ok(Queue(_))));
    drop(running);
    assert!(matches!(admit("c", false), Ok(Queue(_))), "the free slot is for the queued turn");
    drop(queued);
    assert!(matches!(admit("c", false), Ok(Start(_))));

    log.replica.shutdown.draining.cancel();
    assert_eq!(admit("a", true).err().unwrap().kind, Kind::Unavailable);
}
