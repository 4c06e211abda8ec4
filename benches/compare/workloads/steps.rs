//! Python turns of many steps, on a2ad and on DBOS with the same kind of store.

use a2ad::proto::{Message, TaskState};

use crate::bench::{Bench, Case, ratio};
use crate::grpc::Grpc;
use crate::load::{self, Caller};
use crate::report::Bound::{AtLeast, AtMost};
use crate::report::{Focus, Heading};
use crate::sample::Sample;
use crate::server::{Server, Store};
use crate::side::{Agent, Side, Storage, script};
use crate::{Result, dbos, postgres};

const NOTE: &str = "An operation is a step that returns 10 KB, and the latencies are a turn's.";

pub(super) async fn run(bench: &Bench) {
    for (storage, name) in [(Storage::Sqlite, "SQLite"), (Storage::Postgres, "PostgreSQL")] {
        if storage == Storage::Postgres && postgres::server().is_none() {
            return bench.report.borrow_mut().skip_without_postgres("Steps");
        }
        let ours = Side::A2ad(Agent::Workflow, storage);
        let rival = Side::Dbos("steps.py", storage);
        // A turn on DBOS takes too long for the benchmark if 32 of them each have 300 steps.
        for (sizes @ [turns, steps], goal) in [([1, 300], 3.0), ([32, 30], 25.0)] {
            let work = format!("{steps} steps in each of {turns} turns on {name}");
            let cases = [
                Case::new(ours, || on_a2ad(bench, ours, turns, steps)),
                Case::new(rival, || dbos::measure(bench, rival, &sizes, bench.scale.window)),
            ];
            let [a2ad, dbos] = bench.compare(Heading::new(&work, Focus::Rate, NOTE), cases).await;
            bench.judge(
                &work,
                "steps a second ÷ DBOS's",
                ratio(a2ad, dbos, |it| it.rate),
                AtLeast(goal),
            );
        }
        let work = format!("A long turn on {name}");
        let cases = [3000, 300].map(|steps| {
            Case::new(ours, move || on_a2ad(bench, ours, 1, steps)).with(format!("{steps} steps"))
        });
        let [long, short] = bench.compare(Heading::new(&work, Focus::Rate, NOTE), cases).await;
        let time = ratio(long, short, |it| 1.0 / it.rate);
        bench.judge(&work, "time per step at 3,000 steps ÷ that at 300", time, AtMost(1.25));
    }
}

async fn on_a2ad(bench: &Bench, side: Side, turns: usize, steps: usize) -> Result<Sample> {
    let worker = format!("'{}' '{}' worker", bench.programs.python.display(), script("steps.py"));
    let server =
        Server::start(&bench.programs, Store::empty(side)?, &["--worker", &worker]).await?;
    // a2ad listens before its worker has connected, and the first call waits for that.
    Stepper { client: Grpc::connect(&server).await?, steps: 1 }.call().await?;
    let clients = Grpc::callers(&server, turns).await?;
    let callers = clients.into_iter().map(|client| Stepper { client, steps }).collect();
    let sample = load::measure(&server, callers, bench.scale.window).await?;
    server.stop().await?;
    Ok(sample)
}

struct Stepper {
    client: Grpc,
    steps: usize,
}

impl Caller for Stepper {
    async fn call(&mut self) -> Result<()> {
        let steps = self.steps.to_string();
        let task = self.client.send(Message::user(&*steps)).await?;
        let reply = task.status.as_ref().and_then(|status| status.message.as_ref());
        match task.state() == TaskState::Completed && reply.is_some_and(|it| it.text() == steps) {
            true => Ok(()),
            false => Err(format!("expected {steps} right results, got {task:?}").into()),
        }
    }

    fn operations(&self) -> usize {
        self.steps
    }
}
