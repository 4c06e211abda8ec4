//! Starting on a database of an older format.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

pub const FORMAT_1: &str = concat!(
    include_str!("../../../src/store/postgres/migrations/1/schema.sql"),
    include_str!("../../../src/store/postgres/migrations/1/commit.sql"),
    include_str!("../../../src/store/postgres/migrations/1/queries.sql"),
    include_str!("../../../src/store/postgres/migrations/1/replicas.sql"),
    include_str!("../../../src/store/postgres/migrations/1/planning.sql"),
);

async fn of_format_1() -> Database {
    let database = Database::new().await;
    let make = format!("DO $old$ BEGIN {FORMAT_1} END $old$; UPDATE a2ad_format SET version = 1");
    database.sql(&make).await;
    database
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_replica_changes_nothing_and_says_why_until_those_of_an_older_format_have_left() {
    let database = of_format_1().await;
    // The second time the store has been migrated already, under a replica that still runs.
    for format in ["1", "2"] {
        database.sql("SELECT a2ad_renew(1, '1 hour')").await;
        let setup = replica(&database.url, &[]);
        let mut command = setup.command(&["serve", "--listen", "0"]);
        let mut new = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(new.stderr.take().unwrap()).lines();
        let warning = within("a warning", log.next_line()).await.unwrap().unwrap();
        assert!(warning.contains("stop them all first"), "{warning}");
        assert_eq!(database.sql("SELECT version FROM a2ad_format").await, [format]);

        database.sql("SELECT a2ad_renew(1, '0 s')").await;
        let mut output = BufReader::new(new.stdout.take().unwrap()).lines();
        let ready = within("a2ad to start", output.next_line()).await.unwrap().unwrap();
        assert!(ready.starts_with("a2ad listening on "), "{ready}");
        assert_eq!(database.sql("SELECT version FROM a2ad_format").await, ["2"]);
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
