//! What only a shared store does: leases, the poll and seizing.

use std::time::Duration;

use futures_util::future::join_all;

use super::links::with_children;
use super::queues::queued;
use super::waits::parked;
use super::*;

const LONG: Duration = Duration::from_secs(3600);

async fn heard(store: &dyn Store, also: &[Uuid]) -> Vec<(Uuid, i64, Option<ReplicaId>)> {
    let changes = store.shared().unwrap().changes(also).await.unwrap();
    changes.into_iter().map(|it| (it.task, it.seq, it.turn.and_then(|turn| turn.owner))).collect()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn work_is_safe_until_its_lease_runs_out_or_is_given_up() {
    let site = Site::postgres().await;
    let heir = site.open().await;
    let claimed = async || {
        let work = heir.take_over().await;
        (work.lost.len(), work.webhooks.len())
    };
    for leaves in [false, true] {
        let owner = site.open().await;
        let shared = owner.shared().unwrap();
        let write = running(owner.replica());
        shared.renew(LONG).await.unwrap();
        let webhook = Some(webhook(write.head.id, "a", 0, write.head.owner()));
        owner.put(Write { webhook, ..write }).await;
        heir.shared().unwrap().renew(LONG).await.unwrap();
        assert_eq!(claimed().await, (0, 0));
        if leaves { shared.leave().await } else { shared.renew(Duration::ZERO).await }.unwrap();
        assert_eq!(claimed().await, (1, 1));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn racing_acquires_never_share_a_turn() {
    let site = Site::postgres().await;
    let stores = join_all((0..4).map(|_| site.open())).await;
    for store in &stores {
        store.shared().unwrap().renew(LONG).await.unwrap();
    }
    for _ in 0..5 {
        let task = |n| match n % 3 {
            0 => running(ReplicaId::random()),
            1 => queued("alice", n),
            _ => parked(create(Working, 1), Some(0), None),
        };
        let heads = stores[0].put_all((0..100).map(task)).await;
        let demand = Demand { takes_over: true, ..slots(ACQUIRE_LIMIT) };
        let mut works = join_all(stores.iter().map(|store| store.acquire(&demand))).await;
        // Racing calls may all pass over a turn that one of them holds locked.
        works.push(stores[0].acquire(&demand).await);
        let mut taken = Vec::new();
        for mut work in works.into_iter().map(Result::unwrap) {
            taken.append(&mut work.lost);
            taken.append(&mut work.agents[0].turns);
        }
        assert_eq!(ids(&taken), ids(&heads));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn the_poll_hears_each_kind_of_change_once() {
    let site = Site::postgres().await;
    let writer = site.open().await;
    let reader = site.open().await;
    let gone = ReplicaId::random();
    let head = writer.put(running(gone)).await;
    let task = head.id;
    let me = Some(writer.replica());
    assert_eq!(heard(&*reader, &[]).await, []);

    writer.put(advance(&head, Working)).await;
    assert_eq!(heard(&*reader, &[]).await, [(task, 2, Some(gone))]);
    writer.take_over().await;
    assert_eq!(heard(&*reader, &[]).await, [(task, 2, me)]);
    writer.put_webhook(webhook(task, "a", 0, me)).await.unwrap();
    assert_eq!(heard(&*reader, &[]).await, [(task, 2, me)]);
    writer.delete_webhook(task, "a").await.unwrap();
    assert_eq!(heard(&*reader, &[]).await, [(task, 2, me)]);
    assert_eq!(heard(&*reader, &[]).await, []);
    assert_eq!(heard(&*reader, &[task]).await, [(task, 2, me)]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn the_poll_hears_a_transaction_that_commits_after_later_ones() {
    let site = Site::postgres().await;
    let store = site.open().await;
    let slow = site.connect().await;
    let heads = store.put_all([create(Working, 1), create(Working, 1)]).await;
    let touch = "BEGIN; UPDATE a2ad_tasks SET xid = pg_current_xact_id() WHERE id =";
    slow.batch_execute(&format!("{touch} '{}'", heads[0].id)).await.unwrap();
    store.put(advance(&heads[1], Working)).await;
    assert_eq!(heard(&*store, &[]).await, [(heads[1].id, 2, None)]);
    assert_eq!(heard(&*store, &[]).await, []);
    slow.batch_execute("COMMIT").await.unwrap();
    assert_eq!(heard(&*store, &[]).await, [(heads[0].id, 1, None)]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn seizing_fences_a_live_owner_and_leaves_an_ownerless_task_alone() {
    let site = Site::postgres().await;
    let owner = site.open().await;
    let thief = site.open().await;
    owner.shared().unwrap().renew(LONG).await.unwrap();
    let heads = owner.put_all([running(owner.replica()), create(Completed, 1)]).await;

    let seized = thief.shared().unwrap().seize(heads[0].id, true).await.unwrap().unwrap();
    assert_eq!(heard(&*owner, &[]).await, [(seized.id, 1, Some(thief.replica()))]);
    assert_eq!(seized.turn.unwrap().phase, Phase::Canceling);
    assert_eq!(owner.shared().unwrap().canceled_among(&ids(&heads)).await.unwrap(), [seized.id]);
    assert!(owner.loses(advance(&heads[0], Working)).await);
    thief.put(advance(&seized, Canceled)).await;
    assert_eq!(thief.shared().unwrap().seize(heads[1].id, true).await.unwrap(), None);
    assert_eq!(thief.head(heads[1].id).await.unwrap().as_ref(), Some(&heads[1]));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn the_poll_hears_a_turn_being_queued_and_being_acquired() {
    let site = Site::postgres().await;
    let writer = site.open().await;
    let reader = site.open().await;
    let phases = async || {
        let changes = reader.shared().unwrap().changes(&[]).await.unwrap();
        Vec::from_iter(changes.iter().map(|it| it.turn.map(|turn| (turn.phase, turn.owner))))
    };
    writer.put(queued("alice", 1)).await;
    assert_eq!(phases().await, [Some((Phase::Queued, None))]);
    writer.acquire(&slots(1)).await.unwrap();
    assert_eq!(phases().await, [Some((Phase::Queued, Some(writer.replica())))]);

    writer.put(parked(create(Working, 1), Some(0), None)).await;
    assert_eq!(phases().await, [Some((Phase::Parked, None))]);
    writer.acquire(&slots(0)).await.unwrap();
    assert_eq!(phases().await, [Some((Phase::Queued, None))]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn an_acquire_passes_over_locked_tasks_and_takes_them_later() {
    let site = Site::postgres().await;
    let store = site.open().await;
    let asleep = parked(create(Working, 1), Some(0), None);
    let held = store.put_all([queued("alice", 1), running(ReplicaId::random()), asleep]).await;
    let frozen = site.connect().await;
    frozen.batch_execute("BEGIN; SELECT FROM a2ad_tasks FOR UPDATE").await.unwrap();
    let free = store.put(queued("alice", 2)).await;
    let taken = async |count| {
        let work = store.acquire(&Demand { takes_over: true, ..slots(count) }).await.unwrap();
        ids(&[&*work.agents[0].turns, &work.lost].concat())
    };
    assert_eq!(taken(1).await, [free.id]);
    frozen.batch_execute("ROLLBACK").await.unwrap();
    assert_eq!(taken(9).await, ids(&held));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn replicas_that_write_the_same_tasks_and_parents_in_opposite_orders_do_not_deadlock() {
    let site = Site::postgres().await;
    let stores = [site.open().await, site.open().await];
    for _ in 0..10 {
        let families = (0..20).map(|_| with_children(create(Working, 1), &["a", "b"]));
        let families = batch(families);
        stores[0].commit(&families).await.unwrap();
        let ending = |family: &Write, place: usize| {
            let child = advance(&family.children[place].1.head, Completed);
            [child, advance(&family.head, Working)]
        };
        let forward = batch(families.writes.iter().flat_map(|it| ending(it, 0)));
        let backward = batch(families.writes.iter().rev().flat_map(|it| ending(it, 1)));
        let lost = tokio::try_join!(stores[0].commit(&forward), stores[1].commit(&backward));
        let (first, second) = lost.unwrap();
        assert_eq!(first.len() + second.len(), 20);
        for parent in &families.writes {
            let children = stores[0].wait_state(parent.head.id).await.unwrap().children;
            assert_eq!((children.working, children.news.all), (0, 2));
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_replica_goes_on_when_its_store_is_made_anew_with_other_type_ids() {
    let site = Site::postgres().await;
    let store = site.open().await;
    store.put(create(Completed, 1)).await;
    let client = site.connect().await;
    let schema: String = client.query_one("SELECT current_schema::text", &[]).await.unwrap().get(0);
    let sql = format!("DROP SCHEMA {schema} CASCADE; CREATE SCHEMA {schema}");
    client.batch_execute(&sql).await.unwrap();
    site.open().await;

    let batch = batch([create(Completed, 1)]);
    // Some versions of PostgreSQL refuse the first try.
    if let Err(cause) = store.commit(&batch).await {
        assert!(!cause.is_permanent(), "{cause}");
        store.commit(&batch).await.unwrap();
    }
    assert_eq!(store.counts().await, [(Completed, 1)]);
}
