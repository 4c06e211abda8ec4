//! Erasing a caller or a context.

use serde_json::{Value as Json, json};

use super::*;

on_each_store!(
    a_caller_is_erased_and_nobody_else,
    a_context_is_erased_with_its_descendants,
    one_callers_context_is_erased_and_not_anothers_of_the_same_id,
    descendants_are_erased_although_their_ancestors_were_deleted,
    a_turn_that_has_read_the_memory_cannot_write_it_back,
);

/// Nothing in this repeats, so it is stored as it is.
const MARKER: &str = "q7Zp0xK4mW9bT2vY";

fn subject(caller: Option<&str>, context_id: Option<&str>) -> PurgeRequest {
    PurgeRequest {
        caller: caller.map(Into::into),
        context_id: context_id.map(Into::into),
        dry_run: false,
    }
}

/// Returns the counts of tasks, memories, webhooks and dedupe records.
async fn purge(server: &Daemon, subject: &PurgeRequest, dry_run: bool) -> [i64; 4] {
    let request = PurgeRequest { dry_run, ..subject.clone() };
    let erased = admin(server).purge(request).await.unwrap().into_inner();
    [erased.tasks, erased.memories, erased.webhooks, erased.dedupe_records]
}

fn is_in_files(server: &Daemon, text: &str) -> bool {
    let has = |file| {
        std::fs::read(server.setup.path(file))
            .is_ok_and(|it| String::from_utf8_lossy(&it).contains(text))
    };
    has("a2ad.db") || has("a2ad.db-wal")
}

async fn a_caller_is_erased_and_nobody_else(store: &str) {
    let server = setup(store, &["--config", "a2ad.toml", "--dedupe"])
        .file("a2ad.toml", PLANNER)
        .start()
        .await;
    let (alice, bob, receiver) =
        (caller(&server, "alice"), caller(&server, "bob"), Receiver::start().await);
    let (parent, _) = family(&server, &alice, MARKER).await;
    let hook = json!({"taskId": parent.id, "url": receiver.url("/"), "token": MARKER});
    alice.call::<Json>("CreateTaskPushNotificationConfig", hook).await.unwrap();
    alice.tenant("demo").send(&*format!("say {MARKER}")).await.unwrap();
    let kept = bob.tenant("demo").run("hi").await;
    assert_eq!(is_in_files(&server, MARKER), store.starts_with("sqlite"));

    let subject = subject(Some("key:alice"), None);
    assert_eq!(purge(&server, &subject, true).await, [3, 1, 1, 2]);
    assert_eq!(alice.get(&parent.id).await.unwrap().state(), TaskState::Working);
    assert_eq!(purge(&server, &subject, false).await, [3, 1, 1, 2]);
    assert_eq!(purge(&server, &subject, true).await, [0; 4]);
    assert!(!is_in_files(&server, MARKER) && !is_in_files(&server, "key:alice"));
    assert!(server.logged("an operator began a purge").await.contains("key:root"));

    let server = server.crash_and_restart().await;
    assert_eq!(listed(&server, TaskFilter::default()).await, [&*kept.id]);
    assert!(crate::damage::verify(&server.setup).await.0);
}

async fn a_context_is_erased_with_its_descendants(store: &str) {
    let server = setup(store, &["--config", "a2ad.toml"]).file("a2ad.toml", PLANNER).start().await;
    let alice = caller(&server, "alice");
    let (parent, child) = family(&server, &alice, "sleep 600000").await;
    let kept = alice.tenant("demo").run("hi").await;

    let context_id = details(&server, &child).await.summary.unwrap().context_id;
    let refusal = admin(&server).purge(subject(None, Some(&context_id))).await.unwrap_err();
    assert!(refusal.message().contains("1 are left"), "{refusal}");
    // The retry is in the child's context, and has the child's message.
    admin(&server)
        .retry_tasks(ChangeTasksRequest { ids: vec![child], ..Default::default() })
        .await
        .unwrap();
    assert_eq!(purge(&server, &subject(None, Some(&parent.context_id)), false).await, [3, 1, 0, 2]);
    assert_eq!(listed(&server, TaskFilter::default()).await, [kept.id]);
}

async fn one_callers_context_is_erased_and_not_anothers_of_the_same_id(store: &str) {
    let server = setup(store, &["--config", "a2ad.toml"]).file("a2ad.toml", PLANNER).start().await;
    let (alice, bob) = (caller(&server, "alice"), caller(&server, "bob"));
    let (parent, _) = family(&server, &alice, "hi").await;
    family(&server, &alice, "hi").await;
    let context = Some(&*parent.context_id);
    let bobs = bob.start(in_context(&parent.context_id, "plan")).await;
    eventually("bob's memory", async || {
        (purge(&server, &subject(Some("key:bob"), context), true).await == [2, 1, 0, 1])
            .then_some(())
    })
    .await;

    // An empty name must not widen the purge.
    for request in
        [subject(None, None), subject(Some(""), context), subject(Some("key:alice"), Some(""))]
    {
        assert_eq!(admin(&server).purge(request).await.unwrap_err().code(), Code::InvalidArgument);
    }
    assert_eq!(purge(&server, &subject(Some("key:alice"), context), false).await, [2, 1, 0, 1]);
    assert_eq!(alice.get(&parent.id).await.unwrap_err().code, Code::NotFound);
    assert_eq!(bob.get(&bobs.id).await.unwrap().state(), TaskState::Working);
    for left in [subject(None, context), subject(Some("key:alice"), None)] {
        assert_eq!(purge(&server, &left, true).await, [2, 1, 0, 1]);
    }
}

