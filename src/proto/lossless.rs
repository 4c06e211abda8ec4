//! Parses JSON text, and refuses what `serde_json` would change without a word: the first of two
//! values under one key, and the last digits of an integer of more than 64 bits.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::map::Entry;
use serde_json::{Map, Value as Json};

use super::integers;
use super::json::Mismatch;

/// An integer that `serde_json` gives as a double is at least this far from zero.
const SMALLEST_ROUNDED: f64 = -(i64::MIN as f64);

pub(crate) enum ParseError {
    NotJson(serde_json::Error),
    /// The text is JSON, but some of it would be lost.
    Lossy(Mismatch),
}

impl From<ParseError> for serde_json::Error {
    fn from(error: ParseError) -> Self {
        match error {
            ParseError::NotJson(cause) => cause,
            ParseError::Lossy(mismatch) => Self::custom(mismatch),
        }
    }
}

pub(crate) fn parse(text: &[u8]) -> Result<Json, ParseError> {
    read(text, None)
}

/// Refuses what [`parse`] does, without building a tree.
pub(crate) fn check(text: &[u8]) -> Result<(), ParseError> {
    read(text, Some(RandomState::new())).map(drop)
}

fn read(text: &[u8], digests: Option<RandomState>) -> Result<Json, ParseError> {
    let text = crate::basics::text_file::without_bom(text);
    let mut parser = Parser { literals: Literals(text), numbers_passed: 0, loss: None, digests };
    let mut source = serde_json::Deserializer::from_slice(text);
    let parsed = (&mut parser).deserialize(&mut source);
    match (parsed, parser.loss) {
        (_, Some(Mismatch { field, problem })) => {
            let field = field.strip_prefix('.').unwrap_or(&field).to_owned();
            Err(ParseError::Lossy(Mismatch { field, problem }))
        }
        (parsed, None) => {
            parsed.and_then(|json| source.end().map(|()| json)).map_err(ParseError::NotJson)
        }
    }
}

struct Parser<'a> {
    /// These are read only when a number is so large that its digits have to be looked at.
    literals: Literals<'a>,
    /// How many numbers have been parsed since the last of the `literals` was read.
    numbers_passed: usize,
    /// Its field grows towards the top level while the error is passed up.
    loss: Option<Mismatch>,
    /// With this, each array and object is replaced by its hash, which is enough to compare two values.
    digests: Option<RandomState>,
}

impl Parser<'_> {
    fn refuse<E: Error>(&mut self, field: String, problem: String) -> E {
        self.loss = Some(Mismatch { field, problem });
        E::custom("a value would be lost")
    }

    fn add_to_path(&mut self, step: fmt::Arguments<'_>) {
        if let Some(loss) = &mut self.loss {
            loss.field = format!("{step}{}", loss.field);
        }
    }

    fn number(&mut self, number: impl Into<Json>) -> Json {
        self.numbers_passed += 1;
        number.into()
    }
}

impl<'de> DeserializeSeed<'de> for &mut Parser<'_> {
    type Value = Json;

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<Json, D::Error> {
        source.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Parser<'_> {
    type Value = Json;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any JSON value")
    }

    fn visit_unit<E>(self) -> Result<Json, E> {
        Ok(Json::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Json, E> {
        Ok(flag.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Json, E> {
        Ok(text.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Json, E> {
        Ok(self.number(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Json, E> {
        Ok(self.number(number))
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<Json, E> {
        if number.abs() < SMALLEST_ROUNDED {
            return Ok(self.number(number));
        }
        let literal = self.literals.nth(std::mem::take(&mut self.numbers_passed));
        if literal.is_some_and(|literal| integers::is_rounded(literal, number)) {
            return Err(self.refuse(String::new(), format!("the integer {}", integers::ADVICE)));
        }
        Ok(number.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Json, A::Error> {
        let mut items = Vec::new();
        let mut digest = 0;
        for index in 0_usize.. {
            let item = source.next_element_seed(&mut *self);
            let item = item.inspect_err(|_| self.add_to_path(format_args!("[{index}]")))?;
            match (item, &self.digests) {
                (Some(item), None) => items.push(item),
                (Some(item), Some(digests)) => digest = digests.hash_one((digest, item)),
                (None, _) => break,
            }
        }
        Ok(match &self.digests {
            Some(digests) => digests.hash_one(("array", digest)).into(),
            None => Json::Array(items),
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Json, A::Error> {
        let mut object = Map::new();
        while let Some(key) = source.next_key::<String>()? {
            let value = source.next_value_seed(&mut *self);
            let value = value.inspect_err(|_| self.add_to_path(format_args!(".{key:.100}")))?;
            match object.entry(key) {
                Entry::Vacant(entry) => drop(entry.insert(value)),
                Entry::Occupied(entry) if *entry.get() == value => {}
                Entry::Occupied(entry) => {
                    let problem = "is given twice, with different values; give it once";
                    return Err(self.refuse(format!(".{:.100}", entry.key()), problem.into()));
                }
            }
        }
        Ok(match &self.digests {
            Some(digests) => digests.hash_one(("object", object)).into(),
            None => Json::Object(object),
        })
    }
}

/// The numbers in JSON text, as they are written.
struct Literals<'a>(&'a [u8]);

impl<'a> Iterator for Literals<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let mut is_in_string = false;
        loop {
            let length = match self.0.first()? {
                b'-' | b'0'..=b'9' if !is_in_string => break,
                b'\\' => 2,
                b'"' => {
                    is_in_string = !is_in_string;
                    1
                }
                _ => 1,
            };
            self.0 = self.0.get(length..)?;
        }
        let length = self.0.iter().take_while(|byte| b"0123456789+-.eE".contains(byte)).count();
        self.0.split_off(..length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_tells_equal_values_from_different_ones_as_parsing_does() {
        for (first, second, are_equal) in [
            (r#"{"b":[1,{}],"c":2}"#, r#"{"c":2,"b":[1,{}]}"#, true),
            ("[1,2]", "[2,1]", false),
            ("[]", "{}", false),
            ("[]", "0", false),
            (r#"{"b":[[]]}"#, r#"{"b":[]}"#, false),
        ] {
            let text = format!(r#"{{"a":{first},"a":{second}}}"#);
            assert_eq!(parse(text.as_bytes()).is_ok(), are_equal, "{text}");
            assert_eq!(check(text.as_bytes()).is_ok(), are_equal, "{text}");
        }
    }
}
