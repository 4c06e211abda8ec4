//! A retry goes on from the failed step.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use a2ad::{AgentConfig, AgentResult, Call, Server, StepError, Storage, TaskHandle, Turn, Wait};
use serde_json::json;

use super::*;
use crate::commands::Shell;

on_each_store!(
    only_the_failed_step_runs_again_under_its_key_however_often_it_is_retried,
    an_error_that_later_steps_have_dealt_with_is_not_reopened_unasked,
    answers_state_and_wakes_are_carried_over,
    a_canceled_task_asks_or_waits_as_it_did,
    the_options_go_further_back_under_the_same_keys,
    finished_children_are_kept_and_the_others_go_on,
    a_child_that_an_operator_has_retried_is_not_run_again_for_its_parent,
    a_parent_calls_a_failed_child_again_once,
    a_task_of_many_pieces_is_copied_whole,
    descendants_keep_their_steps_and_keys_in_every_kind_of_retry,
    a_retry_that_stopped_between_two_children_is_completed_by_the_next,
    a_removed_child_is_neither_called_again_nor_started_over,
    a_detached_child_that_still_runs_is_kept,
    a_nested_step_that_was_pausing_is_tried_at_once,
    a_step_that_was_cut_short_is_unfinished_until_it_is_tried_again,
);

/// What the steps of a test's agent call.
#[derive(Default)]
struct Bank {
    /// Each call's name and idempotency key.
    calls: Mutex<Vec<(String, String)>>,
    is_mended: AtomicBool,
}

impl Bank {
    /// `declined` always fails. Until the bank is mended, so does `flaky`, and `slow` never ends.
    async fn pay(&self, task: &TaskHandle, name: &str) -> Result<(), StepError> {
        task.step(name, (), |it| async move {
            self.calls.lock().unwrap().push((name.into(), it.idempotency_key().into()));
            match (name, self.is_mended.load(Ordering::SeqCst)) {
                ("declined", _) | ("flaky", false) => Err("no".into()),
                ("slow", false) => std::future::pending().await,
                _ => Ok(()),
            }
        })
        .await
    }

    /// How often the step has run. It must have had one key throughout.
    fn count(&self, name: &str) -> usize {
        let calls = self.calls.lock().unwrap();
        let keys = Vec::from_iter(calls.iter().filter(|it| it.0 == name).map(|it| &it.1));
        assert!(keys.iter().all(|key| *key == keys[0]), "{name}: {keys:?}");
        keys.len()
    }

    fn mend(&self) {
        self.is_mended.store(true, Ordering::SeqCst);
    }
}

struct Site {
    _server: Embedded,
    bank: Arc<Bank>,
    client: Client,
    shell: Shell,
    admin: AdminServiceClient<Channel>,
}

impl Site {
    async fn new<F>(store: &str, run: fn(TaskHandle, Arc<Bank>) -> F) -> Self
    where
        F: Future<Output = AgentResult> + Send + 'static,
    {
        let bank = Arc::new(Bank::default());
        let shared = bank.clone();
        let agent = AgentConfig::new(move |turn: Turn| run(turn.accept(), shared.clone()));
        let is_local = store.starts_with("sqlite");
        let storage = if is_local { Storage::memory() } else { store.parse().unwrap() };
        let builder = Server::builder().storage(storage).agent(agent.calls(""));
        let server = Embedded::start(builder.admin_listen("127.0.0.1:0".parse().unwrap())).await;
        let channel = Client::new(server.admin.unwrap(), Binding::Grpc).channel();
        Self {
            client: server.client(),
            shell: Shell::at(server.admin.unwrap()),
            _server: server,
            bank,
            admin: AdminServiceClient::new(channel),
        }
    }

    /// `from` is empty, `start` or a step.
    async fn ask_retry(&self, id: &str, from: &str) -> TaskResult {
        let from_start = from == "start";
        let from_step = if from_start { String::new() } else { from.into() };
        let request = ChangeTasksRequest {
            ids: vec![id.into()],
            from_step,
            from_start,
            ..Default::default()
        };
        self.admin.clone().retry_tasks(request).await.unwrap().into_inner().results.remove(0)
    }

