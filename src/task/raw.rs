//! The protocol's messages with their content left encoded. Each has the same bytes on the wire as the
//! generated type, so a task can be folded and sent without decoding what agents and clients wrote.
//!
//! `build.rs` derives the types from the schema.

use prost::Message;

use crate::error::{Error, Result};
use crate::proto::Value;

include!(concat!(env!("OUT_DIR"), "/raw.rs"));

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
