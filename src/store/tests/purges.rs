//! Deleting tasks, and erasing what they leave behind.

use std::sync::Arc;

use rusqlite::Connection;

use super::links::{link, with_children};
use super::*;

on_each_back_end! {
    only_ended_tasks_that_no_parent_needs_are_deleted,
    a_childs_ancestry_can_be_read_while_its_link_lasts,
    a_purge_leaves_no_row_of_its_caller_and_all_of_anothers,
    a_memorys_changes_go_with_a_snapshot_a_sweep_and_a_purge,
    retention_removes_a_webhooks_failure,
    a_caller_whose_tasks_are_gone_leaves_no_count,
}

/// A finished task that has `text` in every kind of row.
fn task_of(caller: &str, text: &[u8]) -> Write {
    let mut write = create(Completed, 1);
    write.head.scope = scope("", caller);
    write.rows = vec![
        Row { seq: 1, only_chunks: false, body: text.into() },
        Row { seq: 2, only_chunks: true, body: text.into() },
    ];
    write.checkpoint = Some(text.into());
    write.memory = Some(MemoryWrite::snapshot(None, text.into()));
    write.webhook = Some(Webhook { body: text.into(), ..webhook(write.head.id, "a", 0, None) });
    let key = write.head.id.to_string();
    write.with_dedupe_key(&key, 1)
}

impl Site {
    /// Another process reads the files, since closing one here would drop SQLite's locks.
    fn files_hold(&self, text: &str) -> bool {
        let mut grep = std::process::Command::new("grep");
        let status = grep.args(["-qaF", text]).args([self.file(""), self.file("-wal")]).status();
        let code = status.unwrap().code().unwrap();
        assert!(code < 2);
        code == 0
    }
}

impl dyn Store {
    async fn purge(&self, caller: &str, heads: &[Head]) -> StoreResult<()> {
        let tasks: Vec<_> = heads.iter().map(|head| head.id).collect();
        assert_eq!(self.operator().delete_tasks(&tasks).await?.len(), tasks.len());
        self.operator().purge_memories(&PurgeSubject::Caller(caller.into()), false).await?;
        self.operator().finish_purge().await
    }

    /// Stores some tasks that cannot be compressed and that span pages, and returns a piece of each.
    async fn put_secrets(&self, caller: &str) -> (Vec<Head>, String) {
        let random = || Uuid::new_v4().simple().to_string();
        let marker = random();
        let text = |n| marker.clone() + &String::from_iter((0..n * 20).map(|_| random()));
        (
            self.put_all((0..20).map(|n| {
                task_of(caller, text(n).as_bytes()).with(|it| it.head.context_id = n.to_string())
            }))
            .await,
            marker,
        )
    }
}

async fn only_ended_tasks_that_no_parent_needs_are_deleted(site: Site) {
    let store = site.open().await;
    let parent = store.put(with_children(create(Working, 1), &["a"])).await;
    let child = store.child(&parent, "a").await;
    store.put(advance(&child, Completed)).await;
    let unanswered = undecided(store.replica());
    let others = [create(InputRequired, 1), unanswered, create(Unspecified, 1), create(Failed, 1)];
    let mut tasks = vec![parent.id, child.id];
    tasks.extend(store.put_all(others).await.iter().map(|head| head.id));
    tasks.extend([tasks[5], Uuid::now_v7()]);
    let delete = async || {
        let mut removed = store.operator().delete_tasks(&tasks).await.unwrap();
        removed.sort();
        removed
    };
    assert_eq!(delete().await, tasks[4..6]);
    store.put(advance(&parent, Completed)).await;
    assert_eq!(delete().await, tasks[..2]);
    assert_eq!(store.counts().await, [(Unspecified, 1), (InputRequired, 1)]);
    assert_eq!([site.rows_of("waits").await, site.rows_of("links").await], [0, 0]);
}