    /// Retries through the command, and returns the new task once it has settled.
    async fn retry_with(&self, id: &str, flags: &str) -> Task {
        let printed = self.shell.json(&format!("tasks retry {id} {flags}")).await;
        self.client.settled(printed["results"][0]["newTaskId"].as_str().unwrap()).await
    }

    async fn until_called(&self, name: &str) {
        eventually(name, async || (self.bank.count(name) > 0).then_some(())).await;
    }

    async fn retry(&self, id: &str, from: &str) -> Task {
        let result = self.ask_retry(id, from).await;
        assert_eq!(result.error, "");
        self.client.settled(&result.new_task_id).await
    }
}

fn child_of(task: &Task, key: &str) -> String {
    let metadata = task.metadata.as_ref().unwrap().to_json();
    metadata[format!("a2ad/child/{key}")]["taskId"].as_str().unwrap().into()
}

async fn only_the_failed_step_runs_again_under_its_key_however_often_it_is_retried(store: &str) {
    let site = Site::new(store, |task, bank| async move {
        assert!(bank.pay(&task, "declined").await.is_err());
        for number in 2..50 {
            bank.pay(&task, &format!("pay {number}")).await?;
        }
        bank.pay(&task, "flaky").await?;
        Ok(task.complete())
    })
    .await;
    let first = site.client.run("go").await;
    let results =
        futures_util::future::join_all((0..6).map(|_| site.ask_retry(&first.id, ""))).await;
    assert!(results.iter().all(|it| it.new_task_id == results[0].new_task_id), "{results:?}");
    assert_eq!(results.iter().filter(|it| !it.was_retried_before).count(), 1);
    let second = site.client.settled(&results[0].new_task_id).await;
    assert_eq!(second.state(), TaskState::Failed);
    assert_has(&site.ask_retry(&first.id, "start").await.error, &second.id);

    site.bank.mend();
    let third = site.retry(&second.id, "").await;
    assert_eq!(third.state(), TaskState::Completed);
    assert_eq!(third.history[0].reference_task_ids, [second.id]);
    assert_eq!(
        ["declined", "pay 2", "pay 49", "flaky"].map(|it| site.bank.count(it)),
        [1, 1, 1, 3]
    );
    assert_eq!(site.client.get(&first.id).await.unwrap(), first);
}

async fn asks_then_waits(task: TaskHandle, bank: Arc<Bank>) -> AgentResult {
    if task.message_position() == 0 {
        bank.pay(&task, "quote").await?;
        return Ok(task.input_required("How long?"));
    }
    if task.wakes() == 0 {
        task.checkpoint_next(json!("approved"));
        let seconds = task.text().parse()?;
        return Ok(task.wait(Wait::time(Duration::from_secs(seconds))));
    }
    bank.pay(&task, "flaky").await?;
    let state = task.checkpoint().unwrap();
    let seen = format!("{} {state} {} {:?}", task.text(), task.wakes(), task.woken_by());
    Ok(task.complete_with(seen))
}

