//! Seeing and changing the tasks of any caller.

use futures_util::TryStreamExt;

use super::*;
use crate::support::worker::protocol::Hello;
use crate::support::worker::protocol::report::Action;
use crate::support::worker::{Worker, action};

on_each_store!(
    tasks_are_listed_across_callers_and_agents,
    a_failures_cause_is_kept_for_operators_alone,
    events_are_followed_live_and_name_their_attempt,
    tasks_are_canceled_retried_and_deleted_and_each_change_is_logged,
    a_retry_sends_the_same_request_and_runs_once_whatever_it_is_answered_with,
    a_parent_and_its_child_name_each_other_and_the_child_outlasts_a_delete,
);

async fn tasks_are_listed_across_callers_and_agents(store: &str) {
    let config = "demo = true\n[agents.other]\ndemo = true";
    let server = setup(store, &["--config", "a2ad.toml", "--dedupe"])
        .file("a2ad.toml", config)
        .start()
        .await;
    let (alice, bob) = (caller(&server, "alice"), caller(&server, "bob"));
    alice.send("say this makes no task").await.unwrap();
    let first = alice.run(in_context("trip", "hi")).await.id;
    let failed = bob.run("fail").await.id;
    // The filters by time need a millisecond between two tasks.
    let third = bob.tenant("other").run(in_context("trip", "sleep 5")).await.id;
    let time = details(&server, &third).await.summary.unwrap().update_time;
    let asking = alice.run("ask").await.id;
    let all = TaskFilter::default;
    for (filter, expected) in [
        (all(), &[&asking, &third, &failed, &first][..]),
        (
            TaskFilter {
                states: vec![TaskState::Failed.into(), TaskState::InputRequired.into()],
                ..all()
            },
            &[&asking, &failed],
        ),
        (TaskFilter { agent: Some("other".into()), ..all() }, &[&third]),
        (
            TaskFilter { agent: Some("".into()), caller: Some("key:bob".into()), ..all() },
            &[&failed],
        ),
        (TaskFilter { context_id: Some("trip".into()), ..all() }, &[&third, &first]),
        (TaskFilter { updated_after: time, ..all() }, &[&asking, &third]),
        (TaskFilter { updated_before: time, ..all() }, &[&failed, &first]),
    ] {
        assert_eq!(Vec::from_iter(&listed(&server, filter.clone()).await), expected, "{filter:?}");
    }
    for filter in [
        TaskFilter { caller: Some("bob".into()), ..all() },
        TaskFilter { context_id: Some("a\0b".into()), ..all() },
        TaskFilter { states: vec![99], ..all() },
    ] {
        let request = ListTasksRequest { filter: Some(filter), ..Default::default() };
        assert_eq!(
            admin(&server).list_tasks(request).await.unwrap_err().code(),
            Code::InvalidArgument
        );
    }
}

async fn a_failures_cause_is_kept_for_operators_alone(store: &str) {
    let config = r#"
        exec = "yes noise | head -c 3000000 >&2; echo 'KeyError: private' >&2; exit 3"
        [agents.remote]
        allow-worker = ["key:bob"]"#;
    let server = setup(store, &["--config", "a2ad.toml"]).file("a2ad.toml", config).start().await;
    let alice = caller(&server, "alice");
    let hello =
        Hello { agent: "remote".into(), slots: 1, name: "box-1".into(), ..Default::default() };
    let mut worker = Worker::connect(alice.channel(), "bob-secret", hello).await.unwrap();
    let fail = async {
        let turn = worker.turn().await;
        worker.report(&turn, [action(Action::Error("Traceback\nKeyError: private".into()))]);
    };
    let remote = alice.tenant("remote");
    let tasks = [alice.run("hi").await, tokio::join!(remote.run("hi"), fail).0];
    let cluster = admin(&server).get_cluster(GetClusterRequest {}).await.unwrap().into_inner();
    assert_eq!(
        (&*cluster.agents[1].workers[0].name, cluster.agents[0].takes_workers),
        ("box-1", false)
    );

    let server = server.crash_and_restart().await;
    for (task, agent) in tasks.iter().zip(["", "remote"]) {
        let TaskDetails { cause, title, status_text, .. } = details(&server, &task.id).await;
        assert!(cause.ends_with("\nKeyError: private") && cause.len() <= 16 << 10, "{cause:.100}");
        assert_eq!((&*title, status_text), ("hi", said(task)));
        let mut events = caller(&server, "alice")
            .tenant(agent)
            .header("last-event-id", 1)
            .subscribe(&task.id)
            .await
            .unwrap();
        let seen =
            format!("{task:?}{:?}{:?}", events.task().await, events.try_rest().await.unwrap());
        assert!(!seen.contains("private"), "{seen}");
    }
}

