//! Workers' steps under a shared limit, on one server and on two replicas.

use std::time::{Duration, Instant};

use super::*;
use crate::reload::reload;
use crate::support::worker::protocol::end_step::Outcome;
use crate::support::worker::protocol::step_reply::Reply;
use crate::support::worker::protocol::{BeginStep, EndStep, Turn};

/// A server with the limit `api`, and the address of its metrics.
struct Node {
    server: Daemon,
    metrics: String,
    _reserved: tokio::net::TcpSocket,
}

/// A running turn, on a worker of its own.
struct Job {
    worker: Worker,
    turn: Turn,
}

fn config(limit: &str) -> String {
    format!("[limits.api]\n{limit}\n")
}

impl Node {
    async fn start(limit: &str, database: Option<&Database>) -> Self {
        let (_reserved, metrics) = reserved_port();
        let mut setup = setup(&["--config", "a2ad.toml", "--metrics-listen", &metrics]);
        if let Some(database) = database {
            setup = setup.args(&["--store", &database.url, "--lease", SHORT_LEASE]);
        }
        Self { server: setup.file("a2ad.toml", config(limit)).start().await, metrics, _reserved }
    }

    /// Starts a task whose turn begins this many steps at once, with calls numbered from 0.
    async fn job(&self, name: &str, steps: u64) -> Job {
        let mut worker = connect(&self.server, 1).await;
        let client = caller(&self.server, name);
        let task = send(&client, in_context(&uuid::Uuid::new_v4().to_string(), "hi"));
        let turn = worker.turn().await;
        task.abort();
        let job = Job { worker, turn };
        job.begin(0..steps);
        job
    }

