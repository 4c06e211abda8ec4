//! The rows of steps.

use super::*;
use crate::task::Usage;

on_each_back_end!(
    steps_are_listed_in_pages_and_by_position,
    a_write_with_only_a_header_keeps_the_body,
    a_write_that_loses_a_race_stores_no_step_and_no_usage,
    a_repeated_commit_stores_its_step_and_its_usage_once,
    steps_go_with_their_task,
);

fn step(number: u32, position: i64, header: &str, body: Option<&str>) -> StepRow {
    StepRow { number, position, header: header.into(), body: body.map(Into::into) }
}

pub(super) fn usage(stamp: i64, model: &str, input_tokens: u64) -> UsageRow {
    UsageRow { stamp, usage: Usage { model: model.into(), input_tokens, output_tokens: 1 } }
}

fn with_step(write: Write, header: &str, body: Option<&str>) -> Write {
    Write { steps: vec![step(1, 0, header, body)], ..write }
}

fn all_of(task: Uuid) -> StepRange {
    StepRange { task, position: None, after: 0, limit: 100 }
}

async fn steps_are_listed_in_pages_and_by_position(site: Site) {
    let store = site.open().await;
    let steps = [(1, 0), (2, 5), (3, 0), (4, 5)].map(|(n, at)| step(n, at, "header", Some("body")));
    let task = store.put(Write { steps: steps.into(), ..create(Working, 1) }).await.id;
    store.put(with_step(create(Working, 1), "another task's", Some("body"))).await;
    let numbers = async |range| {
        Vec::from_iter(store.steps(range).await.unwrap().iter().map(|row| row.number))
    };
    assert_eq!(numbers(all_of(task)).await, [1, 2, 3, 4]);
    assert_eq!(numbers(StepRange { after: 1, limit: 2, ..all_of(task) }).await, [2, 3]);
    assert_eq!(numbers(StepRange { position: Some(5), ..all_of(task) }).await, [2, 4]);
    let counts = StepCounts { stored: 4, last: 4 };
    assert_eq!(store.count_steps(task).await.unwrap(), counts);
}

async fn a_write_with_only_a_header_keeps_the_body(site: Site) {
    let store = site.open().await;
    let head = store.put(with_step(create(Working, 1), "first", Some("input"))).await;
    let head = store.put(with_step(advance(&head, Working), "second", None)).await;
    assert_eq!(store.steps(all_of(head.id)).await.unwrap(), [step(1, 0, "second", None)]);
    assert_eq!(store.step_body(head.id, 1).await.unwrap().unwrap(), b"input");
    store.put(with_step(advance(&head, Working), "third", Some("output"))).await;
    assert_eq!(store.step_body(head.id, 1).await.unwrap().unwrap(), b"output");
}

async fn a_write_that_loses_a_race_stores_no_step_and_no_usage(site: Site) {
    let store = site.open().await;
    let head = store.put(create(Working, 1)).await;
    store.put(with_step(advance(&head, Working), "winner", Some("won"))).await;
    let loser = with_step(advance(&head, Working), "loser", Some("lost"));
    assert!(store.loses(Write { usage: vec![usage(1, "small", 1)], ..loser }).await);
    assert_eq!(store.steps(all_of(head.id)).await.unwrap(), [step(1, 0, "winner", None)]);
    assert_eq!(store.step_body(head.id, 1).await.unwrap().unwrap(), b"won");
    assert_eq!(site.rows_of("usage").await, 0);
}

async fn a_repeated_commit_stores_its_step_and_its_usage_once(site: Site) {
    let store = site.open().await;
    let head = store.put(create(Working, 1)).await;
    let write = with_step(advance(&head, Working), "header", Some("body"));
    let batch = batch([Write { usage: vec![usage(1, "small", 1)], ..write }]);
    for _ in 0..2 {
        store.commit(&batch).await.unwrap();
        assert_eq!([site.rows_of("steps").await, site.rows_of("usage").await], [1, 1]);
    }
}

async fn steps_go_with_their_task(site: Site) {
    let store = site.open().await;
    store.put(with_step(create(Completed, 1), "old", Some("body"))).await;
    let kept = store.put(with_step(create(Completed, 9), "new", Some("body"))).await;
    assert_eq!(store.sweep(Sweep::FinishedTasks, 5, 10).await.unwrap(), 1);
    assert_eq!(site.rows_of("steps").await, 1);
    assert_eq!(store.count_steps(kept.id).await.unwrap().stored, 1);
}
