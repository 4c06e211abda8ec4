//! Saving a conversation's memory, also when turns overlap.

use std::sync::Arc;

use a2ad::{AgentResult, Server, Storage, Turn};
use futures_util::future::join_all;
use serde_json::{Value as Json, json};
use tokio::sync::Barrier;

use super::*;

on_each_store!(
    overlapping_appends_and_keys_are_all_kept,
    of_two_increments_one_fails_and_names_the_key,
    a_long_memory_reads_back_whole_and_leaves_nothing_after_a_purge,
);

/// Two replicas on PostgreSQL, or two clients of one server. Each change waits until `turns` have read the memory.
async fn overlapping(store: &str, turns: usize) -> (Vec<Embedded>, [Client; 2]) {
    let barrier = Arc::new(Barrier::new(turns));
    let is_shared = store.starts_with("postgres");
    let mut servers = Vec::new();
    for _ in 0..if is_shared { 2 } else { 1 } {
        let barrier = barrier.clone();
        let agent = a2ad::AgentConfig::new(move |turn| change(turn, barrier.clone()));
        let agent = agent.overlap(a2ad::Overlap::Parallel);
        let storage = if is_shared { store.parse().unwrap() } else { Storage::memory() };
        servers.push(Embedded::start(Server::builder().storage(storage).agent(agent)).await);
    }
    let clients = [servers[0].client(), servers[servers.len() - 1].client()];
    (servers, clients)
}

async fn change(turn: Turn, barrier: Arc<Barrier>) -> AgentResult {
    let mut memory = turn.memory().await?;
    let text = turn.text();
    if text == "show" {
        return Ok(turn.accept().complete_with(Json::Object(memory).to_string()));
    }
    if text == "count" {
        let count = memory.get("count").and_then(Json::as_i64).unwrap_or_default();
        memory.insert("count".into(), json!(count + 1));
    } else {
        memory.entry("log").or_insert(json!([])).as_array_mut().unwrap().push(json!(text));
        memory.insert(text.clone(), json!(true));
    }
    barrier.wait().await;
    turn.remember(memory);
    Ok(match text.split(' ').next() {
        Some("reply") => turn.reply("done"),
        Some("ask") => turn.accept().input_required("more?"),
        Some("wait") => turn.accept().wait(a2ad::Wait::time(PATIENCE * 10)),
        _ => turn.accept().complete(),
    })
}

async fn shown(client: &Client) -> Json {
    said(&client.run(in_context("talk", "show")).await).parse().unwrap()
}

async fn overlapping_appends_and_keys_are_all_kept(store: &str) {
    let (_servers, clients) = overlapping(store, 7).await;
    for round in 1..=3 {
        clients[0].start(in_context("talk", &format!("wait {round}"))).await;
        let sends = (0..6).map(async |n| {
            let text = format!("{} {round} {n}", ["reply", "ask", "end"][n % 3]);
            clients[n % 2].send(in_context("talk", &text)).await.unwrap();
        });
        join_all(sends).await;
        let with_wait = async || {
            Some(shown(&clients[1]).await).filter(|it| it[format!("wait {round}")] == true)
        };
        let memory = eventually("the wait's memory", with_wait).await;
        assert_eq!(memory["log"].as_array().unwrap().len(), 7 * round);
        assert_eq!(memory.as_object().unwrap().len(), 7 * round + 1);
    }
}

async fn of_two_increments_one_fails_and_names_the_key(store: &str) {
    let (_servers, clients) = overlapping(store, 2).await;
    for round in 1..=3 {
        let mut tasks =
            join_all(clients.iter().map(|it| it.run(in_context("talk", "count")))).await;
        tasks.sort_by_key(|task| task.state() != TaskState::Completed);
        assert_eq!([tasks[0].state(), tasks[1].state()], [TaskState::Completed, TaskState::Failed]);
        assert_has(&said(&tasks[1]), r#"the key "count""#);
        assert_has(&said(&tasks[1]), "--overlap queue");
        assert_eq!(shown(&clients[0]).await, json!({"count": round}));
    }
}

/// Adds its message to the string in the memory, and replies with the length that this had.
const APPENDER: &str = r#"read -r line
    old=$(printf %s "$line" | grep -o 'LOG[a-z0-9]*' | head -n 1)
    new=$(printf %s "$line" | grep -o 'ADD[a-z0-9]*' | head -n 1 | cut -c 4-)
    printf '{"memory":{"z":1.50,"log":"%s"}}\n' "${old:-LOG}$new"
    printf '{"statusUpdate":{"status":{"state":"TASK_STATE_COMPLETED","message":{"parts":[{"text":"%s"}]}}}}\n' "${#old}""#;

/// Runs `turns` turns that each add 2,000 bytes, after `earlier` such turns.
async fn append(server: &Daemon, earlier: usize, turns: usize) {
    for n in earlier..earlier + turns {
        let text = format!("ADD{}", format!("{n:04}x").repeat(400));
        let task = caller(server, "alice").run(in_context("talk", &text)).await;
        assert_eq!(said(&task), if n == 0 { 0 } else { 3 + 2000 * n }.to_string());
    }
}

async fn a_long_memory_reads_back_whole_and_leaves_nothing_after_a_purge(store: &str) {
    let server = setup(store, &["--exec-json", APPENDER]).start().await;
    append(&server, 0, 12).await;
    let store = store.replace("a2ad.db", server.setup.path("a2ad.db").to_str().unwrap());
    let verify = Setup::new(&["--store", &store]);
    let verify = verify.command(&["verify"]).output().await.unwrap();
    assert!(verify.status.success(), "{verify:?}");
    let request = PurgeRequest { caller: Some("key:alice".into()), ..Default::default() };
    assert_eq!(admin(&server).purge(request).await.unwrap().into_inner().memories, 1);
    append(&server, 0, 3).await;
}

#[tokio::test]
async fn saving_writes_about_what_was_added_and_a_lost_change_is_damage() {
    let server = setup("sqlite:a2ad.db", &["--exec-json", APPENDER]).start().await;
    let store = rusqlite::Connection::open(server.setup.path("a2ad.db")).unwrap();
    let last_write = "SELECT coalesce((SELECT length(body) FROM memory_changes ORDER BY number DESC), length(body)) FROM memories";
    let mut written = 0;
    for n in 0..40 {
        append(&server, n, 1).await;
        written += store.query_row(last_write, [], |row| row.get::<_, i64>(0)).unwrap();
    }
    assert!(written < 3 * 40 * 2000, "{written}");

    let sql = "DELETE FROM memory_changes WHERE number = (SELECT max(number) FROM memory_changes)";
    assert_eq!(store.execute(sql, []).unwrap(), 1);
    let task = caller(&server, "alice").run(in_context("talk", "ADDx")).await;
    assert_has(&said(&task), "damaged");
}