async fn answers_state_and_wakes_are_carried_over(store: &str) {
    let site = Site::new(store, asks_then_waits).await;
    let asking = site.client.run("go").await;
    let failed = site.client.run(answer_to(&asking, "0")).await;
    assert_has(&site.ask_retry(&failed.id, "quote").await.error, "--from-start");
    site.bank.mend();
    let done = site.retry(&failed.id, "").await;
    assert_eq!(said(&done), r#"0 "approved" 1 Some(Timer)"#);
    assert_eq!(history(&done)[..3], history(&failed)[..3]);
    assert!(done.history.iter().all(|it| it.task_id == done.id));
    assert_eq!(["quote", "flaky"].map(|it| site.bank.count(it)), [1, 2]);
}

async fn a_canceled_task_asks_or_waits_as_it_did(store: &str) {
    let site = Site::new(store, asks_then_waits).await;
    site.bank.mend();
    let first = site.client.run("go").await;
    site.client.cancel(&first.id).await.unwrap();
    let asking = site.retry(&first.id, "").await;
    assert_eq!((asking.state(), &*said(&asking)), (TaskState::InputRequired, "How long?"));

    let activity = async |id: &str| {
        let details = site.admin.clone().get_task(GetTaskRequest { id: id.into() }).await;
        details.unwrap().into_inner().summary.unwrap().activity()
    };
    site.client.start(answer_to(&asking, "600")).await;
    eventually("the wait", async || (activity(&asking.id).await == Activity::Parked).then_some(()))
        .await;
    site.client.cancel(&asking.id).await.unwrap();
    let waiting = site.ask_retry(&asking.id, "").await.new_task_id;
    assert_eq!(activity(&waiting).await, Activity::Parked);
    assert_eq!(["quote", "flaky"].map(|it| site.bank.count(it)), [1, 0]);
}

async fn the_options_go_further_back_under_the_same_keys(store: &str) {
    let site = Site::new(store, |task, bank| async move {
        let began_with = format!("{:?}", task.checkpoint().map(ToString::to_string));
        bank.pay(&task, "a").await?;
        bank.pay(&task, "b").await?;
        task.save_checkpoint(1).await?;
        bank.pay(&task, "c").await?;
        task.save_checkpoint(2).await?;
        Ok(task.complete_with(began_with))
    })
    .await;
    let counts = || ["a", "b", "c"].map(|it| site.bank.count(it));
    let first = site.client.run("go").await;
    for (from, refusal) in [("", "--from-step"), ("4", "names none"), ("c", "state was replaced")] {
        assert_has(&site.ask_retry(&first.id, from).await.error, refusal);
    }
    let second = site.retry_with(&first.id, "--from-step 2").await;
    assert_eq!((&*said(&second), counts()), ("None", [1, 2, 2]));
    let third = site.retry_with(&second.id, "--from-start").await;
    assert_eq!((&*said(&third), counts()), ("None", [2, 3, 3]));
}

/// A parent calls a child for each word after `all`, and a child pays each of its words.
async fn pays_through_children(task: TaskHandle, bank: Arc<Bank>) -> AgentResult {
    let text = task.text();
    let Some(jobs) = text.strip_prefix("all ") else {
        for name in text.split('+') {
            // The failure comes once a sibling is in the middle of a step.
            while name == "flaky" && bank.count("slow") == 0 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            bank.pay(&task, name).await?;
        }
        return Ok(task.complete());
    };
    for job in jobs.split(' ') {
        task.call(Call::new(job, "", job)).await?;
    }
    let states = Vec::from_iter(task.children().await?.values().map(Task::state));
    Ok(match states.iter().filter(|it| **it != TaskState::Completed).count() {
        0 => task.complete(),
        _ if states.contains(&TaskState::Failed) => task.fail("a child failed"),
        _ => task.wait(Wait::any_child()),
    })
}

async fn finished_children_are_kept_and_the_others_go_on(store: &str) {
    let site = Site::new(store, pays_through_children).await;
    let failed = site.client.run("all a b+flaky c+slow").await;
    assert_eq!(failed.state(), TaskState::Failed);
    site.bank.mend();
    let done = site.retry(&failed.id, "").await;
    assert_eq!(done.state(), TaskState::Completed);
    assert_eq!(["a", "b", "c", "flaky", "slow"].map(|it| site.bank.count(it)), [1, 1, 1, 2, 2]);
    let child = site.client.get(&child_of(&done, "b+flaky")).await.unwrap();
    assert_eq!(child.metadata.unwrap().to_json()["a2ad/parent"]["taskId"], *done.id);
}

async fn a_child_that_an_operator_has_retried_is_not_run_again_for_its_parent(store: &str) {
    let site = Site::new(store, pays_through_children).await;
    let failed = site.client.run("all b+flaky slow").await;
    site.bank.mend();
    let child = site.retry(&child_of(&failed, "b+flaky"), "").await;
    let done = site.retry(&failed.id, "").await;
    assert_eq!((done.state(), child_of(&done, "b+flaky")), (TaskState::Completed, child.id));
    assert_eq!(["b", "flaky"].map(|it| site.bank.count(it)), [1, 2]);
}

async fn a_parent_calls_a_failed_child_again_once(store: &str) {
    let site = Site::new(store, |task, bank| async move {
        if task.text() == "child" {
            bank.pay(&task, "a").await?;
            bank.pay(&task, "flaky").await?;
            return Ok(task.complete());
        }
        task.call(Call::new("first", "", "child")).await?;
        task.await_child("first").await?;
        bank.mend();
        task.retry_child("first", "second").await?;
        if task.wakes() == 0 {
            return Ok(task.wait(Wait::all_children()));
        }
        let state = task.children().await?["second"].state();
        Ok(task.complete_with(state.as_str_name()))
    })
    .await;
    assert_eq!(said(&site.client.run("parent").await), "TASK_STATE_COMPLETED");
    assert_eq!(["a", "flaky"].map(|it| site.bank.count(it)), [1, 2]);
    assert_has(&said(&site.client.run("parent").await), "only a child that has failed");
}

async fn a_task_of_many_pieces_is_copied_whole(store: &str) {
    let site = Site::new(store, |task, bank| async move {
        if task.checkpoint().is_none() {
            let mut report = task.stream_artifact("report");
            for _ in 0..30 {
                report.write("x".repeat(100_000)).await?;
                task.progress("writing").await?;
            }
            report.finish("end").await?;
            task.save_checkpoint(true).await?;
        }
        bank.pay(&task, "flaky").await?;
        Ok(task.complete())
    })
    .await;
    let failed = site.client.run("go").await;
    site.bank.mend();
    let done = site.retry(&failed.id, "").await;
    assert_eq!(done.state(), TaskState::Completed);
    assert!(!done.artifacts.is_empty() && output(&done) == output(&failed));
}

async fn descendants_keep_their_steps_and_keys_in_every_kind_of_retry(store: &str) {
    let site = Site::new(store, |task, bank| async move {
        let next = match &*task.text() {
            "root" if task.message_position() == 0 => return Ok(task.input_required("Sure?")),
            "yes" => "child",
            "child" => "grandchild",
            _ => {
                bank.pay(&task, "refund").await?;
                bank.pay(&task, "flaky").await?;
                return Ok(task.complete());
            }
        };
        let key = format!("below {}", task.task_id());
        task.call(Call::new(&key, "", next)).await?;
        let has_worked = task.await_child(&key).await?.state() == TaskState::Completed;
        Ok(if has_worked { task.complete() } else { task.fail("the child failed") })
    })
    .await;
    let counts = || ["refund", "flaky"].map(|it| site.bank.count(it));
    let confirm = async |task: Task| site.client.run(answer_to(&task, "yes")).await;
    let failed = confirm(site.client.run("root").await).await;
    let failed = confirm(site.retry(&failed.id, "start").await).await;
    assert_eq!((failed.state(), counts()), (TaskState::Failed, [2, 2]));
    site.bank.mend();
    let done = site.retry(&failed.id, "").await;
    assert_eq!((done.state(), counts()), (TaskState::Completed, [2, 3]));
    assert_has(&site.ask_retry(&done.id, "").await.error, "--from-start");

    // The keys outlast retries that never reach their call.
    let mut task = done;
    for from in ["start", "start"] {
        task = site.retry(&task.id, from).await;
        site.client.cancel(&task.id).await.unwrap();
    }
    let done = confirm(site.retry(&task.id, "").await).await;
    assert_eq!((done.state(), counts()), (TaskState::Completed, [3, 4]));
}

async fn a_retry_that_stopped_between_two_children_is_completed_by_the_next(store: &str) {
    let site = Site::new(store, pays_through_children).await;
    let failed = site.client.run("all b+flaky c+slow").await;
    site.bank.mend();
    // The second child stops the retry, since its own retry has been removed.
    let second = child_of(&failed, "c+slow");
    site.client.settled(&second).await;
    let removed = site.retry(&second, "").await;
    site.shell.run(&format!("tasks delete {} --yes", removed.id)).await;
    assert_has(&site.ask_retry(&failed.id, "").await.error, "no longer stored");
    eventually("the first child", async || (site.bank.count("flaky") == 2).then_some(())).await;

    site.retry(&second, "").await;
    let done = site.retry(&failed.id, "").await;
    assert_eq!(done.state(), TaskState::Completed);
    assert_eq!(["b", "c", "flaky"].map(|it| site.bank.count(it)), [1, 1, 2]);
}

/// Calls a child that pays for its text, which is detached if that is `slow`. It then pays `flaky`.
async fn calls_then_pays(task: TaskHandle, bank: Arc<Bank>) -> AgentResult {
    let text = task.text();
    match text.strip_prefix("call ") {
        None => bank.pay(&task, &text).await?,
        Some(name) => {
            let call = Call::new("child", "", name);
            task.call(if name == "slow" { call.detached() } else { call }).await?;
            if name != "slow" && task.checkpoint().is_none() {
                task.await_child("child").await?;
                task.save_checkpoint(true).await?;
            }
            bank.pay(&task, "flaky").await?;
        }
    }
    Ok(task.complete())
}

async fn a_removed_child_is_neither_called_again_nor_started_over(store: &str) {
    let site = Site::new(store, calls_then_pays).await;
    let failed = site.client.run("call refund").await;
    site.shell.run(&format!("tasks delete {} --yes", child_of(&failed, "child"))).await;
    site.bank.mend();
    assert_has(&site.ask_retry(&failed.id, "start").await.error, "no longer stored");
    assert_eq!(site.retry(&failed.id, "").await.state(), TaskState::Completed);
    assert_eq!(site.bank.count("refund"), 1);
}

async fn a_detached_child_that_still_runs_is_kept(store: &str) {
    let site = Site::new(store, calls_then_pays).await;
    let failed = site.client.run("call slow").await;
    site.until_called("slow").await;
    site.bank.mend();
    assert_has(&site.ask_retry(&failed.id, "start").await.error, "still running");
    let done = site.retry(&failed.id, "").await;
    assert_eq!(done.state(), TaskState::Completed);
    let child = site.client.get(&child_of(&done, "child")).await.unwrap();
    assert_eq!((child.state(), site.bank.count("slow")), (TaskState::Working, 1));
}

async fn a_nested_step_that_was_pausing_is_tried_at_once(store: &str) {
    let site = Site::new(store, |task, bank| async move {
        let handle = &task;
        let bank = &bank;
        let hour = Duration::from_secs(3600);
        let outer = a2ad::Step::new("outer").attempts(2).backoff(hour, hour);
        task.step(outer, (), |_| async move {
            bank.pay(handle, "refund").await?;
            Ok(bank.pay(handle, "flaky").await?)
        })
        .await?;
        Ok(task.complete())
    })
    .await;
    let first = site.client.start("go").await;
    let steps = async |id: &str| site.shell.run(&format!("tasks steps {id}")).await;
    eventually("the pause", async || steps(&first.id).await.contains("pausing").then_some(()))
        .await;
    site.client.cancel(&first.id).await.unwrap();
    site.bank.mend();
    let done = site.retry(&first.id, "").await;
    assert_eq!(done.state(), TaskState::Completed);
    assert_eq!(["refund", "flaky"].map(|it| site.bank.count(it)), [1, 2]);
    let table = steps(&done.id).await;
    let inherited = Vec::from_iter(table.lines().filter(|it| it.contains("(inherited)")));
    assert!(matches!(inherited[..], [line] if line.contains("refund")), "{table}");
}

async fn a_step_that_was_cut_short_is_unfinished_until_it_is_tried_again(store: &str) {
    let site = Site::new(store, |task, bank| async move {
        task.add_usage("small", 1, 2).await?;
        if bank.count("slow") > 0 {
            task.step("other", (), |_| async { Ok(()) }).await?;
            bank.calls.lock().unwrap().push(("rerun".into(), String::new()));
            std::future::pending::<()>().await;
        }
        bank.pay(&task, "slow").await?;
        Ok(task.complete())
    })
    .await;
    let first = site.client.start("go").await;
    site.until_called("slow").await;
    site.client.cancel(&first.id).await.unwrap();
    let id = site.ask_retry(&first.id, "").await.new_task_id;
    site.until_called("rerun").await;
    let steps = site.shell.json(&format!("tasks steps {id}")).await;
    assert_eq!(steps["steps"][1]["state"], "STEP_STATE_UNFINISHED");
    let bill = site.shell.run("usage --by day --csv").await;
    let days = Vec::from_iter(bill.lines().skip(1));
    assert!(
        matches!(days[..], [day] if day.starts_with("20") && day.ends_with(",1,1,2")),
        "{bill}"
    );
}

/// The parent asks, and then calls its child again. The child, and then the parent, fail once.
const PROGRAM: &str = r#"
    read -r turn
    case $turn in
    *'"wakes":2'*) echo "$turn" >> turns; [ -e mended ] ;;
    *'"wakes":1'*) echo '{"retryChild":{"key":"a","newKey":"b"}}'; echo '{"wait":{"children":"all"}}' ;;
    *'"yes"'*) echo '{"call":{"key":"a","agent":"","message":{"parts":[{"text":"child"}]}},"checkpoint":7}'
        echo '{"wait":{"children":"all"}}' ;;
    *'"child"'*) echo >> runs; [ $(wc -l < runs) -gt 1 ] ;;
    *) echo '{"statusUpdate":{"status":{"state":"TASK_STATE_INPUT_REQUIRED"}}}' ;;
    esac"#;

