//! What operators see of a conversation's line, and do to it.

use super::*;

on_each_store!(a_retry_joins_the_line_and_shows_what_it_waits_for);

async fn a_retry_joins_the_line_and_shows_what_it_waits_for(store: &str) {
    let server = setup(store, &["--overlap", "reject"]).start().await;
    let client = caller(&server, "alice");
    let canceled = client.start(in_context("talk", "sleep 600000")).await;
    client.cancel(&canceled.id).await.unwrap();
    let running = client.start(in_context("talk", "sleep 600001")).await;

    let retried = admin(&server).retry_tasks(naming(&[&canceled])).await.unwrap();
    let retry = retried.into_inner().results.remove(0).new_task_id;
    let waiting = details(&server, &retry).await;
    assert_eq!(waiting.waits_for_task_id, running.id);
    assert_eq!(waiting.summary.unwrap().activity(), Activity::Queued);

    // Another caller's context of the same name is another conversation.
    let other = caller(&server, "bob").run(in_context("talk", "hello")).await;
    assert_eq!(other.state(), TaskState::Completed);

    client.cancel(&running.id).await.unwrap();
    client.until(&retry, |task| task.state() == TaskState::Working).await;
    assert_eq!(details(&server, &retry).await.waits_for_task_id, "");
}
