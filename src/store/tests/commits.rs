//! What a commit stores, and which of two writes wins.

use super::queues::queued;
use super::*;

on_each_back_end! {
    a_commit_is_read_back_whole_after_reopening,
    a_stale_write_loses_whole_and_spares_its_batch,
    a_repeated_commit_changes_nothing,
    a_commit_that_overlaps_its_own_retry_applies_once,
    of_racing_writes_exactly_one_wins,
    a_taken_dedupe_key_makes_its_write_lose,
    a_dedupe_key_is_forgotten_only_if_no_newer,
    a_dedupe_key_is_freed_only_by_a_winning_write_of_its_own_task,
    a_card_is_kept_for_each_agent_and_replaced,
    the_request_goes_with_the_turn_and_the_checkpoint_stays,
}

/// Adds one of everything that a write can carry.
fn laden(write: Write, text: &str) -> Write {
    write.with_dedupe_key(text, 5).with(|it| {
        it.request = Some(format!("do {text}").into());
        it.checkpoint = Some(format!("at {text}").into());
        it.webhook = Some(webhook(it.head.id, text, 0, it.head.owner()));
    })
}

async fn a_commit_is_read_back_whole_after_reopening(site: Site) {
    let store = site.open().await;
    let write = laden(running(store.replica()), "a").with(|it| {
        it.head.scope = scope("t'{\"é", "NULL");
        it.head.context_id = "\\,⛵".into();
        it.head.at = Position { state: Working, stamp: i64::MAX - 1, seq: 1, size: 1 << 40 };
        it.rows[0].body = (0..=255).collect();
    });
    let webhook = write.webhook.clone().unwrap();
    let body = write.rows[0].body.clone();
    let head = store.put(write).await;
    drop(store);

    let store = site.open().await;
    let task = head.id;
    assert_eq!(store.head(task).await.unwrap(), Some(head));
    assert_eq!(store.read(whole(task)).await.unwrap().bodies, [body]);
    assert_eq!(store.note(task, Note::TurnRequest).await.unwrap().unwrap(), b"do a");
    assert_eq!(store.note(task, Note::Checkpoint).await.unwrap().unwrap(), b"at a");
    assert_eq!(store.dedupe_key(b"a").await.unwrap(), Some(dedupe_key("a", task, 5)));
    assert_eq!(store.webhooks(task).await.unwrap(), [webhook]);
    assert_eq!(store.head(Uuid::now_v7()).await.unwrap(), None);
}

async fn a_stale_write_loses_whole_and_spares_its_batch(site: Site) {
    let store = site.open().await;
    let old = store.put(running(store.replica())).await;
    let new = store.put(advance(&old, Working).with(|it| it.request = Some("kept".into()))).await;

    let stale = laden(advance(&old, Failed), "stale");
    let unknown = advance(&create(Working, 1).head, Failed);
    let gone = unknown.head.id;
    let both = batch([stale, create(Completed, 1), unknown]);
    let mut lost = store.commit(&both).await.unwrap();
    lost.sort();
    assert_eq!(lost, [old.id, gone]);

    assert_eq!(store.head(old.id).await.unwrap(), Some(new));
    assert_eq!(store.head(gone).await.unwrap(), None);
    assert_eq!(store.texts(whole(old.id)).await, ["1", "2"]);
    assert_eq!(store.note(old.id, Note::TurnRequest).await.unwrap().unwrap(), b"kept");
    assert_eq!(store.note(old.id, Note::Checkpoint).await.unwrap(), None);
    assert_eq!(store.dedupe_key(b"stale").await.unwrap(), None);
    assert_eq!(store.webhooks(old.id).await.unwrap(), []);
    assert_eq!(store.counts().await, [(Working, 1), (Completed, 1)]);
}

