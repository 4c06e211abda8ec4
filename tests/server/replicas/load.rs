//! What a replica asks of its database.

use futures_util::future::join_all;

use super::*;

const POLL: &str = "a2ad_changes(";
const TIMED: [&str; 9] = [
    POLL,
    "a2ad_renew_lease(",
    "a2ad_acquire(",
    "FROM a2ad_counts",
    "a2ad_report(",
    "a2ad_backlog(",
    // The check for removed tasks, and the sweep of old deduplication keys and replies.
    "AS wanted (id)",
    "DELETE FROM a2ad_dedupe_keys",
    "a2ad_sweep",
];

/// A pool asks this whenever it opens another connection.
const ON_CONNECT: &str = "SELECT current_setting('transaction_read_only')";

fn untimed(mut statements: Vec<String>) -> Vec<String> {
    statements.retain(|statement| {
        !TIMED.iter().chain([&ON_CONNECT]).any(|text| statement.contains(text))
    });
    statements
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn an_idle_replica_makes_no_statement_for_each_task_subscriber_or_webhook() {
    let database = Database::new().await;
    let (wire, receiver) = (Wire::to(&database).await, Receiver::start().await);
    let watched = replica(&wire.url, &[]).start().await;
    let other = replica(&database.url, &[]).start().await;
    let (client, mut streams) = (watched.client(), Vec::new());
    for owner in [watched.client(), other.client()] {
        for task in join_all((0..25).map(|_| owner.start("sleep 600000"))).await {
            add_webhook(&watched, &task.id, &receiver).await;
            streams.extend(join_all((0..4).map(|_| client.subscribe(&task.id))).await);
        }
    }
    assert!(streams.iter().all(Result::is_ok));
    // Setting them up leaves a few reads in flight.
    let quiet = async || untimed(wire.record(POLL, 5).await).is_empty().then_some(());
    eventually("the replica to settle", quiet).await;

    let (started, statements) = (std::time::Instant::now(), wire.record(POLL, 40).await);
    // A poll each 30 ms, an acquire each 100 ms, a renewal each 250 ms, a report and a check, is 49 a second.
    assert!(statements.len() as f64 <= 10.0 + 60.0 * started.elapsed().as_secs_f64());
    assert_eq!(untimed(statements), [""; 0]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_page_of_small_tasks_takes_two_statements_and_a_large_task_one_more() {
    let database = Database::new().await;
    let wire = Wire::to(&database).await;
    let server = replica(&wire.url, &[]).start().await;
    let (client, mut tasks) = (server.client(), Vec::new());
    for text in ["hi"; 20].into_iter().chain(["stream 900"]) {
        tasks.insert(0, client.run(text).await);
    }
    wire.take();
    assert_eq!(client.list(json!({"includeArtifacts": true})).await.unwrap().tasks, tasks);
    let asked = untimed(wire.take());
    assert_eq!(asked.len(), 3, "{asked:?}");
    tasks.iter_mut().for_each(|task| task.artifacts.clear());
    assert_eq!(client.list(json!({})).await.unwrap().tasks, tasks);
    let asked = untimed(wire.take());
    assert_eq!(asked.len(), 2, "{asked:?}");
}
