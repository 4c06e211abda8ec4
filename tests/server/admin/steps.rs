//! What operators see of steps and usage, and what becomes of both.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use a2ad::{AgentConfig, AgentResult, Builder, Call, Step, Storage, TaskHandle, Turn, Wait};
use serde_json::{Value as Json, json};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::commands::Shell;

on_each_store!(
    steps_are_shown_nested_with_the_one_that_failed_the_task,
    a_step_of_a_canceled_task_is_unfinished,
    large_steps_are_cut_in_a_list_and_whole_alone,
    usage_is_counted_once_for_each_real_call_and_summed_over_children,
    usage_outlasts_retention_and_deletes_but_not_a_purge_of_its_caller,
    a_damaged_or_missing_step_is_found_and_never_repeated,
);

/// Does what the message's text names.
async fn act(task: TaskHandle, payments: Arc<AtomicUsize>, gate: Arc<Semaphore>) -> AgentResult {
    let handle = &task;
    let quickly = Duration::from_millis(1);
    match &*task.text() {
        "fail" => {
            task.add_usage("=small", 1, 2).await?;
            let search = |_| async { Ok(String::from("found")) };
            let plan = |_| async move { Ok(handle.step("search", "cats", search).await?) };
            task.step(Step::new("plan\u{202e}").key("first"), (), plan).await?;
            let charge = Step::new("charge").attempts(2).backoff(quickly, quickly);
            let decline = |_| async move {
                handle.add_usage("large", 10, 20).await?;
                Err("declined\u{1b}[2J".into())
            };
            let () = task.step(charge, "red", decline).await?;
        }
        "dawdle" => {
            let dawdle = |_| async move {
                handle.add_usage("large", 5, 5).await?;
                std::future::pending().await
            };
            let () = task.step("dawdle", (), dawdle).await?;
        }
        "pause" => {
            let hour = Duration::from_secs(3600);
            let busy = Step::new("busy").attempts(2).backoff(hour, hour);
            let () = task.step(busy, (), |_| async { Err("later".into()) }).await?;
        }
        "large" => {
            for number in 0..10 {
                task.step("read", number, |_| async { Ok("é".repeat(1 << 20)) }).await?;
            }
        }
        "parent" => {
            let ask = |_| async move { Ok(handle.add_usage("large", 100, 200).await?) };
            task.step("ask", (), ask).await?;
            task.add_usage("small", 3, 4).await?;
            if task.wakes() == 0 {
                task.call(Call::new("child", "", "fail")).await?;
                return Ok(task.wait(Wait::all_children()));
            }
        }
        _ => {
            let payments = &payments;
            for name in ["pay", "tip"] {
                task.step(name, (), |_| async move { Ok(payments.fetch_add(1, Ordering::SeqCst)) })
                    .await?;
            }
            if task.wakes() == 0 {
                task.add_usage("small", 1, 1).await?;
                gate.acquire().await?.forget();
                return Ok(task.wait(Wait::time(Duration::ZERO)));
            }
        }
    }
    Ok(task.complete())
}

struct Site {
    /// The store's setting.
    store: String,
    client: Client,
    shell: Shell,
    console: std::net::SocketAddr,
    payments: Arc<AtomicUsize>,
    gate: Arc<Semaphore>,
    _serving: AbortOnDropHandle<()>,
    folder: tempfile::TempDir,
}

