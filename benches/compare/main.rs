//! Compares the release binary with other A2A servers, and judges it against its targets.
//!
//! `cargo bench` runs everything, `cargo bench -- NAME…` the named workloads, and `--quick` makes a
//! short, rough run. The report goes to standard output as Markdown. A wrong answer from a2ad fails
//! the run; a missed target does not, because timings depend on the machine. Needs Linux, `cc`
//! and Python. `A2AD_BENCH_BIN` names another a2ad binary to measure, and `A2AD_BENCH_BASELINE` one
//! to compare it with.

mod bench;
mod chart;
mod check;
mod dbos;
mod grpc;
mod http;
mod load;
mod options;
mod postgres;
mod programs;
#[path = "../../src/agents/prose.rs"]
mod prose;
mod report;
mod sample;
mod server;
mod side;
mod units;
mod usage;
mod worker;
mod workloads;

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;

use crate::bench::Bench;
use crate::options::Options;
use crate::programs::Programs;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

// The generator shares the machine with the server, so it should take as little as it can.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    // Dropping the run stops its servers and removes their stores.
    let outcome = tokio::select! {
        outcome = run(&options) => outcome,
        _ = tokio::signal::ctrl_c() => Err("interrupted".into()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(options: &Options) -> Result<()> {
    if !options.bench {
        eprintln!("The benchmark needs a release build: run `cargo bench`.");
        return Ok(());
    }
    let bench = Bench::new(options.scale(), Programs::build(options.workloads())?);
    let started = Instant::now();
    report::print_method(&bench.scale)?;
    for workload in options.workloads() {
        if let Err(error) = workload.run(&bench).await {
            bench.report.borrow_mut().fault(format!("{workload:?}: {error}"));
        }
    }

    let report = bench.report.into_inner();
    report.print_verdicts();
    report.ensure_no_faults()?;
    let folder = match options.is_headline_run() {
        true => Path::new(env!("CARGO_MANIFEST_DIR")).join("docs"),
        false => env!("CARGO_TARGET_TMPDIR").into(),
    };
    let path = folder.join("performance.svg");
    std::fs::create_dir_all(&folder)?;
    std::fs::write(&path, chart::draw(report.tables()))?;
    eprintln!("Measured for {:.0?}. The chart is {}.", started.elapsed(), path.display());
    Ok(())
}
