//! Searching across callers, failed deliveries, the backlog and pauses.

use super::queues::queued;
use super::waits::parked;
use super::*;

on_each_back_end! {
    every_search_pages_through_exactly_its_matches,
    a_failure_outlasts_a_takeover_but_not_a_delivery_or_a_replacement,
    webhooks_are_paged_by_kind_and_only_failing_ones_are_retried,
    the_backlog_counts_waiting_turns_and_webhooks_that_are_delivering,
    a_pause_outlasts_a_restart,
}

pub(super) fn failure(seq: i64, since: i64) -> WebhookFailure {
    WebhookFailure { seq, attempts: 2, since, error: "refused".into() }
}

impl dyn Store {
    pub(super) async fn fail(&self, key: &WebhookKey, seq: i64, since: i64) {
        self.status().record_webhook_failure(key, failure(seq, since)).await.unwrap();
    }

    /// Reads one webhook to a page.
    async fn statuses(&self, which: Webhooks) -> Vec<WebhookStatus> {
        let mut all = Vec::<WebhookStatus>::new();
        loop {
            let last = all.last().map(|it| &it.webhook.key);
            let after = last.map_or((Uuid::nil(), ""), |key| (key.task, &key.id));
            let page = self.operator().search_webhooks(which, after, 1).await.unwrap();
            if page.is_empty() {
                return all;
            }
            assert!(page.len() == 1 && all.len() < 10);
            all.extend(page);
        }
    }

    async fn failures(&self) -> Vec<WebhookFailure> {
        self.statuses(Webhooks::Failing).await.into_iter().map(|it| it.failure.unwrap()).collect()
    }
}

async fn every_search_pages_through_exactly_its_matches(site: Site) {
    let store = site.open().await;
    let all_states = [Completed, Failed, Working, Unspecified];
    let mut writes: Vec<_> =
        (0..120).map(|n| create(all_states[n % 7 % 4], n as i64 * 7 % 23)).collect();
    let founded = new_context_id(writes[0].head.id);
    for (n, Write { head, .. }) in writes.iter_mut().enumerate() {
        head.scope = scope(["", "b"][n % 2], ["alice", "", "b/alice"][n % 3]);
        head.context_id = if n % 5 == 0 { founded.clone() } else { "talk".into() };
    }
    let mut heads = store.put_all(writes).await;
    heads.sort_by_key(|head| std::cmp::Reverse((head.at.stamp, head.id)));
    let any = Search { states: all_states.into(), ..Search::default() };
    for context_id in [None, Some(founded), Some("talk".into())] {
        let any = Search { context_id, ..any.clone() };
        for search in [
            Search { states: vec![Failed, Failed], ..any.clone() },
            Search { states: Vec::new(), ..any.clone() },
            Search { agent: Some(String::new()), ..any.clone() },
            Search { caller: Some("alice".into()), ..any.clone() },
            Search { agent: Some("b".into()), caller: Some(String::new()), ..any.clone() },
            Search { since: Some(11), ..any.clone() },
            any,
        ] {
            let is = |wanted: &Option<String>, it: &str| wanted.as_ref().is_none_or(|w| w == it);
            let mut expected = heads.clone();
            expected.retain(|Head { scope, context_id, at, .. }| {
                search.states.contains(&at.state)
                    && search.since <= Some(at.stamp)
                    && is(&search.agent, &scope.agent)
                    && is(&search.caller, &scope.caller)
                    && is(&search.context_id, context_id)
            });
            assert_eq!(expected.is_empty(), search.states.is_empty(), "{search:?}");
            let mut after = ListPosition::START;
            for expected in expected.chunks(7).chain([&[][..]]) {
                let page = store.operator().search(&search, after, 7).await.unwrap();
                assert_eq!(page, expected, "{search:?}");
                after = page.last().map_or(after, ListPosition::of);
            }
        }
    }
    let asked = [heads[3].id, Uuid::now_v7(), heads[3].id];
    assert_eq!(store.operator().heads(&asked).await.unwrap(), [heads[3].clone()]);
}

async fn a_failure_outlasts_a_takeover_but_not_a_delivery_or_a_replacement(site: Site) {
    let store = site.open().await;
    let head = store.put(create(InputRequired, 1)).await;
    let first = webhook(head.id, "a", 0, Some(ReplicaId::NOBODY));
    store.put_webhook(first.clone()).await.unwrap();
    store.fail(&first.key, 2, 50).await;
    let key = store.take_over().await.webhooks.remove(0);
    store.fail(&first.key, 3, 60).await;
    assert_eq!(store.failures().await, [failure(2, 50)]);
    store.fail(&key, 2, 70).await;
    store.move_cursor(&key, 1, false).await;
    assert_eq!(store.failures().await, [failure(2, 50)]);
    store.move_cursor(&key, 2, false).await;
    assert_eq!(store.failures().await, []);
    store.fail(&key, 3, 80).await;
    assert_eq!(store.failures().await, [failure(3, 80)]);

    // Each way to replace it forgets the failure, even if nothing about the webhook changes.
    for way in ["registration", "commit", "deletion"] {
        store.fail(&first.key, 3, 80).await;
        assert_eq!(store.failures().await.len(), 1);
        if way == "deletion" {
            store.delete_webhook(head.id, "a").await.unwrap();
        }
        if way == "commit" {
            store.put(Write { webhook: Some(first.clone()), ..advance(&head, Working) }).await;
        } else {
            store.put_webhook(first.clone()).await.unwrap();
        }
        assert_eq!(store.failures().await, [], "{way}");
    }
}

