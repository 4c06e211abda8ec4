//! Webhooks and their cursors.

use futures_util::future::join_all;

use super::*;

on_each_back_end! {
    racing_registrations_stop_at_the_limit_and_so_does_a_commit,
    webhooks_are_listed_by_id_and_deleted_one_by_one,
    a_cursor_moves_only_forward_and_only_for_its_version,
    a_replacement_inherits_what_is_due_even_if_that_was_given_up,
    the_first_failure_of_an_event_is_remembered,
    a_replacement_on_an_ended_task_leaves_what_is_due_to_be_claimed,
}

async fn webhooks_are_listed_by_id_and_deleted_one_by_one(site: Site) {
    let store = site.open().await;
    let heads = store.put_all([create(Working, 1), create(Working, 1)]).await;
    let task = heads[0].id;
    let other = webhook(heads[1].id, "a", 0, None);
    // Page tokens compare ids by their bytes.
    let [upper, lower, accent] =
        ["B", "a", "é"].map(|id| webhook(task, id, 1, Some(store.replica())));
    for webhook in [&accent, &lower, &other, &upper] {
        store.put_webhook(webhook.clone()).await.unwrap();
    }
    assert_eq!(store.webhooks(task).await.unwrap(), [upper.clone(), lower, accent.clone()]);
    for id in ["a", "a", "unknown"] {
        store.delete_webhook(task, id).await.unwrap();
    }
    assert_eq!(store.webhooks(task).await.unwrap(), [upper, accent]);
    assert_eq!(store.webhooks(other.key.task).await.unwrap(), [other]);
    assert_eq!(store.head(task).await.unwrap().as_ref(), Some(&heads[0]));
}

async fn a_cursor_moves_only_forward_and_only_for_its_version(site: Site) {
    let store = site.open().await;
    let task = store.put(create(Working, 1)).await.id;
    let me = Some(store.replica());
    let webhook = webhook(task, "a", 1, me);
    store.put_webhook(webhook.clone()).await.unwrap();
    let stale = WebhookKey { version: Version::random(), ..webhook.key.clone() };
    for (key, seq, finished, cursor, owner) in [
        (&webhook.key, 4, false, 4, me),
        (&webhook.key, 2, false, 4, me),
        (&stale, 9, true, 4, me),
        (&webhook.key, 0, true, 4, None),
        (&webhook.key, 4, false, 4, None),
    ] {
        store.move_cursor(key, seq, finished).await;
        assert_eq!(
            store.webhooks(task).await.unwrap(),
            [Webhook { cursor, owner, ..webhook.clone() }]
        );
    }
}

async fn a_replacement_inherits_what_is_due_even_if_that_was_given_up(site: Site) {
    let store = site.open().await;
    let me = Some(store.replica());
    for in_commit in [false, true] {
        for old_owner in [Some(ReplicaId::random()), None] {
            let head = store.put(create(InputRequired, 1)).await;
            store.put_webhook(webhook(head.id, "a", 2, old_owner)).await.unwrap();
            let new = webhook(head.id, "a", 7, me);
            if in_commit {
                store.put(Write { webhook: Some(new.clone()), ..advance(&head, Working) }).await;
            } else {
                store.put_webhook(new.clone()).await.unwrap();
            }
            assert_eq!(store.webhooks(head.id).await.unwrap(), [Webhook { cursor: 2, ..new }]);
        }
    }
}

async fn a_replacement_on_an_ended_task_leaves_what_is_due_to_be_claimed(site: Site) {
    let store = site.open().await;
    let task = store.put(create(Completed, 1)).await.id;
    store.put_webhook(webhook(task, "a", 2, Some(store.replica()))).await.unwrap();
    let new = webhook(task, "a", 7, None);
    store.put_webhook(new.clone()).await.unwrap();
    let key = store.take_over().await.webhooks.remove(0);
    let claimed = Webhook { key, cursor: 2, owner: Some(store.replica()), ..new };
    assert_eq!(store.webhooks(task).await.unwrap(), [claimed]);
}

async fn the_first_failure_of_an_event_is_remembered(site: Site) {
    let store = site.open().await;
    let webhook = webhook(store.put(create(Completed, 1)).await.id, "a", 0, None);
    store.put_webhook(webhook.clone()).await.unwrap();
    for (seq, since, stored) in [(1, 10, 10), (1, 20, 10), (2, 30, 30)] {
        let failure = WebhookFailure { seq, attempts: 1, since, error: "refused".into() };
        let recorded = store.status().record_webhook_failure(&webhook.key, failure).await;
        assert_eq!(recorded.unwrap(), Some(stored));
    }
}

async fn racing_registrations_stop_at_the_limit_and_so_does_a_commit(site: Site) {
    let store = site.open().await;
    let head = store.put(create(InputRequired, 1)).await;
    let register = |id: &str| store.put_webhook(webhook(head.id, id, 1, None));
    let answers = join_all((0..60).map(|id| register(&id.to_string()))).await;
    assert_eq!(answers.into_iter().filter(|stored| *stored.as_ref().unwrap()).count(), 16);
    let stored = store.webhooks(head.id).await.unwrap();
    assert_eq!(stored.len(), 16);

    let known = &stored[0].key.id;
    assert!(register(known).await.unwrap());
    let answer =
        |id| Write { webhook: Some(webhook(head.id, id, 1, None)), ..advance(&head, Working) };
    assert!(store.loses(answer("one more")).await);
    store.put(answer(known)).await;
}
