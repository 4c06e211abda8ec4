//! The entries of a task's log. Their protobuf encoding is the stored format.

use super::raw::{RawArtifactUpdate, RawStatusUpdate};
use super::{RequestOptions, Terms};
use crate::error::{Error, Kind, Result};
use crate::proto::stream_response::Payload;
use crate::proto::{Encoded, Message, Part, TaskArtifactUpdateEvent, TaskState, Update};

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Event {
    /// What subscribers see, except that a status or artifact update lacks its task's ids, which
    /// would be most of a small chunk. Empty only when the agent declined before a task existed.
    #[prost(message, required, tag = "1")]
    pub(crate) update: Update,
    /// The client's message that this event adds to the history.
    #[prost(message, optional, boxed, tag = "2")]
    pub(crate) answer: Option<Box<Message>>,
    /// No agent runs for the task after this event.
    #[prost(bool, tag = "3")]
    pub(crate) ends_turn: bool,
    /// The agent was unavailable for this reason, and the sender should try again.
    #[prost(string, optional, tag = "4")]
    pub(crate) declined: Option<String>,
    /// The update has no parts. If it appends, it only closes its artifact, and otherwise it removes it.
    #[prost(bool, tag = "5")]
    pub(crate) has_no_parts: bool,
    /// Text, or more of a named file, that the update appends becomes one with the part before it.
    #[prost(bool, tag = "6")]
    pub(crate) joins_text: bool,
    /// How many attempts at the turn came before the one that wrote this.
    #[prost(uint32, tag = "7")]
    pub(crate) earlier_attempts: u32,
    /// Why this status fails the task, for operators alone.
    #[prost(string, tag = "8")]
    pub(crate) cause: String,
    /// The rest of the request whose message this event makes a task. Clients never see it.
    #[prost(message, optional, boxed, tag = "10")]
    pub(crate) request: Option<Box<RequestOptions>>,
    /// The update is a chunk of a file that is whole only once it has had its last chunk.
    #[prost(bool, tag = "11")]
    pub(crate) needs_last_chunk: bool,
    /// The status's message is a question that the history already has.
    #[prost(bool, tag = "12")]
    pub(crate) asks_again: bool,
    /// The number of the step whose error has failed the task, or 0 if the agent says that none has.
    #[prost(uint32, optional, tag = "13")]
    pub(crate) failed_step: Option<u32>,
    /// The status's time in microseconds, if it names a new child.
    #[prost(int64, tag = "14")]
    pub(crate) called: i64,
    /// The terms of the question that this status asks. Clients never see them.
    #[prost(message, optional, boxed, tag = "60")]
    pub(crate) terms: Option<Box<Terms>>,
    /// Who sent the answer, for operators alone.
    #[prost(string, tag = "61")]
    pub(crate) answered_by: String,
    /// The error that the sender of the turn's message gets in place of this event.
    #[prost(message, optional, boxed, tag = "9")]
    pub(crate) refusal: Option<Box<Refusal>>,
}

/// An error of the protocol with which an agent has answered a message.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Refusal {
    /// The error's number in JSON-RPC.
    #[prost(int32, tag = "1")]
    pub(crate) code: i32,
    #[prost(string, tag = "2")]
    pub(crate) text: String,
    /// How many events the task had before the message.
    #[prost(int64, tag = "3")]
    pub(crate) after: i64,
}

impl Refusal {
    /// gRPC clients refuse an error of more than a few KiB, and its text may take four times its size.
    const ERROR_BYTES: usize = 1500;

    pub(crate) fn to_error(&self) -> Error {
        let text = match self.text.char_indices().find(|(at, _)| *at >= Self::ERROR_BYTES) {
            Some((end, _)) => format!("{}…", &self.text[..end]),
            None => self.text.clone(),
        };
        Kind::of_json_rpc(self.code).because(text)
    }
}

impl Event {
    pub(crate) fn showing(payload: Payload) -> Self {
        Self { update: Update::from(&payload), ..Self::default() }
    }