async fn a_childs_ancestry_can_be_read_while_its_link_lasts(site: Site) {
    let store = site.open().await;
    let operator = store.operator();
    let parent = store.put(with_children(create(Working, 1), &["a", "detached"])).await;
    let needed = store.child(&parent, "a").await;
    let detached = store.put(advance(&store.child(&parent, "detached").await, Completed)).await;
    assert!(operator.is_needed_by_parent(needed.id).await.unwrap());
    assert_eq!(operator.delete_tasks(&[detached.id]).await.unwrap(), [detached.id]);

    let of = |head: &Head| (head.id, link(parent.id, "a").ancestry);
    assert_eq!(operator.ancestries(Uuid::nil(), 1).await.unwrap(), [of(&needed)]);
    assert_eq!(operator.ancestries(needed.id, 9).await.unwrap(), [of(&detached)]);

    store.put(advance(&parent, Completed)).await;
    assert!(!operator.is_needed_by_parent(needed.id).await.unwrap());
    store.purge("alice", std::slice::from_ref(&parent)).await.unwrap();
    assert_eq!(operator.ancestries(Uuid::nil(), 9).await.unwrap(), [of(&needed)]);
}

async fn a_purge_leaves_no_row_of_its_caller_and_all_of_anothers(site: Site) {
    // On PostgreSQL, a second opening mostly counts in another slot.
    let mut writes = ["alice", "alice", "b/alice"].map(|caller| task_of(caller, b"text"));
    writes[1].memory = None;
    let keys = writes.each_ref().map(|it| it.webhook.clone().unwrap().key);
    let heads = site.open().await.put_all(writes).await;
    let store = site.open().await;
    for key in &keys {
        store.fail(key, 1, 1).await;
    }
    let operator = store.operator();
    assert_eq!(operator.count_attached(&[heads[0].id, heads[1].id]).await.unwrap(), (2, 2));
    let (caller, talk) = (
        PurgeSubject::Caller("alice".into()),
        PurgeSubject::Context { id: "talk".into(), caller: None },
    );
    assert_eq!(operator.purge_memories(&caller, true).await.unwrap(), 1);
    assert_eq!(operator.purge_memories(&talk, true).await.unwrap(), 2);
    store.purge("alice", &heads[..2]).await.unwrap();
    for table in
        ["tasks", "notes", "webhooks", "webhook_failures", "dedupe_keys", "counts", "memories"]
    {
        assert_eq!(site.rows_of(table).await, 1, "{table}");
    }
    assert!(site.rows_of("events").await <= 2);
    assert_eq!(store.texts(whole(heads[2].id)).await, ["text", "text"]);
    assert_eq!(store.counts().await, [(Completed, 1)]);
    for removed in [1, 0] {
        assert_eq!(operator.purge_memories(&talk, false).await.unwrap(), removed);
    }
}

async fn a_memorys_changes_go_with_a_snapshot_a_sweep_and_a_purge(site: Site) {
    let store = site.open().await;
    let save = async |base, number| {
        let memory = MemoryWrite { number, ..MemoryWrite::snapshot(base, vec![number as u8]) };
        let version = memory.version;
        let head = store.put(Write { memory: Some(memory), ..create(Completed, 1) }).await;
        (head, Some(version))
    };
    for is_purged in [true, false] {
        let (head, mut version) = save(None, 0).await;
        for number in [1, 2, 3, 0, 1, 2] {
            version = save(version, number).await.1;
        }
        let stored = store.memory(&head.scope, &head.context_id).await.unwrap().unwrap();
        assert_eq!((stored.snapshot, stored.change_count), (vec![0], 2));
        assert_eq!(stored.changes, [[1], [2]]);
        if is_purged {
            store.purge(&head.scope.caller, &[]).await.unwrap();
        } else {
            store.sweep(Sweep::FinishedTasks, 9, 99).await.unwrap();
            store.sweep(Sweep::Memories, 9, 99).await.unwrap();
        }
        assert_eq!(site.rows_of("memory_changes").await, 0);
    }
}

async fn retention_removes_a_webhooks_failure(site: Site) {
    let store = site.open().await;
    let write = task_of("alice", b"text");
    let key = write.webhook.clone().unwrap().key;
    store.put(write).await;
    store.fail(&key, 1, 1).await;
    assert_eq!(site.rows_of("webhook_failures").await, 1);
    assert_eq!(store.sweep(Sweep::FinishedTasks, 9, 9).await.unwrap(), 1);
    assert_eq!(site.rows_of("webhook_failures").await, 0);
}

