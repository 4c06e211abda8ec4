//! Schedules, through real servers.

mod replicas;
mod settings;
mod times;

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use a2ad::agents::Demo;
use a2ad::proto::*;
use a2ad::{AgentConfig, AgentResult, Call, Schedule, Turn, Wait};
use rustix::process::Signal;
use serde_json::{Value as Json, json};

use crate::commands::{Shell, start};
use crate::reload::reload;
use crate::replicas::Database;
use crate::support::*;

fn setup(config: &str) -> Setup {
    Setup::new(&["--config", "a2ad.toml"]).file("a2ad.toml", config)
}

fn every_second(message: &str) -> String {
    format!("[schedules.beat]\nevery = '1s'\nmessage = '{message}'\n")
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap().as_secs()
}

fn now() -> u64 {
    seconds(SystemTime::now())
}

async fn until_second(second: u64) {
    eventually("the time", async || (now() >= second).then_some(())).await;
}

fn origin(task: &Task) -> Json {
    task.history[0].metadata.as_ref().unwrap().to_json()["a2ad/schedule"].clone()
}

fn tick(task: &Task) -> u64 {
    seconds(humantime::parse_rfc3339(origin(task)["tick"].as_str().unwrap()).unwrap())
}

/// All tasks in the order of their ticks, once there are at least `count`.
async fn runs(server: &Daemon, count: usize) -> Vec<Task> {
    eventually("the runs", async || {
        let mut tasks = server.client().list(json!({"pageSize": 100})).await.unwrap().tasks;
        tasks.sort_by_key(tick);
        (tasks.len() >= count).then_some(tasks)
    })
    .await
}

async fn listed(shell: &Shell) -> Json {
    shell.json("schedules list").await["schedules"][0].clone()
}

/// Runs a test on SQLite and on PostgreSQL.
macro_rules! on_both_stores {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn on_sqlite() {
                super::$test("sqlite:a2ad.db").await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
            async fn on_postgres() {
                let database = super::Database::new().await;
                super::$test(&database.url).await;
            }
        }
    )*};
}

on_both_stores!(
    only_the_latest_missed_tick_runs,
    a_tick_is_skipped_while_the_last_run_works,
    a_pause_outlasts_a_restart_and_a_resume_starts_from_now,
    purge_and_retention_leave_the_schedule_running,
    a_thousand_schedules_each_run,
);

async fn only_the_latest_missed_tick_runs(store: &str) {
    let config = "[schedules.beat]\nevery = '2s'\nmessage = 'hi'\noverlap = 'parallel'";
    let server = setup(config).args(&["--store", store]).start().await;
    runs(&server, 1).await;
    let setup = server.kill().await;
    let stopped = now();
    let due = stopped / 2 * 2 + 6;
    until_second(due).await;
    let server = setup.start().await;
    server.logged("skipped the ticks that were missed").await;
    let ticks = Vec::from_iter(runs(&server, 2).await.iter().map(tick));
    assert!(ticks.iter().all(|it| it % 2 == 0 && (*it <= stopped || *it >= due)), "{ticks:?}");
    assert!(ticks.iter().any(|it| *it >= due), "{ticks:?}");
}

async fn a_tick_is_skipped_while_the_last_run_works(store: &str) {
    let (server, shell) =
        start(setup(&every_second("sleep 600000")).args(&["--store", store])).await;
    server.logged("since the last run still works").await;
    let [first] = &runs(&server, 1).await[..] else { panic!("two runs overlap") };
    assert_eq!(listed(&shell).await["lastTaskState"], "TASK_STATE_WORKING");
    let command = Setup::new(&[]).env("A2AD_ADMIN", &server.admin.unwrap().to_string());
    assert_has(&command.refusal(&["schedules", "run", "beat"]).await, &first.id);
    assert_has(&command.refusal(&["schedules", "run", "bet"]).await, "no schedule named");
    server.client().cancel(&first.id).await.unwrap();
    runs(&server, 2).await;
}

