//! JSON that only its agent reads: a checkpoint or a memory.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::OnceLock;

use serde::de::{
    Deserialize, DeserializeOwned, Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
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
        Self::checked_as::<Readable>(text)
    }

    /// As [`new`](Self::new), for text that must be an object.
    pub(crate) fn object(text: String) -> serde_json::Result<Self> {
        if !text.trim_ascii_start().starts_with('{') {
            return Err(serde_json::Error::custom("expected an object"));
        }
        Self::new(text)
    }

    /// Whether `text` can be read back as a value.
    pub(crate) fn is_readable(text: &[u8]) -> bool {
        serde_json::from_slice::<Readable>(text).is_ok()
    }

    /// Takes text from the store, which was checked fully when it was written.
    pub(crate) fn stored(bytes: &[u8]) -> serde_json::Result<Self> {
        Self::checked_as::<IgnoredAny>(utf8(bytes)?)
    }

    fn checked_as<T: DeserializeOwned>(text: String) -> serde_json::Result<Self> {
        serde_json::from_str::<T>(&text)?;
        Ok(Self { text, value: OnceLock::new() })
    }

    /// Takes the texts of the members with these keys out of an object, and leaves `null` in their places.
    /// The rest of the object can then be parsed without them. The keys consist of ASCII letters.
    pub(crate) fn take_members<const N: usize>(
        object: &mut Cow<'_, [u8]>,
        keys: [&str; N],
    ) -> [Option<String>; N] {
        let members = find_members(object, &keys).unwrap_or_default();
        let texts = keys.map(|key| {
            let (_, place) = members.iter().find(|(name, _)| *name == key)?;
            utf8(&object[place.clone()]).ok()
        });
        // A key that is given twice stays, so that the parser can compare its values.
        let is_single = |key: &str| members.iter().filter(|(name, _)| *name == key).count() == 1;
        let single = Vec::from_iter(keys.into_iter().filter(|key| is_single(key)));
        if !single.is_empty() {
            let mut rest = Vec::new();
            let mut copied = 0;
            for (_, place) in members.iter().filter(|(name, _)| single.contains(name)) {
                rest.extend_from_slice(&object[copied..place.start]);
                rest.extend_from_slice(b"null");
                copied = place.end;
            }
            rest.extend_from_slice(&object[copied..]);
            *object = rest.into();
        }
        texts
    }

    /// The text as it was written.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The same text, without any tree that was parsed from it.
    pub(crate) fn copy(&self) -> Self {
        Self { text: self.text.clone(), value: OnceLock::new() }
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

/// Finds where an object has the values of these keys. Returns `None` if it is malformed, and without
/// parsing it if it cannot have them.
fn find_members<'a>(object: &[u8], keys: &[&'a str]) -> Option<Vec<(&'a str, Range<usize>)>> {
    // A letter of a key may be written as an escape.
    const ESCAPED_LETTERS: [&str; 4] = [r"\u004", r"\u005", r"\u006", r"\u007"];
    let text = str::from_utf8(object).ok()?;
    if !keys.iter().chain(&ESCAPED_LETTERS).any(|sign| text.contains(sign)) {
        return None;
    }
    let mut rest = crate::basics::text_file::without_bom(object);
    let mut members = Vec::new();
    while let Some((name, _)) = next_value::<String>(&mut rest) {
        let (IgnoredAny, value) = next_value(&mut rest)?;
        if let Some(key) = keys.iter().find(|key| **key == name) {
            let end = object.len() - rest.len();
            members.push((*key, end - value.len()..end));
        }
    }
    Some(members)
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

/// Any JSON that can be parsed into a value. Unlike `IgnoredAny`, it is held to the parser's limits on
/// nesting, numbers and escapes. Nothing of it is kept, since a tree takes many times the text's memory.
struct Readable;

impl<'de> Deserialize<'de> for Readable {
    fn deserialize<D: serde::Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_any(Self)
    }
}

impl<'de> Visitor<'de> for Readable {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any JSON value")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self, A::Error> {
        while members.next_entry::<Self, Self>()?.is_some() {}
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_taken_exactly_if_it_can_be_parsed() {
        let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
        let texts = [r#"{"a":[1,-1,0.5,"b",true,null]}"#, "1e999", r#"{"\ud83d":1}"#, "1 2", ""];
        for text in texts.map(String::from).into_iter().chain([nested(127), nested(128)]) {
            let parses = serde_json::from_str::<Json>(&text).is_ok();
            assert_eq!(JsonText::new(text.clone()).is_ok(), parses, "{text}");
        }
    }

    #[test]
    fn only_a_top_level_member_is_taken_out() {
        let mut object = Cow::from(&br#"{"a": {"b": 1}, "b" : {"z":1, "y":2.0} }"#[..]);
        let [b, c] = JsonText::take_members(&mut object, ["b", "c"]);
        assert_eq!((b.as_deref(), c), (Some(r#"{"z":1, "y":2.0}"#), None));
        assert_eq!(&*object, br#"{"a": {"b": 1}, "b" : null }"#);
    }

    #[test]
    fn members_are_found_in_any_order_and_by_escaped_keys() {
        let mut object = Cow::from(&br#"{"\u007a":1,"a":2,"\u0079":[3]}"#[..]);
        let taken = JsonText::take_members(&mut object, ["y", "z"]);
        assert_eq!(taken.map(Option::unwrap), ["[3]", "1"]);
        assert_eq!(&*object, br#"{"\u007a":null,"a":2,"\u0079":null}"#);
    }
}