async fn a_caller_whose_tasks_are_gone_leaves_no_count(site: Site) {
    let store = site.open().await;
    store.put_all([task_of("gone", b"text"), create(InputRequired, 1)]).await;
    store.sweep(Sweep::FinishedTasks, 9, 9).await.unwrap();
    assert_eq!(store.sweep(Sweep::EmptyCounts, 0, 9).await.unwrap(), 1);
    assert_eq!(site.rows_of("counts").await, 1);
    assert_eq!(store.counts().await, [(InputRequired, 1)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_purge_erases_the_text_from_the_files_while_reads_and_commits_go_on() {
    let site = Site::sqlite();
    let store: Arc<dyn Store> = site.open().await.into();
    let (_, swept) = store.put_secrets("gone-earlier").await;
    store.sweep(Sweep::FinishedTasks, 9, 99).await.unwrap();
    store.sweep(Sweep::Memories, 9, 99).await.unwrap();
    assert!(site.files_hold(&swept));
    let (kept, kept_marker) = store.put_secrets("stays").await;
    let (stop, mut stopped) = tokio::sync::oneshot::channel::<()>();
    let busy = tokio::spawn({
        let store = store.clone();
        async move {
            while stopped.try_recv() == Err(tokio::sync::oneshot::error::TryRecvError::Empty) {
                assert_eq!(store.texts(whole(kept[9].id)).await.len(), 2);
                store.put(create(Working, 1)).await;
            }
        }
    });
    for _ in 0..3 {
        let (heads, marker) = store.put_secrets("forget-me").await;
        assert!(site.files_hold(&marker) && site.files_hold("forget-me"));
        store.purge("forget-me", &heads).await.unwrap();
        for text in [&marker, "forget-me", &swept, "gone-earlier"] {
            assert!(!site.files_hold(text), "{text}");
        }
    }
    drop(stop);
    busy.await.unwrap();
    assert!(site.files_hold(&kept_marker));
}

#[tokio::test]
async fn a_purge_says_so_if_a_reader_keeps_the_log() {
    let site = Site::sqlite();
    let store = site.open().await;
    let (heads, marker) = store.put_secrets("forget-me").await;
    let reader = Connection::open(site.file("")).unwrap();
    reader.execute_batch("BEGIN; SELECT count(*) FROM tasks").unwrap();
    let refusal = store.purge("forget-me", &heads).await.unwrap_err().to_string();
    assert!(refusal.contains("a reader"), "{refusal}");
    drop(reader);
    store.operator().finish_purge().await.unwrap();
    assert!(!site.files_hold(&marker));
}

#[tokio::test]
async fn a_file_that_is_cut_short_after_a_purge_is_still_noticed() {
    let site = Site::sqlite();
    let store = site.open().await;
    store.purge("forget-me", &store.put_secrets("forget-me").await.0).await.unwrap();
    let file = std::fs::File::options().write(true).open(site.file("")).unwrap();
    file.set_len(file.metadata().unwrap().len() - 4096).unwrap();
    assert!(store.commit(&batch([create(Working, 1)])).await.unwrap_err().is_file_lost());
}

#[tokio::test]
async fn any_number_of_purges_keeps_the_files_mark() {
    let site = Site::sqlite();
    let store = site.open().await;
    let other = Connection::open(site.file("")).unwrap();
    let version: u32 = other.pragma_query_value(None, "schema_version", |row| row.get(0)).unwrap();
    other.pragma_update(None, "schema_version", version + 1023).unwrap();
    store.operator().finish_purge().await.unwrap();
    let head = store.put(create(Working, 1)).await;
    assert_eq!(store.head(head.id).await.unwrap(), Some(head));
}

#[tokio::test]
async fn a_store_starts_with_a_vacuum_in_its_log_and_may_shrink_later() {
    let site = Site::sqlite();
    let store = site.open().await;
    store.put_secrets("alice").await;
    store.operator().finish_purge().await.unwrap();
    store.sweep(Sweep::FinishedTasks, 9, 99).await.unwrap();
    // The reader keeps the log as a kill would leave it, and also keeps the next start from merging it.
    let [reader, other] = [(); 2].map(|()| Connection::open(site.file("")).unwrap());
    reader.execute_batch("BEGIN; SELECT count(*) FROM tasks").unwrap();
    other.execute_batch("VACUUM").unwrap();
    drop(store);
    let store = site.open().await;
    let size = || site.file("").metadata().unwrap().len();
    let before = size();
    drop(reader);
    other.execute_batch("PRAGMA wal_checkpoint").unwrap();
    assert!(size() < before);
    store.put(create(Working, 1)).await;
}
