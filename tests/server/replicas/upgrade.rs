//! Starting on a database of an older format.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};

use super::connecting::serves;
use super::*;

pub const FORMAT_1: &str = concat!(
    include_str!("../../../src/store/postgres/migrations/1/schema.sql"),
    include_str!("../../../src/store/postgres/migrations/1/commit.sql"),
    include_str!("../../../src/store/postgres/migrations/1/queries.sql"),
    include_str!("../../../src/store/postgres/migrations/1/replicas.sql"),
    include_str!("../../../src/store/postgres/migrations/1/planning.sql"),
);

/// A store that a killed server of format 2 left, with a task in every phase.
pub const FORMAT_2: &str = include_str!("../../formats/2/postgres.sql");

async fn of_format_2() -> Database {
    let database = Database::new().await;
    database.sql(FORMAT_2).await;
    database.sql("DELETE FROM a2ad_replicas").await;
    database
}

/// All that the database holds, apart from the lines that differ in every dump.
fn dump(database: &Database) -> Vec<String> {
    let output = std::process::Command::new("pg_dump").arg(&database.url).output().unwrap();
    assert!(output.status.success());
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().filter(|line| !line.contains("restrict ")).map(String::from).collect()
}

async fn of_format_1() -> Database {
    let database = Database::new().await;
    let make = format!("DO $old$ BEGIN {FORMAT_1} END $old$; UPDATE a2ad_format SET version = 1");
    database.sql(&make).await;
    database
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_replica_changes_nothing_and_says_why_until_those_of_an_older_format_have_left() {
    for (database, renew) in [
        (of_format_1().await, "SELECT a2ad_renew(1, '@')"),
        (of_format_2().await, "SELECT a2ad_renew_lease(1, '@', 2)"),
    ] {
        database.sql(&renew.replace('@', "1 hour")).await;
        let before = dump(&database);
        let setup = replica(&database.url, &[]);
        let mut command = setup.command(&["serve", "--listen", "0"]);
        let mut new = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(new.stderr.take().unwrap()).lines();
        let warning = within("a warning", log.next_line()).await.unwrap().unwrap();
        assert!(warning.contains("stop them all first"), "{warning}");
        assert!(dump(&database) == before, "the database has changed");

        database.sql(&renew.replace('@', "0 s")).await;
        let mut output = BufReader::new(new.stdout.take().unwrap()).lines();
        let ready = within("a2ad to start", output.next_line()).await.unwrap().unwrap();
        assert!(ready.starts_with("a2ad listening on "), "{ready}");
        assert_eq!(database.sql("SELECT version FROM a2ad_format").await, ["3"]);
        new.kill().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_signal_stops_a_replica_whose_migration_is_waiting_and_the_format_stays() {
    let database = of_format_1().await;
    let setup = replica(&database.url, &[]);
    let (dump, connection) =
        tokio_postgres::connect(&database.url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    dump.batch_execute("BEGIN; LOCK a2ad_format IN ACCESS SHARE MODE").await.unwrap();

    let mut new = setup.command(&["serve", "--listen", "0"]).spawn().unwrap();
    database
        .until(
            "count(*) > 0 FROM pg_locks WHERE relation = 'a2ad_format'::regclass AND NOT granted",
        )
        .await;
    let pid = Pid::from_raw(new.id().unwrap().try_into().unwrap()).unwrap();
    rustix::process::kill_process(pid, Signal::TERM).unwrap();
    assert_eq!(within("a2ad to exit", new.wait()).await.unwrap().code(), Some(1));
    assert_eq!(database.sql("SELECT version FROM a2ad_format").await, ["1"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_replica_of_format_2_that_wakes_after_the_migration_gets_no_lease_and_commits_nothing() {
    let database = of_format_2().await;
    serves(replica(&database.url, &[])).await;
    let (old, connection) =
        tokio_postgres::connect(&database.url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    let commit = format!("SELECT a2ad_commit_2({})", ["NULL"; 41].join(", "));
    for statement in [
        "SELECT a2ad_renew_lease(1, '1 hour', 2)",
        "INSERT INTO a2ad_replicas (id, expires, format) VALUES (1, now(), 2)",
        "SELECT a2ad_claim_tasks(1, 1, 500, '{}')",
        "UPDATE a2ad_tasks SET owner = 1",
        &commit,
    ] {
        assert!(old.batch_execute(statement).await.is_err(), "{statement}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_killed_migration_leaves_the_old_format_whole_and_the_next_start_finishes_it() {
    let database = of_format_2().await;
    let setup = replica(&database.url, &[]);
    let pause = "CREATE FUNCTION pause() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(60); END'";
    database.sql(pause).await;
    let before = dump(&database);
    // These come while the rows are moved, after that, and among the functions.
    for command in ["DROP TABLE", "CREATE TYPE", "CREATE FUNCTION"] {
        let trigger = format!(
            "CREATE EVENT TRIGGER pause ON ddl_command_end WHEN TAG IN ('{command}') EXECUTE FUNCTION pause()"
        );
        database.sql(&trigger).await;
        let mut doomed = setup.command(&["serve", "--listen", "0"]).spawn().unwrap();
        let paused =
            "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
        database.until(&format!("count(*) = 1 {paused}")).await;
        doomed.kill().await.unwrap();
        // The database would otherwise finish the migration without its client.
        database
            .sql(&format!("SELECT pg_terminate_backend(pid) {paused}; DROP EVENT TRIGGER pause"))
            .await;
        assert!(dump(&database) == before, "a kill at {command} has changed the database");
    }
    serves(setup.clone()).await;
    assert_eq!(database.sql("SELECT version FROM a2ad_format").await, ["3"]);
    let (is_whole, report) = crate::damage::verify(&setup).await;
    assert!(is_whole, "{report}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_store_whose_tables_are_all_published_migrates_and_every_table_can_be_changed() {
    for database in [of_format_1().await, of_format_2().await] {
        database.sql("CREATE PUBLICATION everything FOR ALL TABLES").await;
        serves(replica(&database.url, &[])).await;
        for table in database.sql("SELECT tablename FROM pg_publication_tables").await {
            database.sql(&format!("DELETE FROM {table} WHERE false")).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_cancel_a_handed_over_turn_and_an_orphan_of_format_2_are_carried_out() {
    let database = of_format_2().await;
    let only = async |sql| database.sql(sql).await.remove(0);
    let canceling = only(
        "UPDATE a2ad_tasks SET version = -version WHERE tenant = '' AND state = 1 RETURNING id",
    )
    .await;
    let handed_over =
        only("UPDATE a2ad_tasks SET owner = 0 WHERE tenant = '' AND state = 2 RETURNING id").await;
    let orphan = only("INSERT INTO a2ad_orphans SELECT id, '', 0 FROM a2ad_tasks WHERE tenant = '' AND state = 6 RETURNING task").await;
    let _server = replica(&database.url, &["--max-attempts", "2"]).start().await;
    for (task, state) in [
        (canceling, TaskState::Canceled),
        (handed_over, TaskState::Completed),
        (orphan, TaskState::Canceled),
    ] {
        database
            .until(&format!("state = {} FROM a2ad_tasks WHERE id = '{task}'", state as i32))
            .await;
    }
}
