//! What a lost attempt costs a turn and its neighbours, and what operators see of it.

use std::time::{Duration, Instant};

use a2ad::proto::Message;
use rustix::process::Signal;

use super::*;
use crate::support::worker::protocol::report::Action;
use crate::support::worker::protocol::{Call, Hello, Turn};
use crate::support::worker::{Order, Worker, action, finished};

on_each_store!(
    drains_use_up_no_attempt,
    a_turn_that_may_not_run_again_does_not_after_a_drain,
    reruns_back_off_without_a_slot_through_a_restart_and_can_be_canceled,
    a_removed_agent_still_runs_a_turn_that_is_in_its_pause,
    only_the_turn_that_kills_its_worker_runs_out_of_attempts,
    a_parent_that_awaits_in_place_outlasts_a_child_that_kills_their_worker,
);

async fn with_workers(store: &str, max_attempts: &str, lease: &str) -> Daemon {
    let args = ["--config", "a2ad.toml", "--max-attempts", max_attempts, "--lease", lease];
    let config = "allow-worker = ['key:bob']\ncalls = ['']";
    setup(store, &args).file("a2ad.toml", config).start().await
}

async fn connect(server: &Daemon, slots: u32) -> Worker {
    let hello = Hello { slots, name: "box-1".into(), ..Default::default() };
    Worker::connect(server.client().channel(), "bob-secret", hello).await.unwrap()
}

/// Starts a task, and returns its turn.
async fn begin(server: &Daemon, worker: &mut Worker, text: &str) -> Turn {
    let alice = caller(server, "alice");
    tokio::join!(alice.start(Message::user(text)), worker.turn()).1
}

/// Skips the news of tasks that have failed.
async fn next_turn(worker: &mut Worker) -> Turn {
    loop {
        match worker.next().await {
            Order::Turn(turn) => return turn,
            Order::Abandoned(_) => {}
            other => panic!("expected a turn: {other:?}"),
        }
    }
}

async fn restart(server: Daemon) -> Daemon {
    let setup = server.setup.clone();
    server.signal(Signal::TERM);
    assert!(server.exit().await.success());
    setup.start().await
}

fn runs(server: &Daemon) -> usize {
    std::fs::read(server.setup.path("runs")).unwrap_or_default().len()
}

async fn until_runs(server: &Daemon, count: usize) {
    eventually("the program to run", async || (runs(server) == count).then_some(())).await;
}

const GATED: &str = "echo >> runs; until [ -e go ]; do sleep 0.05; done";

async fn drains_use_up_no_attempt(store: &str) {
    let args = ["--exec", GATED, "--max-attempts", "2", "--drain", "0s"];
    let mut server = setup(store, &args).start().await;
    let id = caller(&server, "alice").start("hi").await.id;
    for count in 1..=3 {
        until_runs(&server, count).await;
        server = restart(server).await;
    }
    std::fs::write(server.setup.path("go"), "").unwrap();
    assert_eq!(caller(&server, "alice").settled(&id).await.state(), TaskState::Completed);
    assert_eq!(details(&server, &id).await.summary.unwrap().attempts, 4);
}

async fn a_turn_that_may_not_run_again_does_not_after_a_drain(store: &str) {
    let server = setup(store, &["--exec", GATED, "--drain", "0s", "--lease", "3s"]).start().await;
    let id = caller(&server, "alice").start("hi").await.id;
    until_runs(&server, 1).await;
    let server = restart(server).await;
    assert_has(&said(&caller(&server, "alice").settled(&id).await), "(1 of 1 used)");
    assert_eq!(runs(&server), 1);
}

async fn reruns_back_off_without_a_slot_through_a_restart_and_can_be_canceled(store: &str) {
    let cut_short = || [action(Action::CutShort("lost".into()))];
    let server = with_workers(store, "9", "10m").await;
    let mut worker = connect(&server, 1).await;
    let mut turn = begin(&server, &mut worker, "flaky").await;
    // Each pause is at least two thirds of its mean.
    for least in [330, 660, 1330] {
        let began = Instant::now();
        worker.report(&turn, cut_short());
        turn = worker.turn().await;
        assert!(began.elapsed() > Duration::from_millis(least), "{:?}", began.elapsed());
    }
    let is_parked = async |server: &Daemon| {
        let summary = details(server, &turn.task_id).await.summary.unwrap();
        (summary.activity() == Activity::Parked).then_some(())
    };
    let began = Instant::now();
    worker.report(&turn, cut_short());
    eventually("the pause", async || is_parked(&server).await).await;
    let server = server.crash_and_restart().await;
    let mut worker = connect(&server, 1).await;
    let rerun = worker.turn().await;
    assert!(rerun.attempt == 5 && began.elapsed() > Duration::from_millis(2660));

    worker.report(&rerun, cut_short());
    eventually("the pause", async || is_parked(&server).await).await;
    let other = begin(&server, &mut worker, "other").await;
    assert_ne!(other.task_id, turn.task_id);
    let canceled = caller(&server, "alice").cancel(&turn.task_id).await.unwrap();
    assert_eq!(canceled.state(), TaskState::Canceled);
}