async fn a_pause_outlasts_a_restart_and_a_resume_starts_from_now(store: &str) {
    let (server, shell) = start(setup(&every_second("hi")).args(&["--store", store])).await;
    runs(&server, 1).await;
    assert_eq!(shell.json("schedules pause beat").await["paused"], true);
    let before = runs(&server, 1).await.len();
    let (server, shell) = start(server.kill().await).await;
    until_second(now() + 3).await;
    assert_eq!(runs(&server, 1).await.len(), before);
    assert_has(&shell.run("schedules list").await, "paused");

    let run = shell.json("schedules run beat").await;
    let task = server.client().settled(run["lastTaskId"].as_str().unwrap()).await;
    assert_eq!((output(&task), &origin(&task)["manual"]), ("hi".into(), &json!(true)));

    let resumed = now();
    assert_has(&shell.run("schedules resume beat").await, "Its next run is at");
    assert!(tick(&runs(&server, before + 2).await[before + 1]) > resumed);
}

async fn purge_and_retention_leave_the_schedule_running(store: &str) {
    let setup = setup(&every_second("hi")).args(&["--store", store, "--retain", "1s"]);
    let (server, shell) = start(setup).await;
    let first = runs(&server, 1).await.remove(0);
    shell.run("purge --caller anonymous --yes").await;
    let purged = now();
    eventually("a later run", async || {
        let ticks = Vec::from_iter(runs(&server, 1).await.iter().map(tick));
        assert!(!ticks.contains(&tick(&first)), "a purged tick ran again");
        ticks.iter().any(|it| *it > purged).then_some(())
    })
    .await;
}

async fn a_thousand_schedules_each_run(store: &str) {
    // All are due at one moment, and then not for decades.
    let due = now() + 8;
    let schedule = |number| format!("[schedules.s{number}]\nevery = '{due}s'\nmessage = 'hi'\n");
    let config = String::from_iter((0..1000).map(schedule));
    let (server, shell) = start(setup(&config).args(&["--store", store])).await;
    until_second(due).await;
    let count = async || server.client().list(json!({"pageSize": 1})).await.unwrap().total_size;
    eventually("the runs", async || (count().await >= 1000).then_some(())).await;
    let list = shell.json("schedules list").await;
    let schedules = list["schedules"].as_array().unwrap();
    let tasks = BTreeSet::from_iter(schedules.iter().map(|it| it["lastTaskId"].as_str()));
    assert_eq!((tasks.len(), count().await), (1000, 1000));
}

#[tokio::test]
async fn a_direct_reply_is_a_task_that_names_its_tick_in_a_new_context() {
    let started = now();
    let server = setup(&every_second("say hello")).start().await;
    let tasks = runs(&server, 2).await;
    let first = server.client().settled(&tasks[0].id).await;
    assert_eq!((first.state(), said(&first)), (TaskState::Completed, "hello".into()));
    assert_eq!(origin(&first)["name"], "beat");
    assert!(tick(&first) > started);
    assert_ne!(first.context_id, tasks[1].context_id);
}

#[tokio::test]
async fn a_run_that_fails_or_asks_does_not_hold_up_the_next() {
    for (message, state) in [("fail", TaskState::Failed), ("ask", TaskState::InputRequired)] {
        let server = setup(&(every_second(message) + "context = 'daily'")).start().await;
        let tasks = runs(&server, 2).await;
        assert_eq!(tasks[0].state(), state);
        assert!(tasks.iter().all(|task| task.context_id == "daily"));
    }
}

#[tokio::test]
async fn a_full_queue_delays_a_tick() {
    let due = now() + 5;
    let config = format!("[schedules.once]\nevery = '{due}s'\nmessage = 'hi'");
    let server = setup(&config).args(&["--concurrency", "1", "--queue", "0"]).start().await;
    let busy = server.client().start("sleep 600000").await;
    server.logged("a schedule is delayed").await;
    server.client().cancel(&busy.id).await.unwrap();
    let line = server.logged("started a scheduled run").await;
    let time = UNIX_EPOCH + Duration::from_secs(due);
    assert_has(&line, &humantime::format_rfc3339(time).to_string());
}

