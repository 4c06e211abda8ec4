//! The agent that the official conformance kit expects; see docs/conformance.md.
//!
//! Usage: `conformance PORT [full | minimal | required-extension | 0.3]`

use std::time::Duration;

use a2ad::proto::{AgentCapabilities, AgentCard, AgentExtension, Artifact, Part, TaskState};
use a2ad::{AgentConfig, AgentResult, BoxError, Server, Storage, Turn};
use serde_json::json;
use tokio::time::sleep;

/// The kit chooses each behaviour by how the message's id starts.
async fn agent(turn: Turn, otherwise: TaskState) -> AgentResult {
    let id = turn.message().message_id.clone();
    let asks = |prefix: &str| id.starts_with(prefix);
    if asks("tck-message-response") {
        return Ok(turn.reply("Direct message response"));
    }
    let task = turn.accept();
    let file = |part: Part| part.with_filename("output.txt").with_media_type("text/plain");
    let results = [
        ("tck-artifact-file-url", file(Part::url("https://files.example/output.txt"))),
        ("tck-artifact-file", file(Part::raw("Generated file content"))),
        ("tck-artifact-data", Part::data(json!({"key": "value", "count": 42}))),
        ("tck-artifact-text", Part::text("Generated text content")),
        ("tck-stream-", Part::text("Streamed text content")),
    ];
    if let Some((_, part)) = results.into_iter().find(|(prefix, _)| asks(prefix)) {
        task.add_artifact(Artifact::new("output", part)).await?;
    }
    for (prefix, seconds) in [("tck-delayed-complete", 2), ("test-resubscribe-message-id", 10)] {
        if asks(prefix) {
            sleep(Duration::from_secs(seconds)).await;
        }
    }
    let endings = [
        ("tck-complete-task", TaskState::Completed, "Hello from TCK"),
        ("tck-input-required", TaskState::InputRequired, "Please go on."),
        ("tck-auth-required", TaskState::AuthRequired, "Please sign in."),
        ("tck-reject-task", TaskState::Rejected, "Rejected, as asked."),
    ];
    Ok(match endings.into_iter().find(|(prefix, ..)| asks(prefix)) {
        Some((_, state, words)) => task.end(state, Some(words.into())),
        None if asks("test-resubscribe-message-id") => task.complete(),
        None => task.end(otherwise, None),
    })
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let mut arguments = std::env::args().skip(1);
    let port: u16 = arguments.next().ok_or("give a port")?.parse()?;
    let card = |capabilities| AgentCard { capabilities: Some(capabilities), ..Default::default() };
    let profile = arguments.next();
    // The kit for 0.3 expects a task to be unfinished when its send returns.
    let is_v0_3 = profile.as_deref() == Some("0.3");
    let otherwise = if is_v0_3 { TaskState::InputRequired } else { TaskState::Completed };
    let agent = AgentConfig::new(move |turn| agent(turn, otherwise));
    let agent = match profile.as_deref() {
        None | Some("full" | "0.3") => agent.extended_card(AgentCard {
            description: "The extended card.".into(),
            ..Default::default()
        }),
        Some("minimal") => agent.card(card(AgentCapabilities {
            streaming: Some(false),
            push_notifications: Some(false),
            ..Default::default()
        })),
        Some("required-extension") => {
            let extension = AgentExtension {
                uri: "urn:a2a:tck:required-extension".into(),
                required: true,
                ..Default::default()
            };
            agent
                .card(card(AgentCapabilities { extensions: vec![extension], ..Default::default() }))
        }
        Some(other) => return Err(format!("there is no profile {other}").into()),
    };
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    let server = Server::builder().agent(agent).storage(Storage::memory()).push_allow("127.0.0.1");
    // The kits send equal messages under one id, and expect a new task for each.
    let server = server.without_dedupe();
    // The kit for 1.0 names no version when it asks for the card, and then refuses 0.3's fields.
    let server = if is_v0_3 { server } else { server.without_v0_3() }.build().await?;
    Ok(server.serve(listener, async { drop(tokio::signal::ctrl_c().await) }).await?)
}
