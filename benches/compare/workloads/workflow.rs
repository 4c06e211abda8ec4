//! A Python parent with ten children, on a2ad and on DBOS, with the same PostgreSQL server.

use std::time::Duration;

use a2ad::proto::{Message, TaskState};

use crate::Result;
use crate::bench::{Bench, Case, ratio};
use crate::grpc::Grpc;
use crate::load::{self, Caller};
use crate::report::Bound::AtLeast;
use crate::report::{Focus, Heading};
use crate::sample::Sample;
use crate::server::{Server, Store};
use crate::side::{Agent, Side, Storage, script};
use crate::{dbos, postgres};

/// These keep DBOS busy, and more would only make each of its parents take longer.
const CLIENTS: usize = 16;
/// The parent's message, and its reply if every child was right.
const CHILDREN: &str = "10";

pub(super) async fn run(bench: &Bench) {
    let work = "Python parent with ten children";
    if postgres::server().is_none() {
        return bench.report.borrow_mut().skip_without_postgres(work);
    }
    let note = "From 16 clients, and an operation is a parent. DBOS is a library, so its clients are in its own processes.";
    // A parent on DBOS can take longer than the usual window.
    let window = bench.scale.window * 2;
    let rival = Side::Dbos("fan_out.py", Storage::Postgres);
    let cases = [
        Case::new(Side::A2ad(Agent::Workflow, Storage::Postgres), || on_a2ad(bench, window)),
        Case::new(rival, || dbos::measure(bench, rival, &[CLIENTS], window)),
    ];
    let [ours, dbos] = bench.compare(Heading::new(work, Focus::Rate, note), cases).await;
    bench.judge(work, "throughput ÷ DBOS's", ratio(ours, dbos, |sample| sample.rate), AtLeast(3.0));
}

async fn on_a2ad(bench: &Bench, window: Duration) -> Result<Sample> {
    let (python, script) = (bench.programs.python.display(), script("fan_out.py"));
    let worker = |role| format!("'{python}' '{script}' {role}");
    let store = Store::empty(Side::A2ad(Agent::Workflow, Storage::Postgres))?;
    let child = toml::Value::from(worker("child"));
    std::fs::write(
        store.folder.path().join("a2ad.toml"),
        format!("agents.child.worker = {child}"),
    )?;
    let flags = ["--config", "a2ad.toml", "--worker", &worker("parent"), "--calls", "child"];
    let server = Server::start(&bench.programs, store, &flags).await?;
    // a2ad listens before its workers have connected, and the first call waits for them.
    Parent(Grpc::connect(&server).await?).call().await?;
    let callers = Grpc::callers(&server, CLIENTS).await?.into_iter().map(Parent).collect();
    let sample = load::measure(&server, callers, window).await?;
    server.stop().await?;
    Ok(sample)
}

struct Parent(Grpc);

impl Caller for Parent {
    async fn call(&mut self) -> Result<()> {
        let task = self.0.send(Message::user(CHILDREN)).await?;
        let reply = task.status.as_ref().and_then(|status| status.message.as_ref());
        match task.state() == TaskState::Completed && reply.is_some_and(|it| it.text() == CHILDREN)
        {
            true => Ok(()),
            false => Err(format!("expected {CHILDREN} right children, got {task:?}").into()),
        }
    }
}
