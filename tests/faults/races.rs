//! Races too narrow for the nemesis to find.

use a2ad::proto::TaskState;
use futures_util::future::select_all;
use serde_json::json;

use crate::cluster::{Agent, Cluster};
use crate::link::Mode;
use crate::support::eventually;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run it under scripts/with-postgres"]
async fn a_claim_that_arrives_after_its_replica_gave_up_on_it_strands_no_task() {
    let cluster = Cluster::on_postgres(Agent::Demo).await;
    let [owner, heir, third] = &cluster.replicas[..] else { panic!("not three replicas") };
    third.kill().await;
    let link = heir.link.as_ref().unwrap();
    link.set(Mode::HoldingClaims);
    eventually("a claim", async || (link.held_claims() > 0).then_some(())).await;
    let task = owner.client(0).unwrap().start("sleep 3000").await;
    owner.kill().await;

    // By its next claim, the heir has found that the one before gave it nothing.
    let held = link.held_claims();
    eventually("another claim", async || (link.held_claims() > held).then_some(())).await;
    link.set(Mode::Open);
    assert_eq!(heir.client(0).unwrap().settled(&task.id).await.state(), TaskState::Completed);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run it under scripts/with-postgres"]
async fn a_task_that_a_replica_queued_and_takes_over_between_two_polls_is_not_stranded() {
    let cluster = Cluster::on_postgres(Agent::Workers).await;
    let [taker, other, first] = &cluster.replicas[..] else { panic!("not three replicas") };
    other.kill().await;
    let (link, client) = (first.link.as_ref().unwrap(), first.client(0).unwrap());
    link.set(Mode::HoldingPolls);
    // The first replica has no workers, so the turn is queued until the taker starts it.
    let task = client.start("sleep 2000").await;
    client.until(&task.id, |task| task.state() == TaskState::Working).await;
    taker.kill().await;
    eventually("a claim", async || cluster.log().contains("taking over").then_some(())).await;

    link.set(Mode::Open);
    taker.start().await;
    assert_eq!(client.settled(&task.id).await.state(), TaskState::Completed);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: run it under scripts/with-postgres"]
async fn a_subscriber_hears_of_another_replicas_write_while_calls_hold_every_connection() {
    const CONNECTIONS_FOR_CALLS: usize = 8;
    let cluster = Cluster::on_postgres(Agent::Demo).await;
    let [owner, busy, _] = &cluster.replicas[..] else { panic!("not three replicas") };
    let (link, client) = (busy.link.as_ref().unwrap(), busy.client(0).unwrap());
    let task = owner.client(0).unwrap().start("sleep 600000").await;
    let task = client.until(&task.id, |task| task.state() == TaskState::Working).await;
    let mut events = client.subscribe(&task.id).await.unwrap();
    events.task().await;

    link.set(Mode::HoldingLists);
    let lists = select_all((0..CONNECTIONS_FOR_CALLS).map(|_| Box::pin(client.list(json!({})))));
    let heard = async {
        let is_full = async || (link.held_lists() == CONNECTIONS_FOR_CALLS).then_some(());
        eventually("the lists", is_full).await;
        owner.client(0).unwrap().cancel(&task.id).await.unwrap();
        events.rest().await
    };
    tokio::select! {
        heard = heard => assert_eq!(heard.last().unwrap(), "Canceled"),
        _ = lists => panic!("the subscriber waited until a list had given up"),
    }
}