    pub(crate) fn for_artifact(update: &TaskArtifactUpdateEvent) -> Self {
        let encoded = Encoded::Artifact(prost::Message::encode_to_vec(update));
        Self { update: encoded.into(), ..Self::default() }
    }

    /// What subscribers are sent. The protocol wants a part in every chunk, so one that only
    /// closes or removes its artifact gets an empty text.
    pub(crate) fn into_update(self) -> Result<Update> {
        if self.has_no_parts
            && let Some(Payload::ArtifactUpdate(mut update)) = self.update.payload()?
        {
            update.artifact.get_or_insert_default().parts.push(Part::text(""));
            return Ok(Update::from(&Payload::ArtifactUpdate(update)));
        }
        Ok(self.update)
    }

    pub(crate) fn into_artifact(self) -> Result<Option<RawArtifactUpdate>> {
        let Some(Encoded::Artifact(update)) = self.update.into_encoded() else { return Ok(None) };
        Ok(Some(prost::Message::decode(&*update)?))
    }

    /// About how much memory it takes.
    pub(crate) fn size(&self) -> usize {
        let answer = self.answer.as_ref().map_or(0, |it| 4 * prost::Message::encoded_len(it));
        let refusal = self.refusal.as_ref().map_or(0, |it| it.text.len());
        let request = self.request.as_ref().map_or(0, |it| 4 * prost::Message::encoded_len(it));
        let terms = self.terms.as_ref().map_or(0, prost::Message::encoded_len);
        let private = request + terms + self.cause.len() + self.answered_by.len();
        size_of::<Self>() + self.update.len() + answer + private + refusal
    }

    /// Whether this is the last event that its task will ever have.
    pub(crate) fn ends_task(&self) -> bool {
        self.ends_turn && self.state().is_some_and(|state| state.is_terminal())
    }

    /// Whether this event ends its task, or makes it wait for an answer.
    pub(crate) fn settles_task(&self) -> bool {
        self.state().is_some_and(TaskState::is_settled)
    }

    /// The state that this event gives its task, if it is a status.
    pub(crate) fn state(&self) -> Option<TaskState> {
        let Some(Encoded::Status(update)) = self.update.encoded() else { return None };
        let update: RawStatusUpdate = prost::Message::decode(&**update).ok()?;
        update.status.map(|status| status.state())
    }

    pub(crate) fn is_artifact(&self) -> bool {
        self.update.is_artifact()
    }
}

/// Removes the empty text of a chunk that only closes its artifact, and returns whether it was one.
pub(crate) fn drop_closing_part(update: &mut TaskArtifactUpdateEvent) -> bool {
    let is_last = update.append && update.last_chunk;
    let closing = update.artifact.as_mut().filter(|it| is_last && it.parts == [Part::text("")]);
    closing.map(|artifact| artifact.parts.clear()).is_some()
}

/// Consecutive events of one task.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Run {
    /// The sequence number of the first event.
    #[prost(int64, tag = "1")]
    pub(crate) first: i64,
    #[prost(message, repeated, tag = "2")]
    pub(crate) events: Vec<Event>,
}

impl Run {
    pub(crate) fn last(&self) -> i64 {
        self.first.saturating_add(self.events.len() as i64 - 1)
    }

    pub(crate) fn get(&self, seq: i64) -> Option<&Event> {
        self.events.get(usize::try_from(seq.checked_sub(self.first)?).ok()?)
    }

    /// Leaves an empty event in its place.
    pub(crate) fn take(&mut self, seq: i64) -> Option<Event> {
        self.events.get_mut(usize::try_from(seq.checked_sub(self.first)?).ok()?).map(std::mem::take)
    }

    /// The encoding of a run of `events`, without owning them.
    pub(crate) fn encode_slice(first: i64, events: &[Event]) -> Vec<u8> {
        use prost::encoding::{int64, message};
        let length = int64::encoded_len(1, &first) + message::encoded_len_repeated(2, events);
        let mut bytes = Vec::with_capacity(length);
        int64::encode(1, &first, &mut bytes);
        message::encode_repeated(2, events, &mut bytes);
        bytes
    }
}
