//! Removing what is old.

use super::*;

on_each_back_end! {
    a_memory_is_saved_with_a_write_that_wins_and_goes_once_it_is_old_and_has_no_task,
    only_old_terminal_tasks_are_swept_and_nothing_of_them_stays,
    a_task_outlives_its_undelivered_webhooks,
    a_note_is_put_beside_an_unchanged_head_and_never_outlives_its_task,
    each_sweep_keeps_to_its_kind_and_its_limit,
}

async fn only_old_terminal_tasks_are_swept_and_nothing_of_them_stays(site: Site) {
    let store = site.open().await;
    let task = |state, stamp| {
        create(state_from(state), stamp).with(|it| {
            it.checkpoint = Some("saved".into());
            it.webhook = Some(webhook(it.head.id, "a", 1, None));
            it.rows.push(Row { seq: 2, only_chunks: true, body: "chunk".into() });
        })
    };
    let heads = store.put_all((0..9).flat_map(|state| [task(state, 9), task(state, 10)])).await;
    assert_eq!(store.sweep(Sweep::FinishedTasks, 10, 100).await.unwrap(), 4);
    for Head { id, at, .. } in heads {
        let left = [
            store.head(id).await.unwrap().is_some(),
            !store.texts(whole(id)).await.is_empty(),
            store.note(id, Note::Checkpoint).await.unwrap().is_some(),
            !store.webhooks(id).await.unwrap().is_empty(),
        ];
        assert_eq!(left, [!at.state.is_terminal() || at.stamp == 10; 4], "{at:?}");
    }
    let page = store.list(&everything(), ListPosition::START, 100).await.unwrap();
    assert_eq!((page.heads.len(), page.total), (12, 12));
}

async fn a_note_is_put_beside_an_unchanged_head_and_never_outlives_its_task(site: Site) {
    let store = site.open().await;
    let head = store.put(create(Completed, 1)).await;
    let put = async |note, body: &str| store.put_note(head.id, note, body.into()).await.unwrap();
    let get = async |note| store.note(head.id, note).await.unwrap();
    put(Note::StatusIndex, "old").await;
    put(Note::ArtifactIndex, "other").await;
    put(Note::StatusIndex, "new").await;
    assert_eq!(get(Note::StatusIndex).await.unwrap(), b"new");
    assert_eq!(get(Note::ArtifactIndex).await.unwrap(), b"other");
    assert_eq!(store.head(head.id).await.unwrap().unwrap(), head);

    assert_eq!(store.sweep(Sweep::FinishedTasks, 9, 9).await.unwrap(), 1);
    put(Note::StatusIndex, "late").await;
    assert_eq!([get(Note::StatusIndex).await, get(Note::ArtifactIndex).await], [None, None]);
}

async fn a_task_outlives_its_undelivered_webhooks(site: Site) {
    let store = site.open().await;
    let due = webhook(store.put(create(Completed, 1)).await.id, "a", 0, Some(store.replica()));
    store.put_webhook(due.clone()).await.unwrap();
    // The task that must stay is the oldest, and must not hide the next from a limit of one.
    store.put(create(Completed, 2)).await;
    assert_eq!(store.sweep(Sweep::FinishedTasks, 10, 1).await.unwrap(), 1);
    assert_eq!(store.sweep(Sweep::FinishedTasks, 10, 1).await.unwrap(), 0);
    assert!(store.head(due.key.task).await.unwrap().is_some());
    store.move_cursor(&due.key, 1, true).await;
    assert_eq!(store.sweep(Sweep::FinishedTasks, 10, 1).await.unwrap(), 1);
    assert_eq!(store.counts().await, []);
}

async fn each_sweep_keeps_to_its_kind_and_its_limit(site: Site) {
    let store = site.open().await;
    for caller in ["a", "b", "c"] {
        let of = |state| create(state, 1).with(|it| it.head.scope = scope("", caller));
        store.put_all([of(Unspecified), of(Failed).with_dedupe_key(caller, 1)]).await;
    }
    store.put(undecided(store.replica()).with_dedupe_key("new", 10)).await;
    for what in [Sweep::DedupeKeys, Sweep::DirectReplies, Sweep::FinishedTasks] {
        for expected in [2, 1, 0] {
            assert_eq!(store.sweep(what, 10, 2).await.unwrap(), expected);
        }
    }
    assert_eq!(store.counts().await, [(Unspecified, 1)]);
    assert_eq!(store.dedupe_key(b"a").await.unwrap(), None);
    assert!(store.dedupe_key(b"new").await.unwrap().is_some());
}

async fn a_memory_is_saved_with_a_write_that_wins_and_goes_once_it_is_old_and_has_no_task(
    site: Site,
) {
    let store = site.open().await;
    let remembering = |write: Write, base, text: &str| Write {
        memory: Some(MemoryWrite::snapshot(base, text.into())),
        ..write
    };
    let stored = async |head: &Head| store.memory(&head.scope, &head.context_id).await.unwrap();
    let founder = create(Completed, 5).with(|it| it.head.context_id = new_context_id(it.head.id));
    let first = store.put(remembering(create(Completed, 1), None, "first")).await;
    let old = stored(&first).await.map(|it| it.version);
    let writes =
        [remembering(create(Completed, 2), old, "second"), remembering(founder, None, "own")];
    let heads = [vec![first], store.put_all(writes).await].concat();
    let current = stored(&heads[0]).await.map(|it| it.version);
    let stale = Head { version: Version::random(), ..heads[0].clone() };
    assert!(store.loses(remembering(advance(&stale, Failed), current, "lost")).await);
    for base in [None, old] {
        assert!(store.loses(remembering(advance(&heads[0], Failed), base, "lost")).await);
    }
    let memory = async |head: &Head| stored(head).await.map(|it| it.snapshot);
    assert_eq!(
        [memory(&heads[0]).await, memory(&heads[2]).await],
        [Some("second".into()), Some("own".into())]
    );
    assert!(store.memory(&scope("", "bob"), "talk").await.unwrap().is_none());

    assert_eq!(store.sweep(Sweep::Memories, 9, 9).await.unwrap(), 0);
    store.sweep(Sweep::FinishedTasks, 9, 9).await.unwrap();
    assert_eq!(store.sweep(Sweep::Memories, 3, 9).await.unwrap(), 1);
    assert_eq!([memory(&heads[0]).await, memory(&heads[2]).await], [None, Some("own".into())]);

    for used in [8..20, 19..30] {
        store.touch_memory(&heads[2].scope, &heads[2].context_id, used).await.unwrap();
    }
    assert_eq!(store.sweep(Sweep::Memories, 20, 9).await.unwrap(), 0);
    assert_eq!(store.sweep(Sweep::Memories, 21, 9).await.unwrap(), 1);
}
