//! A task's events as lines for people. What an agent sends while it works is folded, so that the
//! lines and the memory stay few however many events there are.

use a2ad::proto::part::Content;
use a2ad::proto::stream_response::Payload;
use a2ad::proto::{Artifact, Message, Part, Role, Struct, TaskState, TaskStatus};
use prost::Message as _;

use super::output::indented;
use super::proto::TaskEvent;
use super::words::{self, count};

/// How many artifacts, and how many statuses, are shown for one stretch of work.
const MOST_ENTRIES: usize = 20;
/// How much of a message or an artifact is shown.
const PREVIEW_CHARACTERS: usize = 400;
const PREVIEW_LINES: usize = 8;
/// The metadata of a status update names a new child under this prefix and the child's key.
const CHILD_KEY_PREFIX: &str = "a2ad/child/";

#[derive(Default)]
pub(super) struct Timeline {
    attempt: u32,
    /// The stretch of work that has not been printed yet, in order.
    entries: Vec<Entry>,
    /// The statuses that did not fit in `entries`: their number, and the last one's line.
    more_statuses: (usize, String),
    /// The chunks of the artifacts that did not fit in `entries`.
    more_chunks: usize,
}

enum Entry {
    Status(String),
    Artifact(Chunks),
}

#[derive(Default)]
struct Chunks {
    id: String,
    name: String,
    count: usize,
    bytes: usize,
    preview: Preview,
}

impl Timeline {
    /// Takes the next event, and returns the lines that are ready.
    pub(super) fn add(&mut self, event: TaskEvent) -> String {
        let mut lines = String::new();
        if event.attempt > 1 && event.attempt != self.attempt {
            lines += &(self.flush() + &line("", &format!("attempt {}", event.attempt), ""));
        }
        self.attempt = event.attempt;
        if let Some(answer) = &event.answer {
            lines += &(self.flush() + &message_line(answer));
            if !event.answered_by.is_empty() {
                lines += &line("", "answered by", &event.answered_by);
            }
        }
        match event.update.and_then(|update| update.payload) {
            Some(Payload::Task(task)) => {
                lines.extend(task.history.iter().map(message_line));
                lines += &self.add_status(task.status.unwrap_or_default(), None);
                for artifact in task.artifacts {
                    self.add_chunk(artifact, false);
                }
            }
            Some(Payload::StatusUpdate(update)) => {
                let call = update.metadata.as_ref().and_then(call);
                lines += &self.add_status(update.status.unwrap_or_default(), call);
            }
            Some(Payload::ArtifactUpdate(update)) => {
                self.add_chunk(update.artifact.unwrap_or_default(), update.append);
            }
            Some(Payload::Message(reply)) => lines += &(self.flush() + &message_line(&reply)),
            _ => {}
        }
        lines
    }

    /// The lines of all that has been folded so far.
    pub(super) fn flush(&mut self) -> String {
        let Self { entries, more_statuses: (statuses, last), more_chunks, .. } =
            std::mem::replace(self, Self { attempt: self.attempt, ..Self::default() });
        let mut lines: String = entries.into_iter().map(Entry::into_line).collect();
        if more_chunks > 0 {
            lines +=
                &line("", "...", &format!("{} of other artifacts", count(more_chunks, "chunk")));
        }
        if statuses > 1 {
            lines += &line("", "...", &count(statuses - 1, "more status update"));
        }
        lines + &last
    }

    fn add_status(&mut self, status: TaskStatus, call: Option<String>) -> String {
        let text = call.or_else(|| status.message.as_ref().map(Preview::of)).unwrap_or_default();
        let line = line(&words::time(status.timestamp), &words::state(status.state()), &text);
        if status.state() != TaskState::Working {
            return self.flush() + &line;
        }
        if self.entries.len() - self.artifacts().count() < MOST_ENTRIES {
            self.entries.push(Entry::Status(line));
        } else {
            self.more_statuses = (self.more_statuses.0 + 1, line);
        }
        String::new()
    }

