//! A stream item that is encoded once, for the log and for every subscriber.

use prost::{DecodeError, Message};

use super::stream_response::Payload;
use super::{StreamResponse, TaskStatusUpdateEvent};

/// A `StreamResponse` whose payload stays encoded. The two have the same bytes on the wire.
#[derive(Clone, PartialEq, Message)]
#[expect(unreachable_pub, reason = "the generated server names it in a public trait")]
pub struct Update {
    #[prost(oneof = "Encoded", tags = "1, 2, 3, 4")]
    payload: Option<Encoded>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub(crate) enum Encoded {
    #[prost(bytes = "vec", tag = "1")]
    Task(Vec<u8>),
    #[prost(bytes = "vec", tag = "2")]
    Message(Vec<u8>),
    #[prost(bytes = "vec", tag = "3")]
    Status(Vec<u8>),
    #[prost(bytes = "vec", tag = "4")]
    Artifact(Vec<u8>),
}

impl From<&Payload> for Update {
    fn from(payload: &Payload) -> Self {
        let encoded = match payload {
            Payload::Task(task) => Encoded::Task(task.encode_to_vec()),
            Payload::Message(message) => Encoded::Message(message.encode_to_vec()),
            Payload::StatusUpdate(update) => Encoded::Status(update.encode_to_vec()),
            Payload::ArtifactUpdate(update) => Encoded::Artifact(update.encode_to_vec()),
        };
        Self { payload: Some(encoded) }
    }
}

impl From<Encoded> for Update {
    fn from(encoded: Encoded) -> Self {
        Self { payload: Some(encoded) }
    }
}

/// A task's id and context id, encoded as the first two fields of either kind of update.
#[derive(Default)]
pub(crate) struct TaskIds(Box<[u8]>);

impl TaskIds {
    pub(crate) fn new(task_id: String, context_id: String) -> Self {
        Self(
            TaskStatusUpdateEvent { task_id, context_id, ..Default::default() }
                .encode_to_vec()
                .into(),
        )
    }
}

impl Update {
    /// Puts the ids into a status or artifact update that has none.
    pub(crate) fn with_ids(mut self, ids: &TaskIds) -> Self {
        if let Some(Encoded::Status(bytes) | Encoded::Artifact(bytes)) = &mut self.payload {
            *bytes = [&*ids.0, bytes].concat();
        }
        self
    }

    pub(crate) fn encoded(&self) -> Option<&Encoded> {
        self.payload.as_ref()
    }

    pub(crate) fn into_encoded(self) -> Option<Encoded> {
        self.payload
    }

    /// The size of the payload.
    pub(crate) fn len(&self) -> usize {
        use Encoded::*;
        match &self.payload {
            Some(Task(bytes) | Message(bytes) | Status(bytes) | Artifact(bytes)) => bytes.len(),
            None => 0,
        }
    }

    pub(crate) fn payload(&self) -> Result<Option<Payload>, DecodeError> {
        let Some(encoded) = &self.payload else { return Ok(None) };
        Ok(Some(match encoded {
            Encoded::Task(bytes) => Payload::Task(Message::decode(&**bytes)?),
            Encoded::Message(bytes) => Payload::Message(Message::decode(&**bytes)?),
            Encoded::Status(bytes) => Payload::StatusUpdate(Message::decode(&**bytes)?),
            Encoded::Artifact(bytes) => Payload::ArtifactUpdate(Message::decode(&**bytes)?),
        }))
    }

    pub(crate) fn response(&self) -> Result<StreamResponse, DecodeError> {
        Ok(StreamResponse { payload: self.payload()? })
    }

    pub(crate) fn is_message(&self) -> bool {
        matches!(self.payload, Some(Encoded::Message(_)))
    }

    pub(crate) fn is_artifact(&self) -> bool {
        matches!(self.payload, Some(Encoded::Artifact(_)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{Task, TaskArtifactUpdateEvent, TaskStatus};

    fn payloads(task_id: &str, context_id: &str) -> [Payload; 4] {
        let task_id = String::from(task_id);
        let context_id = String::from(context_id);
        [
            Payload::Task(Task::default()),
            Payload::Message("said".into()),
            Payload::StatusUpdate(TaskStatusUpdateEvent {
                task_id: task_id.clone(),
                context_id: context_id.clone(),
                status: Some(TaskStatus::default()),
                metadata: None,
            }),
            Payload::ArtifactUpdate(TaskArtifactUpdateEvent {
                task_id,
                context_id,
                append: true,
                ..Default::default()
            }),
        ]
    }

    #[test]
    fn each_payload_has_the_bytes_of_its_stream_response() {
        let ids = TaskIds::new("task".into(), "context".into());
        for (bare, payload) in payloads("", "").into_iter().zip(payloads("task", "context")) {
            let update = Update::from(&bare).with_ids(&ids);
            let response = StreamResponse { payload: Some(payload) };
            assert_eq!(update.encode_to_vec(), response.encode_to_vec());
            assert_eq!(update.payload().unwrap(), response.payload);
        }
    }
}
