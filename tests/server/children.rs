//! Agents that call agents and wait: the rules through the Rust API, on both stores.

mod programs;

use std::time::{Duration, Instant};

use a2ad::agents::Demo;
use a2ad::proto::*;
use a2ad::{AgentConfig, AgentResult, Builder, Call, Server, Storage, Turn, Wait, WokenBy};
use futures_util::future::try_join_all;
use serde_json::json;

use crate::replicas::Database;
use crate::support::*;

macro_rules! on_both_stores {
    ($($case:ident),* $(,)?) => {
        mod sqlite {$(
            #[tokio::test]
            async fn $case() {
                super::$case(super::Server::builder().storage(super::Storage::memory())).await;
            }
        )*}

        mod postgres {$(
            #[tokio::test]
            #[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
            async fn $case() {
                let database = super::Database::new().await;
                super::$case(super::Server::builder().storage(database.url.parse().unwrap())).await;
            }
        )*}
    };
}

on_both_stores!(
    a_parent_wakes_once_with_all_its_children_and_each_names_the_other,
    a_wait_for_any_wakes_once_for_each_ending_and_a_timer_ends_it_too,
    a_question_wakes_the_parent_which_asks_its_client_and_answers_once,
    an_answer_with_an_id_counts_once_unless_it_was_declined,
    an_ending_cancels_the_unfinished_tree_except_what_is_detached,
    a_loop_of_agents_ends_at_the_limit_on_depth,
    parents_that_wait_in_place_starve_no_child_of_a_slot_or_a_quota,
    retention_keeps_a_child_until_its_parent_has_ended,
    the_timeout_covers_no_parked_time,
    a_used_key_with_another_message_or_agent_fails_the_parent,
    retention_removes_a_detached_child_whose_key_stays_taken,
);

/// Serves `parent` as the default agent, which may call itself and the agent `demo`.
async fn serve(builder: Builder, parent: impl Into<AgentConfig>) -> (Embedded, Client, Client) {
    let builder = builder.agent(parent.into().calls("demo").calls(""));
    let server =
        Embedded::start(builder.agent(AgentConfig::new(Demo::default()).tenant("demo"))).await;
    let client = server.client();
    let demo = client.tenant("demo");
    (server, client, demo)
}

fn link(task: &Task, key: &str) -> Option<serde_json::Value> {
    task.metadata.as_ref()?.to_json().get(key).cloned()
}

/// Waits until a task has the child with this key, and returns the child's id.
async fn child_id(client: &Client, parent: &str, key: &str) -> String {
    let key = format!("a2ad/child/{key}");
    let parent = client.until(parent, |task| link(task, &key).is_some()).await;
    link(&parent, &key).unwrap()["taskId"].as_str().unwrap().into()
}

async fn a_parent_wakes_once_with_all_its_children_and_each_names_the_other(builder: Builder) {
    async fn parent(turn: Turn) -> AgentResult {
        if turn.text() == "leaf" {
            return Ok(turn.reply("a reply"));
        }
        let task = turn.accept();
        let first = task.call(Call::new("a", "demo", "one")).await?;
        assert_eq!(task.call(Call::new("a", "demo", Message::user("one"))).await?, first);
        task.call(Call::new("b", "demo", "sleep 100")).await?;
        task.call(Call::new("c", "", "leaf")).await?;
        if task.woken_by().is_none() {
            task.checkpoint_next("saved");
            return Ok(task.wait(Wait::all_children()));
        }
        assert_eq!(
            (task.woken_by(), task.wakes(), task.attempt()),
            (Some(WokenBy::Children), 1, 1)
        );
        assert_eq!((&*task.text(), task.checkpoint()), ("plan", Some(&json!("saved"))));
        let children = task.children().await?;
        assert!(children.values().all(|child| child.state() == TaskState::Completed));
        Ok(task.complete_with(format!("{}, {}", output(&children["a"]), said(&children["c"]))))
    }
    let (_server, client, demo) = serve(builder.dedupe(PATIENCE), parent).await;
    let message = Message::user("plan");
    let (events, repeat) = tokio::join!(client.stream(message.clone()), client.run(message));
    assert_eq!(
        events.unwrap().rest().await,
        ["task Submitted", "Working", "Working", "Working", "Working", "Completed: one, a reply"]
    );
    assert_eq!(said(&repeat), "one, a reply");
    let child = demo.get(&child_id(&client, &repeat.id, "a").await).await.unwrap();
    assert_eq!(
        link(&child, "a2ad/parent"),
        Some(json!({"taskId": repeat.id, "agent": "", "key": "a"}))
    );
    assert_eq!(link(&repeat, "a2ad/child/a"), Some(json!({"taskId": child.id, "agent": "demo"})));
    assert_eq!(demo.list(json!({})).await.unwrap().total_size, 2);
}

