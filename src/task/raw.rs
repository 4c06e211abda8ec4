//! The protocol's messages with their content left encoded. Each has the same bytes on the wire as the
//! generated type, so a task can be folded and sent without decoding what agents and clients wrote.

use std::collections::BTreeMap;

use prost::Message;

use crate::error::{Error, Result};
use crate::proto::{TaskState, Value};

#[derive(Clone, PartialEq, Message)]
pub(crate) struct RawTask {
    #[prost(string, tag = "1")]
    pub(crate) id: String,
    #[prost(string, tag = "2")]
    pub(crate) context_id: String,
    #[prost(message, optional, tag = "3")]
    pub(super) status: Option<RawStatus>,
    #[prost(bytes = "vec", repeated, tag = "5")]
    pub(super) history: Vec<Vec<u8>>,
    #[prost(message, optional, tag = "6")]
    pub(super) metadata: Option<RawStruct>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct RawStatus {
    #[prost(enumeration = "TaskState", tag = "1")]
    pub(super) state: i32,
    #[prost(bytes = "vec", optional, tag = "2")]
    pub(super) message: Option<Vec<u8>>,
    #[prost(bytes = "vec", optional, tag = "3")]
    timestamp: Option<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct RawStatusUpdate {
    #[prost(message, optional, tag = "3")]
    pub(super) status: Option<RawStatus>,
    #[prost(message, optional, tag = "4")]
    pub(super) metadata: Option<RawStruct>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct RawStruct {
    #[prost(btree_map = "string, bytes", tag = "1")]
    pub(super) fields: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct RawArtifactUpdate {
    #[prost(message, required, tag = "3")]
    pub(crate) artifact: RawArtifact,
    #[prost(bool, tag = "4")]
    pub(super) append: bool,
    #[prost(bool, tag = "5")]
    pub(super) last_chunk: bool,
    #[prost(bytes = "vec", optional, tag = "6")]
    metadata: Option<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct RawArtifact {
    #[prost(string, tag = "1")]
    pub(crate) id: String,
    #[prost(string, tag = "2")]
    pub(crate) name: String,
    #[prost(string, tag = "3")]
    pub(super) description: String,
    #[prost(bytes = "vec", repeated, tag = "4")]
    pub(crate) parts: Vec<Vec<u8>>,
    #[prost(message, optional, tag = "5")]
    pub(super) metadata: Option<RawStruct>,
    #[prost(string, repeated, tag = "6")]
    pub(super) extensions: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct RawPart {
    #[prost(oneof = "RawContent", tags = "1, 2, 3, 4")]
    pub(super) content: Option<RawContent>,
    #[prost(bytes = "vec", optional, tag = "5")]
    pub(super) metadata: Option<Vec<u8>>,
    #[prost(string, tag = "6")]
    pub(super) filename: String,
    #[prost(string, tag = "7")]
    pub(super) media_type: String,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub(super) enum RawContent {
    #[prost(bytes = "vec", tag = "1")]
    Text(Vec<u8>),
    #[prost(bytes = "vec", tag = "2")]
    Raw(Vec<u8>),
    #[prost(bytes = "vec", tag = "3")]
    Url(Vec<u8>),
    #[prost(bytes = "vec", tag = "4")]
    Data(Vec<u8>),
}

pub(super) fn merge(into: &mut Option<RawStruct>, from: Option<RawStruct>) {
    if let Some(from) = from {
        into.get_or_insert_default().fields.extend(from.fields);
    }
}

impl RawPart {
    pub(super) fn is_text(&self) -> bool {
        matches!(self.content, Some(RawContent::Text(_)))
    }

    pub(super) fn is_file(&self) -> bool {
        matches!(self.content, Some(RawContent::Raw(_)))
    }

    /// Takes the bytes out of a text or a file, and leaves it empty.
    pub(super) fn take_text_or_file(&mut self) -> Option<Vec<u8>> {
        match &mut self.content {
            Some(RawContent::Text(bytes) | RawContent::Raw(bytes)) => Some(std::mem::take(bytes)),
            _ => None,
        }
    }

    /// Gives a text or a file other bytes.
    pub(super) fn with_text_or_file(self, bytes: Vec<u8>) -> Self {
        let content = if self.is_text() { RawContent::Text(bytes) } else { RawContent::Raw(bytes) };
        Self { content: Some(content), ..self }
    }

    /// Whether `next` can be more of this text, or of this named file.
    pub(super) fn is_continued_by(&self, next: &Self) -> bool {
        let is_same_kind = match (&self.content, &next.content) {
            (Some(RawContent::Text(_)), Some(RawContent::Text(_))) => true,
            (Some(RawContent::Raw(_)), Some(RawContent::Raw(_))) => !self.filename.is_empty(),
            _ => false,
        };
        is_same_kind
            && (&self.media_type, &self.filename, &self.metadata)
                == (&next.media_type, &next.filename, &next.metadata)
    }

    /// Takes what a download of the part holds. Data and URLs each make a line.
    pub(crate) fn take_download(&mut self) -> Result<Vec<u8>> {
        let mut line = match &mut self.content {
            Some(RawContent::Url(url)) => std::mem::take(url),
            Some(RawContent::Data(data)) => {
                let value = Value::decode(&*std::mem::take(data))?;
                serde_json::to_vec(&value).map_err(Error::damaged)?
            }
            _ => return Ok(self.take_text_or_file().unwrap_or_default()),
        };
        line.push(b'\n');
        Ok(line)
    }

    /// The media type of what [`take_download`](Self::take_download) gives.
    pub(super) fn download_type(&self) -> &str {
        match (&self.content, &*self.media_type) {
            (Some(RawContent::Url(_)), _) => "text/uri-list",
            (Some(RawContent::Data(_)), "") => "application/json",
            (Some(RawContent::Text(_)), "") => "text/plain",
            (_, "") => "application/octet-stream",
            (_, stated) => stated,
        }
    }

    /// The same text or file, given by its address.
    pub(super) fn linked(mut self, url: String) -> Self {
        if self.is_text() && self.media_type.is_empty() {
            self.media_type = "text/plain".into();
        }
        Self { content: Some(RawContent::Url(url.into_bytes())), ..self }
    }
}