/// The default agent calls `middle`, which calls `demo`, and both then wait for ever.
const GRANDPARENT: &str = r#"
calls = ["middle"]
exec-json = """printf '%s\n' '{"call":{"key":"k","agent":"middle","message":{"parts":[{"text":"hi"}]},"detached":true}}' '{"wait":{"seconds":600}}'"""
[agents.middle]
calls = ["demo"]
exec-json = """printf '%s\n' '{"call":{"key":"k","agent":"demo","message":{"parts":[{"text":"ask"}]},"detached":true}}' '{"wait":{"seconds":600}}'"""
[agents.demo]
demo = true
"#;

async fn descendants_are_erased_although_their_ancestors_were_deleted(store: &str) {
    let setup = setup(store, &["--config", "a2ad.toml"]).file("a2ad.toml", GRANDPARENT);
    let server = setup.start().await;
    let child_of = async |id: &str| {
        let child = async || Some(details(&server, id).await.children.pop()?.task_id);
        eventually("a child", child).await
    };
    let mut leaves = Vec::new();
    for name in ["alice", "bob"] {
        let root = caller(&server, name).start(in_context("talk", "go")).await.id;
        let middle = child_of(&root).await;
        leaves.push(child_of(&middle).await);
        // A detached child can be deleted while its parent lives.
        for id in [middle, root] {
            let deleted = admin(&server)
                .delete_tasks(ChangeTasksRequest { ids: vec![id], ..Default::default() })
                .await;
            assert_eq!(deleted.unwrap().into_inner().results[0].error, "");
        }
    }
    assert_eq!(purge(&server, &subject(None, Some("tal")), false).await[0], 0);
    assert_eq!(purge(&server, &subject(Some("key:alice"), Some("talk")), false).await[0], 1);
    assert_eq!(listed(&server, TaskFilter::default()).await, leaves[1..]);
    assert!(crate::damage::verify(&server.setup).await.0);
    assert_eq!(purge(&server, &subject(None, Some("talk")), false).await[0], 1);
}

/// Remembers something, but waits first while the file `hold` exists.
const REMEMBERS: &str = r#"cat > input; echo $$ > pid; while [ -e hold ]; do touch held; sleep 0.05; done
    echo '{"memory":{"name":"Ada"},"message":{"parts":[{"text":"noted"}]}}'"#;

/// On PostgreSQL the purge goes through another replica than the one that runs the turn.
async fn a_turn_that_has_read_the_memory_cannot_write_it_back(store: &str) {
    let setup = setup(store, &["--exec-json", REMEMBERS]);
    let server = setup.start().await;
    let other = if store.starts_with("sqlite") { None } else { Some(setup.start().await) };
    let alice = caller(&server, "alice");
    for subject in [subject(Some("key:alice"), None), subject(None, Some("talk"))] {
        alice.send(in_context("talk", "hi")).await.unwrap();
        std::fs::write(setup.path("hold"), "").unwrap();
        let erase = async {
            eventually("the turn to begin", async || setup.path("held").exists().then_some(()))
                .await;
            purge(other.as_ref().unwrap_or(&server), &subject, false).await;
            crate::exec::gone(&std::fs::read_to_string(setup.path("pid")).unwrap()).await;
        };
        let (answer, ()) = tokio::join!(alice.try_run(in_context("talk", "more")), erase);
        match answer {
            Ok(task) => assert_eq!(task.state(), TaskState::Failed),
            Err(gone) => assert_eq!(gone.code, Code::NotFound),
        }
        assert_eq!(purge(&server, &subject, true).await, [0; 4]);
        for file in ["hold", "held"] {
            std::fs::remove_file(setup.path(file)).unwrap();
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_subscriber_on_another_replica_learns_that_its_task_is_gone() {
    let database = Database::new().await;
    let setup = setup(&database.url, &[]);
    let (here, there) = tokio::join!(setup.start(), setup.start());
    let mut streams = Vec::new();
    for text in ["ask", "sleep 600000"].repeat(5) {
        let task = caller(&there, "alice").start(text).await;
        let mut events = caller(&here, "alice").subscribe(&task.id).await.unwrap();
        events.task().await;
        streams.push(events);
        admin(&there).delete_tasks(naming(&[&task])).await.unwrap();
    }
    for events in streams {
        match events.try_rest().await {
            Ok(events) => assert_eq!(brief(events.last().unwrap()), "Canceled"),
            Err(gone) => assert_eq!(gone.reason, "TASK_NOT_FOUND"),
        }
    }
}