async fn a_wait_for_any_wakes_once_for_each_ending_and_a_timer_ends_it_too(builder: Builder) {
    async fn parent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        task.call(Call::new("quick", "demo", "hi")).await?;
        task.call(Call::new("slow", "demo", "sleep 600000")).await?;
        task.progress(format!("{:?}", task.woken_by())).await?;
        Ok(match task.wakes() {
            0 | 2 => task.wait(Wait::any_child()),
            1 => task.wait(Wait::any_child().at_most(Duration::from_millis(50))),
            // No child is unfinished now.
            3 => task.wait(Wait::any_child()),
            _ => task.complete(),
        })
    }
    let (_server, client, demo) = serve(builder, parent).await;
    let id = client.start("go").await.id;
    client.until(&id, |task| said(task) == "Some(Timer)").await;
    demo.cancel(&child_id(&client, &id, "slow").await).await.unwrap();
    let woken = "Some(Children)";
    assert_eq!(
        history(&client.settled(&id).await),
        ["go", "None", woken, "Some(Timer)", woken, woken]
    );
}

async fn a_question_wakes_the_parent_which_asks_its_client_and_answers_once(builder: Builder) {
    async fn agent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        match (&*task.text(), task.woken_by()) {
            ("child", _) => return Ok(task.input_required("Where?")),
            ("child: Porto", _) => return Ok(task.input_required("When?")),
            ("child: May", _) => return Ok(task.complete()),
            ("plan", None) => {
                task.call(Call::new("asks", "", "child")).await?;
                task.call(Call::new("slow", "demo", "sleep 600000")).await?;
            }
            (answer, None) => {
                // Each attempt makes up another id.
                let answer = Message::user(format!("child: {answer}"));
                let is_taken = task.answer_child("asks", answer).await?;
                assert_eq!(is_taken, task.attempt() == 1);
                let child = task.await_child("asks").await?;
                if child.state() == TaskState::Completed {
                    return Ok(task.complete_with(history(&child).join(", ")));
                } else if task.attempt() == 1 {
                    // The rerun must not give this answer to the child's next question.
                    return Ok(task.cut_short("lost"));
                }
            }
            (_, Some(_)) => {
                let question = said(&task.children().await?["asks"]);
                return Ok(task.input_required(question));
            }
        }
        Ok(task.wait(Wait::all_children()))
    }
    let (_server, client, _) = serve(builder, AgentConfig::new(agent).max_attempts(2)).await;
    let task = client.run("plan").await;
    assert_eq!(said(&task), "Where?");
    assert_eq!(said(&client.run(answer_to(&task, "Porto")).await), "When?");
    let done = client.run(answer_to(&task, "May")).await;
    assert_eq!(said(&done), "child, Where?, child: Porto, When?, child: May");
}

async fn an_answer_with_an_id_counts_once_unless_it_was_declined(builder: Builder) {
    async fn agent(turn: Turn) -> AgentResult {
        match &*turn.text() {
            "parent" => {}
            "busy" => return Ok(turn.unavailable("later")),
            _ => return Ok(turn.accept().input_required("Sure?")),
        }
        let task = turn.accept();
        task.call(Call::new("asks", "", "child")).await?;
        let mut taken = Vec::new();
        for (id, text) in [
            ("a", "yes"),
            ("a", "yes"),
            ("a", "no"),
            ("b", "yes"),
            ("", "yes"),
            ("", "yes"),
            ("c", "busy"),
            ("c", "busy"),
        ] {
            task.await_child("asks").await?;
            let answer = Message { message_id: id.into(), ..text.into() };
            taken.push(task.answer_child("asks", answer).await?);
        }
        Ok(task.complete_with(format!("{taken:?}")))
    }
    let (_server, client, _) = serve(builder, AgentConfig::new(agent)).await;
    assert_eq!(
        said(&client.run("parent").await),
        "[true, false, true, true, true, true, true, true]"
    );
}

