//! States of format 2 that last only a moment, and that the recorded store therefore lacks. Each is made
//! in a copy of that store. No checksum covers the columns that are changed.

use super::*;

const RUNNING: &str = "scope = '/key:alice' AND state = 2";

async fn start_after(change: &str) -> (Daemon, Shown) {
    let store = fs::read(file("2", "sqlite.bin")).unwrap();
    let setup = setup("sqlite:a2ad.db").file("a2ad.db", store);
    rusqlite::Connection::open(setup.path("a2ad.db")).unwrap().execute_batch(change).unwrap();
    (start(setup).await, read_shown(&file("2", "sqlite.json")))
}

#[tokio::test]
async fn a_turn_that_a_drain_handed_over_runs_again() {
    let (server, shown) = start_after(&format!("UPDATE tasks SET owner = 0 WHERE {RUNNING}")).await;
    let rerun = report(&alice(&server).settled(&shown.running.id).await);
    assert_eq!(rerun["checkpoint"], json!({"step": 7}));
}

#[tokio::test]
async fn an_orphan_is_canceled() {
    let orphan =
        "INSERT INTO orphans SELECT key, '', 0 FROM tasks WHERE state = 6 AND scope = '/key:alice'";
    let (server, shown) = start_after(orphan).await;
    alice(&server).until(&shown.waiting.id, |task| task.state() == TaskState::Canceled).await;
}

#[tokio::test]
async fn a_parent_whose_wait_was_over_wakes_once() {
    let has_news = "UPDATE waits SET has_news = true, has_question = true WHERE awaited = 2";
    let was_woken = "UPDATE tasks SET owner = 5, attempt = 0 WHERE key = (SELECT task FROM waits WHERE awaited = 2);
                     UPDATE waits SET awaited = NULL, until = NULL, was_woken_by_children = true WHERE awaited = 2";
    for change in [has_news, was_woken] {
        let (server, shown) = start_after(change).await;
        let parent = shown.since_format_2.unwrap().parent;
        let woken = report(&alice(&server).tenant("planner").settled(&parent.id).await);
        let state = json!(["wokenBy", "wakes", "attempt"].map(|key| &woken[key]));
        assert_eq!(state, json!(["children", 2, 1]), "{change}");
    }
}
