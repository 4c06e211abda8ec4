//! Constructors and accessors for the generated types.

use bytes::Bytes;
use uuid::Uuid;

use super::part::Content;
use super::{Artifact, Message, Part, Role, SendMessageRequest, Task, TaskState};

pub(crate) fn new_id() -> String {
    Uuid::now_v7().to_string()
}

impl Part {
    /// A text part.
    pub fn text(text: impl Into<String>) -> Self {
        Self::holding(Content::Text(text.into()))
    }

    /// A file, by its bytes.
    pub fn raw(bytes: impl Into<Bytes>) -> Self {
        Self::holding(Content::Raw(bytes.into()))
    }

    /// A file, by its address.
    pub fn url(url: impl Into<String>) -> Self {
        Self::holding(Content::Url(url.into()))
    }

    /// Structured data. Its numbers become doubles, and the server refuses the part if that has
    /// changed an integer. Give a 64-bit id as a string.
    pub fn data(data: serde_json::Value) -> Self {
        Self::holding(Content::Data(data.into()))
    }

    fn holding(content: Content) -> Self {
        Self { content: Some(content), ..Self::default() }
    }

    /// Sets the name to save the content under.
    #[must_use]
    pub fn with_filename(self, filename: impl Into<String>) -> Self {
        Self { filename: filename.into(), ..self }
    }

    /// Sets the content's media type.
    #[must_use]
    pub fn with_media_type(self, media_type: impl Into<String>) -> Self {
        Self { media_type: media_type.into(), ..self }
    }

    /// The text, if this is a text part.
    pub fn as_text(&self) -> Option<&str> {
        match &self.content {
            Some(Content::Text(text)) => Some(text),
            _ => None,
        }
    }
}

impl From<&str> for Part {
    fn from(text: &str) -> Self {
        Self::text(text)
    }
}

impl From<String> for Part {
    fn from(text: String) -> Self {
        Self::text(text)
    }
}

impl Message {
    /// A client's message of one part, with a fresh id.
    pub fn user(part: impl Into<Part>) -> Self {
        Self { message_id: new_id(), role: Role::User.into(), ..Self::from(part) }
    }

    /// The text parts, one per line.
    pub fn text(&self) -> String {
        self.parts.iter().filter_map(Part::as_text).collect::<Vec<_>>().join("\n")
    }
}

/// What an agent says: the server fills in the ids and the role.
impl<P: Into<Part>> From<P> for Message {
    fn from(part: P) -> Self {
        Self { parts: vec![part.into()], ..Self::default() }
    }
}

impl From<Message> for SendMessageRequest {
    fn from(message: Message) -> Self {
        Self { message: Some(message), ..Self::default() }
    }
}

impl Artifact {
    /// A named artifact of one part. The server gives it an id.
    pub fn new(name: impl Into<String>, part: impl Into<Part>) -> Self {
        Self { name: name.into(), parts: vec![part.into()], ..Self::default() }
    }

    /// The text parts run together, as the chunks of one text are.
    pub fn text(&self) -> String {
        self.parts.iter().filter_map(Part::as_text).collect()
    }
}

impl Task {
    /// The state of the latest status.
    pub fn state(&self) -> TaskState {
        self.status.as_ref().map_or(TaskState::Unspecified, |status| status.state())
    }
}

impl TaskState {
    /// Whether a task in this state has ended and never changes again.
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Canceled | Self::Rejected)
    }

    /// Whether a task in this state waits for the client's next message.
    pub fn is_interrupted(self) -> bool {
        matches!(self, Self::InputRequired | Self::AuthRequired)
    }

    /// Whether a task in this state has ended or waits, which is when a blocking send returns.
    pub fn is_settled(self) -> bool {
        self.is_terminal() || self.is_interrupted()
    }
}
