//! Taking over from an owner that is gone, and listing what a replica owns.

use super::queues::queued;
use super::*;

on_each_back_end! {
    a_takeover_takes_what_is_lost_and_fences_its_old_owner,
    a_takeover_leaves_agents_that_are_not_served,
    takeovers_are_bounded_and_together_take_everything,
    a_replica_lists_what_it_owned_before_under_the_same_versions,
}

async fn a_takeover_takes_what_is_lost_and_fences_its_old_owner(site: Site) {
    let store = site.open().await;
    let gone = store.replica();
    let in_phase = |phase| {
        let turn = Some(StoredTurn::new(phase, Some(4), Some(gone)));
        create(Working, 1).with(|it| it.head.turn = turn)
    };
    let lost = store.put_all([Phase::Running, Phase::Queued, Phase::Canceling].map(in_phase)).await;
    let waiting = store.put_all([create(InputRequired, 1), queued("a", 1)]).await.remove(0);
    let due = webhook(waiting.id, "due", 1, Some(gone));
    store.put_webhook(due.clone()).await.unwrap();
    store.put_webhook(webhook(waiting.id, "finished", 1, None)).await.unwrap();
    drop(store);

    let store = site.open().await;
    store.put(running(store.replica())).await;
    let unasked = store.acquire(&slots(0)).await.unwrap();
    assert_eq!((unasked.lost, unasked.webhooks), (vec![], vec![]));
    let work = store.take_over().await;
    assert_eq!(ids(&work.lost), ids(&lost));
    assert_eq!(Vec::from_iter(work.webhooks.iter().map(|key| &*key.id)), ["due"]);
    let again = store.take_over().await;
    assert_eq!((again.lost, again.webhooks), (vec![], vec![]));

    store.move_cursor(&due.key, 9, true).await;
    assert_eq!(store.webhooks(waiting.id).await.unwrap()[0].cursor, 1);
    for old in lost {
        assert!(store.loses(advance(&old, Completed)).await);
        let taken = work.lost.iter().find(|head| head.id == old.id).unwrap();
        let turn = old.turn.map(|turn| StoredTurn { owner: Some(store.replica()), ..turn });
        assert_eq!(*taken, Head { turn, version: taken.version, ..old });
        store.put(advance(taken, Completed)).await;
    }
}

async fn a_takeover_leaves_agents_that_are_not_served(site: Site) {
    let store = site.open().await;
    let task = |agent| of_agent(running(ReplicaId::random()), agent);
    let heads = store.put_all(["a", "b", "c"].map(task)).await;
    let agents = ["a", "c"].map(|it| AgentDemand { agent: it.into(), ..AgentDemand::default() });
    let demand = Demand { agents: agents.into(), takes_over: true, ..Demand::default() };
    assert_eq!(ids(&store.acquire(&demand).await.unwrap().lost), [heads[0].id, heads[2].id]);
    assert_eq!(store.head(heads[1].id).await.unwrap().as_ref(), Some(&heads[1]));
}

async fn takeovers_are_bounded_and_together_take_everything(site: Site) {
    let store = site.open().await;
    let limit = ACQUIRE_LIMIT as usize;
    let owners = [ReplicaId(0), ReplicaId(i64::MAX), ReplicaId::random()];
    let task = |n: usize| {
        running(owners[n % 3])
            .with(|it| it.webhook = Some(webhook(it.head.id, "a", 0, it.head.owner())))
    };
    store.put_all((0..limit + 20).map(task)).await;
    for expected in [limit, 20, 0] {
        let work = store.take_over().await;
        assert_eq!((work.lost.len(), work.webhooks.len()), (expected, expected));
        assert_eq!(work.has_more, expected == limit);
    }
}

async fn a_replica_lists_what_it_owned_before_under_the_same_versions(site: Site) {
    let store = site.open().await;
    let tasks = [running(store.replica()), running(ReplicaId::random()), queued("a", 1)];
    let [own, lost, queued] = store.put_all(tasks).await.try_into().unwrap();
    let webhook = webhook(own.id, "a", 0, own.owner());
    store.put_webhook(webhook.clone()).await.unwrap();

    let work = store.acquire(&Demand { lists_own: true, ..slots(0) }).await.unwrap();
    assert_eq!((work.lost, work.webhooks), (vec![own.clone()], vec![webhook.key.clone()]));

    // What the same call acquires is given once.
    let demand = Demand { lists_own: true, takes_over: true, ..slots(1) };
    let work = store.acquire(&demand).await.unwrap();
    assert_eq!((ids(&work.lost), work.webhooks), (vec![own.id, lost.id], vec![webhook.key]));
    assert!(work.lost.contains(&own));
    assert_eq!(ids(&work.agents[0].turns), [queued.id]);
}
