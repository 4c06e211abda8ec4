//! A changed row is a permanent error, and fails no other.

use super::queues::queued;
use super::waits::parked;
use super::*;

on_each_back_end! {
    a_changed_head_is_an_error_alone_and_left_out_among_others,
    a_changed_wait_is_an_error,
    a_changed_dedupe_key_is_an_error_and_stays_taken,
}

async fn a_changed_head_is_an_error_alone_and_left_out_among_others(site: Site) {
    let store = site.open().await;
    let marked = |write: Write| write.with(|it| it.head.at.size = 77);
    let gone = ReplicaId::random();
    let damaged = store.put_all([queued("alice", 1), running(gone)].map(marked)).await;
    let [queued, lost] =
        store.put_all([queued("alice", 2), running(gone)]).await.try_into().unwrap();
    site.change("tasks", "size = 78 WHERE size = 77").await;

    for head in damaged {
        assert!(store.head(head.id).await.unwrap_err().is_permanent());
    }
    let page = store.page(&everything(), ListPosition::START, 9).await.unwrap();
    assert_eq!(ids(&page), [queued.id, lost.id]);
    let work = store.acquire(&Demand { takes_over: true, ..slots(2) }).await.unwrap();
    assert_eq!((ids(&work.agents[0].turns), ids(&work.lost)), (vec![queued.id], vec![lost.id]));
    assert_eq!(work.agents[0].waiting, 0, "a damaged task must not stay at the front of its queue");
}

async fn a_changed_wait_is_an_error(site: Site) {
    let store = site.open().await;
    for change in ["until = 1", "until = NULL", "awaited = 2"] {
        let task = store.put(parked(create(Working, 1), Some(100), None)).await.id;
        store.wait_state(task).await.unwrap();
        site.change("waits", change).await;
        assert!(store.wait_state(task).await.unwrap_err().is_permanent(), "{change}");
    }
}

async fn a_changed_dedupe_key_is_an_error_and_stays_taken(site: Site) {
    let store = site.open().await;
    store.put(create(Completed, 1).with_dedupe_key("key", 10)).await;
    site.change("dedupe_keys", "stamp = 11").await;
    assert!(store.dedupe_key(b"key").await.unwrap_err().is_permanent());
    let both = batch([create(Working, 1).with_dedupe_key("key", 12), create(Working, 1)]);
    assert_eq!(store.commit(&both).await.unwrap(), [both.writes[0].head.id]);
}