async fn an_ending_cancels_the_unfinished_tree_except_what_is_detached(builder: Builder) {
    async fn agent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        task.call(Call::new("asks", "demo", "ask")).await?;
        task.call(Call::new("free", "demo", "sleep 600000").detached()).await?;
        if task.text() != "middle" {
            task.call(Call::new("middle", "", "middle")).await?;
        }
        Ok(match (&*task.text(), task.woken_by()) {
            ("at once", _) => task.complete(),
            ("ask", _) => task.input_required("Go on?"),
            ("fail", _) => return Err("broken".into()),
            _ => task.wait(Wait::time(Duration::MAX)),
        })
    }
    let (_server, client, demo) = serve(builder, agent).await;
    let is_canceled = |task: &Task| task.state() == TaskState::Canceled;
    for text in ["parked", "ask", "at once"] {
        let id = client.start(text).await.id;
        let middle = child_id(&client, &id, "middle").await;
        let mut parents = vec![id.clone()];
        if text != "at once" {
            child_id(&client, &middle, "free").await;
            parents.push(middle.clone());
        }
        match text {
            "parked" => drop(client.cancel(&id).await.unwrap()),
            "ask" => drop(client.run(answer_to(&client.settled(&id).await, "fail")).await),
            _ => {}
        }
        client.until(&middle, is_canceled).await;
        for parent in &parents {
            demo.until(&child_id(&client, parent, "asks").await, is_canceled).await;
            let free = demo.get(&child_id(&client, parent, "free").await).await.unwrap();
            assert_eq!(free.state(), TaskState::Working);
        }
    }
}

/// Calls itself, and then says what its child has said.
async fn recursive(turn: Turn) -> AgentResult {
    let task = turn.accept();
    task.call(Call::new("next", "", "again")).await?;
    let child = task.await_child("next").await?;
    Ok(task.fail(format!("<{}", said(&child))))
}

async fn a_loop_of_agents_ends_at_the_limit_on_depth(builder: Builder) {
    let (_server, client, _) = serve(builder, AgentConfig::new(recursive).concurrency(1)).await;
    assert_eq!(
        said(&client.run("go").await),
        "<<<<<<<<The agent's call \"next\" to the agent \"\" was refused: the limit of 8 levels of children is reached."
    );
}

async fn parents_that_wait_in_place_starve_no_child_of_a_slot_or_a_quota(builder: Builder) {
    async fn agent(turn: Turn) -> AgentResult {
        let (task, keys) = (turn.accept(), ["a", "b", "c"]);
        let Some(depth) = task.text().parse::<u32>()?.checked_sub(1) else {
            return Ok(task.complete_with("."));
        };
        for key in keys {
            task.call(Call::new(key, "", depth.to_string())).await?;
        }
        let children = try_join_all(keys.map(|key| task.await_child(key))).await?;
        Ok(task.complete_with(children.iter().map(said).collect::<String>()))
    }
    let parent = AgentConfig::new(agent).concurrency(1).queue(0);
    let (_server, client, _) = serve(builder.caller_tasks(1), parent).await;
    assert_eq!(said(&client.run("2").await), ".".repeat(9));
}

async fn retention_keeps_a_child_until_its_parent_has_ended(builder: Builder) {
    async fn parent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        task.call(Call::new("a", "demo", "kept")).await?;
        let child = task.await_child("a").await?;
        Ok(if task.task().is_none() {
            task.input_required("More?")
        } else {
            task.complete_with(output(&child))
        })
    }
    let (_server, client, demo) = serve(builder.retain(Duration::from_millis(200)), parent).await;
    let task = client.run("go").await;
    let (child, later) = (child_id(&client, &task.id, "a").await, demo.run("later").await.id);
    eventually("a later task to go", async || demo.get(&later).await.err()).await;
    // The parent may itself be removed before its reply is read, but a subscriber gets its ending.
    let events = client.subscribe(&task.id).await.unwrap();
    match client.try_run(answer_to(&task, "yes")).await {
        Ok(done) => assert_eq!(said(&done), "kept"),
        Err(gone) => assert_eq!(gone.reason, "TASK_NOT_FOUND"),
    }
    assert_eq!(events.rest().await.last().unwrap(), "Completed: kept");
    eventually("the child to go", async || demo.get(&child).await.err()).await;
}

