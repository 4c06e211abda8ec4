//! Thin wrappers over `prost-types` that print and parse as ProtoJSON requires.

use std::time::SystemTime;

use prost::bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType};
use prost_types::value::Kind;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::{Map, Value as Json};

use super::integers;

/// A moment in UTC: `google.protobuf.Timestamp`, an RFC 3339 string in JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Timestamp(pub(crate) prost_types::Timestamp);

/// A free-form JSON object: `google.protobuf.Struct`.
///
/// ```
/// let metadata = a2ad::proto::Struct::from_iter([("pages", 3)]);
/// assert_eq!(metadata.to_json()["pages"], 3);
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Struct(pub(crate) prost_types::Struct);

/// Any JSON value: `google.protobuf.Value`.
///
/// Its numbers are doubles, as are those of a [`Struct`]. An integer that no double holds is an error
/// when it is deserialized. When it is converted it becomes NaN, which the server refuses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Value(pub(crate) prost_types::Value);

macro_rules! wraps_prost_type {
    ($($name:ident),*) => {$(
        impl prost::Message for $name {
            fn encode_raw(&self, buf: &mut impl BufMut) {
                self.0.encode_raw(buf);
            }

            fn merge_field(
                &mut self,
                tag: u32,
                wire_type: WireType,
                buf: &mut impl Buf,
                context: DecodeContext,
            ) -> Result<(), prost::DecodeError> {
                self.0.merge_field(tag, wire_type, buf, context)
            }

            fn encoded_len(&self) -> usize {
                self.0.encoded_len()
            }

            fn clear(&mut self) {
                self.0.clear();
            }
        }

        impl From<prost_types::$name> for $name {
            fn from(inner: prost_types::$name) -> Self {
                Self(inner)
            }
        }

        impl From<$name> for prost_types::$name {
            fn from(outer: $name) -> Self {
                outer.0
            }
        }
    )*};
}

wraps_prost_type!(Timestamp, Struct, Value);

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(time.into())
    }
}

impl Timestamp {
    /// The same moment, unless the system's clock cannot express it.
    pub fn to_system_time(self) -> Option<SystemTime> {
        self.0.try_into().ok()
    }

    /// Whether this lies in the years 1 to 9999, the range that protobuf defines.
    pub(crate) fn is_valid(self) -> bool {
        (-62_135_596_800..=253_402_300_799).contains(&self.0.seconds)
            && (0..1_000_000_000).contains(&self.0.nanos)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !self.is_valid() {
            return Err(ser::Error::custom("a timestamp is out of range"));
        }
        let prost_types::Timestamp { seconds, nanos } = self.0;
        // Nearly every status time has this form, which humantime prints the same and far quicker.
        let has_millis = seconds >= 0 && nanos > 0 && nanos % 1_000_000 == 0;
        match self.to_system_time().filter(|_| has_millis) {
            Some(time) => serializer.collect_str(&humantime::format_rfc3339_millis(time)),
            None => serializer.collect_str(&self.0),
        }
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parsed = String::deserialize(deserializer)?.parse().map(Self);
        parsed.ok().filter(|time| time.is_valid()).ok_or_else(|| {
            de::Error::custom("expected an RFC 3339 time, such as 2026-01-31T09:30:00Z")
        })
    }
}

impl Struct {
    /// The object as `serde_json` holds it; `null` if it contains a number that JSON lacks.
    pub fn to_json(&self) -> Json {
        serde_json::to_value(self).unwrap_or_default()
    }

    /// The value under `key`, if that is a string.
    pub fn get_str(&self, key: &str) -> Option<&str> {
        match &self.0.fields.get(key)?.kind {
            Some(Kind::StringValue(text)) => Some(text),
            _ => None,
        }
    }

    /// Sets the value under `key`.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Json>) {
        self.0.fields.insert(key.into(), Value::from(value.into()).0);
    }
}

impl<K: Into<String>, V: Into<Json>> FromIterator<(K, V)> for Struct {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut object = Self::default();
        entries.into_iter().for_each(|(key, value)| object.insert(key, value));
        object
    }
}

impl Serialize for Struct {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        print_object(&self.0, serializer)
    }
}

impl<'de> Deserialize<'de> for Struct {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = Self::from_iter(Map::deserialize(deserializer)?);
        integers::check_object(&object.0).map_err(de::Error::custom)?;
        Ok(object)
    }
}

impl Value {
    /// The value as `serde_json` holds it; `null` if it contains a number that JSON lacks.
    pub fn to_json(&self) -> Json {
        serde_json::to_value(self).unwrap_or_default()
    }
}

impl From<Json> for Value {
    fn from(json: Json) -> Self {
        let kind = match json {
            Json::Null => Kind::NullValue(0),
            Json::Bool(flag) => Kind::BoolValue(flag),
            Json::Number(number) => Kind::NumberValue(integers::to_double(&number)),
            Json::String(text) => Kind::StringValue(text),
            Json::Array(items) => Kind::ListValue(prost_types::ListValue {
                values: items.into_iter().map(|item| Self::from(item).0).collect(),
            }),
            Json::Object(entries) => Kind::StructValue(Struct::from_iter(entries).0),
        };
        Self(kind.into())
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Printed(&self.0).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Self::from(Json::deserialize(deserializer)?);
        integers::check_value(&value.0).map_err(de::Error::custom)?;
        Ok(value)
    }
}

struct Printed<'a>(&'a prost_types::Value);

impl Serialize for Printed<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0.kind {
            None | Some(Kind::NullValue(_)) => serializer.serialize_unit(),
            Some(Kind::BoolValue(flag)) => serializer.serialize_bool(*flag),
            Some(Kind::NumberValue(number)) => print_number(*number, serializer),
            Some(Kind::StringValue(text)) => serializer.serialize_str(text),
            Some(Kind::ListValue(list)) => serializer.collect_seq(list.values.iter().map(Printed)),
            Some(Kind::StructValue(object)) => print_object(object, serializer),
        }
    }
}

fn print_object<S: Serializer>(object: &prost_types::Struct, to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(object.fields.iter().map(|(key, value)| (key, Printed(value))))
}

fn print_number<S: Serializer>(number: f64, to: S) -> Result<S::Ok, S::Error> {
    if !number.is_finite() {
        return Err(ser::Error::custom("JSON has no NaN or infinity"));
    }
    let whole = number as i128;
    let is_whole = (whole as f64).to_bits() == number.to_bits();
    match (i64::try_from(whole), u64::try_from(whole)) {
        (Ok(whole), _) if is_whole => to.serialize_i64(whole),
        (_, Ok(whole)) if is_whole => to.serialize_u64(whole),
        _ => to.serialize_f64(number),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timestamp_prints_as_protobuf_prints_it() {
        for seconds in [-62_135_596_800, -1, 0, 951_782_400, 1_798_761_599, 253_402_300_799] {
            for nanos in [0, 1, 1_000, 1_000_000, 120_000_000, 999_000_000, 999_999_999] {
                let time = prost_types::Timestamp { seconds, nanos };
                assert_eq!(serde_json::to_value(Timestamp(time)).unwrap(), time.to_string());
            }
        }
    }
}