#[tokio::test]
async fn a_task_whose_last_request_was_not_kept_goes_on_from_its_last_answer() {
    let args = ["--config", "a2ad.toml", "--exec-json", PROGRAM];
    let server = setup("sqlite:a2ad.db", &args).file("a2ad.toml", "calls = ['']").start().await;
    let alice = caller(&server, "alice");
    let failed = alice.run(answer_to(&alice.run("go").await, "yes")).await;
    assert_eq!(failed.state(), TaskState::Failed);
    // Format 2 deleted a turn's request when the turn ended.
    let store = rusqlite::Connection::open(server.setup.path("a2ad.db")).unwrap();
    assert!(store.execute("DELETE FROM notes WHERE kind = 0", []).unwrap() > 0);

    std::fs::write(server.setup.path("mended"), "").unwrap();
    let results =
        admin(&server).retry_tasks(naming(&[&failed])).await.unwrap().into_inner().results;
    let done = alice.settled(&results[0].new_task_id).await;
    assert_eq!(done.state(), TaskState::Completed);
    for key in ["a", "b"] {
        assert_eq!(child_of(&done, key), child_of(&failed, key));
    }
    let turns = std::fs::read_to_string(server.setup.path("turns")).unwrap();
    let turns = Vec::from_iter(turns.lines().map(|it| it.parse::<serde_json::Value>().unwrap()));
    for key in ["messagePosition", "checkpoint"] {
        assert_eq!(turns[1][key], turns[0][key]);
    }
    assert!(crate::damage::verify(&server.setup).await.0);
}

