//! A background task that panics is started again.

use std::collections::HashSet;
use std::time::Duration;

use a2ad::agents::Demo;
use a2ad::proto::*;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use parking_lot::Mutex;
use serde_json::json;

use crate::support::*;

/// Panics in whichever task first records each of these metrics.
struct Saboteur(Mutex<HashSet<&'static str>>);

impl Saboteur {
    fn strike(&self, key: &Key) {
        assert!(!self.0.lock().remove(key.name()), "a panic, as planned");
    }
}

impl Recorder for Saboteur {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        self.strike(key);
        Counter::noop()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        self.strike(key);
        Gauge::noop()
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        self.strike(key);
        Histogram::noop()
    }
}

#[tokio::test]
async fn webhooks_and_retention_go_on_after_their_tasks_panic() {
    let saboteur = Saboteur(Mutex::new(["a2ad_tasks", "a2ad_webhook_deliveries_total"].into()));
    let _recording = metrics::set_default_local_recorder(&saboteur);
    let builder =
        in_memory(Demo::default()).push_allow("127.0.0.1").retain(Duration::from_millis(200));
    let (server, mut receiver) = (Embedded::start(builder).await, Receiver::start().await);
    let client = server.client();
    let webhook = json!({"taskPushNotificationConfig": {"url": receiver.url("/")}});
    let configuration = serde_json::from_value(webhook).ok();
    let task =
        client.run(SendMessageRequest { configuration, ..Message::user("ask").into() }).await;

    // The sender panics once its first delivery is answered, and so repeats it.
    for expected in ["1", "1", "2", "3"] {
        assert_eq!(receiver.next().await.header("x-a2a-sequence"), Some(expected));
    }
    eventually("both panics", async || saboteur.0.lock().is_empty().then_some(())).await;
    client.cancel(&task.id).await.unwrap();
    assert_eq!(receiver.next().await.header("x-a2a-sequence"), Some("4"));
    let gone =
        eventually("the task to be removed", async || client.get(&task.id).await.err()).await;
    assert_eq!(gone.reason, "TASK_NOT_FOUND");
}

/// Only on PostgreSQL does the commit loop run on the test's own thread, where the recorder is.
#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_panic_in_the_commit_loop_gives_its_senders_an_answer_and_later_messages_are_served() {
    let database = crate::replicas::Database::new().await;
    let saboteur = Saboteur(Mutex::new(["a2ad_commit_seconds"].into()));
    let _recording = metrics::set_default_local_recorder(&saboteur);
    let storage = a2ad::Storage::postgres(&database.url).unwrap();
    let server = Embedded::start(in_memory(Demo::default()).storage(storage)).await;
    // The message was stored, so its turn is recovered as after a crash.
    match server.client().try_run("hi").await {
        Ok(task) => assert_eq!(task.state(), TaskState::Failed),
        Err(failure) => assert_eq!(failure.code, tonic::Code::Unavailable),
    }
    assert_eq!(output(&server.client().run("again").await), "again");
}