async fn mixed_batch(store: &(dyn Store + 'static)) -> Batch {
    let heads = store.put_all([running(store.replica()), running(store.replica())]).await;
    batch([
        advance(&heads[0], Completed),
        laden(advance(&heads[1], Working), "old"),
        create(Failed, 1),
        laden(running(store.replica()), "new"),
    ])
}

async fn assert_applied_once(store: &(dyn Store + 'static), batch: &Batch) {
    for Write { head, .. } in &batch.writes {
        assert_eq!(store.head(head.id).await.unwrap().as_ref(), Some(head));
        assert_eq!(store.texts(whole(head.id)).await.len() as i64, head.at.seq);
    }
    assert_eq!(store.counts().await, [(Working, 2), (Completed, 1), (Failed, 1)]);
}

async fn a_repeated_commit_changes_nothing(site: Site) {
    let store = site.open().await;
    let batch = mixed_batch(&*store).await;
    for _ in 0..3 {
        assert!(store.commit(&batch).await.unwrap().is_empty());
    }
    assert_applied_once(&*store, &batch).await;
}

async fn a_commit_that_overlaps_its_own_retry_applies_once(site: Site) {
    let store = site.open().await;
    let batch = mixed_batch(&*store).await;
    for lost in futures_util::future::join_all((0..4).map(|_| store.commit(&batch))).await {
        assert!(lost.unwrap().is_empty());
    }
    assert_applied_once(&*store, &batch).await;
}

async fn of_racing_writes_exactly_one_wins(site: Site) {
    let store = site.open().await;
    let heads = store.put_all((0..40).map(|_| create(InputRequired, 1))).await;
    // Opposite orders would deadlock a store that locked rows as it met them.
    let forward = batch(heads.iter().map(|head| advance(head, Completed)));
    let backward = batch(heads.iter().rev().map(|head| advance(head, Canceled)));
    let (first, second) = tokio::join!(store.commit(&forward), store.commit(&backward));
    let first = first.unwrap();
    let second = second.unwrap();
    for head in &heads {
        assert_ne!(first.contains(&head.id), second.contains(&head.id));
        let winner = if first.contains(&head.id) { Canceled } else { Completed };
        assert_eq!(store.head(head.id).await.unwrap().unwrap().at.state, winner);
        assert_eq!(store.texts(whole(head.id)).await, ["1", "2"]);
    }
}

async fn a_taken_dedupe_key_makes_its_write_lose(site: Site) {
    let store = site.open().await;
    let twins = batch([(); 2].map(|()| create(Submitted, 1).with_dedupe_key("key", 1)));
    let lost = store.commit(&twins).await.unwrap();
    assert_eq!(lost.len(), 1);
    assert_eq!(store.commit(&twins).await.unwrap(), lost);
    assert_eq!(store.head(lost[0]).await.unwrap(), None);
    assert!(store.texts(whole(lost[0])).await.is_empty());

    let asking = store.put(create(InputRequired, 1)).await;
    assert!(store.loses(advance(&asking, Working).with_dedupe_key("key", 2)).await);
    assert_eq!(store.head(asking.id).await.unwrap(), Some(asking));

    let winner = twins.writes.iter().map(|it| it.head.id).find(|id| *id != lost[0]).unwrap();
    assert_eq!(store.dedupe_key(b"key").await.unwrap(), Some(dedupe_key("key", winner, 1)));
    assert_eq!(store.counts().await, [(Submitted, 1), (InputRequired, 1)]);
}

async fn a_dedupe_key_is_forgotten_only_if_no_newer(site: Site) {
    let store = site.open().await;
    store.put_all(["key", "other"].map(|key| create(Completed, 1).with_dedupe_key(key, 10))).await;
    store.delete_dedupe_key(b"key", 9).await.unwrap();
    assert!(store.dedupe_key(b"key").await.unwrap().is_some());
    store.delete_dedupe_key(b"key", 10).await.unwrap();
    assert_eq!(store.dedupe_key(b"key").await.unwrap(), None);
    assert!(store.dedupe_key(b"other").await.unwrap().is_some());
    store.put(create(Completed, 1).with_dedupe_key("key", 11)).await;
}

async fn a_dedupe_key_is_freed_only_by_a_winning_write_of_its_own_task(site: Site) {
    let store = site.open().await;
    let tasks = [create(Working, 1).with_dedupe_key("key", 1), create(Working, 1)];
    let [own, other] = store.put_all(tasks).await.try_into().unwrap();
    let freeing = |head| Write { freed_key: Some("key".into()), ..advance(head, Failed) };
    let stale = Head { version: Version::random(), ..own.clone() };
    assert!(store.loses(freeing(&stale)).await);
    store.put(freeing(&other)).await;
    assert!(store.dedupe_key(b"key").await.unwrap().is_some());
    store.put(freeing(&own)).await;
    assert_eq!(store.dedupe_key(b"key").await.unwrap(), None);
}

async fn a_card_is_kept_for_each_agent_and_replaced(site: Site) {
    let store = site.open().await;
    for (agent, body) in [("", "old"), ("b", "other"), ("", "new")] {
        store.status().put_card(agent, body.into()).await.unwrap();
    }
    drop(store);
    let store = site.open().await;
    for (agent, body) in [("", Some("new")), ("b", Some("other")), ("c", None)] {
        assert_eq!(store.status().card(agent).await.unwrap(), body.map(Vec::from));
    }
}

async fn the_request_goes_with_the_turn_and_the_checkpoint_stays(site: Site) {
    let store = site.open().await;
    let mut head = store.put(laden(running(store.replica()), "a")).await;
    let task = head.id;
    let notes = async || {
        let text = async |note| {
            String::from_utf8(store.note(task, note).await.unwrap().unwrap_or_default()).unwrap()
        };
        [text(Note::TurnRequest).await, text(Note::Checkpoint).await]
    };
    head = store.put(laden(advance(&head, Working), "b")).await;
    assert_eq!(notes().await, ["do b", "at b"]);
    let handed_over =
        advance(&head, Working).with(|it| it.head.turn = queued("alice", 1).head.turn);
    head = store.put(handed_over).await;
    assert_eq!(notes().await, ["do b", "at b"]);
    store.put(advance(&head, InputRequired)).await;
    assert_eq!(notes().await, ["", "at b"]);
}

#[tokio::test]
async fn new_ids_follow_the_stored_ones_when_the_clock_was_set_back() {
    let site = Site::sqlite();
    let in_the_year_3000 = Uuid::from_u64_pair(32_503_680_000_000 << 16 | 0x7fff, 1 << 63);
    site.open().await.put(create(Completed, 1).with(|it| it.head.id = in_the_year_3000)).await;
    let store = site.open().await;
    let id = store.new_task_id();
    assert!(id > in_the_year_3000);
    store.put(create(Completed, 2).with(|it| it.head.id = id)).await;
    assert_eq!(store.counts().await, [(Completed, 2)]);
}
