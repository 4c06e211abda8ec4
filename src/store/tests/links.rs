//! The links between parents and children, and orphans.

use super::*;
use crate::task::Ancestry;

on_each_back_end!(
    children_are_stored_once_and_only_if_their_parent_wins,
    a_root_counts_the_descendants_on_every_level,
    a_link_lasts_as_long_as_either_task,
    an_orphan_is_handed_out_again_until_it_has_ended,
    a_child_is_an_orphan_if_the_write_that_makes_it_ends_its_parent,
);

pub(super) fn link(root: Uuid, key: &str) -> ChildLink {
    ChildLink {
        key: key.into(),
        fingerprint: i64::MIN,
        detached: key == "detached",
        root,
        ancestry: Ancestry { context_ids: vec!["talk".into()] },
    }
}

/// Adds a child with no turn for each key. The one with the key `detached` is that.
pub(super) fn with_children(parent: Write, keys: &[&str]) -> Write {
    let children = keys.iter().map(|key| (link(parent.head.id, key), create(Working, 1))).collect();
    Write { children, ..parent }
}

impl dyn Store {
    pub(super) async fn child(&self, parent: &Head, key: &str) -> Head {
        let children = self.children(parent.id).await.unwrap();
        children.into_iter().find(|child| child.key == key).unwrap().head.unwrap()
    }

    async fn orphans_at(&self, now: i64) -> Vec<Head> {
        let demand = Demand { now, orphans_retry_at: Some(now + 10), ..slots(0) };
        self.acquire(&demand).await.unwrap().orphans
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
    let state = store.wait_state(parent.id).await.unwrap();
    assert_eq!((state.descendants, state.children.working), (2, 2));
}

async fn a_root_counts_the_descendants_on_every_level(site: Site) {
    let store = site.open().await;
    let root = store.put(with_children(create(Working, 1), &["detached"])).await;
    store.put(advance(&root, Completed)).await;
    let child = store.child(&root, "detached").await;
    let children = vec![(link(root.id, "a"), create(Working, 1))];
    store.put(Write { children, ..advance(&child, Working) }).await;
    for (task, descendants) in [(root.id, 2), (child.id, 0)] {
        let state = store.wait_state(task).await.unwrap();
        assert_eq!((state.descendants, state.children.working), (descendants, 1));
    }
}

async fn a_link_lasts_as_long_as_either_task(site: Site) {
    let store = site.open().await;
    let sweep = async |stamp| store.sweep(Sweep::FinishedTasks, stamp, 9).await.unwrap();
    let parent = with_children(create(Working, 10), &["needed", "detached", "late"]).with(|it| {
        it.children[1].1.head.scope = scope("helper", "alice");
        it.children[2].1.head.at.stamp = 20;
    });
    let parent = store.put(parent).await;
    let detached = store.child(&parent, "detached").await;
    for key in ["needed", "detached", "late"] {
        store.put(advance(&store.child(&parent, key).await, Completed)).await;
    }

    assert_eq!(sweep(99).await, 1, "an unfinished parent needs the other two");
    let removed = StoredChild {
        key: "detached".into(),
        id: detached.id,
        agent: "helper".into(),
        fingerprint: Some(i64::MIN),
        detached: true,
        head: None,
    };
    assert!(store.children(parent.id).await.unwrap().contains(&removed));

    store.put(advance(&parent, Completed)).await;
    for (stamp, swept, links) in [(5, 1, 3), (15, 1, 1), (25, 1, 0)] {
        assert_eq!((sweep(stamp).await, site.rows_of("links").await), (swept, links));
    }
    assert_eq!(site.rows_of("waits").await, 0);
}

async fn an_orphan_is_handed_out_again_until_it_has_ended(site: Site) {
    let store = site.open().await;
    let parent = with_children(create(Working, 1), &["a", "ended", "detached", "unserved"])
        .with(|it| it.children[3].1.head.scope = scope("other", "alice"));
    let parent = store.put(parent).await;
    let orphan = store.child(&parent, "a").await;
    let ended = store.child(&parent, "ended").await;
    assert_eq!(store.orphans_at(1).await, []);
    store.put_all([advance(&parent, Canceled), advance(&ended, Completed)]).await;
    assert_eq!(store.acquire(&Demand { now: 1, ..slots(1) }).await.unwrap().orphans, []);
    for (now, count) in [(1, 1), (10, 0), (11, 1)] {
        assert_eq!(store.orphans_at(now).await, vec![orphan.clone(); count]);
    }
    store.put(advance(&orphan, Canceled)).await;
    assert_eq!(store.orphans_at(100).await, []);
    assert_eq!(store.wait_state(parent.id).await.unwrap().descendants, 4);
}

async fn a_child_is_an_orphan_if_the_write_that_makes_it_ends_its_parent(site: Site) {
    let store = site.open().await;
    let parent = store.put(with_children(create(Completed, 1), &["a"])).await;
    assert_eq!(store.orphans_at(1).await, [store.child(&parent, "a").await]);
}
