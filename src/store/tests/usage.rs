//! Sums of usage, before and after their tasks are removed.

use super::links::link;
use super::steps::usage;
use super::*;

on_each_back_end!(
    removing_tasks_changes_no_sum_and_leaves_one_row_for_each_hour,
    a_removed_child_counts_for_as_long_as_its_parent_is_stored,
);

fn using(write: Write, input_tokens: u64) -> Write {
    Write { usage: vec![usage(1, "small", input_tokens)], ..write }
}

async fn removing_tasks_changes_no_sum_and_leaves_one_row_for_each_hour(site: Site) {
    let store = site.open().await;
    let operator = store.operator();
    // A floating-point sum of this would be rounded.
    let large = (1 << 60) + 1;
    let rows = vec![usage(HOUR - 1, "small", large), usage(HOUR, "small", 2)];
    let task = || Write { usage: rows.clone(), ..create(Completed, 1) };
    let direct_reply = task().with(|it| it.head.at.state = Unspecified);
    let of_bob = task().with(|it| it.head.scope = scope("", "bob"));
    let heads = store.put_all([task(), direct_reply, of_bob]).await;

    let hourly = UsageQuery { interval: Some(HOUR), by_caller: true, limit: 9, ..UsageQuery::ALL };
    let second_hour = UsageQuery { period: HOUR..2 * HOUR, ..UsageQuery::ALL };
    let sums = async |query| {
        let sums = operator.usage(query).await.unwrap();
        Vec::from_iter(sums.iter().map(|it| (it.stamp, it.calls, it.input_tokens as u64)))
    };
    let expected =
        [(Some(0), 2, 2 * large), (Some(0), 1, large), (Some(HOUR), 2, 4), (Some(HOUR), 1, 2)];
    assert_eq!(sums(&hourly).await, expected);
    for head in heads {
        assert_eq!(operator.delete_tasks(&[head.id]).await.unwrap(), [head.id]);
        assert_eq!(sums(&hourly).await, expected);
        assert_eq!(sums(&second_hour).await, [(None, 3, 6)]);
    }
    assert_eq!([site.rows_of("usage").await, site.rows_of("usage_totals").await], [0, 4]);
    operator.purge_usage("alice").await.unwrap();
    assert_eq!(sums(&hourly).await, [expected[1], expected[3]]);
}

async fn a_removed_child_counts_for_as_long_as_its_parent_is_stored(site: Site) {
    let store = site.open().await;
    let operator = store.operator();
    let root = using(create(Working, 1), 1);
    let child = using(create(Working, 1), 10);
    let child_head = child.head.clone();
    let root = store.put(Write { children: vec![(link(root.head.id, "a"), child)], ..root }).await;
    let grandchild = using(create(Completed, 1), 100);
    let grandchild_id = grandchild.head.id;
    let children = vec![(link(root.id, "b"), grandchild)];
    store.put(Write { children, ..advance(&child_head, Completed) }).await;
    store.put(advance(&root, Completed)).await;

    let of_root = async |with_descendants| {
        operator.usage_of_task(root.id, with_descendants).await.unwrap()[0].input_tokens
    };
    assert_eq!([of_root(false).await, of_root(true).await], [1, 111]);
    assert_eq!(operator.delete_tasks(&[child_head.id]).await.unwrap().len(), 1);
    assert_eq!(of_root(true).await, 111);
    for task in [root.id, grandchild_id] {
        assert_eq!(operator.delete_tasks(&[task]).await.unwrap(), [task]);
        assert_eq!(operator.usage(&UsageQuery::ALL).await.unwrap()[0].input_tokens, 111);
    }
    assert_eq!([site.rows_of("usage").await, site.rows_of("usage_totals").await], [0, 1]);
}