async fn an_error_that_later_steps_have_dealt_with_is_not_reopened_unasked(store: &str) {
    let site = Site::new(store, |task, bank| async move {
        // While the shipment is under way, another branch falls back to a second bank.
        let fell_back = &tokio::sync::Notify::new();
        let is_mended = bank.is_mended.load(Ordering::SeqCst);
        let ship = task.step("ship", (), |_| async move {
            fell_back.notified().await;
            if is_mended { Ok(()) } else { Err("no".into()) }
        });
        let pay = async {
            if bank.pay(&task, "flaky").await.is_err() {
                bank.pay(&task, "fallback").await.unwrap();
            }
            fell_back.notify_one();
        };
        if let (Err(error), ()) = tokio::join!(ship, pay) {
            bank.pay(&task, "refund").await?;
            return Err(error.into());
        }
        Ok(task.complete())
    })
    .await;
    let first = site.client.run("go").await;
    site.bank.mend();
    assert_has(&site.ask_retry(&first.id, "").await.error, r#"step 4 ("refund")"#);
    let second = site.retry_with(&first.id, "--despite-later-steps").await;
    assert_eq!(second.state(), TaskState::Completed);
    assert_eq!(["flaky", "fallback", "refund"].map(|it| site.bank.count(it)), [1, 1, 1]);
}
