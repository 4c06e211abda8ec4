//! Any replica answers any call about any task.

use futures_util::future::join_all;

use super::*;

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_task_is_asked_on_one_replica_answered_on_another_and_followed_on_all() {
    let database = Database::new().await;
    for url in [database.pooled(), database.url.clone()] {
        let (servers, mut receiver) = (several(&replica(&url, &[])).await, Receiver::start().await);
        let [a, b, c] = &servers;
        let asked = a.client().run("ask").await;
        add_webhook(c, &asked.id, &receiver).await;
        let clients = [0, 1, 2].map(|n| servers[n].over(BINDINGS[n]));
        let streams = join_all(clients.iter().map(|client| client.subscribe(&asked.id))).await;
        let done = b.client().run(answer_to(&asked, "this")).await;

        for (client, events) in clients.iter().zip(streams) {
            let expected = ["task InputRequired", "Working", "artifact this", "Completed"];
            assert_eq!(events.unwrap().rest().await, expected);
            assert_eq!(client.get(&asked.id).await.unwrap(), done);
            let filter = json!({"contextId": done.context_id, "includeArtifacts": true});
            assert_eq!(client.list(filter).await.unwrap().tasks, std::slice::from_ref(&done));
        }
        for expected in 4..=6 {
            assert_eq!(sequence(&receiver.next().await), expected);
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_stream_resumes_on_each_replica_in_turn_with_nothing_lost_or_doubled() {
    let database = Database::new().await;
    let servers = several::<3>(&replica(&database.url, &[])).await;
    let id = servers[0].client().start("stream 60 10").await.id;
    let (mut last, mut text) = (1, String::new());
    for server in servers.iter().cycle() {
        let client = server.over(Binding::Rest).header("last-event-id", last);
        let mut events = client.subscribe(&id).await.unwrap();
        assert_eq!(output(&events.task().await), text);
        for _ in 0..8 {
            let Some((seq, event)) = events.try_next().await.unwrap() else {
                return assert_eq!(text, chunks(60));
            };
            last += 1;
            assert_eq!(seq, Some(last));
            if let Payload::ArtifactUpdate(update) = event {
                text += &update.artifact.unwrap().text();
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn of_answers_on_every_replica_at_once_exactly_one_runs() {
    let agent = r#"read -r turn; case $turn in
        *\"task\":*) echo "answer $$" >> runs; until [ -e go ]; do sleep 0.05; done ;;
        *) echo '{"statusUpdate":{"status":{"state":"TASK_STATE_INPUT_REQUIRED"}}}' ;;
        esac"#;
    let database = Database::new().await;
    let setup = replica(&database.url, &["--exec-json", agent]);
    let servers = several::<3>(&setup).await;
    let clients = servers.each_ref().map(Daemon::client);
    let mut tasks = Vec::new();
    for _ in 0..5 {
        let task = clients[0].run("hi").await;
        // The second round finds the task working.
        for winners in [1, 0] {
            let answers = clients.iter().map(|client| client.try_start(answer_to(&task, "me")));
            let refusals: Vec<_> =
                join_all(answers).await.into_iter().filter_map(Result::err).collect();
            assert_eq!(refusals.len(), 3 - winners);
            assert!(refusals.iter().all(|it| it.reason == "UNSUPPORTED_OPERATION"), "{refusals:?}");
        }
        tasks.push(task.id);
    }
    open_gate(&setup);
    for id in &tasks {
        assert_eq!(history(&clients[1].settled(id).await), ["hi", "me"]);
    }
    assert_eq!(runs(&setup, "answer").len(), 5);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_message_repeated_on_every_replica_runs_once() {
    let database = Database::new().await;
    let setup = replica(&database.pooled(), &["--exec", GATED, "--dedupe"]);
    let (servers, message) = (several::<3>(&setup).await, Message::user("once"));
    let clients = servers.each_ref().map(Daemon::client);
    let repeats = || clients.iter().cycle().take(9);
    let started = join_all(repeats().map(|client| client.start(message.clone()))).await;
    let waiting = join_all(repeats().map(|client| client.run(message.clone())));
    let (done, ()) = tokio::join!(waiting, async { open_gate(&setup) });
    assert!(started.iter().all(|task| task.id == done[0].id));
    assert!(done.iter().all(|task| *task == done[0] && output(task) == "begun\nended\n"));
    assert_eq!(runs(&setup, "once").len(), 1);
    assert_eq!(clients[2].list(json!({})).await.unwrap().total_size, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_cancel_stops_a_silent_agent_on_another_replica() {
    let database = Database::new().await;
    let setup = replica(&database.url, &["--exec", GATED]);
    let [owner, other] = several(&setup).await;
    let id = begun(&owner, "quiet").await;
    let events = owner.client().subscribe(&id).await.unwrap();
    let canceled = other.client().cancel(&id).await.unwrap();
    ended(runs(&setup, "quiet")[0]).await;
    assert_eq!(events.rest().await, ["task Working", "Canceled"]);
    assert_eq!(owner.client().cancel(&id).await.unwrap(), canceled);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_cancel_beats_an_agent_that_never_stops_writing() {
    let database = Database::new().await;
    let [owner, other] = several(&replica(&database.url, &[])).await;
    for _ in 0..5 {
        let mut events = owner.client().stream("stream 100000 1").await.unwrap();
        let id = events.task().await.id;
        let canceled = other.client().cancel(&id).await.unwrap();
        assert_eq!(events.rest().await.last().unwrap(), "Canceled");
        assert_eq!(owner.client().get(&id).await.unwrap(), canceled);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn of_a_cancel_and_a_completion_on_two_replicas_one_wins_for_good() {
    let database = Database::new().await;
    let servers = several::<2>(&replica(&database.url, &[])).await;
    let [owner, other] = servers.each_ref().map(Daemon::client);
    for millis in 0..30 {
        let id = owner.start(&*format!("sleep {millis}")).await.id;
        let told = match other.cancel(&id).await {
            Ok(task) => task.state(),
            Err(refusal) => {
                assert_eq!(refusal.reason, "TASK_NOT_CANCELABLE");
                TaskState::Completed
            }
        };
        assert_eq!(owner.get(&id).await.unwrap().state(), told);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_webhook_replaced_on_another_replica_inherits_what_is_due() {
    let database = Database::new().await;
    let [a, b] = several(&replica(&database.url, &[])).await;
    let (mut old, mut new) = (Receiver::start().await, Receiver::start().await);
    let task = a.client().run("ask").await;
    add_webhook(&a, &task.id, &old).await;
    a.client().run(answer_to(&task, "this")).await;
    let held = old.next().await;
    add_webhook(&b, &task.id, &new).await;
    held.answer(200, "");
    // The task has ended, so the replacement awaits a claim, and nothing may be sent before that.
    b.logged("taking over").await;
    for expected in 4..=6 {
        assert_eq!(sequence(&new.next().await), expected);
    }
    assert!(old.is_idle());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn retention_removes_finished_tasks_whole_and_keeps_totals_exact() {
    let database = Database::new().await;
    let args = ["--retain", "1s", "--dedupe", "--dedupe-window", "1s"];
    let [a, b] = several(&replica(&database.pooled(), &args)).await;
    let waiting = a.client().run("ask").await;
    let clients = [a.client(), b.client()];
    let done = join_all(clients.iter().cycle().take(40).map(|client| client.run("hi"))).await;
    b.client().send("say no task").await.unwrap();

    database
        .until("count(*) = 1 AND NOT EXISTS (SELECT FROM a2ad_dedupe_keys) FROM a2ad_tasks")
        .await;
    assert_eq!(b.client().get(&done[0].id).await.unwrap_err().reason, "TASK_NOT_FOUND");
    let page = b.client().list(json!({})).await.unwrap();
    assert_eq!((page.total_size, &page.tasks[0]), (1, &waiting));
    assert_eq!(database.sql("SELECT DISTINCT task FROM a2ad_events").await, [waiting.id]);
}
