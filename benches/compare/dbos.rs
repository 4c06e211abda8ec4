//! DBOS is a library, so each of its scripts runs a closed loop of its own and prints the figures.

use std::process::Stdio;
use std::time::Duration;

use serde::Deserialize;

use crate::Result;
use crate::bench::Bench;
use crate::sample::{Sample, percentile};
use crate::server::Store;
use crate::side::Side;

#[derive(Deserialize)]
struct Figures {
    operations: f64,
    seconds: f64,
    latencies: Vec<f64>,
}

/// The script's arguments are its database, the `sizes` of its load, and the seconds of `window`.
pub(crate) async fn measure(
    bench: &Bench,
    side: Side,
    sizes: &[usize],
    window: Duration,
) -> Result<Sample> {
    let store = Store::empty(side)?;
    let mut command = store.command(&bench.programs);
    command.args(sizes.iter().map(usize::to_string)).arg(window.as_secs_f64().to_string());
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await?;
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        return Err(format!("it ended with {}: {}", output.status, log.trim()).into());
    }
    let Figures { operations, seconds, mut latencies } = serde_json::from_slice(&output.stdout)?;
    Ok(Sample {
        rate: operations / seconds,
        p50: percentile(&mut latencies, 50).ok_or("nothing was measured")?,
        p99: percentile(&mut latencies, 99).ok_or("nothing was measured")?,
        cpu: f64::NAN,
        client_cpu: f64::NAN,
        memory: f64::NAN,
    })
}