/// Stores a task of five events, with a webhook of each kind at the first.
async fn task_with_webhooks(store: &(dyn Store + 'static)) -> Head {
    let head = store.put(create(Completed, 1).with(|it| it.head.at.seq = 5)).await;
    let me = Some(store.replica());
    for (id, owner, failed) in [
        ("delivering", me, Some((1, 5))),
        ("failing", me, Some((2, 20))),
        ("finished", None, None),
        ("given up", None, Some((2, 10))),
    ] {
        let webhook = webhook(head.id, id, if id == "finished" { 5 } else { 1 }, owner);
        store.put_webhook(webhook.clone()).await.unwrap();
        if let Some((seq, since)) = failed {
            store.fail(&webhook.key, seq, since).await;
        }
    }
    head
}

async fn webhooks_are_paged_by_kind_and_only_failing_ones_are_retried(site: Site) {
    let store = site.open().await;
    let head = task_with_webhooks(&*store).await;
    let other = task_with_webhooks(&*store).await;
    for (which, ids) in [
        (Webhooks::Unfinished, &["delivering", "failing", "given up"][..]),
        (Webhooks::Failing, &["failing", "given up"]),
    ] {
        let found = store.statuses(which).await;
        let found: Vec<_> = found.iter().map(|it| (&it.head, &*it.webhook.key.id)).collect();
        let of = |head| ids.iter().map(move |id| (head, *id));
        assert_eq!(found, Vec::from_iter(of(&head).chain(of(&other))));
    }
    let found = store.statuses(Webhooks::OfTask(head.id)).await;
    let (before, failures): (Vec<_>, Vec<_>) =
        found.into_iter().map(|it| (it.webhook, it.failure)).unzip();
    assert_eq!(before, store.webhooks(head.id).await.unwrap());
    assert_eq!(failures, [None, Some(failure(2, 20)), None, Some(failure(2, 10))]);

    let retry = async |id| store.operator().retry_webhooks(head.id, id).await.unwrap();
    assert!(retry(Some("finished")).await.is_empty());
    assert_eq!(retry(Some("given up")).await, ["given up"]);
    assert_eq!(retry(None).await, ["failing", "given up"]);
    store.move_cursor(&before[1].key, 5, true).await;
    assert_eq!(store.take_over().await.webhooks.len(), 2);
}

async fn the_backlog_counts_waiting_turns_and_webhooks_that_are_delivering(site: Site) {
    let store = site.open().await;
    assert_eq!(store.status().backlog().await.unwrap(), Backlog::default());
    task_with_webhooks(&*store).await;
    let sleepers = ["", "b", "b", "c"].map(|agent| {
        let write = create(Working, 1).with(|it| it.head.scope = scope(agent, "alice"));
        parked(write, Some(9), None)
    });
    let heads = store.put_all(sleepers).await;
    store.put(advance(&heads[3], Canceled)).await;
    store.put_all([queued("a", 30), queued("b", 20), running(store.replica())]).await;
    let agents = vec![
        AgentBacklog {
            agent: String::new(),
            queued: 2,
            queued_since: Some(20),
            parked: 1,
            reruns: 0,
        },
        AgentBacklog { agent: "b".into(), parked: 2, reruns: 0, ..AgentBacklog::default() },
    ];
    let backlog = Backlog { agents, webhook_events: 8, webhook_failing_since: Some(20) };
    assert_eq!(store.status().backlog().await.unwrap(), backlog);
    let counts = [
        ("", Submitted, 2),
        ("", Working, 2),
        ("", Completed, 1),
        ("b", Working, 2),
        ("c", Canceled, 1),
    ];
    let counts = counts.map(|(agent, state, n)| (agent.to_owned(), state, n));
    assert_eq!(store.operator().count_by_agent().await.unwrap(), counts);
}

async fn a_pause_outlasts_a_restart(site: Site) {
    let store = site.open().await;
    for (agent, is_paused) in [("", true), ("", true), ("b", true), ("b", false), ("c", false)] {
        store.operator().set_paused(agent, is_paused).await.unwrap();
    }
    drop(store);
    assert_eq!(site.open().await.status().report(Vec::new()).await.unwrap(), [""]);
}

#[test]
fn a_replica_is_shown_as_16_hex_digits() {
    assert_eq!(ReplicaId(0xab).to_string(), "00000000000000ab");
}

#[cfg(feature = "postgres")]
#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_report_lasts_as_long_as_its_lease() {
    use std::time::Duration;

    let site = Site::postgres().await;
    let me = site.open().await;
    let other = site.open().await;
    for store in [&me, &other] {
        store.shared().unwrap().renew(Duration::from_secs(3600)).await.unwrap();
    }
    let others = async || {
        me.status().report(b"mine".into()).await.unwrap();
        me.operator().other_replicas().await.unwrap()
    };
    assert_eq!(others().await, [(other.replica(), None)]);
    for status in ["one", "two"] {
        other.status().report(status.into()).await.unwrap();
        assert_eq!(others().await, [(other.replica(), Some(status.into()))]);
    }
    other.shared().unwrap().renew(Duration::ZERO).await.unwrap();
    assert_eq!(others().await, []);
    let reports = site.connect().await.query("SELECT FROM a2ad_reports", &[]).await.unwrap();
    assert_eq!(reports.len(), 1);
}
