//! JSON that only its agent reads: a checkpoint or a memory.

use std::sync::OnceLock;

use serde::de::{DeserializeOwned, Error as _, IgnoredAny};
use serde_json::{Deserializer, Value as Json};

/// JSON that is kept as it was written, so that its keys keep their order and its numbers their digits.
///
/// An agent that only passes a checkpoint or a memory on can use this, and need not parse either.
#[derive(Debug)]
pub struct JsonText {
    text: String,
    /// The text is parsed only for an agent in Rust. This is boxed, since every turn has room for one.
    value: OnceLock<Box<Json>>,
}

impl JsonText {
    /// Takes text that is one JSON value, nested at most 127 levels deep.
    pub fn new(text: String) -> serde_json::Result<Self> {
        Self::checked_as::<Json>(text)
    }

    /// As [`new`](Self::new), for text that must be an object.
    pub(crate) fn object(text: String) -> serde_json::Result<Self> {
        Self::checked_as::<serde_json::Map<String, Json>>(text)
    }

    /// Takes text from the store, which was checked fully when it was written.
    pub(crate) fn stored(bytes: &[u8]) -> serde_json::Result<Self> {
        Self::checked_as::<IgnoredAny>(utf8(bytes)?)
    }

    fn checked_as<T: DeserializeOwned>(text: String) -> serde_json::Result<Self> {
        serde_json::from_str::<T>(&text)?;
        Ok(Self { text, value: OnceLock::new() })
    }

    /// The text of the value under `key` in `object`, which must be a valid JSON object.
    pub(crate) fn member_of(object: &[u8], key: &str) -> Option<String> {
        let mut rest = crate::basics::text_file::without_bom(object);
        loop {
            let (name, _) = next_value::<String>(&mut rest)?;
            let (IgnoredAny, value) = next_value(&mut rest)?;
            if name == key {
                return utf8(value).ok();
            }
        }
    }

    /// The text as it was written.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub(crate) fn value(&self) -> &Json {
        self.value.get_or_init(|| self.to_value().into())
    }

    pub(crate) fn to_value(&self) -> Json {
        serde_json::from_str(&self.text).unwrap_or_default()
    }
}

impl From<Json> for JsonText {
    fn from(value: Json) -> Self {
        Self { text: value.to_string(), value: OnceLock::new() }
    }
}

impl From<JsonText> for String {
    fn from(json: JsonText) -> Self {
        json.text
    }
}

fn utf8(bytes: &[u8]) -> serde_json::Result<String> {
    str::from_utf8(bytes).map(Into::into).map_err(serde_json::Error::custom)
}

/// Passes over the brace, colon or comma that `rest` begins with, and takes the next value with its text.
fn next_value<'a, T: DeserializeOwned>(rest: &mut &'a [u8]) -> Option<(T, &'a [u8])> {
    *rest = rest.trim_ascii_start().get(1..)?.trim_ascii_start();
    let mut values = Deserializer::from_slice(rest).into_iter();
    let value = values.next()?.ok()?;
    let length = values.byte_offset();
    Some((value, rest.split_off(..length)?))
}
