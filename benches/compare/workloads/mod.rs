//! The workloads. Each measures its sides, and judges the targets that are about it.

mod baseline;
mod children;
mod download;
mod echo;
mod fan_out;
mod fill;
mod get;
mod idle;
mod list;
mod model;
mod overload;
mod parked;
mod postgres;
mod python;
mod replicas;
mod site;
mod steps;
mod stored;
mod stream;
mod timers;
mod workflow;

use crate::Result;
use crate::bench::Bench;

/// The callers in a test of throughput.
const CLIENTS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Workload {
    /// A Python agent on a2ad and on the official Python SDK's server, and the other kinds of agent
    Python,
    /// 1,000 turns that each stream 50 tokens a second
    Model,
    /// Blocking echo on one, two and three replicas, with A2AD_BENCH_POSTGRES
    Replicas,
    /// Paired runs against the binary at the path in A2AD_BENCH_BASELINE
    Baseline,
    /// Blocking echo from 64 clients
    Echo,
    /// Blocking echo from one client, and the commits that it takes
    Latency,
    /// Blocking echo with 2 ms added to each sync
    SlowSync,
    /// Blocking echo over REST and JSON-RPC
    Bindings,
    /// GetTask from 64 clients
    Get,
    /// Short and long streams of chunks
    Stream,
    /// 1,000 subscribers on one task
    FanOut,
    /// 10,000 idle subscriptions
    Idle,
    /// ListTasks, restart, echo and memory with 1,000,000 stored tasks
    Stored,
    /// One caller's heavy loads beside another's small calls, and a long chat
    Overload,
    /// A download of 200 MB, on PostgreSQL too with A2AD_BENCH_POSTGRES
    Download,
    /// Echo, streams and lists on the PostgreSQL server at the URL in A2AD_BENCH_POSTGRES
    Postgres,
    /// 100,000 parked tasks, timers, and a parent with 1,000 children
    Parked,
    /// A Python parent with ten children, and the same on DBOS, with A2AD_BENCH_POSTGRES
    Workflow,
    /// Python turns of many steps, and the same on DBOS, on PostgreSQL too with A2AD_BENCH_POSTGRES
    Steps,
}

impl Workload {
    pub(crate) fn needs_rust_rivals(self) -> bool {
        use Workload::*;
        matches!(self, Echo | Latency | SlowSync | Get | Stream | FanOut | Idle | Stored)
    }

    pub(crate) async fn run(self, bench: &Bench) -> Result<()> {
        match self {
            Self::Model => model::run(bench).await,
            Self::Replicas => replicas::run(bench).await?,
            Self::Baseline => baseline::run(bench).await?,
            Self::Echo => echo::throughput(bench).await,
            Self::Latency => echo::latency(bench).await?,
            Self::SlowSync => echo::slow_sync(bench).await?,
            Self::Bindings => echo::bindings(bench).await,
            Self::Get => get::run(bench).await,
            Self::Stream => stream::run(bench).await,
            Self::FanOut => fan_out::run(bench).await,
            Self::Idle => idle::run(bench).await,
            Self::Stored => stored::run(bench).await?,
            Self::Overload => overload::run(bench).await?,
            Self::Download => download::run(bench).await?,
            Self::Postgres => postgres::run(bench).await?,
            Self::Python => python::run(bench).await?,
            Self::Parked => parked::run(bench).await?,
            Self::Steps => steps::run(bench).await,
            Self::Workflow => workflow::run(bench).await,
        }
        Ok(())
    }
}
