//! Finds the `A2AD_*` variables that set nothing.

use a2ad::BoxError;
use clap::{Args, Command};

use super::settings::ServerSettings;

/// What follows `A2AD_` in the variables of commands, workers and upstreams.
const OTHER_NAMES: [&str; 7] =
    ["ADMIN", "AGENT", "BIN", "KEY", "LOCAL_WORKER", "UPSTREAM_TOKEN", "URL"];
const OTHER_PREFIXES: [&str; 4] = ["ADMIN_TLS_", "WORKER_TLS_", "BENCH_", "TEST_"];

/// The variable of a flag.
pub(super) fn of_flag(flag: &str) -> String {
    format!("A2AD_{}", flag.to_uppercase().replace('-', "_"))
}

/// Refuses a variable that is nearly a setting's. Any other that a2ad does not know may be someone
/// else's, so this returns a warning for it.
pub(super) fn check() -> Result<Vec<String>, BoxError> {
    let flags = ServerSettings::augment_args(Command::new("a2ad"));
    let names = flags.get_arguments().filter_map(|flag| flag.get_long());
    let settings: Vec<_> = names.chain(["upstream-token"]).map(of_flag).collect();
    let mut warnings = Vec::new();
    for (variable, _) in std::env::vars_os() {
        let variable = variable.to_string_lossy().into_owned();
        let Some(name) = variable.strip_prefix("A2AD_") else { continue };
        if settings.contains(&variable) || has_another_use(name) {
            continue;
        }
        let distance = |setting: &&String| strsim::osa_distance(setting, &variable.to_uppercase());
        match settings.iter().min_by_key(distance).filter(|it| distance(it) <= name.len() / 4) {
            Some(setting) => {
                return Err(format!("{variable} is not a setting; did you mean {setting}?").into());
            }
            None => warnings.push(format!("{variable} is not a setting, and has no effect")),
        }
    }
    Ok(warnings)
}

fn has_another_use(name: &str) -> bool {
    // Kubernetes sets such variables for each Service whose name starts with `a2ad`.
    let is_service_link = name.split('_').any(|word| ["PORT", "SERVICE"].contains(&word));
    let is_upstream_token = name.starts_with("AGENTS_") && name.ends_with("_UPSTREAM_TOKEN");
    is_service_link
        || is_upstream_token
        || OTHER_NAMES.contains(&name)
        || OTHER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}
