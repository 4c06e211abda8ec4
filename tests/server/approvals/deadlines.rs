//! A question's deadline, and answers that name their question.

use std::time::Duration;

use futures_util::future::join_all;

use super::*;

on_each_store!(
    a_deadline_wakes_the_task_through_a_kill,
    of_answers_and_a_deadline_exactly_one_wins,
    a_late_answer_is_refused_before_the_timeout_has_run,
    an_answer_that_names_a_closed_question_is_refused,
    a_retry_of_a_task_that_asked_keeps_its_terms,
);

async fn a_deadline_wakes_the_task_through_a_kill(store: &str) {
    let site = Site::start(store, &[]).await;
    site.ask(json!({"timeoutSeconds": 3600, "approvers": ["key:bob"]})).await;
    let terms = json!({"timeoutSeconds": 3});
    let task = site.ask(terms.clone()).await;
    site.operator.run("agents pause (default)").await;
    let setup = join_all(site.servers.into_iter().map(Daemon::kill)).await.remove(0);

    let site = Site::of(setup).await;
    site.operator.run("agents resume (default)").await;
    let expected = json!({
        "answeredBy": null, "wokenBy": "timeout", "wakes": 1, "attempt": 1, "caller": "key:alice",
        "checkpoint": terms, "messagePosition": 0, "data": [],
    });
    assert_eq!(site.outcome(&task.id).await, expected);
    assert_eq!(site.caller("bob").list(json!({})).await.unwrap().total_size, 1);
}

async fn of_answers_and_a_deadline_exactly_one_wins(store: &str) {
    let site = &Site::start(store, &[]).await;
    let race = async |number: u64| {
        let task =
            site.ask(json!({"timeoutSeconds": 1, "approvers": ["key:*", "key:alice"]})).await;
        // The answers are spread around the deadline.
        tokio::time::sleep(Duration::from_millis(600 + 20 * number)).await;
        let answer = async |name| (name, site.caller(name).try_start(naming(&task, "yes")).await);
        let answers = join_all(["alice", "bob", "eve"].map(answer)).await;
        let mut winners = Vec::new();
        for (name, reply) in answers {
            match reply.map_err(|it| it.code) {
                Ok(_) => winners.push(format!("key:{name}")),
                Err(code) => assert!([Code::NotFound, Code::FailedPrecondition].contains(&code)),
            }
        }
        let given = site.outcome(&task.id).await;
        assert!(winners.len() <= 1, "{winners:?}");
        assert_eq!(given["answeredBy"], json!(winners.first()));
        assert_eq!(given["wokenBy"] == "timeout", winners.is_empty());
        task.id
    };
    let mut ids = join_all((0..30).map(race)).await;
    let runs = std::fs::read_to_string(site.servers[0].setup.path("runs")).unwrap();
    let mut runs = Vec::from_iter(runs.lines());
    runs.sort_unstable();
    ids.sort_unstable();
    assert_eq!(runs, ids);
}

async fn a_late_answer_is_refused_before_the_timeout_has_run(store: &str) {
    let site = Site::start(store, &[]).await;
    let alice = site.caller("alice");
    let task = site.ask(json!({"timeoutSeconds": 4, "schema": false})).await;
    site.operator.run("agents pause (default)").await;
    let refusal = eventually("the deadline", async || {
        let refusal = alice.try_run(answer_to(&task, "yes")).await.unwrap_err();
        (refusal.code != Code::InvalidArgument).then_some(refusal)
    })
    .await;
    assert_has(&refusal.message, "the question's deadline passed at");
    assert_eq!(alice.get(&task.id).await.unwrap().state(), TaskState::InputRequired);
    site.operator.run("agents resume (default)").await;
    assert_eq!(site.outcome(&task.id).await["wokenBy"], "timeout");
}

async fn an_answer_that_names_a_closed_question_is_refused(store: &str) {
    let site = Site::start(store, &[]).await;
    let alice = site.caller("alice");
    let first = site.ask(json!({"timeoutSeconds": 3600})).await;
    let again = naming(&first, "again");
    for _ in 0..2 {
        let events = alice.stream(again.clone()).await.unwrap().rest().await;
        assert_eq!(events.last().unwrap(), "InputRequired: Refund?");
    }
    let refusal = alice.try_run(naming(&first, "yes")).await.unwrap_err();
    assert_has(&refusal.message, "not the open one");
    let unaddressed = Message { task_id: String::new(), ..naming(&first, "yes") };
    assert_eq!(alice.try_run(unaddressed).await.unwrap_err().field, "message.taskId");

    let second = alice.get(&first.id).await.unwrap();
    alice.run(naming(&second, "yes")).await;
    let given = site.outcome(&first.id).await;
    assert_eq!((&given["answeredBy"], &given["wakes"]), (&json!("key:alice"), &json!(0)));
}

async fn a_retry_of_a_task_that_asked_keeps_its_terms(store: &str) {
    let site = Site::start(store, &[]).await;
    let alice = site.caller("alice");
    let bob = site.caller("bob");
    let retry = async |task: Task| {
        alice.cancel(&task.id).await.unwrap();
        assert_eq!(bob.list(json!({})).await.unwrap().total_size, 0);
        let retried = site.operator.json(&format!("tasks retry {}", task.id)).await;
        alice.get(retried["results"][0]["newTaskId"].as_str().unwrap()).await.unwrap()
    };
    let task =
        retry(site.ask(json!({"timeoutSeconds": 3600, "approvers": ["key:bob"]})).await).await;
    let refusal = alice.try_run(naming(&task, "yes")).await.unwrap_err();
    assert_eq!(refusal.code, Code::PermissionDenied);
    assert_eq!(bob.list(json!({})).await.unwrap().tasks[0].id, task.id);
    bob.run(naming(&task, "yes")).await;
    assert_eq!(site.outcome(&task.id).await["answeredBy"], "key:bob");

    let task = retry(site.ask(json!({"timeoutSeconds": 3})).await).await;
    let given = site.outcome(&task.id).await;
    assert_eq!((&given["wokenBy"], &given["wakes"]), (&json!("timeout"), &json!(1)));
}
