//! Workers that die, freeze or leave, and servers that do.

use rustix::process::Signal;

use super::*;

#[tokio::test]
async fn a_dead_workers_turn_runs_again_from_its_checkpoint_until_no_attempt_is_left() {
    let server = setup(&["--max-attempts", "2"]).start().await;
    let done = send(&caller(&server, "alice"), Message::user("hi"));
    for (attempt, checkpoint) in [(1, ""), (2, "\"paid\"")] {
        let mut worker = connect(&server, 1).await;
        let turn = worker.turn().await;
        assert_eq!((turn.attempt, &*turn.checkpoint), (attempt, checkpoint));
        let save =
            Report { checkpoint: "\"paid\"".into(), ..action(Action::Query(Query::default())) };
        worker.report(&turn, [save]);
        assert!(matches!(worker.next().await, Order::Answer(_)));
    }
    let task = done.await.unwrap();
    let told = connect(&server, 1).await.next().await;
    assert!(matches!(&told, Order::Abandoned(it) if it.task_id == task.id), "{told:?}");
    assert_eq!(task.state(), TaskState::Failed);
    assert!(said(&task).contains("worker stopped"), "{task:?}");
}

#[tokio::test]
async fn a_frozen_worker_loses_its_turn_and_one_that_it_never_confirmed_keeps_its_attempt() {
    let server = setup(&["--lease", SHORT_LEASE]).start().await;
    let (alice, mut frozen) = (caller(&server, "alice"), connect(&server, 2).await);
    let running = send(&alice, Message::user("one"));
    let turn = frozen.turn().await;
    frozen.freeze(true);
    // The server trusts a worker that it has heard from within milliseconds.
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    let waiting = send(&alice, Message::user("two"));
    assert_eq!(running.await.unwrap().state(), TaskState::Failed);
    frozen.report(&turn, [chunk("late", false), finished()]);
    frozen.freeze(false);
    assert_eq!(frozen.ending().await, Code::Unavailable);

    let mut worker = connect(&server, 1).await;
    let second = worker.turn().await;
    assert_eq!((second.attempt, second.message.clone().unwrap().text()), (1, "two".into()));
    worker.report(&second, [finished()]);
    assert_eq!(waiting.await.unwrap().state(), TaskState::Completed);
    assert_eq!(alice.get(&turn.task_id).await.unwrap().artifacts, []);
}

#[tokio::test]
async fn a_draining_worker_finishes_its_turn_while_the_next_goes_to_another() {
    let server = setup(&[]).start().await;
    let (alice, mut old) = (caller(&server, "alice"), connect(&server, 5).await);
    let first = send(&alice, in_context("c", "one"));
    let turn = old.turn().await;
    old.send(FromWorker { draining: true, ..Default::default() });
    old.report(&turn, [chunk("a", false)]);
    alice.until(&turn.task_id, |task| !task.artifacts.is_empty()).await;
    let second = alice.start(in_context("c", "two")).await;
    assert_eq!(second.state(), TaskState::Submitted);
    assert_eq!(connect(&server, 1).await.turn().await.task_id, second.id);
    old.report(&turn, [finished()]);
    assert_eq!(
        (old.ending().await, first.await.unwrap().state()),
        (Code::Ok, TaskState::Completed)
    );
}

#[tokio::test]
async fn a_draining_server_lets_idle_workers_go_at_once_and_busy_ones_finish() {
    let server = setup(&[]).start().await;
    let mut busy = connect(&server, 1).await;
    let done = send(&caller(&server, "alice"), Message::user("hi"));
    let (turn, mut idle) = (busy.turn().await, connect(&server, 1).await);
    server.signal(Signal::TERM);
    assert_eq!(idle.ending().await, Code::Unavailable);
    busy.report(&turn, [finished()]);
    assert_eq!(done.await.unwrap().state(), TaskState::Completed);
    assert!(server.exit().await.success());
}

#[tokio::test]
async fn a_turn_does_not_wait_for_a_frozen_worker_while_another_has_room() {
    let server = setup(&["--lease", "10m"]).start().await;
    let (frozen, mut healthy) = (connect(&server, 1).await, connect(&server, 1).await);
    frozen.freeze(true);
    // The server trusts a worker that it has heard from within milliseconds.
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    let _sent = send(&caller(&server, "alice"), Message::user("hi"));
    assert_eq!(healthy.turn().await.attempt, 1);
}

#[tokio::test]
async fn a_long_rerun_holds_the_next_one_up_for_only_a_lease() {
    let server = setup(&["--max-attempts", "3", "--lease", SHORT_LEASE]).start().await;
    let alice = caller(&server, "alice");
    alice.start("one").await;
    alice.start("two").await;
    let mut lost = connect(&server, 2).await;
    lost.turn().await;
    lost.turn().await;
    let began = std::time::Instant::now();
    drop(lost);
    let mut worker = connect(&server, 2).await;
    assert_eq!([worker.turn().await.attempt, worker.turn().await.attempt], [2, 2]);
    assert!(began.elapsed().as_secs() >= 3);
}

#[tokio::test]
async fn a_turn_that_keeps_giving_up_during_the_drain_delay_is_free_only_once() {
    let server = setup(&["--max-attempts", "2", "--drain-delay", "10m"]).start().await;
    let mut worker = connect(&server, 1).await;
    let done = send(&caller(&server, "alice"), Message::user("hi"));
    let mut turn = worker.turn().await;
    server.signal(Signal::TERM);
    until_ready(&server, false).await;
    for attempt in [2, 3] {
        worker.report(&turn, [action(Action::CutShort("lost".into()))]);
        turn = worker.turn().await;
        assert_eq!(turn.attempt, attempt);
    }
    worker.report(&turn, [action(Action::CutShort("lost".into()))]);
    assert_eq!(said(&done.await.unwrap()), "lost");
}

#[tokio::test]
async fn a_rerun_gets_the_child_that_it_awaits_only_once_no_other_rerun_is_at_work() {
    let setup = setup(&["--config", "a2ad.toml", "--max-attempts", "2"]);
    let server = setup.file("a2ad.toml", "calls = ['']").start().await;
    let alice = caller(&server, "alice");
    alice.start("one").await;
    alice.start("two").await;
    let mut lost = connect(&server, 2).await;
    lost.turn().await;
    lost.turn().await;
    drop(lost);

    let mut worker = connect(&server, 5).await;
    let parent = worker.turn().await;
    let call = protocol::Call { key: "a".into(), message: Some("hi".into()), ..Default::default() };
    worker.report(&parent, [action(Action::Call(call))]);
    let child = worker.turn().await;
    worker.report(&parent, [action(Action::AwaitChild("a".into()))]);
    let other = worker.turn().await;
    assert_eq!([parent.attempt, child.attempt, other.attempt], [2, 1, 2]);
    worker.report(&child, [finished()]);
    alice.settled(&child.task_id).await;
    let early = tokio::time::timeout(std::time::Duration::from_millis(500), worker.wait()).await;
    assert!(early.is_err(), "{early:?}");
    worker.report(&other, [finished()]);
    assert!(matches!(worker.next().await, Order::SettledChild(_)));
}
