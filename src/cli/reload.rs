//! SIGHUP: reading the config file again, and applying what can change while the server runs.

use std::collections::BTreeSet;
use std::path::Path;

use a2ad::{BoxError, Builder, Reloader, Server};
use clap::ArgMatches;
use tokio::signal::unix::Signal;

use super::config::{Config, Values};
use super::error_line;

/// What a reload applies beside the agents.
const RELOADED: [&str; 5] =
    ["may-act-for", "caller-rate", "caller-tasks", "caller-streams", "caller-webhooks"];

/// Reloads at each signal. Those that arrive during a reload make one more.
pub(super) async fn on_signal(
    mut hangups: Signal,
    reloader: Reloader,
    started: &Config,
    given: &ArgMatches,
) -> ! {
    while hangups.recv().await.is_some() {
        let Some(file) = &started.settings.config else {
            tracing::info!("there is nothing to reload, since the server has no config file");
            continue;
        };
        let reload = async {
            let file = file.clone();
            let given = given.clone();
            let running = started.server_values.clone();
            let had_agents = started.names_an_agent();
            let read =
                tokio::task::spawn_blocking(move || read(&file, &given, &running, had_agents));
            let (builder, ignored) = read.await??;
            reloader.reload(builder).await?;
            Ok::<_, BoxError>(ignored)
        };
        match reload.await {
            Ok(ignored) if ignored.is_empty() => {}
            Ok(ignored) => tracing::warn!(
                settings = ignored.join(", "),
                "these settings have changed, but need a restart"
            ),
            Err(error) => {
                tracing::error!(
                    cause = error_line(&*error),
                    "cannot reload, so nothing has changed"
                )
            }
        }
    }
    std::future::pending().await
}

/// Returns what is to be applied, and the names of the other settings that differ from `running`.
fn read(
    file: &Path,
    given: &ArgMatches,
    running: &Values,
    had_agents: bool,
) -> Result<(Builder, Vec<String>), BoxError> {
    let config = Config::load(Some(file), Some(given))?;
    // A file that is being written may be empty, and would then replace every agent with the demo.
    if had_agents && !config.names_an_agent() {
        return Err(
            format!("{} names no agent; for the demo, set demo = true", file.display()).into()
        );
    }
    let values = &config.server_values;
    let names = BTreeSet::from_iter(running.keys().chain(values.keys())).into_iter();
    let differs = |name: &&String| running.get(*name) != values.get(*name);
    let ignored = Vec::from_iter(
        names.filter(differs).filter(|it| !RELOADED.contains(&it.as_str())).cloned(),
    );
    // A file that the next start would refuse is a bad one. Checking that reads the keys again.
    if !ignored.is_empty() && !config.settings.security.has_pipes() {
        drop(config.builder()?);
    }
    let builder = config.add_limits(config.settings.apply_caller_limits(Server::builder()));
    let builder = config.settings.security.add_back_ends(builder);
    Ok((config.add_agents(config.add_schedules(builder))?, ignored))
}
