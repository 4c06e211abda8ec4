//! Nothing is acknowledged that the synchronous standby lacks, even once the primary shows it.

use a2ad::proto::{Message, TaskPushNotificationConfig};
use serde_json::{Value, json};
use tonic::Code;

use crate::cluster::{Agent, Cluster, Replica};
use crate::failover::until_serving;
use crate::link::Mode;
use crate::pair::Node;
use crate::support::{Reply, eventually};

/// Calls `function` on the backends that wait for the standby, until `call` returns.
async fn interrupted<T>(
    primary: &Node,
    function: &str,
    call: impl Future<Output = Reply<T>>,
) -> Option<Code> {
    // A renewal is left waiting, so that the call's own statement is the first to be interrupted.
    let sql = format!(
        "SELECT {function}(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query NOT LIKE '%renew%'"
    );
    tokio::select! {
        reply = call => reply.err().map(|failure| failure.code),
        () = eventually("the call to return", async || primary.sql(&sql).await.map(|_| None).unwrap()) => None,
    }
}

/// Takes a replica's only slot, so that later messages queue and one commit acknowledges each.
async fn fill(replica: &Replica) {
    std::fs::write(replica.path("a2ad.toml"), "concurrency = 1").unwrap();
    replica.kill().await;
    replica.start().await;
    replica.client(0).unwrap().start("sleep 600000").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run it under scripts/with-postgres"]
async fn a_retry_that_finds_its_commit_on_the_primary_waits_for_the_standby() {
    let cluster = Cluster::with_standby(Agent::Demo, 1).await;
    let (primary, replica) = (cluster.pair.as_ref().unwrap().primary(), &cluster.replicas[0]);
    fill(replica).await;
    // The replica sees only a closed connection, and so retries at once.
    primary.links[0].set(Mode::LosingWarnings);
    primary.replication.set(Mode::Stalled);
    let client = replica.client(0).unwrap();
    let refusal = interrupted(primary, "pg_terminate_backend", client.try_start("hi")).await;
    assert_eq!(refusal, Some(Code::Unavailable));
    primary.until("count(*) = 2 FROM a2ad_tasks").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run it under scripts/with-postgres"]
async fn a_write_whose_wait_for_the_standby_is_interrupted_is_not_acknowledged() {
    let cluster = Cluster::with_standby(Agent::Demo, 1).await;
    let (primary, replica) = (cluster.pair.as_ref().unwrap().primary(), &cluster.replicas[0]);
    let task = replica.client(0).unwrap().run("hi").await.id;
    let hook = json!({"taskId": task, "id": "hook", "url": "http://127.0.0.1:1/"});
    for (function, messages) in [
        ("pg_cancel_backend", "notice"),
        ("pg_terminate_backend", "notice"),
        ("pg_cancel_backend", "error"),
    ] {
        primary.set("client_min_messages", messages).await;
        replica.kill().await;
        replica.start().await;
        let client = replica.client(1).unwrap();
        for operation in ["send", "put", "delete"] {
            until_serving(replica).await;
            primary.replication.set(Mode::Stalled);
            let call = async {
                match operation {
                    "send" => client.try_start("sleep 600000").await.map(drop),
                    "put" => {
                        let put = client.call("CreateTaskPushNotificationConfig", &hook);
                        put.await.map(|_: TaskPushNotificationConfig| ())
                    }
                    _ => {
                        let hook = json!({"taskId": task, "id": "hook"});
                        client
                            .call::<Value>("DeleteTaskPushNotificationConfig", hook)
                            .await
                            .map(drop)
                    }
                }
            };
            let refusal = interrupted(primary, function, call).await;
            assert_eq!(refusal, Some(Code::Unavailable), "{operation}, {function}, {messages}");
            primary.replication.set(Mode::Open);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run it under scripts/with-postgres"]
async fn a_repeat_of_a_message_that_only_the_primary_has_is_not_acknowledged() {
    let cluster = Cluster::with_standby(Agent::Demo, 2).await;
    let pair = cluster.pair.as_ref().unwrap();
    fill(&cluster.replicas[0]).await;
    let [first, second] = [0, 1].map(|index| cluster.replicas[index].client(0).unwrap());
    let (primary, message) = (pair.primary(), Message::user("sleep 100"));
    primary.replication.set(Mode::Stalled);
    let refusal = interrupted(primary, "pg_cancel_backend", first.try_start(message.clone())).await;
    assert_eq!(refusal, Some(Code::Unavailable));
    primary.until("count(*) = 2 FROM a2ad_dedupe_keys").await;
    assert_eq!(second.try_start(message.clone()).await.unwrap_err().code, Code::Unavailable);

    // The old primary still takes writes, but can confirm none, so the replicas leave it.
    assert_eq!(pair.standby().sql("SELECT count(*) FROM a2ad_dedupe_keys").await.unwrap(), ["1"]);
    pair.promote().await;
    until_serving(&cluster.replicas[1]).await;
    let task = second.start(message.clone()).await;
    let repeat =
        eventually("an answer", async || first.try_start(message.clone()).await.ok()).await;
    assert_eq!(repeat.id, task.id);
    pair.primary().until(&format!("count(*) = 1 FROM a2ad_tasks WHERE id = '{}'", task.id)).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run it under scripts/with-postgres"]
async fn a_repeat_of_a_cancel_that_only_the_primary_has_is_not_acknowledged() {
    let cluster = Cluster::with_standby(Agent::Demo, 2).await;
    let [first, second] = [0, 1].map(|index| cluster.replicas[index].client(0).unwrap());
    let (primary, task) = (cluster.pair.as_ref().unwrap().primary(), first.run("ask").await.id);
    primary.replication.set(Mode::Stalled);
    let refusal = interrupted(primary, "pg_cancel_backend", first.cancel(&task)).await;
    assert_eq!(refusal, Some(Code::Unavailable));
    primary.until(&format!("state = 5 FROM a2ad_tasks WHERE id = '{task}'")).await;
    assert_eq!(second.cancel(&task).await.unwrap_err().code, Code::Unavailable);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run it under scripts/with-postgres"]
async fn a_former_primary_that_still_takes_writes_is_never_chosen_again() {
    let cluster = Cluster::with_standby(Agent::Demo, 1).await;
    let (pair, replica) = (cluster.pair.as_ref().unwrap(), &cluster.replicas[0]);
    // After two promotions, the former primary is the first host of the URL.
    pair.promote().await;
    pair.rebuild_standby().await;
    pair.promote().await;
    pair.standby().set("synchronous_standby_names", "").await;
    replica.kill().await;
    replica.start().await;
    let client = replica.client(1).unwrap();
    let is_on_primary = async || {
        let task = client.run("hi").await.id;
        let found =
            pair.primary().sql(&format!("SELECT 1 FROM a2ad_tasks WHERE id = '{task}'")).await;
        found.unwrap() == ["1"]
    };
    assert!(is_on_primary().await);

    pair.primary().set_links(Mode::Stalled);
    eventually("the outage", async || client.list(json!({})).await.err()).await;
    pair.primary().set_links(Mode::Open);
    until_serving(replica).await;
    assert!(is_on_primary().await);
}
