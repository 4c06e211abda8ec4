//! The default agent, and the fixture for client authors, tests and benchmarks.

use std::time::Duration;

use tokio::time::sleep;

use super::{prose, sailboat};
use crate::proto::{AgentCard, AgentSkill, Artifact, Part, TaskArtifactUpdateEvent};
use crate::{Agent, AgentResult, BoxError, Stopped, TaskHandle, Turn};

/// An agent that shows every part of the lifecycle. It acts on the first text part.
///
/// | Text | Behaviour |
/// |---|---|
/// | `say TEXT` | Replies with a message; no task |
/// | `stream N [MS]` | One artifact in N chunks, MS apart; chunk i is i padded to 32 digits |
/// | `prose N [MS]` | The same, with a word in each chunk, as a language model streams |
/// | `sleep MS` | Works for that long |
/// | `ask`, `auth` | Needs input or credentials; the next message completes the task |
/// | `fail`, `reject` | Ends so |
/// | `Generate an image of a sailboat on the ocean.` | Draws a PNG |
/// | `Please modify the sailboat to be red.` | Repaints an earlier one, or asks which |
/// | anything else | Completes with one artifact that holds the message's parts |
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Demo;

impl Agent for Demo {
    fn uses_memory(&self) -> Option<bool> {
        Some(false)
    }

    async fn run(&self, turn: Turn) -> AgentResult {
        // A follow-up belongs to whatever the task's first message asked for.
        let opening = turn.task().and_then(|task| task.history.first()).unwrap_or(turn.message());
        let text = opening.parts.iter().find_map(Part::as_text).unwrap_or_default().trim();
        let answered = !turn.message().task_id.is_empty();
        let words: Vec<_> = text.split_whitespace().take(4).collect();
        let numbers: Option<Vec<u64>> =
            words.iter().skip(1).map(|word| word.parse().ok()).collect();
        Ok(match (words.first().copied().unwrap_or_default(), numbers.as_deref()) {
            ("say", _) => {
                let said = text["say".len()..].trim_start().to_owned();
                turn.reply(said)
            }
            (verb @ ("stream" | "prose"), Some(&[count, ref pause @ ..])) if pause.len() < 2 => {
                let text = if verb == "prose" { |i| prose::word(i).into() } else { digits };
                stream(turn.accept(), count, pause.first().copied().unwrap_or(0), text).await?
            }
            ("sleep", Some(&[millis])) => {
                let task = turn.accept();
                rest(&task, millis).await?;
                task.complete()
            }
            ("ask", Some([])) if !answered => turn.accept().input_required("What should I echo?"),
            ("auth", Some([])) if !answered => {
                turn.accept().auth_required("Please sign in, and then say so.")
            }
            ("fail", Some([])) => turn.accept().fail("Failed, as asked."),
            ("reject", Some([])) => turn.accept().reject("Rejected, as asked."),
            _ => match sailboat::Wish::from_text(text) {
                Some(wish) => Box::pin(wish.grant(turn.accept())).await?,
                None => echo(turn.accept()).await?,
            },
        })
    }

    async fn card(&self) -> Result<AgentCard, BoxError> {
        let skill = |id: &str, description: &str, examples: &[&str]| AgentSkill {
            id: id.into(),
            description: description.into(),
            examples: examples.iter().map(ToString::to_string).collect(),
            ..AgentSkill::default()
        };
        Ok(AgentCard {
            name: "a2ad demo".into(),
            description: "Shows each part of a task's life, and echoes anything else.".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            skills: vec![
                skill(
                    "lifecycle",
                    "Takes a task to any state.",
                    &["say hello", "stream 5 200", "sleep 3000", "ask", "auth", "fail", "reject"],
                ),
                skill(
                    "sailboat",
                    "Draws a sailboat and repaints it.",
                    &[
                        "Generate an image of a sailboat on the ocean.",
                        "Please modify the sailboat to be red.",
                    ],
                ),
            ],
            ..AgentCard::default()
        })
    }
}

async fn echo(task: TaskHandle) -> AgentResult {
    let parts = task.message().parts.clone();
    let artifact_id = leftover(&task).map(|it| it.artifact_id.clone()).unwrap_or_default();
    task.add_artifact(Artifact { artifact_id, name: "echo".into(), parts, ..Artifact::default() })
        .await?;
    Ok(task.complete())
}

fn digits(index: u64) -> String {
    format!("{index:032}")
}

/// Streams an artifact. A rerun continues from the chunk where the last attempt stopped.
async fn stream(task: TaskHandle, count: u64, pause: u64, text: fn(u64) -> String) -> AgentResult {
    let mut written = leftover(&task).map_or(0, |artifact| artifact.text().len());
    for index in 0..count {
        if written > 0 {
            written = written.saturating_sub(text(index).len());
            continue;
        }
        if index > 0 && pause > 0 {
            rest(&task, pause).await?;
        }
        let chunk = Artifact { artifact_id: "stream".into(), ..Artifact::new("", text(index)) };
        let last_chunk = index + 1 == count;
        let update = TaskArtifactUpdateEvent {
            artifact: Some(chunk),
            append: true,
            last_chunk,
            ..Default::default()
        };
        task.update_artifact(update).await?;
    }
    Ok(task.complete())
}

/// The artifact that an earlier attempt began.
pub(super) fn leftover(task: &TaskHandle) -> Option<&Artifact> {
    task.task()?.artifacts.first()
}

async fn rest(task: &TaskHandle, millis: u64) -> Result<(), Stopped> {
    tokio::select! {
        () = sleep(Duration::from_millis(millis)) => Ok(()),
        stopped = task.stopped() => Err(stopped),
    }
}
