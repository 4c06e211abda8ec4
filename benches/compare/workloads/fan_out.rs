//! Many subscribers following one task.

use std::collections::HashMap;
use std::time::Instant;

use crate::bench::{Bench, Case, ratio};
use crate::check::Chunks;
use crate::grpc::{Events, Grpc};
use crate::report::{Bound, Focus, Heading};
use crate::sample::{Meter, Sample};
use crate::side::Side;
use crate::side::Storage::Memory;
use crate::{Result, load};

const SUBSCRIBERS: usize = 1000;
/// Long enough to reach every subscriber. Chunks that pile up share writes, and cost less each.
const PAUSE_MS: usize = 25;
/// The chunks that pass while the subscribers join.
const LEAD: usize = 20;

pub(super) async fn run(bench: &Bench) {
    let work = "1,000 subscribers on one task";
    let note = format!(
        "An operation is one chunk delivered to one subscriber. Chunks come {PAUSE_MS} ms apart, \
         which limits throughput; p50 and p99 are the delay after the first to get that chunk."
    );
    let cases = [Side::SQLITE, Side::Bare, Side::Official, Side::Protocol(Memory)]
        .map(|side| Case::new(side, move || measure(bench, side)));
    let [ours, bare, ..] = bench.compare(Heading::new(work, Focus::Cpu, note), cases).await;
    let measured = ratio(ours, bare, |sample| sample.cpu);
    bench.judge(work, "CPU per delivery ÷ bare tonic's", measured, Bound::AtMost(1.2));
}

pub(super) async fn measure(bench: &Bench, side: Side) -> Result<Sample> {
    let server = bench.start(side).await?;
    let clients = Grpc::callers(&server, SUBSCRIBERS).await?;
    let total = LEAD + bench.scale.window.as_millis() as usize / PAUSE_MS;
    let command = format!("prose {total} {PAUSE_MS}");
    let id = Grpc::connect(&server).await?.start(&command).await?;
    let joined = load::all(clients.into_iter().map(|client| join(client, id.clone()))).await?;

    let meter = Meter::start(server.process)?;
    let followed = joined.into_iter().map(|(events, chunks)| follow(events, chunks, total));
    let arrivals = load::all(followed).await?.concat();
    let mut earliest = HashMap::new();
    for &(chunk, at) in &arrivals {
        earliest.entry(chunk).and_modify(|first| *first = at.min(*first)).or_insert(at);
    }
    let delays = arrivals.iter().map(|(chunk, at)| (*at - earliest[chunk]).as_secs_f64());
    meter.finish(arrivals.len(), delays.collect())
}

/// Reads up to the same chunk as the others, so that the cost of joining is not measured.
async fn join(mut client: Grpc, id: String) -> Result<(Events, Chunks)> {
    let mut events = client.subscribe(&id).await?;
    let mut chunks = Chunks::default();
    while chunks.seen < LEAD {
        chunks.accept(events.message().await?.ok_or("a subscription ended early")?)?;
    }
    Ok((events, chunks))
}

/// Returns when each remaining chunk arrived.
async fn follow(
    mut events: Events,
    mut chunks: Chunks,
    total: usize,
) -> Result<Vec<(usize, Instant)>> {
    let mut arrivals = Vec::new();
    while let Some(event) = events.message().await? {
        let (before, now) = (chunks.seen, Instant::now());
        chunks.accept(event)?;
        arrivals.extend((before..chunks.seen).map(|chunk| (chunk, now)));
    }
    chunks.finish(total)?;
    Ok(arrivals)
}
