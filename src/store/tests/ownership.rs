//! Taking over from an owner that is gone.

use super::*;

on_each_back_end! {
    a_claim_takes_what_is_orphaned_and_fences_its_old_owner,
    a_claim_leaves_tenants_that_it_does_not_serve,
    claims_are_bounded_and_together_take_everything,
}

fn ids(work: &OwnedWork) -> Vec<Uuid> {
    let mut ids: Vec<_> = work.tasks.iter().map(|head| head.id).collect();
    ids.sort();
    ids
}

async fn a_claim_takes_what_is_orphaned_and_fences_its_old_owner(site: Site) {
    let store = site.open().await;
    let gone = store.replica();
    let heads = [running(gone), running(Replica::NOBODY), create(InputRequired, 1)];
    let [orphan, handed, waiting] = store.put_all(heads).await.try_into().unwrap();
    let due = webhook(waiting.id, "due", 1, Some(gone));
    store.put_webhook(due.clone()).await.unwrap();
    store.put_webhook(webhook(waiting.id, "finished", 1, None)).await.unwrap();
    drop(store);

    let store = site.open().await;
    let tenants = [String::new()];
    let own = store.put(running(store.replica())).await;
    assert_eq!(ids(&store.owned().await.unwrap()), [own.id]);
    let work = store.claim(&tenants).await.unwrap();
    assert_eq!(ids(&work), [orphan.id, handed.id]);
    assert_eq!(Vec::from_iter(work.webhooks.iter().map(|key| &*key.id)), ["due"]);

    let owned = store.owned().await.unwrap();
    assert_eq!(
        (ids(&owned), &owned.webhooks),
        (vec![orphan.id, handed.id, own.id], &work.webhooks)
    );
    let again = store.claim(&tenants).await.unwrap();
    assert_eq!((again.tasks, again.webhooks), (vec![], vec![]));

    assert!(store.loses(advance(&orphan, Completed)).await);
    store.move_cursor(&due.key, 9, true).await;
    assert_eq!(store.webhooks(waiting.id).await.unwrap()[0].cursor, 1);
    let taken = work.tasks.iter().find(|head| head.id == orphan.id).unwrap();
    assert_eq!(*taken, Head { owner: Some(store.replica()), version: taken.version, ..orphan });
    store.put(advance(taken, Completed)).await;
}

async fn a_claim_leaves_tenants_that_it_does_not_serve(site: Site) {
    let store = site.open().await;
    let task = |tenant| running(Replica::random()).with(|it| it.head.scope = scope(tenant, ""));
    let heads = store.put_all(["a", "b", "c"].map(task)).await;
    let work = store.claim(&["a".into(), "c".into()]).await.unwrap();
    assert_eq!(ids(&work), [heads[0].id, heads[2].id]);
    assert_eq!(store.head(heads[1].id).await.unwrap().as_ref(), Some(&heads[1]));
}

async fn claims_are_bounded_and_together_take_everything(site: Site) {
    let store = site.open().await;
    let limit = CLAIM_LIMIT as usize;
    let owners = [Replica(1), Replica(i64::MAX), Replica::random()];
    let task = |n: usize| {
        running(owners[n % 3])
            .with(|it| it.webhook = Some(webhook(it.head.id, "a", 0, it.head.owner)))
    };
    store.put_all((0..limit + 20).map(task)).await;
    for expected in [limit, 20, 0] {
        let work = store.claim(&[String::new()]).await.unwrap();
        assert_eq!((work.tasks.len(), work.webhooks.len()), (expected, expected));
    }
}
