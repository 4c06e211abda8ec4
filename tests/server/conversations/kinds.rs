//! Answers, wakes, children and undecided messages in a line.

use std::time::Duration;

use a2ad::proto::*;
use a2ad::{AgentConfig, AgentResult, Call, Overlap, Server, Storage, Turn, Wait};

use super::on_both_stores;
use crate::replicas::Database;
use crate::support::*;

on_both_stores!(
    an_answer_and_a_wake_join_the_line,
    a_child_in_its_parents_context_runs_under_every_overlap,
    an_undecided_message_is_interrupted,
    an_answer_with_credentials_takes_its_own_turns_place,
);

async fn agent(turn: Turn) -> AgentResult {
    let text = turn.message().text();
    if text == "ponder" {
        turn.stopped().await;
    }
    let task = turn.accept();
    match &*text {
        "hang" => _ = task.stopped().await,
        "ask" => return Ok(task.input_required("Which?")),
        "sign in" => {
            task.await_auth("Sign in.").await?;
            task.stopped().await;
        }
        "nap" if task.wakes() == 0 => return Ok(task.wait(Wait::time(Duration::from_secs(2)))),
        "call" => {
            task.call(Call::new("child", "", in_context(task.context_id(), "quick"))).await?;
            let child = task.await_child("child").await?;
            return Ok(task.complete_with(child.state().as_str_name()));
        }
        _ => {}
    }
    Ok(task.complete())
}

async fn serve(database: Option<&Database>, overlap: Overlap) -> (Embedded, Client) {
    let storage = database.map_or(Storage::memory(), |it| it.url.parse().unwrap());
    let agent = AgentConfig::new(agent).overlap(overlap).calls("");
    let server = Embedded::start(Server::builder().storage(storage).agent(agent)).await;
    let client = server.client();
    (server, client)
}

async fn an_answer_and_a_wake_join_the_line(database: Option<&Database>) {
    let (_server, client) = serve(database, Overlap::Queue).await;
    let asked = client.run(in_context("talk", "ask")).await;
    let napping = client.start(in_context("talk", "nap")).await;
    let holder = client.start(in_context("talk", "hang")).await;
    client.until(&holder.id, |task| task.state() == TaskState::Working).await;
    client.start(answer_to(&asked, "this")).await;
    // A later nap in another conversation ends after the first one's time is up.
    client.run(in_context("other", "nap")).await;
    assert_eq!(client.get(&asked.id).await.unwrap().state(), TaskState::Submitted);
    assert_eq!(client.get(&napping.id).await.unwrap().state(), TaskState::Working);

    client.cancel(&holder.id).await.unwrap();
    for task in [asked, napping] {
        client.until(&task.id, |task| task.state() == TaskState::Completed).await;
    }
}

async fn a_child_in_its_parents_context_runs_under_every_overlap(database: Option<&Database>) {
    for overlap in [Overlap::Queue, Overlap::Interrupt, Overlap::Reject] {
        let (server, client) = serve(database, overlap).await;
        assert_eq!(said(&client.run(in_context("talk", "call")).await), "TASK_STATE_COMPLETED");
        server.shutdown().await;
    }
}

async fn an_undecided_message_is_interrupted(database: Option<&Database>) {
    let (_server, client) = serve(database, Overlap::Interrupt).await;
    let mut pondering = std::pin::pin!(client.run(in_context("talk", "ponder")));
    let interrupted = loop {
        tokio::select! {
            task = &mut pondering => break task,
            _ = client.run(in_context("talk", "quick")) => {}
        }
    };
    assert_eq!(interrupted.state(), TaskState::Canceled);
    assert_eq!(history(&interrupted).len(), 1);
}

async fn an_answer_with_credentials_takes_its_own_turns_place(database: Option<&Database>) {
    let (_server, client) = serve(database, Overlap::Queue).await;
    let asking = client.run(in_context("talk", "sign in")).await;
    let behind = client.start(in_context("talk", "hang")).await;
    assert_eq!(client.get(&behind.id).await.unwrap().state(), TaskState::Submitted);
    assert_eq!(client.run(answer_to(&asking, "done")).await.state(), TaskState::Completed);
    client.until(&behind.id, |task| task.state() == TaskState::Working).await;
}