    fn add_chunk(&mut self, artifact: Artifact, append: bool) {
        if let Some(chunks) = self.artifacts().find(|chunks| chunks.id == artifact.artifact_id) {
            return chunks.add(artifact, append);
        }
        if self.artifacts().count() < MOST_ENTRIES {
            let mut chunks = Chunks { id: artifact.artifact_id.clone(), ..Chunks::default() };
            chunks.add(artifact, append);
            self.entries.push(Entry::Artifact(chunks));
        } else {
            self.more_chunks += 1;
        }
    }

    fn artifacts(&mut self) -> impl Iterator<Item = &mut Chunks> {
        self.entries.iter_mut().filter_map(|entry| match entry {
            Entry::Artifact(chunks) => Some(chunks),
            Entry::Status(_) => None,
        })
    }
}

impl Entry {
    fn into_line(self) -> String {
        match self {
            Self::Status(line) => line,
            Self::Artifact(Chunks { id, name, count: chunks, bytes, preview }) => {
                let name = if name.is_empty() { id } else { name };
                let chunks = count(chunks, "chunk");
                let size = words::size(bytes);
                line("", "artifact", &format!("{name:.80}: {chunks}, {size}\n{}", preview.finish()))
            }
        }
    }
}

impl Chunks {
    fn add(&mut self, artifact: Artifact, append: bool) {
        if !append {
            (self.bytes, self.preview) = Default::default();
        }
        if !artifact.name.is_empty() {
            self.name = artifact.name;
        }
        self.count += 1;
        for part in &artifact.parts {
            self.bytes += match &part.content {
                Some(Content::Text(text)) => text.len(),
                Some(Content::Raw(bytes)) => bytes.len(),
                _ => part.encoded_len(),
            };
            self.preview.add(part);
        }
    }
}

/// The start of some parts, as text.
#[derive(Default)]
struct Preview {
    text: String,
    is_cut: bool,
}

impl Preview {
    fn of(message: &Message) -> String {
        let mut preview = Self::default();
        for part in &message.parts {
            preview.add(part);
            preview.text.push(' ');
        }
        preview.finish()
    }

    fn add(&mut self, part: &Part) {
        if self.is_cut {
            return;
        }
        let file = |content: &str| {
            let facts = [part.filename.as_str(), part.media_type.as_str(), content];
            let facts: Vec<_> = facts.into_iter().filter(|fact| !fact.is_empty()).collect();
            format!("[file: {}]", facts.join(", "))
        };
        let text = match &part.content {
            Some(Content::Text(text)) => text,
            Some(Content::Raw(bytes)) => &file(&words::size(bytes.len())),
            Some(Content::Url(url)) => &file(url),
            Some(Content::Data(data)) => &serde_json::to_string(data).unwrap_or_default(),
            _ => return,
        };
        let room = PREVIEW_CHARACTERS.saturating_sub(self.text.chars().count());
        let mut characters = text.chars();
        self.text.extend(characters.by_ref().take(room));
        self.is_cut = characters.next().is_some();
    }

    fn finish(self) -> String {
        let mut lines = self.text.trim_end().lines();
        let shown = lines.by_ref().take(PREVIEW_LINES).collect::<Vec<_>>().join("\n");
        if self.is_cut || lines.next().is_some() { shown + " ..." } else { shown }
    }
}

/// The call that a status update's metadata announces, if there is one.
fn call(metadata: &Struct) -> Option<String> {
    metadata.to_json().as_object()?.iter().find_map(|(name, link)| {
        let key = name.strip_prefix(CHILD_KEY_PREFIX)?;
        let agent = words::agent(link["agent"].as_str()?);
        let task = link["taskId"].as_str()?;
        Some(format!("Called {agent} for {key}: {task}"))
    })
}

fn message_line(message: &Message) -> String {
    let sender = if message.role() == Role::User { "client" } else { "agent" };
    line("", sender, &Preview::of(message))
}

fn line(time: &str, what: &str, text: &str) -> String {
    let start = format!("  {time:20}  {what:14}  ");
    format!("{}\n", format!("{start}{}", indented(text, start.len())).trim_end())
}
