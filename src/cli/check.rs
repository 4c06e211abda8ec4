//! `a2ad check`: trying the settings without serving.

use std::io::{self, Write};
use std::time::SystemTime;

use a2ad::BoxError;

use super::config::Config;

pub(super) fn run(config: &Config, connect: bool) -> Result<(), BoxError> {
    let warnings = super::variables::check()?;
    drop(config.builder()?);
    for warning in warnings {
        writeln!(io::stderr(), "a2ad: {warning}")?;
    }
    writeln!(io::stdout(), "The settings are valid.")?;
    for (name, schedule) in &config.schedules {
        let times = schedule.times_after(SystemTime::now())?.take(3);
        let times =
            Vec::from_iter(times.map(|it| humantime::format_rfc3339_seconds(it).to_string()));
        writeln!(io::stdout(), "The schedule {name:?} runs next at {}.", times.join(", "))?;
    }
    if !connect {
        return Ok(());
    }
    // The upstream agent logs the interfaces that it passes over.
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .without_time()
        .with_target(false)
        .with_ansi(false)
        .init();
    let runtime = tokio::runtime::Runtime::new()?;
    let mut failures = 0;
    let named = config.named.iter().map(|(name, agent)| (name.as_str(), agent));
    for (name, agent) in [("", &config.settings.agent)].into_iter().chain(named) {
        let Some(upstream) = agent.as_upstream(name)? else { continue };
        let report = runtime.block_on(upstream.describe());
        if report.is_err() {
            failures += 1;
        }
        let agent = if name.is_empty() {
            "The default agent".into()
        } else {
            format!("The agent {name:?}")
        };
        writeln!(io::stdout(), "{agent}: {}.", report.unwrap_or_else(|cause| cause.to_string()))?;
    }
    if failures == 0 {
        Ok(())
    } else {
        Err(format!("{failures} of the upstreams cannot be used").into())
    }
}
