//! What a right answer is. Every side is held to the same checks.

use a2ad::proto::stream_response::Payload;
use a2ad::proto::{
    Artifact, Message, Part, SendMessageResponse, StreamResponse, Task, TaskState,
    send_message_response,
};

use crate::{Result, prose};

/// A message with a fresh id, and text that no other message has.
pub(crate) fn echo_message() -> (Message, String) {
    let mut message = Message::user("");
    let text = format!("hello {}", message.message_id);
    message.parts = vec![Part::text(&text)];
    (message, text)
}

pub(crate) fn task_in(response: SendMessageResponse) -> Result<Task> {
    match response.payload {
        Some(send_message_response::Payload::Task(task)) if !task.id.is_empty() => Ok(task),
        other => Err(format!("expected a task, got {other:?}").into()),
    }
}

pub(crate) fn echoed(task: &Task, text: &str) -> Result<()> {
    let holds_text = |artifact: &Artifact| {
        let mut texts = artifact.parts.iter().map(Part::as_text).filter(|it| *it != Some(""));
        texts.next() == Some(Some(text)) && texts.next().is_none()
    };
    match &task.artifacts[..] {
        [artifact] if holds_text(artifact) && task.state() == TaskState::Completed => Ok(()),
        _ => Err(format!("expected a completed echo of {text:?}, got {task:?}").into()),
    }
}

/// Follows the events of a stream, which must bring each chunk once and in order.
#[derive(Default)]
pub(crate) struct Chunks {
    pub(crate) seen: usize,
    state: TaskState,
}

impl Chunks {
    pub(crate) fn accept(&mut self, event: StreamResponse) -> Result<()> {
        if self.state.is_terminal() {
            return Err(format!("an event after the task's end: {event:?}").into());
        }
        match event.payload {
            // A subscriber that comes late finds the earlier chunks in the task.
            Some(Payload::Task(task)) => {
                self.state = task.state();
                task.artifacts.iter().try_for_each(|artifact| self.count(artifact))
            }
            Some(Payload::StatusUpdate(update)) => {
                self.state = update.status.ok_or("a status update without a status")?.state();
                Ok(())
            }
            Some(Payload::ArtifactUpdate(update)) if update.append == (self.seen > 0) => {
                self.count(&update.artifact.ok_or("an artifact update without an artifact")?)
            }
            other => Err(format!("unexpected after {} chunks: {other:?}", self.seen).into()),
        }
    }

    fn count(&mut self, artifact: &Artifact) -> Result<()> {
        for part in &artifact.parts {
            // In a task, the chunks so far are joined into one part.
            let mut rest = part.as_text().ok_or("a chunk without text")?;
            while !rest.is_empty() {
                let unexpected = || format!("expected chunk {}, got {rest:.40?}", self.seen);
                rest = rest.strip_prefix(prose::word(self.seen as u64)).ok_or_else(unexpected)?;
                self.seen += 1;
            }
        }
        Ok(())
    }

    pub(crate) fn finish(self, expected: usize) -> Result<()> {
        let Self { seen, state, .. } = self;
        if seen != expected || state != TaskState::Completed {
            return Err(
                format!("the stream ended {state:?}, at {seen} of {expected} chunks").into()
            );
        }
        Ok(())
    }
}
