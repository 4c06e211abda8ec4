//! Which callers may be workers, and what one gets after it has lost that right.

use super::*;
use crate::withdrawal::replace_keys;

#[tokio::test]
async fn a_whole_scheme_can_be_allowed_as_workers() {
    let setup = Setup::new(&["--api-keys", "keys", "--allow-worker", "key:*"]).file("keys", KEYS);
    let server = setup.start().await;
    let mut worker = connect(&server, 1).await;
    let id = caller(&server, "alice").start("hi").await.id;
    assert_eq!(worker.turn().await.task_id, id);
}

#[tokio::test]
async fn a_worker_whose_key_is_removed_gets_no_turn_even_in_a_slot_that_it_lends() {
    for is_draining_already in [false, true] {
        let config = "calls = ['', 'slow']\n[agents.slow]\ndemo = true";
        let setup = setup(&["--config", "a2ad.toml", "--allow-worker", "key:bob"]);
        let server = setup.file("a2ad.toml", config).start().await;
        let alice = caller(&server, "alice");
        let mut worker = connect(&server, 1).await;
        let id = alice.start("parent").await.id;
        let parent = worker.turn().await;
        let call = |key: &str, agent: &str| {
            let message = Some(Message::user("sleep 600000"));
            let call =
                protocol::Call { key: key.into(), agent: agent.into(), message, detached: false };
            action(Action::Call(call))
        };
        worker.report(&parent, [call("a", "slow"), action(Action::AwaitChild("a".into()))]);
        worker.send(FromWorker { draining: is_draining_already, ..Default::default() });

        // The first worker's key is gone for a whole interval between checks before this one is refused.
        let keys = |more: &str| format!("alice alice-key\nbob bob-key\n{more}");
        replace_keys(&server, &keys("fleet spare-key"));
        let connect_as = async |key: &str| {
            let hello = Hello { slots: 1, ..Default::default() };
            Worker::connect(server.client().channel(), key, hello).await.ok()
        };
        let mut spare = eventually("the spare key", async || connect_as("spare-key").await).await;
        replace_keys(&server, &keys(""));
        assert_eq!(spare.ending().await, Code::Unauthenticated);

        worker.report(&parent, [call("b", "")]);
        let has_child = async || (alice.list(json!({})).await.ok()?.total_size == 2).then_some(());
        eventually("the child", has_child).await;
        let mut other = connect_as("bob-key").await.unwrap();
        assert_eq!(other.turn().await.attempt, 1);
        worker.report(&parent, [finished()]);
        assert_eq!(alice.settled(&id).await.state(), TaskState::Completed);
        while let order @ (Order::Turn(_) | Order::Stop(_) | Order::SettledChild(_)) =
            worker.next().await
        {
            assert!(!matches!(order, Order::Turn(_)), "{order:?}");
        }
    }
}

#[tokio::test]
async fn a_turn_whose_child_only_its_withdrawn_worker_could_run_is_cut_short() {
    let setup = setup(&["--config", "a2ad.toml", "--lease", SHORT_LEASE]);
    let server = setup.file("a2ad.toml", "calls = ['']").start().await;
    let alice = caller(&server, "alice");
    let mut worker = connect(&server, 1).await;
    let id = alice.start("parent").await.id;
    let parent = worker.turn().await;
    // The first worker's key is gone for a whole interval between checks before the spare is refused.
    replace_keys(&server, "alice alice-key\nfleet spare-key");
    let connect_spare = async || {
        let hello = Hello { slots: 1, ..Default::default() };
        Worker::connect(server.client().channel(), "spare-key", hello).await.ok()
    };
    let mut spare = eventually("the spare key", connect_spare).await;
    replace_keys(&server, "alice alice-key");
    assert_eq!(spare.ending().await, Code::Unauthenticated);

    let call = protocol::Call { key: "a".into(), message: Some("hi".into()), ..Default::default() };
    worker.report(&parent, [action(Action::Call(call)), action(Action::AwaitChild("a".into()))]);
    assert_has(&said(&alice.settled(&id).await), "worker stopped");
    assert!(matches!(worker.next().await, Order::Stop(_)));
    assert_eq!(worker.ending().await, Code::Unauthenticated);
}
