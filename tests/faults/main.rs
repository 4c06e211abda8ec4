//! A seeded fault test: clients work against real processes while a nemesis breaks them, and a
//! checker holds what the clients saw against the promises in `docs/reliability.md`.
//!
//! `FAULTS_SEED`, `FAULTS_COUNT`, `FAULTS_TASKS` and `FAULTS_BINARY` replace the defaults. The seed
//! fixes the faults and what each client sets out to do, but not the timing.
#![allow(clippy::unwrap_used, unreachable_pub, reason = "this is all test code")]

#[path = "../support/mod.rs"]
mod support;

mod bad_conversations;
mod bad_histories;
mod checker;
mod cluster;
mod conversations;
mod deadlines;
mod failover;
mod history;
mod link;
mod nemesis;
mod pair;
mod player;
mod postgres;
mod races;
mod run;
mod standby;
mod steps;
mod ticks;
mod trees;
mod webhooks;
mod workers;

use cluster::{Agent, Cluster};

#[tokio::test(flavor = "multi_thread")]
async fn one_sqlite_server_keeps_its_promises_under_faults() {
    run::run(Cluster::on_sqlite(Agent::Demo).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL, and crashes it: run it under scripts/with-postgres"]
async fn three_postgres_replicas_keep_their_promises_under_faults() {
    run::run(Cluster::on_postgres(Agent::Demo).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_sqlite_server_with_workers_keeps_its_promises_under_faults() {
    run::run(Cluster::on_sqlite(Agent::Workers).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL, and crashes it: run it under scripts/with-postgres"]
async fn three_postgres_replicas_with_workers_keep_their_promises_under_faults() {
    run::run(Cluster::on_postgres(Agent::Workers).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run it under scripts/with-postgres"]
async fn three_postgres_replicas_keep_their_promises_through_failovers() {
    run::run(Cluster::with_standby(Agent::Demo, 3).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run it under scripts/with-postgres"]
async fn three_postgres_replicas_with_workers_keep_their_promises_through_failovers() {
    run::run(Cluster::with_standby(Agent::Workers, 3).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_sqlite_server_keeps_its_promises_with_default_settings() {
    run::run(Cluster::on_sqlite(Agent::Defaults).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL, and crashes it: run it under scripts/with-postgres"]
async fn three_postgres_replicas_keep_their_promises_with_default_settings() {
    run::run(Cluster::on_postgres(Agent::Defaults).await).await;
}