impl Site {
    async fn start(store: &str, configure: impl FnOnce(Builder) -> Builder) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = store.replace("sqlite:", &format!("sqlite:{}/", folder.path().display()));
        let payments = Arc::new(AtomicUsize::new(0));
        let gate = Arc::new(Semaphore::new(0));
        let shared = (payments.clone(), gate.clone());
        let agent = AgentConfig::new(move |turn: Turn| {
            let (payments, gate) = shared.clone();
            async move {
                if turn.text() != "reply" {
                    return act(turn.accept(), payments, gate).await;
                }
                turn.add_usage("small", 7, 7).await?;
                Ok(turn.reply("hello"))
            }
        });
        let builder = in_memory(agent.calls(""))
            .storage(store.parse().unwrap())
            .admin_listen("127.0.0.1:0".parse().unwrap());
        let server = configure(builder).build().await.unwrap();
        let console = server.admin_address().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = Client::new(listener.local_addr().unwrap(), Binding::Grpc);
        let serving = async { server.serve(listener, std::future::pending()).await.unwrap() };
        let _serving = AbortOnDropHandle::new(tokio::spawn(serving));
        Self { store, client, shell: Shell::at(console), console, payments, gate, _serving, folder }
    }

    async fn steps(&self, task: &Task) -> Vec<Json> {
        let list = self.shell.json(&format!("tasks steps {}", task.id)).await;
        list["steps"].as_array().unwrap().clone()
    }

    async fn until_step(&self, task: &Task, is_reached: impl Fn(&Json) -> bool) {
        eventually("a step", async || self.steps(task).await.into_iter().find(&is_reached)).await;
    }

    /// The lines of the bill by model, without its heading.
    async fn bill(&self) -> Vec<String> {
        let csv = self.shell.run("usage --by model --since 2d --csv").await;
        csv.lines().skip(1).map(String::from).collect()
    }

    /// Changes the table of steps behind the server's back.
    async fn change_steps(&self, sql: &str) {
        if self.store.starts_with("sqlite:") {
            let file = rusqlite::Connection::open(self.folder.path().join("a2ad.db")).unwrap();
            return file.execute_batch(sql).unwrap();
        }
        let connected = tokio_postgres::connect(&self.store, tokio_postgres::NoTls).await;
        let (client, connection) = connected.unwrap();
        tokio::spawn(connection);
        client.batch_execute(&sql.replace("steps", "a2ad_steps")).await.unwrap();
    }

    async fn damage(&self) -> Vec<String> {
        self.store.parse::<Storage>().unwrap().verify(|_| ()).await.unwrap().damage
    }

    fn has_in_files(&self, text: &str) -> bool {
        let files = ["a2ad.db", "a2ad.db-wal"].map(|file| self.folder.path().join(file));
        let mut contents = files.iter().flat_map(std::fs::read);
        contents.any(|bytes| String::from_utf8_lossy(&bytes).contains(text))
    }
}

