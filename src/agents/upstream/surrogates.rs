//! JSON from servers that cut their text in the middle of a UTF-16 surrogate pair.
//!
//! Half a pair is legal in JSON but not in a Rust string. So each half is first replaced by a
//! private-use character, and the halves are joined once the JSON is parsed. If the text has such a
//! character of its own, that is split into its halves too, and so comes back unchanged.

use std::collections::HashMap;

use serde_json::Value as Json;

use crate::proto::json;

/// Adding this to a surrogate gives a character at the end of the last private-use plane.
const STAND_IN_OFFSET: u32 = 0x10_F800 - 0xD800;

/// The first half that each artifact's text ended with, by the artifact's id. Messages have none.
#[derive(Default)]
pub(super) struct Surrogates(HashMap<String, u16>);

impl Surrogates {
    /// Parses the next event of a stream.
    pub(super) fn parse(&mut self, text: &[u8]) -> serde_json::Result<Json> {
        let parsed = json::parse(text);
        if parsed.is_ok() && self.0.is_empty() {
            return parsed;
        }
        let mut json = json::parse(&with_stand_ins(text))?;
        self.join(&mut json, "", "");
        Ok(json)
    }

    fn join(&mut self, json: &mut Json, artifact: &str, key: &str) {
        match json {
            Json::Array(items) => {
                for item in items {
                    self.join(item, artifact, key);
                }
            }
            Json::Object(fields) => {
                let id = fields.get("artifactId").and_then(Json::as_str);
                let id = id.map_or_else(|| artifact.to_owned(), joined);
                for (key, mut value) in std::mem::take(fields) {
                    self.join(&mut value, &id, &key);
                    fields.insert(joined(&key), value);
                }
            }
            Json::String(text) => {
                let continues = key == "text" && !text.is_empty();
                let mut units =
                    Vec::from_iter(continues.then(|| self.0.remove(artifact)).flatten());
                add_units(&mut units, text);
                if let Some(half) =
                    units.pop_if(|last| continues && (0xD800..0xDC00).contains(last))
                {
                    self.0.insert(artifact.into(), half);
                }
                *text = String::from_utf16_lossy(&units);
            }
            _ => {}
        }
    }
}

/// Adds text as UTF-16, with each stand-in as the half that it stands for.
fn add_units(units: &mut Vec<u16>, text: &str) {
    for character in text.chars() {
        match u32::from(character).checked_sub(STAND_IN_OFFSET) {
            Some(half @ 0xD800..) => units.push(half as u16),
            _ => units.extend(&*character.encode_utf16(&mut [0; 2])),
        }
    }
}

/// Joins the halves within a string that no later event continues.
fn joined(text: &str) -> String {
    let mut units = Vec::new();
    add_units(&mut units, text);
    String::from_utf16_lossy(&units)
}

/// Replaces each `\uD800` to `\uDFFF` escape in JSON text, and each character that looks like a stand-in.
fn with_stand_ins(mut text: &[u8]) -> Vec<u8> {
    // The halves that the text starts with, and how many bytes they take.
    let halves = |text: &[u8]| match text {
        [b'\\', b'u', rest @ ..] => {
            let unit = u16::from_str_radix(str::from_utf8(rest.get(..4)?).ok()?, 16).ok()?;
            (0xD800..0xE000).contains(&unit).then(|| (vec![unit], 6))
        }
        // This is how U+10F800 to U+10FFFF start in UTF-8.
        [0xF4, 0x8F, 0xA0..=0xBF, _, ..] => {
            Some((str::from_utf8(&text[..4]).ok()?.encode_utf16().collect(), 4))
        }
        _ => None,
    };
    let mut out = Vec::with_capacity(text.len());
    while let [first, ..] = text {
        let length = match halves(text) {
            Some((halves, length)) => {
                let stand_in = |half| char::from_u32(u32::from(half) + STAND_IN_OFFSET);
                out.extend(String::from_iter(halves.into_iter().filter_map(stand_in)).bytes());
                length
            }
            None => {
                // An escaped backslash is copied whole, so that what follows it is not an escape.
                let length = if *first == b'\\' { text.len().min(2) } else { 1 };
                out.extend(&text[..length]);
                length
            }
        };
        text = &text[length..];
    }
    out
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_and_private_use_characters_beside_a_half_are_unchanged() {
        let private = "\u{10f7ff}\u{10f800}\u{10fc00}\u{10ffff}";
        let event = format!(r#"{{"\ud83d\ude00":"{private}","{private}":1,"text":"\ud83d"}}"#);
        assert_eq!(
            Surrogates::default().parse(event.as_bytes()).unwrap(),
            json!({"😀": private, private: 1, "text": ""})
        );
    }

    #[test]
    fn halves_are_joined_within_their_own_artifact_and_a_stray_one_is_replaced() {
        let mut surrogates = Surrogates::default();
        for (id, text, expected) in [
            ("a", r"\\ud83d \ud83d\ude00\ud83d", "\\ud83d 😀"),
            ("b", r"\ude00", "\u{fffd}"),
            ("a", "", ""),
            ("a", r"\uDE00!", "😀!"),
        ] {
            let event = format!(r#"{{"artifactId":"{id}","parts":[{{"text":"{text}"}}]}}"#);
            assert_eq!(
                surrogates.parse(event.as_bytes()).unwrap()["parts"],
                json!([{"text": expected}])
            );
        }
    }
}
