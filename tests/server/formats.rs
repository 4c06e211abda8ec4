//! Stores that a release wrote open whole in this build.
//!
//! Each folder of `tests/formats/` holds one format's stores, as a killed server left them, and the
//! tasks that it had shown by then. `UPDATE_SNAPSHOTS=1` records those that are missing.

mod interrupted;
mod second;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use a2ad::proto::send_message_response::Payload as Answer;
use a2ad::proto::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::dedupe::without_mark;
use crate::replicas::Database;
use crate::support::*;

const FORMATS: [&str; 2] = ["1", "2"];

/// The format that this build writes.
const CURRENT_FORMAT: i32 = 3;

const KEY: &str = "a-key-for-this-test";

/// Leaves each kind of task behind.
const RECORDED_AGENT: &str = r#"
    chunk() { echo '{"artifactUpdate":{"artifact":{"artifactId":"out","parts":['"$1"']},"append":true},"checkpoint":{"step":7}}'; }
    case $(cat) in
    *'"reply"'*) echo '{"message":{"parts":[{"text":"at once"}]}}' ;;
    *'"finish"'*) chunk '{"text":"안녕"}'; chunk '{"raw":"AP8=","filename":"a.bin"},{"url":"https://example.com/a"},{"data":{"a":[1,null]}}' ;;
    *'"ask"'*) chunk '{"text":"draft"}'; echo '{"statusUpdate":{"status":{"state":"TASK_STATE_INPUT_REQUIRED","message":{"parts":[{"text":"Which?"}]}}}}' ;;
    *'"run"'*) chunk '{"text":"half"}'; sleep 600 ;;
    esac"#;

/// Completes a task with the line that it was given.
const REPORTING_AGENT: &str =
    r#"printf '{"artifactUpdate":{"artifact":{"parts":[{"data":%s}]}}}\n' "$(cat)""#;

#[derive(Serialize, Deserialize)]
struct Shown {
    reply: Message,
    finished: Task,
    /// It has had the first of `finished`'s events.
    webhook: TaskPushNotificationConfig,
    waiting: Task,
    running: Task,
    queued: Task,
    since_format_2: Option<second::Added>,
}

#[tokio::test]
async fn sqlite_stores_of_every_format_open_whole() {
    for format in FORMATS {
        let (store, shown) = (file(format, "sqlite.bin"), file(format, "sqlite.json"));
        if is_to_be_recorded(&store) {
            let setup = record("sqlite:a2ad.db", &shown).await;
            let mut backup = Command::new(env!("CARGO_BIN_EXE_a2ad"));
            assert!(
                backup
                    .arg("backup")
                    .arg(&store)
                    .current_dir(&*setup.dir)
                    .status()
                    .unwrap()
                    .success()
            );
        }
        let setup = setup("sqlite:a2ad.db").file("a2ad.db", fs::read(store).unwrap());
        let before = fs::read(setup.path("a2ad.db")).unwrap();
        assert!(crate::damage::verify(&setup).await.0);
        assert!(fs::read(setup.path("a2ad.db")).unwrap() == before, "a check changed the store");
        check(setup, &shown).await;
    }
}

