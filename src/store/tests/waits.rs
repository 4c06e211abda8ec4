//! Children, waits and orphans.

use super::*;
use crate::task::AwaitedChildren;

on_each_back_end!(
    children_are_stored_once_and_only_if_their_parent_wins,
    a_wait_ends_once_and_a_repeated_commit_is_counted_once,
    an_orphan_is_handed_out_again_until_it_has_ended,
);

pub(super) fn with_children(parent: Write, keys: &[&str]) -> Write {
    let link = |key: &&str| ChildLink {
        key: (*key).into(),
        detached: *key == "detached",
        root: parent.head.id,
        ancestry: Default::default(),
    };
    let children = keys.iter().map(|key| (link(key), create(Working, 1))).collect();
    Write { children, ..parent }
}

pub(super) fn parked(write: Write, children: AwaitedChildren, until: Option<i64>) -> Write {
    Write { wait: Some(StoredWait { children, until }), request: Some(b"next".into()), ..write }
}

impl dyn Store {
    async fn due_at(&self, now: i64) -> DueWork {
        let agents = vec![String::new()];
        let busy = vec![scope("", "busy")];
        let query =
            DueQuery { now, ready: agents.clone(), busy, served: agents, retry_at: now + 10 };
        self.take_due(&query).await.unwrap()
    }

    async fn child(&self, parent: &Head, key: &str) -> Head {
        self.children(parent.id).await.unwrap().into_iter().find(|it| it.0 == key).unwrap().1
    }
}

async fn children_are_stored_once_and_only_if_their_parent_wins(site: Site) {
    let store = site.open().await;
    let first = batch([with_children(create(Working, 1), &["a"])]);
    let parent = &first.writes[0].head;
    let second = batch([with_children(advance(parent, Working), &["b"])]);
    for batch in [&first, &first, &second, &second] {
        assert!(store.commit(batch).await.unwrap().is_empty());
    }
    let stale = batch([with_children(advance(parent, Working), &["c"])]);
    assert_eq!(store.commit(&stale).await.unwrap().len(), 2);
    assert_eq!(store.counts().await, [(Working, 3)]);
    assert_eq!(store.children(parent.id).await.unwrap().len(), 2);
    assert_eq!(store.wait_summary(parent.id).await.unwrap().descendants, 2);
}

async fn a_wait_ends_once_and_a_repeated_commit_is_counted_once(site: Site) {
    let store = site.open().await;
    let parent = with_children(create(Working, 1), &["a", "b"]);
    let parent = store.put(parked(parent, AwaitedChildren::All, Some(100))).await;
    let ending = batch([advance(&store.child(&parent, "a").await, Completed)]);
    for _ in 0..2 {
        assert!(store.commit(&ending).await.unwrap().is_empty());
    }
    let passed_over = create(Working, 1).with(|it| it.head.scope = scope("", "busy"));
    store.put(parked(passed_over, AwaitedChildren::None, Some(1))).await;
    assert!(store.due_at(99).await.woken.is_empty());
    let woken = store.due_at(100).await.woken.remove(0);
    assert_eq!((woken.id, woken.owner, woken.attempt), (parent.id, Some(store.replica()), 0));
    assert!(!store.wait_summary(parent.id).await.unwrap().was_woken_by_children);
    assert!(store.due_at(200).await.woken.is_empty());

    let again = advance(&woken, Working).with(|it| it.head.owner = None);
    store.put(parked(again, AwaitedChildren::All, None)).await;
    assert_eq!(store.note(parent.id, Note::TurnRequest).await.unwrap().unwrap(), b"next");
    assert!(store.due_at(i64::MAX - 10).await.woken.is_empty());
    store.put(advance(&store.child(&parent, "b").await, Failed)).await;
    assert_eq!(store.due_at(1).await.woken.len(), 1);
    assert!(store.wait_summary(parent.id).await.unwrap().was_woken_by_children);
}

async fn an_orphan_is_handed_out_again_until_it_has_ended(site: Site) {
    let store = site.open().await;
    let parent = store.put(with_children(create(Working, 1), &["a", "ended", "detached"])).await;
    let orphan = store.child(&parent, "a").await;
    let ended = store.child(&parent, "ended").await;
    store.put_all([advance(&parent, Canceled), advance(&ended, Completed)]).await;
    for (now, count) in [(1, 1), (10, 0), (11, 1)] {
        assert_eq!(store.due_at(now).await.orphans, vec![orphan.clone(); count]);
    }
    store.put(advance(&orphan, Canceled)).await;
    assert!(store.due_at(100).await.orphans.is_empty());
    assert_eq!(store.wait_summary(parent.id).await.unwrap().descendants, 3);
}