async fn a_removed_agent_still_runs_a_turn_that_is_in_its_pause(store: &str) {
    let cut_short = || [action(Action::CutShort("lost".into()))];
    let config = "allow-worker = ['key:bob']\nmax-attempts = 9";
    let server = setup(store, &["--config", "a2ad.toml"]).file("a2ad.toml", config).start().await;
    let mut worker = connect(&server, 1).await;
    let mut turn = begin(&server, &mut worker, "flaky").await;
    for _ in 0..2 {
        worker.report(&turn, cut_short());
        turn = worker.turn().await;
    }
    // The third pause is over a second, which is longer than an idle agent takes to retire.
    worker.report(&turn, cut_short());
    std::fs::write(server.setup.path("a2ad.toml"), "[agents.other]\ndemo = true").unwrap();
    server.signal(Signal::HUP);
    server.logged(r#"removed=[""]"#).await;
    let rerun = worker.turn().await;
    assert_eq!(rerun.attempt, 4);
    worker.report(&rerun, [finished()]);
    worker.ending().await;
}

async fn only_the_turn_that_kills_its_worker_runs_out_of_attempts(store: &str) {
    let server = with_workers(store, "3", "10m").await;
    let alice = caller(&server, "alice");
    let mut innocent = Vec::new();
    for _ in 0..6 {
        innocent.push(alice.start("innocent").await.id);
    }
    let guilty = alice.start("guilty").await.id;
    let mut worker = connect(&server, 20).await;
    for _ in 0..7 {
        worker.turn().await;
    }
    drop(worker);

    let mut worker = connect(&server, 20).await;
    let mut kills = 1;
    let mut completed = 0;
    while kills < 3 || completed < innocent.len() {
        let turn = next_turn(&mut worker).await;
        // The other reruns are due within this time, and must not come.
        if turn.task_id == guilty || completed == 0 {
            let beside = tokio::time::timeout(Duration::from_secs(1), worker.wait()).await;
            assert!(!matches!(beside, Ok(Order::Turn(_))), "{beside:?}");
        }
        if turn.task_id == guilty {
            innocent.push(begin(&server, &mut worker, "newcomer").await.task_id);
            drop(worker);
            worker = connect(&server, 20).await;
            kills += 1;
        } else {
            assert_eq!(turn.attempt, 2);
            worker.report(&turn, [finished()]);
            assert_eq!(alice.settled(&turn.task_id).await.state(), TaskState::Completed);
            completed += 1;
        }
    }
    let failed = alice.settled(&guilty).await;
    assert_eq!(said(&failed), "The agent's worker stopped while the task was running.");
    let cause = details(&server, &guilty).await.cause;
    assert_has(&cause, "The worker \"box-1\" was lost: its stream broke");
}

async fn a_parent_that_awaits_in_place_outlasts_a_child_that_kills_their_worker(store: &str) {
    let server = with_workers(store, "2", "10m").await;
    let call = Call { key: "a".into(), message: Some("child".into()), ..Default::default() };
    let call_and_await =
        || [action(Action::Call(call.clone())), action(Action::AwaitChild("a".into()))];
    let mut worker = connect(&server, 5).await;
    let parent = begin(&server, &mut worker, "parent").await;
    worker.report(&parent, call_and_await());
    let child = worker.turn().await.task_id;
    drop(worker);

    // The child's rerun may come first. It then kills its worker before the parent awaits it.
    let mut worker = connect(&server, 5).await;
    let mut has_child_failed = false;
    let rerun = loop {
        match worker.next().await {
            Order::Turn(turn) if turn.task_id == child => {
                assert!(!std::mem::replace(&mut has_child_failed, true));
                drop(worker);
                worker = connect(&server, 5).await;
            }
            Order::Turn(turn) => {
                worker.report(&turn, call_and_await());
                if has_child_failed {
                    break turn;
                }
            }
            Order::Abandoned(_) => {}
            other => panic!("{other:?}"),
        }
    };
    let settled = loop {
        if let Order::SettledChild(settled) = worker.next().await {
            break settled;
        }
    };
    assert_eq!(settled.task.unwrap().state(), TaskState::Failed);
    worker.report(&rerun, [finished()]);
    let task = caller(&server, "alice").settled(&parent.task_id).await;
    assert_eq!(task.state(), TaskState::Completed);
}