async fn events_are_followed_live_and_name_their_attempt(store: &str) {
    let program = "echo run; until [ -e go ]; do sleep 0.05; done";
    let server =
        setup(store, &["--exec", program, "--max-attempts", "2", "--lease", "1s"]).start().await;
    let id = caller(&server, "alice").start("hi").await.id;
    caller(&server, "alice").until(&id, |task| !task.artifacts.is_empty()).await;
    let server = server.crash_and_restart().await;
    let read =
        |after_sequence, follow| ReadEventsRequest { id: id.clone(), after_sequence, follow };
    let live = admin(&server).read_events(read(0, true)).await.unwrap().into_inner();
    std::fs::write(server.setup.path("go"), "").unwrap();
    let events: Vec<_> = within("the task's end", live.try_collect()).await.unwrap();
    assert!(events.iter().map(|it| it.sequence).eq(1..=events.len() as i64));
    let (first, last) = (&events[2], events.last().unwrap());
    assert_eq!((first.attempt, last.attempt), (1, 2));
    assert_eq!(brief(last.update.as_ref().unwrap().payload.as_ref().unwrap()), "Completed");

    let stored = admin(&server).read_events(read(2, false)).await.unwrap().into_inner();
    assert_eq!(stored.try_collect::<Vec<_>>().await.unwrap(), events[2..]);
    assert_eq!(details(&server, &id).await.summary.unwrap().attempts, 2);
}

async fn tasks_are_canceled_retried_and_deleted_and_each_change_is_logged(store: &str) {
    let server = setup(store, &["--dedupe"]).start().await;
    let alice = caller(&server, "alice");
    let (running, failed) = (alice.start("sleep 600000").await, alice.run("fail").await);
    server.logged("the agent declared that the task has failed").await;

    let results = admin(&server)
        .retry_tasks(naming(&[&running, &failed]))
        .await
        .unwrap()
        .into_inner()
        .results;
    assert!(results[0].error.contains("has not ended"), "{results:?}");
    assert_eq!(Code::from(results[0].error_code), Code::FailedPrecondition);
    let again = alice.settled(&results[1].new_task_id).await;
    assert_eq!((&again.context_id, again.history[0].text()), (&failed.context_id, "fail".into()));
    assert_eq!(again.history[0].reference_task_ids, [&*failed.id]);
    assert_eq!(details(&server, &again.id).await.retry_of, failed.id);
    assert_eq!(alice.get(&failed.id).await.unwrap(), failed);
    assert_eq!(details(&server, &failed.id).await.retried_as, again.id);
    let repeat = admin(&server)
        .retry_tasks(naming(&[&failed]))
        .await
        .unwrap()
        .into_inner()
        .results
        .remove(0);
    assert_eq!((repeat.was_retried_before, repeat.new_task_id), (true, again.id));
    assert!(crate::damage::verify(&server.setup).await.0);

    let results = admin(&server)
        .cancel_tasks(naming(&[&running, &failed]))
        .await
        .unwrap()
        .into_inner()
        .results;
    assert!(
        results[0].error.is_empty() && results[1].error.contains("already ended"),
        "{results:?}"
    );
    assert_eq!(alice.get(&running.id).await.unwrap().state(), TaskState::Canceled);
    assert!(server.logged("the task was canceled").await.contains(&running.id));

    let asking = alice.run("ask").await;
    for code in [Code::Ok, Code::NotFound] {
        let results = admin(&server)
            .delete_tasks(naming(&[&asking, &failed]))
            .await
            .unwrap()
            .into_inner()
            .results;
        assert!(results.iter().all(|it| Code::from(it.error_code) == code), "{results:?}");
    }
    assert_eq!(alice.list(serde_json::json!({})).await.unwrap().total_size, 2);
    for change in ["retried", "canceled", "deleted"] {
        assert!(server.logged(&format!("an operator {change} a task")).await.contains("key:root"));
    }
}

