//! Callers take turns at an agent, whatever kind of turn they have waiting, and on whichever replica.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use a2ad::proto::*;
use a2ad::{AgentConfig, AgentResult, Auth, Call, Server, Storage, Turn, Wait};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::replicas::Database;
use crate::support::*;

const MANY: usize = 60;

/// An agent with one slot, whose work is done one piece at a time when the test allows it.
struct Cluster {
    /// The first takes the messages. With PostgreSQL a second one shares its queue.
    servers: Vec<Embedded>,
    work: Arc<Work>,
    _keys: Setup,
}

struct Work {
    /// The caller of each piece that has begun.
    begun: Mutex<Vec<String>>,
    allowed: Semaphore,
}

async fn agent(turn: Turn, work: Arc<Work>) -> AgentResult {
    let task = turn.accept();
    match &*task.text() {
        "timer" if task.wakes() == 0 => return Ok(task.wait(Wait::time(Duration::ZERO))),
        "parks" if task.wakes() > 0 => {}
        kind @ ("parks" | "awaits") => {
            let keys = Vec::from_iter((0..MANY).map(|number| number.to_string()));
            for key in &keys {
                task.call(Call::new(key, "", "work")).await?;
            }
            if kind == "parks" {
                return Ok(task.wait(Wait::all_children()));
            }
            try_join_all(keys.iter().map(|key| task.await_child(key))).await?;
        }
        _ => {
            work.begun.lock().unwrap().push(task.caller().into());
            work.allowed.acquire().await?.forget();
        }
    }
    Ok(task.complete())
}

impl Cluster {
    async fn start(storage: Storage, replicas: usize) -> Self {
        let keys = Setup::new(&[]).file("keys", "alice alice-key\nbob bob-key\n");
        let work = Arc::new(Work { begun: Mutex::default(), allowed: Semaphore::new(0) });
        let mut servers = Vec::new();
        for _ in 0..replicas {
            let work = work.clone();
            let config = AgentConfig::new(move |turn| agent(turn, work.clone()));
            let builder = Server::builder()
                .storage(storage.clone())
                .auth(Auth::api_keys(keys.path("keys")).unwrap())
                .agent(config.concurrency(1).calls(""));
            servers.push(Embedded::start(builder).await);
        }
        Self { servers, work, _keys: keys }
    }

    fn caller(&self, name: &str) -> Client {
        self.servers[0].client().header("x-api-key", format!("{name}-key"))
    }

    fn begun(&self) -> Vec<String> {
        self.work.begun.lock().unwrap().clone()
    }

    /// Sends one message of Bob's behind Alice's `tasks`, and checks that it waits for few of them.
    async fn bob_waits_for_few_of(&self, tasks: usize) {
        let alice = self.caller("alice");
        let has_all = async || alice.list(json!({})).await.unwrap().total_size as usize == tasks;
        eventually("Alice's tasks", async || has_all().await.then_some(())).await;
        let slots = self.servers.len();
        eventually("busy slots", async || (self.begun().len() == slots).then_some(())).await;
        let bob = self.caller("bob");
        let task = bob.start("work").await;
        assert_eq!(task.state(), TaskState::Submitted);

        self.work.allowed.add_permits(1);
        let mut finished = 1;
        loop {
            let has_next = async || (self.begun().len() == slots + finished).then_some(());
            eventually("the next turn", has_next).await;
            if self.begun().contains(&"key:bob".into()) {
                break;
            }
            assert!(finished < 2, "Bob's turn has not come: {:?}", self.begun());
            self.work.allowed.add_permits(1);
            finished += 1;
        }
        self.work.allowed.add_permits(2 * MANY);
        assert_eq!(bob.settled(&task.id).await.state(), TaskState::Completed);
        let completed = json!({"status": "TASK_STATE_COMPLETED"});
        let is_done =
            async || alice.list(completed.clone()).await.unwrap().total_size as usize == tasks;
        eventually("Alice's work", async || is_done().await.then_some(())).await;
    }
}

async fn bob_waits_for_few_turns_of_any_kind(storage: impl AsyncFn() -> Storage, replicas: usize) {
    for (text, messages, tasks) in [
        ("work", MANY, MANY),
        ("timer", MANY, MANY),
        ("parks", 1, MANY + 1),
        ("awaits", 1, MANY + 1),
    ] {
        let cluster = Cluster::start(storage().await, replicas).await;
        for _ in 0..messages {
            cluster.caller("alice").start(text).await;
        }
        cluster.bob_waits_for_few_of(tasks).await;
    }
}

#[tokio::test]
async fn callers_take_turns_among_messages_wakes_and_children() {
    bob_waits_for_few_turns_of_any_kind(async || Storage::memory(), 1).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn callers_take_turns_among_messages_wakes_and_children_across_replicas() {
    let databases = Mutex::new(Vec::new());
    let storage = async || {
        let database = Database::new().await;
        let storage = database.url.parse().unwrap();
        databases.lock().unwrap().push(database);
        storage
    };
    bob_waits_for_few_turns_of_any_kind(storage, 2).await;
}

#[tokio::test]
async fn a_parent_that_awaits_in_place_lends_its_slot_to_no_other_parent_of_its_caller() {
    let cluster = Cluster::start(Storage::memory(), 1).await;
    let alice = cluster.caller("alice");
    let first = alice.start("awaits").await;
    let second = alice.start("awaits").await;
    cluster.work.allowed.add_permits(MANY - 1);
    eventually("the last child", async || (cluster.begun().len() == MANY).then_some(())).await;
    assert_eq!(alice.get(&second.id).await.unwrap().state(), TaskState::Submitted);
    cluster.work.allowed.add_permits(MANY + 1);
    for parent in [first, second] {
        assert_eq!(alice.settled(&parent.id).await.state(), TaskState::Completed);
    }
}