/// The text with single spaces between its words.
fn squeezed(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

async fn steps_are_shown_nested_with_the_one_that_failed_the_task(store: &str) {
    let site = Site::start(store, |it| it).await;
    let task = site.client.run("fail").await;
    let table = site.shell.run(&format!("tasks steps {}", task.id)).await;
    assert!(!table.contains(['\u{1b}', '\u{202e}']), "{table}");
    assert_has(&table, "event 1    search");
    for expected in [
        "1 event 1 =small usage - - 1 in, 2 out",
        r"2 event 1 plan\u{202e} [first] done 1",
        r#""cats" "found" 4 event 1 charge failed (failed the task) 2"#,
        r#"20 in, 40 out "red" Error: declined\u{1b}[2J"#,
    ] {
        assert_has(&squeezed(&table), expected);
    }
    let shown = squeezed(&site.shell.run(&format!("tasks show {}", task.id)).await);
    assert_has(&shown, "Steps 3 steps Step 4 (charge) failed the task");
    assert_has(&shown, "this task large 2 20 40");

    let page = format!("http://{}/task?id={}", site.console, task.id);
    let page = http().get(page).send().await;
    assert_has(&page.unwrap().text().await.unwrap(), "failed, and failed the task");
    let for_client = json!(site.client.get(&task.id).await.unwrap()).to_string();
    assert!(!for_client.contains("cats") && !for_client.contains("search"), "{for_client}");
}

async fn a_step_of_a_canceled_task_is_unfinished(store: &str) {
    let site = Site::start(store, |it| it).await;
    for (text, state) in [("dawdle", "STEP_STATE_RUNNING"), ("pause", "STEP_STATE_PAUSING")] {
        let task = site.client.start(text).await;
        site.until_step(&task, |step| step["state"] == state).await;
        let shown = site.shell.run(&format!("tasks show {}", task.id)).await;
        assert_eq!(shown.contains("Step 1 (busy) is pausing until 2"), text == "pause", "{shown}");
        site.client.cancel(&task.id).await.unwrap();
        assert_eq!(site.steps(&task).await[0]["state"], "STEP_STATE_UNFINISHED");
    }
}

async fn large_steps_are_cut_in_a_list_and_whole_alone(store: &str) {
    let site = Site::start(store, |it| it).await;
    let task = site.client.run("large").await;
    let steps = site.steps(&task).await;
    assert_eq!(Vec::from_iter(steps.iter().map(|it| it["number"].clone())), Vec::from_iter(1..=10));
    let is_cut = |step: &Json| step["isCut"] == true && step.to_string().len() < 2000;
    assert!(steps.iter().all(is_cut));
    let whole = site.shell.json(&format!("tasks steps {} --step 10", task.id)).await;
    let output = json!("é".repeat(1 << 20)).to_string();
    assert!(whole["output"] == output);
}

async fn usage_is_counted_once_for_each_real_call_and_summed_over_children(store: &str) {
    let site = Site::start(store, |it| it).await;
    let parent = site.client.run("parent").await;
    assert_eq!(parent.state(), TaskState::Completed);
    assert_eq!(site.bill().await, ["'=small,1,1,2", "large,3,120,240", "small,1,3,4"]);
    let shown = squeezed(&site.shell.run(&format!("tasks show {}", parent.id)).await);
    assert_has(&shown, "this task large 1 100 200");
    assert_has(&shown, "with descendants large 3 120 240");
    let table = site.shell.run("usage --by caller,agent --caller anonymous").await;
    assert_has(&squeezed(&table), "anonymous (default) 5 124 246");
    for filter in ["--until 2020-01-01", "--caller key:other"] {
        assert_eq!(site.shell.json(&format!("usage {filter}")).await["usage"], json!([]));
    }
}

async fn usage_outlasts_retention_and_deletes_but_not_a_purge_of_its_caller(store: &str) {
    let site = Site::start(store, |it| it.retain(Duration::from_secs(1))).await;
    site.client.send("reply").await.unwrap();
    let expired = site.client.run("fail").await;
    let mut running = Vec::new();
    for _ in 0..3 {
        let task = site.client.start("dawdle").await;
        site.until_step(&task, |step| step["tokens"] != json!([])).await;
        running.push(task);
    }
    let bill = ["'=small,1,1,2", "large,5,35,55", "small,1,7,7"];
    assert_eq!(site.bill().await, bill);
    eventually("retention", async || site.client.get(&expired.id).await.err()).await;
    site.shell.run(&format!("tasks delete {} --yes", running[0].id)).await;
    site.shell.run(&format!("purge --context {} --yes", running[1].context_id)).await;
    assert_eq!(site.bill().await, bill);

    assert_eq!(site.has_in_files("anonymous"), store.starts_with("sqlite"));
    assert_has(&site.shell.run("purge --caller anonymous --yes").await, "and 7 usage records");
    assert_eq!(site.bill().await, [""; 0]);
    for text in ["anonymous", "declined", "dawdle", "=small"] {
        assert!(!site.has_in_files(text), "{text}");
    }
}

async fn a_damaged_or_missing_step_is_found_and_never_repeated(store: &str) {
    for (sql, finding) in [
        ("UPDATE steps SET header = substr(header, 2)", "its step 1 does not match its checksum"),
        (
            "UPDATE steps SET body = (SELECT body FROM steps WHERE number = 2)",
            "its step 1 does not match its checksum",
        ),
        ("DELETE FROM steps WHERE number = 1", "its step 1 is missing"),
        ("DELETE FROM steps WHERE number > 1", "its step 2 is missing"),
    ] {
        let site = Site::start(store, |it| it).await;
        let task = site.client.start("pay").await;
        site.until_step(&task, |step| step["state"] == "STEP_STATE_USAGE").await;
        assert_eq!(site.damage().await, [""; 0]);
        site.change_steps(sql).await;
        assert_eq!(site.damage().await, [format!("task {}: {finding}", task.id)]);
        assert_ne!(site.steps(&task).await.len(), 0);
        site.gate.add_permits(1);
        assert_eq!(site.client.settled(&task.id).await.state(), TaskState::Failed, "{sql}");
        assert_eq!(site.payments.load(Ordering::SeqCst), 2, "{sql}");
        site.shell.run(&format!("tasks delete {} --yes", task.id)).await;
    }
}