async fn a_used_key_with_another_message_or_agent_fails_the_parent(builder: Builder) {
    async fn parent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        for call in task.text().split(',') {
            let (agent, city) = call.split_once(':').unwrap();
            task.call(Call::new("forecast", agent, Message::user(city))).await?;
        }
        // This makes the log so long that it is read through its index.
        task.progress("x".repeat(200_000)).await?;
        Ok(task.input_required("More?"))
    }
    let (_server, client, demo) = serve(builder, parent).await;
    let refusal = "the key \"forecast\" already names a different call";
    for other in ["demo:Lima", ":Oslo"] {
        let task = client.run("demo:Oslo").await;
        assert_eq!(said(&client.run(answer_to(&task, "demo:Oslo")).await), "More?");
        assert_has(&said(&client.run(answer_to(&task, other)).await), refusal);
    }
    assert_has(&said(&client.run("demo:Oslo,demo:Lima").await), refusal);
    assert_eq!(demo.list(json!({})).await.unwrap().total_size, 3);
}

async fn retention_removes_a_detached_child_whose_key_stays_taken(builder: Builder) {
    async fn parent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        let id = task.call(Call::new("pay", "demo", "hi").detached()).await?;
        if task.text() == "await" {
            task.await_child("pay").await?;
        }
        Ok(task.input_required(id))
    }
    let (_server, client, demo) = serve(builder.retain(Duration::from_millis(200)), parent).await;
    let task = client.run("go").await;
    let child = said(&task);
    eventually("the child to go", async || demo.get(&child).await.err()).await;
    assert_eq!(said(&client.run(answer_to(&task, "again")).await), child);
    assert_eq!(demo.list(json!({})).await.unwrap().total_size, 0);
    let events = client.subscribe(&task.id).await.unwrap();
    // The parent may itself be removed before its reply is read.
    drop(client.try_run(answer_to(&task, "await")).await);
    match events.try_rest().await {
        Ok(events) => assert_has(&brief(events.last().unwrap()), "which has been removed"),
        Err(gone) => assert_eq!(gone.reason, "TASK_NOT_FOUND"),
    }
}

#[tokio::test]
async fn an_agent_cannot_write_the_keys_that_name_its_parent_and_its_children() {
    async fn parent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        let id = task.call(Call::new("a", "demo", "hi")).await?;
        let keys = ["a2ad/parent", "a2ad/child/a", "a2ad/child/b", "own"];
        task.set_metadata(Struct::from_iter(keys.map(|key| (key, 1)))).await?;
        Ok(task.complete_with(id))
    }
    let (_server, client, _) = serve(Server::builder().storage(Storage::memory()), parent).await;
    let task = client.run("go").await;
    let child = json!({"taskId": said(&task), "agent": "demo"});
    assert_eq!(task.metadata.unwrap().to_json(), json!({"a2ad/child/a": child, "own": 1}));
}

async fn the_timeout_covers_no_parked_time(builder: Builder) {
    const SLEEP: Duration = Duration::from_millis(1500);
    async fn sleeper(turn: Turn) -> AgentResult {
        Ok(match turn.woken_by() {
            None => turn.accept().wait(Wait::time(SLEEP)),
            Some(_) => turn.reply("awake"),
        })
    }
    let (_server, client, _) = serve(builder, AgentConfig::new(sleeper).timeout(SLEEP / 2)).await;
    let started = Instant::now();
    assert_eq!(said(&client.run("go").await), "awake");
    assert!(started.elapsed() >= SLEEP);
}

#[tokio::test]
async fn a_tree_has_a_limited_number_of_children_on_all_its_levels() {
    async fn agent(turn: Turn) -> AgentResult {
        let task = turn.accept();
        if task.text() == "root" {
            task.call(Call::new("middle", "", "middle")).await?;
            let middle = task.await_child("middle").await?;
            return Ok(task.complete_with(said(&middle)));
        }
        for key in 0..10_000 {
            task.call(Call::new(key.to_string(), "idle", "hi").detached()).await?;
        }
        Ok(task.complete())
    }
    let idle = AgentConfig::from(a2ad::agents::Workers::new()).tenant("idle");
    let builder = in_memory(AgentConfig::new(agent).calls("").calls("idle")).agent(idle);
    let server = Embedded::start(builder).await;
    let refusal = said(&server.client().run("root").await);
    assert!(
        refusal.contains("\"9999\"") && refusal.contains("limit of 10000 children"),
        "{refusal}"
    );
}
