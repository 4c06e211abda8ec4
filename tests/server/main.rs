//! The server as its users meet it: through real sockets, processes and databases.
#![allow(clippy::unwrap_used, unreachable_pub, reason = "this is all test code")]

#[path = "../support/mod.rs"]
mod support;

mod access;
mod admin;
mod agent_api;
#[cfg(target_os = "linux")]
mod agents_bytes;
mod approvals;
mod background;
mod backups;
mod bindings;
mod browsers;
mod budget;
mod card;
mod children;
mod cli;
mod commands;
mod config;
mod conversations;
mod damage;
mod deadlines;
mod dedupe;
mod durability;
mod exec;
mod exec_json;
mod exec_json_steps;
mod fairness;
mod files;
mod formats;
mod identity;
mod json_input;
mod keep_alive;
mod large_tasks;
mod lifecycle;
mod limits;
mod listing;
mod machine;
mod misspellings;
mod noisy;
mod observability;
mod push;
mod queueing;
mod recovery;
mod reload;
mod replicas;
mod retention;
mod schedules;
mod shared_limits;
mod shutdown;
mod snapshots;
mod steps;
mod stop_reasons;
mod store_file;
mod streaming;
mod tenants;
mod tls;
mod tokens;
mod travel;
mod undecided;
mod upstream;
mod v0_3;
mod withdrawal;
mod workers;
