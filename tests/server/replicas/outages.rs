//! A database that crashes, falls silent or loses its answers.

use super::*;

async fn refuses_everything(server: &Daemon, id: &str) {
    until_ready(server, false).await;
    for client in BINDINGS.map(|binding| server.over(binding)) {
        let failures = [
            client.send("hi").await.err(),
            client.get(id).await.err(),
            client.cancel(id).await.err(),
            client.list(json!({})).await.err(),
        ];
        assert_eq!(failures.map(|it| it.map(|it| it.code)), [Some(Code::Unavailable); 4]);
    }
    assert!(http().get(server.url("/healthz")).send().await.unwrap().status().is_success());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_turn_goes_on_through_a_crash_of_the_database() {
    let database = Database::alone().await;
    for url in [database.url.clone(), database.pooled()] {
        let [owner, other] = several(&replica(&url, &[])).await;
        let id = begun(&owner, "stream 150 20").await;
        let near = owner.client().subscribe(&id).await.unwrap();
        let far = other.client().subscribe(&id).await.unwrap();
        let crash = database.crash();
        refuses_everything(&owner, &id).await;
        refuses_everything(&other, &id).await;
        drop(crash);

        assert_eq!([streamed(near).await, streamed(far).await], [chunks(150), chunks(150)]);
        until_ready(&other, true).await;
        assert_eq!(output(&other.client().run("again").await), "again");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_silent_database_gives_an_error_and_not_a_hang() {
    let database = Database::new().await;
    let wire = Wire::to(&database).await;
    let server = replica(&wire.url, &[]).start().await;
    let id = begun(&server, "stream 100 20").await;
    let events = server.client().subscribe(&id).await.unwrap();
    wire.set(Some(Fault::Silence));
    assert_eq!(server.client().send("hi").await.unwrap_err().code, Code::Unavailable);
    refuses_everything(&server, &id).await;
    assert!(server.logged("cannot renew the lease").await.contains("database"));

    wire.set(None);
    assert_eq!(streamed(events).await, chunks(100));
    until_ready(&server, true).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_subscriber_outlasts_reads_that_fail() {
    let database = Database::new().await;
    let wire = Wire::to(&database).await;
    let owner = replica(&database.url, &[]).start().await;
    let other = replica(&wire.url, &[]).start().await;
    let id = begun(&owner, "stream 150 20").await;
    let events = other.client().subscribe(&id).await.unwrap();
    wire.set(Some(Fault::CutReads));
    wire.record("a2ad_read(", 4).await;

    wire.set(None);
    assert_eq!(streamed(events).await, chunks(150));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_commit_whose_answer_is_lost_counts_once() {
    let database = Database::new().await;
    let wire = Wire::to(&database).await;
    let server = replica(&wire.url, &[]).start().await;
    let client = server.client();
    wire.set(Some(Fault::LostAnswers));
    assert_eq!(streamed(client.stream("stream 30 10").await.unwrap()).await, chunks(30));
    let answered = client.run(answer_to(&client.run("ask").await, "this")).await;
    assert_eq!(history(&answered), ["ask", "What should I echo?", "this"]);
    // Each of the three messages takes a commit, and timing decides how many more there are.
    assert!(wire.strikes() >= 3);

    let page = client.list(json!({"includeArtifacts": true})).await.unwrap();
    let outputs = Vec::from_iter(page.tasks.iter().map(output));
    assert_eq!((page.total_size, outputs), (2, vec!["this".into(), chunks(30)]));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_message_that_another_replica_runs_while_its_commit_is_unanswered_counts_once() {
    use crate::support::worker::protocol::Hello;
    use crate::support::worker::{Worker, event};

    for dedupe in ["--dedupe=true", "--dedupe=false"] {
        let database = Database::new().await;
        let wire = Wire::to(&database).await;
        let flags = ["--allow-worker", "anonymous", dedupe];
        let without_worker = replica(&wire.url, &flags).start().await;
        let other = replica(&database.url, &flags).start().await;
        let hello = Hello { slots: 1, ..Default::default() };
        let mut worker = Worker::connect(other.client().channel(), "none", hello).await.unwrap();
        let client = without_worker.client();

        let mut message = Message::user("refund");
        for messages in 1..=2 {
            wire.set(Some(Fault::HeldAnswer));
            let ask = async {
                let turn = worker.turn().await;
                let state = TaskState::InputRequired.into();
                let status = Some(TaskStatus { state, ..Default::default() });
                let update = TaskStatusUpdateEvent { status, ..Default::default() };
                worker.report(&turn, [event(Payload::StatusUpdate(update))]);
                other.client().until(&turn.task_id, |it| it.state().is_interrupted()).await;
                wire.set(None);
            };
            let (task, ()) = tokio::join!(client.run(message), ask);
            assert_eq!((task.history.len(), &task.metadata), (messages, &None));
            assert_eq!(client.list(json!({})).await.unwrap().tasks, std::slice::from_ref(&task));
            message = answer_to(&task, "yes");
        }
    }
}