    async fn until(&self, holders: usize, waiters: usize) {
        let lines = [("holders", holders), ("waiters", waiters)]
            .map(|(name, count)| format!(r#"a2ad_limit_{name}{{limit="api"}} {count}"#));
        eventually(&lines.join(", "), async || {
            let answer =
                http().get(format!("http://{}/metrics", self.metrics)).send().await.ok()?;
            let page = answer.text().await.ok()?;
            lines.iter().all(|line| page.lines().any(|it| it == line)).then_some(())
        })
        .await;
    }
}

impl Job {
    fn begin(&self, calls: std::ops::Range<u64>) {
        let begin = |call: u64| {
            let name = format!("call {call}");
            let step = BeginStep { call, name, limit: "api".into(), ..Default::default() };
            action(Action::BeginStep(step))
        };
        self.worker.report(&self.turn, calls.map(begin));
    }

    /// Returns the next call whose try may start.
    async fn started(&mut self) -> u64 {
        loop {
            if let Order::StepReply(reply) = self.worker.next().await
                && matches!(reply.reply, Some(Reply::Run(_)))
            {
                return reply.call;
            }
        }
    }

    fn end(&self, call: u64, outcome: Outcome) {
        let end = EndStep { call, outcome: Some(outcome), ..Default::default() };
        self.worker.report(&self.turn, [action(Action::EndStep(end))]);
    }

    fn finish(&self, call: u64) {
        self.end(call, Outcome::Output("null".into()));
    }
}

/// Alice has a backlog on `first`, and Bob one try on `second`, which may be the same server.
async fn a_backlog_delays_another_caller_by_one_try(first: &Node, second: &Node) {
    let is_same = std::ptr::eq(first, second);
    let mut alice = first.job("alice", 1000).await;
    let held = [alice.started().await, alice.started().await];
    first.until(2, 998).await;
    let mut bob = second.job("bob", 1).await;
    if is_same {
        first.until(2, 999).await
    } else {
        second.until(0, 1).await
    }
    held.into_iter().for_each(|call| alice.finish(call));
    bob.started().await;
    alice.started().await;
    first.until(if is_same { 2 } else { 1 }, 997).await;

    // Bob's place is freed when his worker is lost.
    drop(bob);
    alice.started().await;
    first.until(2, 996).await;
}

#[tokio::test]
async fn callers_take_turns_on_sqlite() {
    let node = Node::start("concurrency = 2", None).await;
    a_backlog_delays_another_caller_by_one_try(&node, &node).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn callers_take_turns_across_replicas() {
    let database = Database::new().await;
    let start = || Node::start("concurrency = 2", Some(&database));
    let (first, second) = tokio::join!(start(), start());
    a_backlog_delays_another_caller_by_one_try(&first, &second).await;
}

/// Runs 20 tries on each of two replicas. Returns when each began and ended, in order.
async fn tries_on_two_replicas(limit: &str) -> Vec<(Instant, Instant)> {
    let database = Database::new().await;
    let start = || Node::start(limit, Some(&database));
    let (first, second) = tokio::join!(start(), start());
    let jobs = [first.job("alice", 0).await, second.job("alice", 0).await];
    let run = async |mut job: Job| {
        job.begin(0..20);
        let mut tries = Vec::new();
        for _ in 0..20 {
            let call = job.started().await;
            let began = Instant::now();
            tokio::time::sleep(Duration::from_millis(10)).await;
            tries.push((began, Instant::now()));
            job.finish(call);
        }
        tries
    };
    let mut tries = futures_util::future::join_all(jobs.map(run)).await.concat();
    tries.sort();
    tries
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn replicas_never_hold_the_one_place_together() {
    let tries = tries_on_two_replicas("concurrency = 1").await;
    assert!(tries.windows(2).all(|pair| pair[0].1 <= pair[1].0));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn replicas_share_one_rate() {
    let tries = tries_on_two_replicas("rate = '10/s'").await;
    // The first try may have been heard of late. Two separate rates would take 1.9 seconds.
    assert!(tries[39].0 - tries[0].0 > Duration::from_millis(3400));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_killed_replicas_place_is_free_after_its_lease() {
    let database = Database::new().await;
    let start = || Node::start("concurrency = 1", Some(&database));
    let (first, second) = tokio::join!(start(), start());
    let mut alice = first.job("alice", 5).await;
    alice.started().await;
    let mut bob = second.job("bob", 1).await;
    second.until(0, 1).await;
    first.server.kill().await;
    let killed = Instant::now();
    bob.started().await;
    assert!(killed.elapsed() > Duration::from_secs(1));
}

async fn a_rate_holds_through_a_restart(database: Option<&Database>) {
    let mut node = Node::start("rate = '1/h'", database).await;
    let mut alice = node.job("alice", 1).await;
    alice.started().await;
    caller(&node.server, "alice").cancel(&alice.turn.task_id).await.unwrap();
    node.server = node.server.crash_and_restart().await;
    let mut bob = node.job("bob", 1).await;
    node.until(0, 1).await;

    // Alice's turn starts in the slot that Bob's lends once it has waited for a while.
    let _task = send(&caller(&node.server, "alice"), in_context("other", "hi"));
    assert_eq!(bob.worker.turn().await.caller, "key:alice");
    node.until(0, 1).await;

    reload(&node.server, &config("rate = '10/s'")).await;
    bob.started().await;
}

#[tokio::test]
async fn a_slow_rate_outlasts_a_restart_and_keeps_no_slot_on_sqlite() {
    a_rate_holds_through_a_restart(None).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_slow_rate_outlasts_a_restart_and_keeps_no_slot_on_postgres() {
    a_rate_holds_through_a_restart(Some(&Database::new().await)).await;
}

#[tokio::test]
async fn a_reload_keeps_holders_and_waiters() {
    let node = Node::start("concurrency = 1", None).await;
    let mut alice = node.job("alice", 0).await;
    for call in 0..4 {
        alice.begin(call..call + 1);
        node.until(1, call as usize).await;
    }
    assert_has(&reload(&node.server, &config("concurrency = 2")).await, r#"limits=["limits"]"#);
    node.until(2, 2).await;
    assert_eq!(alice.started().await + alice.started().await, 1);
    reload(&node.server, "").await;
    alice.finish(0);
    assert_eq!(alice.started().await, 2);
    node.until(2, 1).await;
}

#[tokio::test]
async fn a_try_that_is_canceled_or_abandoned_neither_waits_nor_holds() {
    let node = Node::start("concurrency = 1", None).await;
    let mut alice = node.job("alice", 2).await;
    let held = alice.started().await;
    let bob = node.job("bob", 3).await;
    node.until(1, 4).await;
    caller(&node.server, "bob").cancel(&bob.turn.task_id).await.unwrap();
    node.until(1, 1).await;
    alice.end(held, Outcome::Abandoned(true));
    alice.started().await;
    caller(&node.server, "alice").cancel(&alice.turn.task_id).await.unwrap();
    node.until(0, 0).await;
}
