//! Estimates the memory that content will take once it is decoded, before it is. An object of a few
//! bytes on the wire takes hundreds in memory.

use std::ops::AddAssign;

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

const OBJECT_BYTES: usize = 640;
const PART_BYTES: usize = 128;
const VALUE_BYTES: usize = 40;

/// The deepest nesting that is counted. The decoder refuses anything deeper anyway.
const DEEPEST: usize = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Weight {
    /// The objects and arrays of free-form data. In JSON, every object and array.
    pub(crate) objects: usize,
    pub(crate) parts: usize,
    /// Whatever may be repeated, such as the numbers of an array.
    values: usize,
}

/// The protobuf message types that lead to parts, free-form data or repeated fields.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Send,
    Cancel,
    TurnRequest,
    StreamResponse,
    Task,
    Artifact,
    Message,
    Part,
    StatusUpdate,
    ArtifactUpdate,
    Status,
    Struct,
    Entry,
    Value,
    List,
    /// A message that has only plain fields.
    Flat,
}

impl Weight {
    /// The memory that one decoded copy takes, apart from its strings and bytes.
    pub(crate) fn bytes(self) -> usize {
        self.objects * OBJECT_BYTES + self.parts * PART_BYTES + self.values * VALUE_BYTES
    }

    pub(crate) fn of_json(text: &[u8]) -> Self {
        let mut bytes = text.iter();
        let mut weight = Self::default();
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => {
                    while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                        bytes.next();
                    }
                }
                b'{' | b'[' => weight.objects += 1,
                b',' => weight.values += 1,
                _ => {}
            }
        }
        weight
    }

    /// Weighs an encoded message. It stops at malformed input, as the decoder will.
    pub(crate) fn of_protobuf(shape: Shape, bytes: &[u8]) -> Self {
        let mut weight = Self::default();
        weight.add_message(shape, bytes, 0);
        weight
    }

    fn add_message(&mut self, shape: Shape, mut bytes: &[u8], depth: usize) {
        self.objects += usize::from(matches!(shape, Shape::Struct | Shape::List));
        self.parts += usize::from(matches!(shape, Shape::Part));
        while depth <= DEEPEST
            && !bytes.is_empty()
            && let Ok((number, wire_type)) = decode_key(&mut bytes)
        {
            self.values += usize::from(!matches!(shape, Shape::Part | Shape::Value));
            if let (Some(inner_shape), WireType::LengthDelimited) = (shape.field(number), wire_type)
            {
                let length = decode_varint(&mut bytes).ok().and_then(|it| it.try_into().ok());
                let Some(inner) = length.and_then(|it| bytes.split_off(..it)) else { break };
                self.add_message(inner_shape, inner, depth + 1);
            } else if skip_field(wire_type, number, &mut bytes, DecodeContext::default()).is_err() {
                break;
            }
        }
    }
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        self.objects += other.objects;
        self.parts += other.parts;
        self.values += other.values;
    }
}

impl Shape {
    fn field(self, number: u32) -> Option<Self> {
        use Shape::*;
        Some(match (self, number) {
            (StreamResponse, 1) => Task,
            (StreamResponse, 3) => StatusUpdate,
            (StreamResponse, 4) => ArtifactUpdate,
            (Task | StatusUpdate, 3) => Status,
            (Task, 4) | (ArtifactUpdate, 3) => Artifact,
            (Send | StreamResponse | Status, 2) | (TurnRequest, 1) | (Task, 5) => Message,
            (Message, 5) | (Artifact, 4) => Part,
            (Send | StatusUpdate, 4)
            | (Cancel, 3)
            | (TurnRequest, 2)
            | (Task | Message | ArtifactUpdate, 6)
            | (Artifact | Part | Value, 5) => Struct,
            (Struct, 1) => Entry,
            (Part, 4) | (Entry, 2) | (List, 1) => Value,
            (Value, 6) => List,
            (Send, 3) => Flat,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use prost::Message as _;
    use serde_json::json;

    use super::*;
    use crate::proto::{CancelTaskRequest, SendMessageRequest, StreamResponse};

    #[test]
    fn brackets_and_commas_in_strings_are_not_counted() {
        let weight = Weight::of_json(br#"{"a":"{[\"{,","b\\":[{}, "\\", []]}"#);
        assert_eq!(weight, Weight { objects: 4, parts: 0, values: 3 });
    }

    #[test]
    fn every_place_for_free_form_data_is_counted() {
        let objects = |shape, bytes: &[u8]| Weight::of_protobuf(shape, bytes).objects;
        let three = json!({"a": [{"b": "\u{a}\u{2}*\u{0}"}, 1]});
        let parts = json!([{"text": "*\u{0}", "metadata": three}, {"data": three}]);
        let content = json!({"parts": parts, "metadata": three});
        let send = json!({"message": content, "metadata": three});
        let send = serde_json::from_value::<SendMessageRequest>(send).unwrap().encode_to_vec();
        assert_eq!(objects(Shape::Send, &send), 4 * 3);
        for end in 0..send.len() {
            assert!(objects(Shape::Send, &send[..end]) < 4 * 3);
        }
        let cancel: CancelTaskRequest = serde_json::from_value(json!({"metadata": three})).unwrap();
        assert_eq!(objects(Shape::Cancel, &cancel.encode_to_vec()), 3);

        let status = json!({"message": content});
        let task = json!({"status": status, "artifacts": [content], "history": [content], "metadata": three});
        for (event, places) in [
            (json!({"task": task}), 10),
            (json!({"message": content}), 3),
            (json!({"statusUpdate": {"status": status, "metadata": three}}), 4),
            (json!({"artifactUpdate": {"artifact": content, "metadata": three}}), 4),
        ] {
            let event: StreamResponse = serde_json::from_value(event).unwrap();
            assert_eq!(objects(Shape::StreamResponse, &event.encode_to_vec()), places * 3);
        }
    }
}
