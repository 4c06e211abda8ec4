//! Work whose replica dies, freezes or drains.

use std::cell::{Cell, RefCell};

use futures_util::future::join_all;

use super::*;

const SHORT_LEASE: [&str; 2] = ["--lease", "2s"];

async fn all_work_is_taken_over(signal: Signal) {
    let database = Database::new().await;
    let setup = replica(&database.url, &["--concurrency", "1", "--max-attempts", "2"]);
    let (owner, heir) = (setup.clone().args(&SHORT_LEASE).start().await, setup.start().await);
    let mut receiver = Receiver::start().await;
    let asked = owner.client().run("ask").await;
    add_webhook(&owner, &asked.id, &receiver).await;
    owner.client().run(answer_to(&asked, "this")).await;
    receiver.next().await.answer(200, "");
    let unanswered = receiver.next().await;
    database.until("cursor = 4 FROM a2ad_webhooks").await;

    // The heir's slot is kept busy, or it would take the queued turn at once.
    let blocker = heir.client().start("sleep 600000").await;
    heir.client().until(&blocker.id, |task| task.state() == TaskState::Working).await;
    let running = begun(&owner, "stream 200 20").await;
    let queued = owner.client().start("queued").await;
    assert_eq!(queued.state(), TaskState::Submitted);
    let streams = [&running, &queued.id].map(async |id| heir.client().subscribe(id).await.unwrap());
    let streams = join_all(streams).await;
    owner.signal(signal);
    heir.client().cancel(&blocker.id).await.unwrap();

    assert_eq!(join_all(streams.into_iter().map(streamed)).await, [chunks(200), "queued".into()]);
    for expected in sequence(&unanswered)..=6 {
        assert_eq!(sequence(&receiver.next().await), expected);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_killed_replicas_turn_queue_and_webhook_go_on_elsewhere() {
    all_work_is_taken_over(Signal::KILL).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_frozen_replicas_turn_queue_and_webhook_go_on_elsewhere() {
    all_work_is_taken_over(Signal::STOP).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn with_no_attempts_left_a_turn_fails_and_a_waiting_task_keeps_waiting() {
    let database = Database::new().await;
    let setup = replica(&database.pooled(), &[]);
    let (owner, heir) = (setup.clone().args(&SHORT_LEASE).start().await, setup.start().await);
    let (waiting, id) = (owner.client().run("ask").await, begun(&owner, "stream 2 600000").await);
    let events = heir.client().subscribe(&id).await.unwrap();
    owner.kill().await;
    let last = events.rest().await.pop().unwrap();
    assert!(last.starts_with("Failed: ") && last.contains("(1 of 1 used)"), "{last}");
    assert_eq!(output(&heir.client().run(answer_to(&waiting, "still")).await), "still");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_turn_that_outlasts_its_lease_is_left_to_its_live_owner() {
    let database = Database::new().await;
    let [owner, _other] = several(&replica(&database.url, &SHORT_LEASE)).await;
    assert_eq!(owner.client().run("sleep 6000").await.state(), TaskState::Completed);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_replica_that_wakes_late_stops_its_agents_writes_nothing_and_serves_again() {
    let database = Database::new().await;
    // The second of its agents speaks while the replica is frozen.
    let agent = GATED.replace("echo begun", r#"echo begun
        if [ "$word" = loud ]; then until [ -e speak ]; do sleep 0.05; done; echo stale; touch spoke; fi"#);
    let setup = replica(&database.url, &["--exec", GATED, "--max-attempts", "2"]);
    let sleeper = setup.clone().args(&SHORT_LEASE).args(&["--exec", &agent]).start().await;
    let heir = setup.start().await;
    let words = ["quiet", "loud"];
    let ids = join_all(words.map(|word| begun(&sleeper, word))).await;
    let events = sleeper.client().subscribe(&ids[0]).await.unwrap();

    sleeper.signal(Signal::STOP);
    std::fs::write(setup.path("speak"), "").unwrap();
    eventually("both turns to run again", async || {
        let rerun = words.iter().all(|word| runs(&setup, word).len() == 2);
        (rerun && setup.path("spoke").exists()).then_some(())
    })
    .await;
    sleeper.signal(Signal::CONT);
    join_all(words.map(|word| ended(runs(&setup, word)[0]))).await;

    open_gate(&setup);
    assert_eq!(events.rest().await.last().unwrap(), "Completed");
    for id in &ids {
        assert_eq!(output(&heir.client().settled(id).await), "begun\nended\n");
    }
    let stale = "SELECT seq FROM a2ad_events WHERE position('stale' IN body) > 0";
    assert_eq!(database.sql(stale).await, [""; 0]);
    until_ready(&sleeper, true).await;
    assert_eq!(output(&sleeper.client().run("again").await), "begun\nended\n");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_replica_cut_off_in_mid_transaction_does_not_block_the_takeover() {
    let database = Database::new().await;
    let wire = Wire::to(&database).await;
    let args = ["--max-attempts", "2", "--lease", "4s"];
    let owner = replica(&wire.url, &args).start().await;
    let heir = replica(&database.url, &args).start().await;
    let id = begun(&owner, "stream 100 20").await;
    let events = heir.client().subscribe(&id).await.unwrap();
    wire.set(Some(Fault::StallInCommit));
    assert_eq!(streamed(events).await, chunks(100));
    assert_eq!(wire.strikes(), 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_drained_replica_hands_over_without_waiting_out_its_lease() {
    let database = Database::new().await;
    let args = ["--exec", GATED, "--concurrency", "1", "--max-attempts", "2", "--drain", "0s"];
    let setup = replica(&database.url, &args);
    let ([owner, heir], mut receiver) = (several(&setup).await, Receiver::start().await);
    let ids = [begun(&owner, "running").await, owner.client().start("queued").await.id];
    add_webhook(&owner, &ids[1], &receiver).await;
    owner.signal(Signal::TERM);
    assert!(owner.exit().await.success());

    open_gate(&setup);
    for id in &ids {
        assert_eq!(output(&heir.client().settled(id).await), "begun\nended\n");
    }
    assert_eq!([runs(&setup, "running").len(), runs(&setup, "queued").len()], [2, 1]);
    assert_eq!(sequence(&receiver.next().await), 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_rolling_restart_under_load_fails_no_task() {
    let database = Database::new().await;
    let args = ["--dedupe", "--max-attempts", "4", "--drain", "100ms", "--concurrency", "3"];
    let setup = replica(&database.pooled(), &args);
    let mut servers = Vec::from(several::<3>(&setup).await);
    let balancer = RefCell::new(Vec::from_iter(servers.iter().map(Daemon::client)));
    let (done, retries, over) = (Cell::new(0), Cell::new(0), Cell::new(false));

    let user = async |mut turn: usize| {
        while !over.get() {
            let message = Message::user("stream 20 20");
            let task = eventually("a replica to answer", async || {
                turn += 1;
                let client = balancer.borrow()[turn % 3].clone();
                let refused = |failure: &Failure| {
                    assert!(
                        matches!(failure.code, Code::Unavailable | Code::Unknown),
                        "{failure:?}"
                    );
                    retries.update(|n| n + 1);
                };
                client.try_run(message.clone()).await.inspect_err(refused).ok()
            })
            .await;
            assert_eq!((task.state(), output(&task)), (TaskState::Completed, chunks(20)));
            done.update(|n| n + 1);
        }
    };
    let operator = async {
        for place in 0..3 {
            let enough = done.get() + 12;
            eventually("more tasks", async || (done.get() >= enough).then_some(())).await;
            let old = servers.remove(0);
            old.signal(Signal::TERM);
            assert!(old.exit().await.success());
            servers.push(setup.start().await);
            balancer.borrow_mut()[place] = servers[2].client();
        }
        over.set(true);
    };
    tokio::join!(join_all((0..12).map(&user)), operator);
    assert!(retries.get() > 0 && setup.log().contains("outlasted the drain"));
    assert_eq!(servers[0].client().list(json!({})).await.unwrap().total_size, done.get());
}
