//! Many turns that each stream at a language model's pace, and the delay that a token suffers.
//!
//! Every token is due at a time that the client chose, and its delay is counted from then. An agent
//! or a server that falls behind therefore shows as delay, and not as a lighter load.

use std::time::{Duration, SystemTime};

use crate::bench::{Bench, Case};
use crate::check::Chunks;
use crate::grpc::Grpc;
use crate::report::{Bound, Focus, Heading};
use crate::sample::{Meter, Sample};
use crate::server::{Server, Store};
use crate::side::Agent::Function;
use crate::side::Side;
use crate::side::Storage::{Memory, Sqlite};
use crate::units::count;
use crate::worker::{self, unix};
use crate::{Result, load};

const GAP: Duration = Duration::from_millis(20);
/// The time in which every turn must have started.
const LEAD: Duration = Duration::from_secs(2);

pub(super) async fn run(bench: &Bench) {
    let work = "Turns at 50 tokens a second";
    let note = "An operation is a token. p50 and p99 are from when it was due to when the client has it, \
                with up to 2 ms of the agent's timer. A row that names no agent has a worker inside the \
                generator, which speaks the worker protocol over loopback.";
    let cases = [
        (Side::SQLITE, 1000),
        (Side::SQLITE, 500),
        (Side::POSTGRES, 1000),
        (Side::POSTGRES, 250),
        (Side::A2ad(Function, Sqlite), 1000),
        (Side::A2ad(Function, Sqlite), 250),
        (Side::PythonSdk(Memory), 25),
    ];
    let cases = cases.map(|(side, turns)| {
        Case::new(side, move || measure(bench, side, turns)).with(format!("{} turns", count(turns)))
    });
    let [ours, ..] = bench.compare(Heading::new(work, Focus::Latency, note), cases).await;
    let delay = ours.map(|ours| ours.p99 * 1e3);
    bench.judge(work, "p99 of a token's delay in ms, with 1,000 turns", delay, Bound::AtMost(20.0));
}

async fn measure(bench: &Bench, side: Side, turns: usize) -> Result<Sample> {
    if [Side::SQLITE, Side::POSTGRES].contains(&side) {
        let (server, _worker) = worker::serve(&bench.programs, Store::empty(side)?).await?;
        stream_all(bench, &server, turns).await
    } else {
        stream_all(bench, &bench.start(side).await?, turns).await
    }
}

async fn stream_all(bench: &Bench, server: &Server, turns: usize) -> Result<Sample> {
    let tokens = (bench.scale.window * 3).div_duration_f64(GAP) as usize;
    let clients = Grpc::callers(server, turns).await?;
    let start = SystemTime::now() + LEAD;
    let streams = clients.into_iter().map(|client| {
        // Turns are out of step with each other, as real ones are.
        stream(client, tokens, start + GAP.mul_f64(rand::random()))
    });
    let meter = async {
        tokio::time::sleep(LEAD).await;
        Meter::start(server.process)
    };
    let (delays, meter) = tokio::try_join!(load::all(streams), meter)?;
    meter.finish(turns * tokens, delays.concat())
}

/// Returns the seconds by which each token came late.
async fn stream(mut client: Grpc, tokens: usize, start: SystemTime) -> Result<Vec<f64>> {
    let (start, gap) = (unix(start), GAP.as_secs_f64());
    let mut events = client.stream(&format!("model {tokens} {start} {gap}")).await?;
    let (mut chunks, mut delays) = (Chunks::default(), Vec::with_capacity(tokens));
    if unix(SystemTime::now()) > start {
        return Err("a turn began after its first token was due".into());
    }
    while let Some(event) = events.message().await? {
        let (before, elapsed) = (chunks.seen, unix(SystemTime::now()) - start);
        chunks.accept(event)?;
        delays.extend((before..chunks.seen).map(|token| elapsed - token as f64 * gap));
    }
    chunks.finish(tokens)?;
    Ok(delays)
}