#[tokio::test]
async fn a_stopping_server_makes_no_ticks() {
    let server = setup(&every_second("hi")).args(&["--drain-delay", "60s"]).start().await;
    runs(&server, 1).await;
    server.signal(Signal::TERM);
    crate::replicas::until_ready(&server, false).await;
    let stopped = now();
    until_second(stopped + 3).await;
    assert!(runs(&server, 1).await.iter().all(|task| tick(task) <= stopped));
}

#[tokio::test]
async fn a_reload_adds_changes_and_removes_schedules() {
    let (server, shell) = start(setup("")).await;
    reload(&server, &every_second("one")).await;
    runs(&server, 1).await;
    assert_has(
        &reload(&server, "[schedules.beat]\ncron = 'x'\nmessage = 'x'").await,
        "cannot reload",
    );
    reload(&server, &every_second("two")).await;
    let has_two =
        async || runs(&server, 1).await.into_iter().find(|it| history(it).concat().contains("two"));
    eventually("the new message", has_two).await;

    reload(&server, "").await;
    let removed = now();
    assert_eq!(listed(&shell).await, Json::Null);
    until_second(removed + 3).await;
    let before = runs(&server, 1).await.len();
    reload(&server, &every_second("three")).await;
    let ticks = Vec::from_iter(runs(&server, before + 1).await.iter().map(tick));
    assert!(ticks.iter().all(|it| *it <= removed || *it > removed + 3), "{ticks:?}");
}

#[tokio::test]
async fn runs_belong_to_their_caller_and_are_counted() {
    let (_reserved, metrics) = reserved_port();
    let setup = setup(&(every_second("hi") + "caller = 'key:alice'"))
        .file("keys", "alice alice\nbob bob\n");
    let server = setup.args(&["--api-keys", "keys", "--metrics-listen", &metrics]).start().await;
    eventually("the count", async || {
        let text =
            http().get(format!("http://{metrics}/metrics")).send().await.ok()?.text().await.ok()?;
        let series = r#"a2ad_schedule_ticks_total{schedule="beat",outcome="started"} "#;
        text.lines().find_map(|line| line.strip_prefix(series)).filter(|it| *it != "0").map(drop)
    })
    .await;
    for (key, sees_runs) in [("alice", true), ("bob", false)] {
        let client = server.client().header("authorization", format!("Bearer {key}"));
        assert_eq!(!client.list(json!({})).await.unwrap().tasks.is_empty(), sees_runs);
    }
}

#[tokio::test]
async fn a_parked_run_holds_up_the_next_unless_its_children_only_wait_for_answers() {
    async fn parent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        task.call(Call::new("child", "demo", &*task.text())).await?;
        Ok(task.wait(Wait::all_children()))
    }
    for (message, blocks) in [("ask", false), ("sleep 600000", true)] {
        let builder = in_memory(AgentConfig::new(parent).calls("demo"))
            .agent(AgentConfig::new(Demo::default()).tenant("demo"))
            .schedule("beat", Schedule::every(Duration::from_secs(1), message));
        let server = Embedded::start(builder).await;
        let count = async || server.client().list(json!({})).await.unwrap().total_size;
        let least = if blocks { 1 } else { 2 };
        eventually("the runs", async || (count().await >= least).then_some(())).await;
        if blocks {
            until_second(now() + 3).await;
            assert_eq!(count().await, 1);
        }
    }
}

#[tokio::test]
async fn ticks_wait_in_the_line_of_a_busy_conversation() {
    let config =
        format!("{}context = 'shared'\noverlap = 'parallel'", every_second("sleep 600000"));
    let server = setup(&config).args(&["--overlap", "queue"]).start().await;
    let states = Vec::from_iter(runs(&server, 3).await.iter().map(Task::state));
    assert_eq!(states[1..3], [TaskState::Submitted; 2]);
}