async fn a_parent_and_its_child_name_each_other_and_the_child_outlasts_a_delete(store: &str) {
    let server = setup(store, &["--config", "a2ad.toml"]).file("a2ad.toml", PLANNER).start().await;
    let (parent, child) = family(&server, &caller(&server, "alice"), "ask").await;
    caller(&server, "alice").tenant("demo").settled(&child).await;
    assert_eq!(details(&server, &child).await.parent_id, parent.id);
    let request = ChangeTasksRequest { ids: vec![child], ..Default::default() };
    let refusal =
        admin(&server).delete_tasks(request).await.unwrap().into_inner().results.remove(0);
    assert!(refusal.error.contains("its parent still needs it"), "{refusal:?}");
    let child = details(&server, &parent.id).await.children.remove(0);
    assert_eq!(
        (&*child.key, &*child.agent, child.state()),
        ("k", "demo", TaskState::InputRequired)
    );

    // The parent's agent is gone after this restart, and its task can still be ended.
    let server = server.kill().await.file("a2ad.toml", "[agents.demo]\ndemo = true").start().await;
    let both = ChangeTasksRequest { ids: vec![child.task_id, parent.id], ..Default::default() };
    let results = admin(&server).delete_tasks(both).await.unwrap().into_inner().results;
    assert!(results.iter().all(|it| it.error.is_empty()), "{results:?}");
}

async fn a_retry_sends_the_same_request_and_runs_once_whatever_it_is_answered_with(store: &str) {
    let program = r#"read -r turn; echo "$turn" >> turns
        case $turn in *retryOf*direct* | *direct*retryOf*) echo '{"message":{"parts":[{"text":"done"}]}}' ;; *) exit 1 ;; esac"#;
    let server = setup(store, &["--exec-json", program, "--dedupe=false"]).start().await;
    let turns = || std::fs::read_to_string(server.setup.path("turns")).unwrap();
    for (text, runs) in [("task", 2), ("direct", 4)] {
        let mut request = a2ad::proto::SendMessageRequest::from(a2ad::proto::Message::user(text));
        request.metadata = Some([("dryRun", true)].into_iter().collect());
        request.configuration.get_or_insert_default().accepted_output_modes =
            vec!["text/csv".into()];
        let failed = caller(&server, "alice").run(request).await;

        let retry = async || {
            let response = admin(&server).retry_tasks(naming(&[&failed])).await.unwrap();
            response.into_inner().results.remove(0)
        };
        let mut results = futures_util::future::join_all((0..6).map(|_| retry())).await;
        results.push(retry().await);
        assert!(
            results
                .iter()
                .all(|it| it.error.is_empty() && it.new_task_id == results[0].new_task_id)
        );
        assert_eq!(results.iter().filter(|it| !it.was_retried_before).count(), 1, "{results:?}");
        eventually("the retry to run", async || (turns().lines().count() >= runs).then_some(()))
            .await;
        assert_eq!(turns().matches(r#""dryRun":true"#).count(), runs);
        assert_eq!(turns().matches("text/csv").count(), runs);
    }
}