#[tokio::test]
async fn the_checksums_of_a_recorded_store_show_damage() {
    for damage in ["UPDATE tasks SET stamp = stamp + 1", "UPDATE memories SET context = 'other'"] {
        let store = fs::read(file("2", "sqlite.bin")).unwrap();
        let setup = setup("sqlite:a2ad.db").file("a2ad.db", store);
        rusqlite::Connection::open(setup.path("a2ad.db")).unwrap().execute(damage, []).unwrap();
        let (is_whole, report) = crate::damage::verify(&setup).await;
        assert!(!is_whole && report.contains("checksum"), "{damage}: {report}");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_kill_during_a_migration_from_format_1_leaves_a_store_that_opens_whole() {
    assert_eq!(formats_after_kills("1").await, [1, 2, CURRENT_FORMAT]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_kill_during_a_migration_from_format_2_leaves_a_store_that_opens_whole() {
    assert_eq!(formats_after_kills("2").await, [2, CURRENT_FORMAT]);
}

/// Kills a server at every fifth write of its start, checks each store that is left, and returns their
/// formats. SQLite writes a page to its log in two steps, so an odd stride hits both.
#[cfg(target_os = "linux")]
async fn formats_after_kills(format: &str) -> Vec<i32> {
    let store = fs::read(file(format, "sqlite.bin")).unwrap();
    let shown = file(format, "sqlite.json");
    let library = kill_at_write_library();

    let mut formats = Vec::new();
    // The last kills come while the committed migration is copied from the log into the file.
    while !formats.ends_with(&[CURRENT_FORMAT; 4]) {
        let setup = setup("sqlite:a2ad.db").file("a2ad.db", &store);
        let doomed = setup.clone().env("LD_PRELOAD", library.to_str().unwrap());
        let doomed = doomed.env("KILL_AT_WRITE", &(formats.len() * 5).to_string());
        let exit = within("the kill", doomed.command(&["serve", "--listen", "0"]).output()).await;
        assert_eq!(exit.unwrap().status.signal(), Some(9));

        // Opening the files would repair them, so the format is read from a copy.
        let copy = tempfile::tempdir().unwrap();
        for file in fs::read_dir(&*setup.dir).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
        }
        let copy = rusqlite::Connection::open(copy.path().join("a2ad.db")).unwrap();
        formats.push(
            copy.pragma_query_value(None, "user_version", |row| row.get::<_, i32>(0)).unwrap(),
        );
        check(setup, &shown).await;
    }
    assert!(formats.len() > 15, "{formats:?}");
    formats.dedup();
    formats
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run it under scripts/with-postgres"]
async fn postgres_stores_of_every_format_open_whole() {
    for format in FORMATS {
        let (store, shown) = (file(format, "postgres.sql"), file(format, "postgres.json"));
        if is_to_be_recorded(&store) {
            let database = Database::new().await;
            record(&database.url, &shown).await;
            let dump =
                Command::new("pg_dump").args(["--no-owner", "--inserts", &database.url]).output();
            let dump = String::from_utf8(dump.unwrap().stdout).unwrap();
            let is_sql = |line: &&str| !line.starts_with(['-', '\\', '\n']);
            fs::write(&store, dump.split_inclusive('\n').filter(is_sql).collect::<String>())
                .unwrap();
        }
        let database = Database::new().await;
        database.sql(&fs::read_to_string(store).unwrap()).await;
        assert!(crate::damage::verify(&setup(&database.url)).await.0);
        check(setup(&database.url), &shown).await;
    }
}

fn file(format: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(format).join(name)
}

fn is_to_be_recorded(store: &Path) -> bool {
    !store.exists() && std::env::var_os("UPDATE_SNAPSHOTS").is_some()
}

fn setup(store: &str) -> Setup {
    Setup::new(&["--store", store, "--api-keys", "keys", "--dedupe", "--dedupe-window", "99years"])
        .args(&["--max-attempts", "2", "--concurrency", "1"])
        .file("keys", format!("alice {KEY}\n"))
}

fn alice(server: &Daemon) -> Client {
    server.client().header("x-api-key", KEY)
}

/// The same word always gives the same request, and so a repeat.
fn request(word: &str) -> SendMessageRequest {
    let message = json!({"messageId": word, "role": "ROLE_USER", "parts": [{"text": word}]});
    serde_json::from_value(json!({"message": message, "metadata": {"of": word}})).unwrap()
}

async fn record(store: &str, shown: &Path) -> Setup {
    let mut receiver = Receiver::start().await;
    let args = ["--exec-json", RECORDED_AGENT, "--push-allow", "127.0.0.1"];
    let server = second::for_recording(setup(store).args(&args)).start().await;
    let (client, added) = (alice(&server), second::record(&server).await);

    let Answer::Message(reply) = client.send(request("reply")).await.unwrap() else { panic!() };
    let webhook = json!({"id": "hook", "url": receiver.url("/"), "token": "token"});
    let configuration = serde_json::from_value(json!({"taskPushNotificationConfig": webhook})).ok();
    let finished = client.run(SendMessageRequest { configuration, ..request("finish") }).await;
    let name = json!({"taskId": finished.id, "id": "hook"});
    let webhook = client.call("GetTaskPushNotificationConfig", name).await.unwrap();
    drop(receiver.next().await);
    let _unanswered = receiver.next().await;
    let waiting = client.run(request("ask")).await;
    let running = client.start(request("run")).await;
    let running = client.until(&running.id, |task| output(task) == "half").await;
    let queued = client.start(request("queue")).await;

    let since_format_2 = Some(added.set_timer(&server).await);
    let tasks = Shown { reply, finished, webhook, waiting, running, queued, since_format_2 };
    fs::create_dir_all(shown.parent().unwrap()).unwrap();
    fs::write(shown, serde_json::to_string_pretty(&tasks).unwrap() + "\n").unwrap();
    server.kill().await
}

fn read_shown(path: &Path) -> Shown {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Starts a server on a recorded store, with agents that report what they are given.
async fn start(setup: Setup) -> Daemon {
    // By name only, so that the stored webhook's port, which may be anyone's by now, is not called.
    let args = ["--exec-json", REPORTING_AGENT, "--push-allow", "localhost"];
    second::with_planner(setup.args(&args), REPORTING_AGENT).start().await
}

async fn check(setup: Setup, shown: &Path) {
    let shown = read_shown(shown);
    let server = start(setup).await;
    let client = alice(&server);
    if let Some(added) = &shown.since_format_2 {
        added.check(&server).await;
    }

    assert_eq!(client.get(&shown.finished.id).await.unwrap(), shown.finished);
    assert_eq!(client.get(&shown.waiting.id).await.unwrap(), shown.waiting);
    for (text, answer) in
        [("finish", Answer::Task(shown.finished.clone())), ("reply", Answer::Message(shown.reply))]
    {
        assert_eq!(without_mark(client.send(request(text)).await.unwrap()), (answer, true));
    }

    let rerun = report(&client.settled(&shown.running.id).await);
    assert_eq!((&rerun["attempt"], &rerun["checkpoint"]), (&json!(2), &json!({"step": 7})));
    assert_eq!(rerun["task"]["artifacts"], json!(shown.running.artifacts));
    assert_eq!(
        (&rerun["metadata"], &rerun["caller"]),
        (&json!({"of": "run"}), &json!("key:alice"))
    );
    let first = report(&client.settled(&shown.queued.id).await);
    assert_eq!((&first["attempt"], &first["message"]["messageId"]), (&json!(1), &json!("queue")));
    let answered = report(&client.run(answer_to(&shown.waiting, "this one")).await);
    assert_eq!(answered["checkpoint"], json!({"step": 7}));

    let completed = client.list(json!({"status": "TASK_STATE_COMPLETED"})).await.unwrap();
    assert_eq!((completed.total_size, completed.tasks.len()), (4, 4));

    let context = client.list(json!({"contextId": shown.finished.context_id})).await.unwrap();
    assert_eq!((context.total_size, &context.tasks[0].id), (1, &shown.finished.id));

    let name = json!({"taskId": shown.finished.id, "id": "hook"});
    assert_eq!(
        client.call("GetTaskPushNotificationConfig", name).await.ok(),
        Some(shown.webhook.clone())
    );
    let mut receiver = Receiver::start().await;
    let url = format!("http://localhost:{}/", receiver.address.port());
    let moved = TaskPushNotificationConfig { url, ..shown.webhook };
    let _: Json = client.call("CreateTaskPushNotificationConfig", moved).await.unwrap();
    for expected in ["2", "3", "4", "5"] {
        assert_eq!(receiver.next().await.header("x-a2a-sequence"), Some(expected));
    }
    let (is_whole, report) = crate::damage::verify(&server.setup).await;
    assert!(is_whole, "{report}");
}

/// What `REPORTING_AGENT` was given.
fn report(task: &Task) -> Json {
    assert_eq!(task.state(), TaskState::Completed);
    json!(task.artifacts.last().unwrap().parts[0])["data"].take()
}
