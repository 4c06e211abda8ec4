//! What only a shared store does: leases, the poll and seizing.

use std::time::Duration;

use futures_util::future::join_all;

use super::*;

const LONG: Duration = Duration::from_secs(3600);

async fn heard(store: &dyn Store, also: &[Uuid]) -> Vec<(Uuid, i64, Option<Replica>)> {
    let changes = store.shared().unwrap().changes(also).await.unwrap();
    changes.into_iter().map(|Changed { task, seq, owner }| (task, seq, owner)).collect()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn work_is_safe_until_its_lease_runs_out_or_is_given_up() {
    let site = Site::postgres().await;
    let heir = site.open().await;
    let tenants = [String::new()];
    let claimed = async || {
        let work = heir.claim(&tenants).await.unwrap();
        (work.tasks.len(), work.webhooks.len())
    };
    for leaves in [false, true] {
        let owner = site.open().await;
        let shared = owner.shared().unwrap();
        let write = running(owner.replica());
        shared.renew(LONG).await.unwrap();
        let webhook = Some(webhook(write.head.id, "a", 0, write.head.owner));
        owner.put(Write { webhook, ..write }).await;
        heir.shared().unwrap().renew(LONG).await.unwrap();
        assert_eq!(claimed().await, (0, 0));
        if leaves { shared.leave().await } else { shared.renew(Duration::ZERO).await }.unwrap();
        assert_eq!(claimed().await, (1, 1));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn racing_claims_never_share_a_task() {
    let site = Site::postgres().await;
    let stores = join_all((0..4).map(|_| site.open())).await;
    let tenants = [String::new()];
    for store in &stores {
        store.shared().unwrap().renew(LONG).await.unwrap();
    }
    for _ in 0..5 {
        let heads = stores[0].put_all((0..100).map(|_| running(Replica::NOBODY))).await;
        let claims = join_all(stores.iter().map(|store| store.claim(&tenants))).await;
        let mut taken: Vec<_> =
            claims.into_iter().flat_map(|work| work.unwrap().tasks).map(|head| head.id).collect();
        taken.sort();
        assert_eq!(taken, Vec::from_iter(heads.iter().map(|head| head.id)));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn the_poll_hears_each_kind_of_change_once() {
    let site = Site::postgres().await;
    let writer = site.open().await;
    let reader = site.open().await;
    let head = writer.put(running(Replica::NOBODY)).await;
    let task = head.id;
    let me = Some(writer.replica());
    assert_eq!(heard(&*reader, &[]).await, []);

    writer.put(advance(&head, Working)).await;
    assert_eq!(heard(&*reader, &[]).await, [(task, 2, Some(Replica::NOBODY))]);
    writer.claim(&[String::new()]).await.unwrap();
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

    let seized =
        thief.shared().unwrap().seize(heads[0].id, Version::for_cancel()).await.unwrap().unwrap();
    assert_eq!(heard(&*owner, &[]).await, [(seized.id, 1, Some(thief.replica()))]);
    assert!(owner.loses(advance(&heads[0], Working)).await);
    thief.put(advance(&seized, Canceled)).await;
    assert_eq!(
        thief.shared().unwrap().seize(heads[1].id, Version::for_cancel()).await.unwrap(),
        None
    );
    assert_eq!(thief.head(heads[1].id).await.unwrap().as_ref(), Some(&heads[1]));
}
