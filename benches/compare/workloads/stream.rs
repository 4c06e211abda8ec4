//! One client reading one artifact as fast as the agent can append to it.

use crate::Result;
use crate::bench::{Bench, Case, ratio};
use crate::check::Chunks;
use crate::grpc::Grpc;
use crate::load::{self, Caller};
use crate::report::Bound::{AtLeast, AtMost};
use crate::report::{Focus, Heading};
use crate::side::Side;
use crate::side::Storage::{Memory, Sqlite};
use crate::units::count;

pub(super) const SHORT: usize = 1000;
pub(super) const NOTE: &str =
    "An operation is a chunk of one word; p50 and p99 are of whole streams.";

struct Stream {
    client: Grpc,
    chunks: usize,
}

impl Caller for Stream {
    async fn call(&mut self) -> Result<()> {
        let command = format!("prose {}", self.chunks);
        let mut events = self.client.stream(&command).await?;
        let mut chunks = Chunks::default();
        while let Some(event) = events.message().await? {
            chunks.accept(event)?;
        }
        chunks.finish(self.chunks)
    }

    fn operations(&self) -> usize {
        self.chunks
    }
}

pub(super) fn case(bench: &Bench, side: Side, chunks: usize) -> Case<'_> {
    let measure = move || async move {
        let server = bench.start(side).await?;
        let caller = Stream { client: Grpc::connect(&server).await?, chunks };
        load::measure(&server, vec![caller], bench.scale.window).await
    };
    Case::new(side, measure).with(format!("{} chunks", count(chunks)))
}

pub(super) async fn run(bench: &Bench) {
    let long = bench.scale.long_stream;
    // The official SDK cannot take part: it ends a stream whose reader is 32 events behind, and
    // gives the agent no way to wait for the reader.
    let cases = [
        (Side::SQLITE, long),
        (Side::SQLITE, SHORT),
        (Side::Protocol(Memory), long),
        (Side::Protocol(Memory), SHORT),
        (Side::Bare, long),
        // Long streams would take it minutes.
        (Side::Protocol(Sqlite), SHORT),
    ];
    let cases = cases.map(|(side, chunks)| case(bench, side, chunks));
    let heading = Heading::new("One stream of chunks", Focus::Rate, NOTE);
    let [ours, ours_short, protocol, ..] = bench.compare(heading, cases).await;

    let work = format!("One stream of {} chunks", count(long));
    let speed = ratio(ours, protocol, |sample| sample.rate);
    bench.judge(&work, "throughput ÷ a2a-protocol-server's in memory", speed, AtLeast(5.0));
    let growth = ratio(ours, ours_short, |sample| sample.cpu);
    bench.judge(&work, "CPU per chunk ÷ that at 1,000 chunks", growth, AtMost(1.5));
}
