//! Removing old tasks.

use a2ad::proto::*;
use serde_json::{Value as Json, json};

use crate::support::*;

async fn removed(client: &Client, task: &Task) {
    let refusal = eventually("the task to go", async || client.get(&task.id).await.err()).await;
    assert_eq!(refusal.reason, "TASK_NOT_FOUND");
}

#[tokio::test]
async fn only_finished_tasks_go_and_only_after_their_webhooks_are_delivered() {
    let server = Daemon::start(&["--retain", "200ms", "--push-allow", "127.0.0.1"]).await;
    let (client, mut receiver) = (server.client(), Receiver::start().await);
    let live = [client.run("ask").await, client.start("sleep 600000").await];
    let hook = json!({"taskId": live[0].id, "url": receiver.url("/")});
    let waiting = client.run("auth").await;
    client.call::<Json>("CreateTaskPushNotificationConfig", hook).await.unwrap();
    let hooked = client.cancel(&live[0].id).await.unwrap();
    let undelivered = receiver.next().await;

    for text in ["hi", "fail", "reject"] {
        removed(&client, &client.run(text).await).await;
    }
    assert_eq!(client.get(&hooked.id).await.unwrap(), hooked);
    drop(undelivered);
    removed(&client, &hooked).await;
    let left = client.list(json!({})).await.unwrap();
    assert_eq!(left.total_size, 2);
    assert!(left.tasks.iter().all(|task| [&waiting.id, &live[1].id].contains(&&task.id)));
}

#[tokio::test]
async fn a_backlog_of_several_batches_stays_until_its_time_and_then_leaves_no_row() {
    let mut server = Daemon::start(&["--dedupe"]).await;
    let client = server.client();
    futures_util::future::join_all((0..600).map(|_| client.run("stream 2"))).await;
    client.send("say hi").await.unwrap();
    server = server.kill().await.args(&["--retain", "30d"]).start().await;
    assert_eq!(server.client().list(json!({})).await.unwrap().total_size, 600);

    let mut plain = Setup::new(&["--retain", "100ms"]);
    plain.dir = server.kill().await.dir;
    server = plain.start().await;
    let store = rusqlite::Connection::open(server.setup.path("a2ad.db")).unwrap();
    for table in ["tasks", "events", "notes", "dedupe_keys", "turns"] {
        let count = format!("SELECT count(*) FROM {table}");
        let rows = || store.query_row(&count, [], |row| row.get::<_, i64>(0)).unwrap();
        eventually(table, async || (rows() == 0).then_some(())).await;
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_clears_itself_once_its_tasks_are_old_enough() {
    use rand::distr::{Alphanumeric, SampleString};
    use rustix::process::{Resource, Rlimit, prlimit};
    let server = Daemon::start(&["--retain", "3s", "--lease", "500ms"]).await;
    let limit = Rlimit { current: Some(3 << 20), maximum: None };
    prlimit(Some(server.pid()), Resource::Fsize, limit).unwrap();
    let client = server.client();
    // The text is random, so that packing leaves it as large.
    let text = Alphanumeric.sample_string(&mut rand::rng(), 200_000);
    let is_stored = async || client.try_run(&*text).await.is_ok();
    for _ in 0..2 {
        eventually("a full disk", async || (!is_stored().await).then_some(())).await;
        eventually("room", async || is_stored().await.then_some(())).await;
    }
}

#[tokio::test]
async fn a_direct_reply_that_only_reads_the_memory_makes_it_young_again() {
    let program = r#"grep -q Ada || echo '{"memory":{"name":"Ada"}}'
        echo '{"message":{"parts":[{"text":"hello"}]}}'"#;
    let server = Daemon::start(&["--exec-json", program]).await;
    server.client().send(in_context("talk", "hi")).await.unwrap();
    let store = rusqlite::Connection::open(server.setup.path("a2ad.db")).unwrap();
    store.execute("UPDATE memories SET stamp = 1", []).unwrap();
    server.client().send(in_context("talk", "hi")).await.unwrap();
    let stamp = || store.query_row("SELECT stamp FROM memories", [], |row| row.get::<_, i64>(0));
    eventually("a newer stamp", async || (stamp().unwrap() > 1).then_some(())).await;
}
