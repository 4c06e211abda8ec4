//! The order of a conversation's turns.

mod default;
mod kinds;

use a2ad::proto::*;
use futures_util::future::join_all;
use serde_json::json;
use tonic::Code;

use crate::replicas::Database;
use crate::support::*;

/// Notes the start of each run, and ends once a file has the name of its word.
const GATED: &str =
    r#"read -r word; echo "$word" >> runs; until [ -e "$word" ]; do sleep 0.02; done"#;

/// One server on SQLite, or two replicas on PostgreSQL.
struct Cluster {
    setup: Setup,
    servers: Vec<Daemon>,
}

impl Cluster {
    async fn start(database: Option<&Database>, args: &[&str]) -> Self {
        let mut setup = Setup::new(args);
        let mut servers = Vec::new();
        if let Some(database) = database {
            setup = setup.args(&["--store", &database.url, "--lease", "4s"]);
            servers.push(setup.start().await);
        }
        servers.push(setup.start().await);
        Self { setup, servers }
    }

    async fn gated(database: Option<&Database>, args: &[&str]) -> Self {
        Self::start(database, &[&["--exec", GATED], args].concat()).await
    }

    fn client(&self, number: usize) -> Client {
        self.servers[number % self.servers.len()].client()
    }

    fn open(&self, word: &str) {
        std::fs::write(self.setup.path(word), "").unwrap();
    }

    fn runs(&self) -> Vec<String> {
        let runs = std::fs::read_to_string(self.setup.path("runs")).unwrap_or_default();
        runs.lines().map(Into::into).collect()
    }

    async fn has_run(&self, words: &[&str]) {
        eventually("the runs", async || (self.runs().len() >= words.len()).then_some(())).await;
        assert_eq!(self.runs(), words);
    }
}

macro_rules! on_both_stores {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn on_sqlite() {
                super::$name(None).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
            async fn on_postgres() {
                super::$name(Some(&crate::replicas::Database::new().await)).await;
            }
        }
    )*};
}
use on_both_stores;

on_both_stores!(
    a_line_keeps_its_order_through_a_cancel_and_a_crash,
    waiting_messages_count_against_the_queue_and_take_no_slot,
    a_rejection_names_the_running_task_and_spares_a_repeat,
    the_last_of_several_interruptions_survives,
);

async fn a_line_keeps_its_order_through_a_cancel_and_a_crash(database: Option<&Database>) {
    let mut cluster =
        Cluster::gated(database, &["--overlap", "queue", "--max-attempts", "2"]).await;
    let mut tasks = Vec::new();
    for (number, word) in ["a", "b", "dropped", "c", "d"].into_iter().enumerate() {
        tasks.push(cluster.client(number).start(in_context("talk", word)).await);
    }
    for task in &tasks[1..] {
        assert_eq!(cluster.client(0).get(&task.id).await.unwrap().state(), TaskState::Submitted);
    }
    cluster.client(1).cancel(&tasks.remove(2).id).await.unwrap();
    cluster.has_run(&["a"]).await;
    cluster.open("a");
    cluster.has_run(&["a", "b"]).await;

    for server in std::mem::take(&mut cluster.servers) {
        server.kill().await;
    }
    cluster.open("c");
    cluster.open("d");
    cluster.servers.push(cluster.setup.start().await);
    cluster.has_run(&["a", "b", "b"]).await;
    cluster.open("b");
    for task in tasks {
        assert_eq!(cluster.client(0).settled(&task.id).await.state(), TaskState::Completed);
    }
    assert_eq!(cluster.runs(), ["a", "b", "b", "c", "d"]);
}

async fn waiting_messages_count_against_the_queue_and_take_no_slot(database: Option<&Database>) {
    let limits = ["--overlap", "queue", "--queue", "2", "--concurrency", "2"];
    let cluster = Cluster::gated(database, &limits).await;
    let client = cluster.client(0);
    client.start(in_context("talk", "a")).await;
    let waiting = client.start(in_context("talk", "b")).await;
    client.start(in_context("talk", "c")).await;
    let refusal = client.try_start(in_context("talk", "d")).await.unwrap_err();
    assert_eq!(refusal.code, Code::ResourceExhausted);
    let other = client.start(in_context("other", "e")).await;
    assert_eq!(client.get(&other.id).await.unwrap().state(), TaskState::Working);

    cluster.client(1).cancel(&waiting.id).await.unwrap();
    eventually("a place", async || client.try_start(in_context("talk", "d")).await.ok()).await;
}

async fn a_rejection_names_the_running_task_and_spares_a_repeat(database: Option<&Database>) {
    let cluster = Cluster::gated(database, &["--overlap", "reject"]).await;
    let first = Message::user("a");
    let running = cluster.client(0).start(first.clone()).await;
    for binding in BINDINGS {
        let client = cluster.servers.last().unwrap().over(binding);
        let refusal = client.send(in_context(&running.context_id, "b")).await.unwrap_err();
        assert_eq!(refusal.reason, "UNSUPPORTED_OPERATION");
        assert_has(&refusal.message, &running.id);
    }
    assert_eq!(cluster.client(1).start(first).await.id, running.id);
    cluster.open("a");
    cluster.client(0).settled(&running.id).await;

    let messages = Vec::from_iter((0..6).map(|_| in_context(&running.context_id, "c")));
    let send =
        async |number: usize| cluster.client(number).try_start(messages[number].clone()).await;
    let sent = join_all((0..6).map(send)).await;
    assert_eq!(sent.iter().flatten().count(), 1, "{sent:?}");
    let winner = sent.iter().position(Result::is_ok).unwrap();
    assert_eq!(send(winner).await.unwrap().id, sent[winner].as_ref().unwrap().id);
}

async fn the_last_of_several_interruptions_survives(database: Option<&Database>) {
    let cluster = Cluster::gated(database, &["--overlap", "interrupt", "--queue", "0"]).await;
    let first = in_context("talk", "a");
    let mut tasks = vec![cluster.client(0).start(first.clone()).await];
    for (number, word) in ["b", "c", "d"].into_iter().enumerate() {
        tasks.push(cluster.client(number + 1).start(in_context("talk", word)).await);
    }
    let last = tasks.pop().unwrap();
    let client = cluster.client(0);
    client.until(&last.id, |task| task.state() == TaskState::Working).await;
    let canceled = client.list(json!({"status": "TASK_STATE_CANCELED"})).await.unwrap();
    assert_eq!(canceled.total_size, 3);

    assert_eq!(cluster.client(1).start(first).await.id, tasks[0].id);
    cluster.open("d");
    assert_eq!(client.settled(&last.id).await.state(), TaskState::Completed);
}
