//! Damaged data fails its own task, and no other.

use a2ad::proto::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tonic::Code;

use crate::replicas::Database;
use crate::support::*;

const DAMAGED: &str = "The task's stored data is damaged.";

/// Runs `a2ad verify`, and returns whether it succeeded and what it printed.
pub async fn verify(setup: &Setup) -> (bool, String) {
    let mut plain = Setup::new(&["--store", &setup.store()]);
    plain.dir = setup.dir.clone();
    let output = within("the check", plain.command(&["verify"]).output()).await.unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

/// `overwrite` puts junk into the last row of a task's log, while no server runs.
async fn fails_only_its_own_task(setup: Setup, overwrite: impl AsyncFn(&Setup, &str)) {
    let server = setup.args(&["--max-attempts", "2", "--lease", "1s"]).start().await;
    let client = server.client();
    let healthy = client.run("hi").await;
    let running = client.start("stream 100000 50").await;
    client.until(&running.id, |task| output(task).len() > 64).await;
    let waiting = client.run("ask").await;
    let unwanted = client.run("ask").await;
    let finished = client.run(answer_to(&client.run("ask").await, "this")).await;
    let (is_whole, report) = verify(&server.setup).await;
    assert!(is_whole && report.ends_with("tasks read: 5\n"), "{report}");
    let setup = server.kill().await;
    for task in [&running, &waiting, &unwanted, &finished] {
        overwrite(&setup, &task.id.replace('-', "")).await;
    }

    let (is_whole, report) = verify(&setup).await;
    assert!(!is_whole && report.lines().count() == 4, "{report}");
    assert!([&running, &waiting, &unwanted, &finished].iter().all(|it| report.contains(&it.id)));

    let server = setup.start().await;
    let client = server.client();
    let listed = async |id: &str, state| {
        eventually("the task to be listed", async || {
            let page =
                client.list(json!({"status": state, "includeArtifacts": true})).await.unwrap();
            page.tasks.into_iter().find(|task| task.id == id)
        })
        .await
    };
    assert_eq!(client.cancel(&unwanted.id).await.unwrap().state(), TaskState::Canceled);
    assert_eq!(said(&listed(&running.id, TaskState::Failed).await), DAMAGED);
    assert_eq!(client.send(answer_to(&waiting, "this")).await.unwrap_err().code, Code::DataLoss);
    assert_eq!(said(&listed(&waiting.id, TaskState::Failed).await), DAMAGED);
    assert_eq!(said(&listed(&finished.id, TaskState::Completed).await), DAMAGED);
    assert_eq!(listed(&healthy.id, TaskState::Completed).await, healthy);
    for client in BINDINGS.map(|binding| server.over(binding)) {
        for task in [&running, &waiting, &finished] {
            assert_eq!(client.get(&task.id).await.unwrap_err().code, Code::DataLoss);
        }
        assert_eq!(client.get(&healthy.id).await.unwrap(), healthy);
        assert_eq!(client.list(json!({})).await.unwrap().tasks.len(), 5);
    }
    let later =
        client.run(in_context(&finished.context_id, "Please modify the sailboat to be red.")).await;
    assert_eq!(later.state(), TaskState::InputRequired);
}

#[tokio::test]
async fn on_sqlite() {
    fails_only_its_own_task(Setup::new(&[]), async |setup, id| {
        let sql = format!(
            "UPDATE events SET body = x'ffffff7f6a756e6b' WHERE task = x'{id}'
                 AND seq = (SELECT max(seq) FROM events WHERE task = x'{id}');
             UPDATE tasks SET opening = x'00' WHERE id = x'{id}' AND opening_seq = seq"
        );
        rusqlite::Connection::open(setup.path("a2ad.db")).unwrap().execute_batch(&sql).unwrap();
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn on_postgres() {
    let database = Database::new().await;
    fails_only_its_own_task(Setup::new(&["--store", &database.url]), async |_, id| {
        let last =
            format!("SELECT task, max(seq) FROM a2ad_events WHERE task = '{id}' GROUP BY task");
        database
            .sql(&format!("UPDATE a2ad_events SET body = 'junk' WHERE (task, seq) IN ({last})"))
            .await;
    })
    .await;
}

#[tokio::test]
async fn a_damaged_head_keeps_no_other_task_from_being_recovered_or_listed() {
    let server = Daemon::start(&[]).await;
    let client = server.client();
    let (damaged, other) = (client.start("sleep 600000").await, client.start("sleep 600000").await);
    let setup = server.kill().await;
    let sql = format!(
        "UPDATE tasks SET context = CAST(x'ff' AS TEXT) WHERE id = x'{}'",
        damaged.id.replace('-', "")
    );
    rusqlite::Connection::open(setup.path("a2ad.db")).unwrap().execute_batch(&sql).unwrap();

    let server = setup.start().await;
    let other = server.client().settled(&other.id).await;
    assert_eq!(server.client().list(json!({})).await.unwrap().tasks, [other]);
    assert_eq!(server.client().get(&damaged.id).await.unwrap_err().code, Code::DataLoss);
}

/// Sleeps for a day at first, and completes its task when it is woken.
const SLEEPER: [&str; 2] =
    ["--exec-json", r#"grep -q wokenBy || echo '{"wait":{"seconds":86400}}'"#];

/// Parks a task, kills its server, and runs `change` on the store.
async fn parked_and_changed(change: &str) -> (Setup, Task) {
    let server = Daemon::start(&SLEEPER).await;
    let task = server.client().start("sleep").await;
    let store = rusqlite::Connection::open(server.setup.path("a2ad.db")).unwrap();
    let is_parked = || store.prepare("SELECT 1 FROM turns WHERE phase = 3")?.exists([]);
    eventually("the task to park", async || is_parked().unwrap().then_some(())).await;
    assert!(verify(&server.setup).await.0);
    let setup = server.kill().await;
    store.execute_batch(change).unwrap();
    (setup, task)
}

#[tokio::test]
async fn a_changed_timer_fails_its_task_and_does_not_wake_it() {
    let (setup, task) =
        parked_and_changed("UPDATE waits SET until = 1; UPDATE turns SET due = 1").await;
    assert_has(&verify(&setup).await.1, &format!("{}: its wait cannot be read", task.id));
    let task = setup.start().await.client().settled(&task.id).await;
    assert_eq!((task.state(), &*said(&task)), (TaskState::Failed, DAMAGED));
}

#[tokio::test]
async fn a_due_time_that_is_changed_to_an_earlier_one_is_put_right() {
    let (setup, task) = parked_and_changed("UPDATE turns SET due = 1").await;
    assert_has(&verify(&setup).await.1, &format!("{}: its timer does not agree", task.id));
    let server = setup.start().await;
    let store = rusqlite::Connection::open(setup.path("a2ad.db")).unwrap();
    let sql = "SELECT 1 FROM turns JOIN waits USING (task) WHERE phase = 3 AND due = until";
    let is_parked = || store.prepare(sql)?.exists([]);
    eventually("the task to park again", async || is_parked().unwrap().then_some(())).await;
    assert_eq!(server.client().get(&task.id).await.unwrap().state(), TaskState::Working);
}

#[tokio::test]
async fn verify_names_a_task_that_would_never_wake() {
    for (change, finding) in [
        ("UPDATE turns SET due = NULL", "its timer does not agree with its wait"),
        ("DELETE FROM turns", "it is unfinished, but has no turn"),
    ] {
        let (setup, task) = parked_and_changed(change).await;
        let (is_whole, report) = verify(&setup).await;
        assert!(!is_whole, "{change}");
        assert_has(&report, &format!("{}: {finding}", task.id));
    }
}

#[tokio::test]
async fn a_repeat_whose_deduplication_record_was_changed_gets_no_other_task() {
    let server = Daemon::start(&[]).await;
    let message = Message::user("pay 100");
    server.client().run(message.clone()).await;
    let other = server.client().run("pay 900").await;
    let setup = server.kill().await;
    let sql = format!("UPDATE dedupe_keys SET task = x'{}'", other.id.replace('-', ""));
    rusqlite::Connection::open(setup.path("a2ad.db")).unwrap().execute_batch(&sql).unwrap();
    let (is_whole, report) = verify(&setup).await;
    assert!(!is_whole && report.contains("a deduplication record"), "{report}");

    let server = setup.start().await;
    assert_eq!(server.client().send(message).await.unwrap_err().code, Code::DataLoss);
    assert_eq!(server.client().list(json!({})).await.unwrap().total_size, 2);
    assert_eq!(server.client().run("pay 5").await.state(), TaskState::Completed);
}

#[tokio::test]
async fn verify_names_a_note_of_an_unknown_kind() {
    let server = Daemon::start(&[]).await;
    let task = server.client().run("hi").await;
    let setup = server.kill().await;
    let store = rusqlite::Connection::open(setup.path("a2ad.db")).unwrap();
    store
        .execute("INSERT INTO notes (task, kind, body) SELECT id, 99, x'' FROM tasks", [])
        .unwrap();
    let (is_whole, report) = verify(&setup).await;
    assert!(!is_whole, "{report}");
    assert_has(&report, &format!("{}: its note cannot be read: its kind 99 is unknown", task.id));
}

#[tokio::test]
async fn a_finished_task_with_a_damaged_head_goes_at_its_time() {
    let server = Daemon::start(&[]).await;
    let task = server.client().run("hi").await;
    let setup = server.kill().await;
    let store = rusqlite::Connection::open(setup.path("a2ad.db")).unwrap();
    store.execute("UPDATE tasks SET size = size + 1", []).unwrap();
    let server = setup.args(&["--retain", "100ms"]).start().await;
    let code = async || server.client().get(&task.id).await.unwrap_err().code;
    eventually("the task to go", async || (code().await == Code::NotFound).then_some(())).await;
}

#[tokio::test]
async fn a_flipped_bit_is_never_served_and_verify_reports_each_that_costs_a_task() {
    let server = Daemon::start(&[]).await;
    let (client, mut tasks) = (server.client(), Vec::new());
    for number in 0..8 {
        tasks.push(client.run(&*format!("a message with the number {number}")).await);
        tasks.push(client.run(answer_to(&client.run("ask").await, "this")).await);
    }
    crate::cli::printed(&server.setup, &["backup", "copy.db"]).await;
    let whole = std::fs::read(server.setup.path("copy.db")).unwrap();
    // Most of a small file is empty, and its first pages hold the schema.
    let store = rusqlite::Connection::open(server.setup.path("copy.db")).unwrap();
    let sql = "SELECT max(pgoffset) FILTER (WHERE name = 'tasks'), max(pgoffset) FILTER (WHERE name = 'events') FROM dbstat";
    let pages: (u32, u32) = store.query_row(sql, [], |row| row.try_into()).unwrap();
    let places = [pages.0, pages.1].map(|it| it as usize).into_iter().flat_map(|it| it..it + 4096);
    let places: Vec<_> = places.filter(|place| whole[*place] != 0).collect();

    let (mut random, mut noticed) = (StdRng::seed_from_u64(1), 0);
    for _ in 0..40 {
        let (mut bytes, place) = (whole.clone(), places[random.random_range(..places.len())]);
        bytes[place] ^= 1 << random.random_range(0..8);
        let setup = Setup::new(&[]).file("a2ad.db", bytes);
        let (is_whole, _) = verify(&setup).await;
        let server = setup.start().await;
        for task in &tasks {
            match server.client().get(&task.id).await {
                Ok(served) => assert_eq!(&served, task, "byte {place}"),
                Err(refusal) => assert!(!is_whole, "byte {place}: {refusal:?}"),
            }
        }
        noticed += usize::from(!is_whole);
    }
    assert!(noticed >= 20, "only {noticed} flips did any damage");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_changed_letter_on_postgres_is_not_served() {
    let database = Database::new().await;
    let server = Daemon::start(&["--store", &database.url]).await;
    let task = server.client().run("pay 100").await;
    let sql =
        "UPDATE a2ad_events SET body = overlay(body PLACING '9' FROM position('pay' IN body) + 4)";
    database.sql(sql).await;
    assert_eq!(server.client().get(&task.id).await.unwrap_err().code, Code::DataLoss);
    assert!(verify(&server.setup).await.1.contains("checksum"));
}
