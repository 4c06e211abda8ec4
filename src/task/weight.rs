//! Estimates the memory that content will take once it is decoded, before it is. An object of a few
//! bytes on the wire takes hundreds in memory.

use std::ops::AddAssign;

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use super::TurnRequest;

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

// `build.rs` derives `Shape` from the schema.
include!(concat!(env!("OUT_DIR"), "/shapes.rs"));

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

    /// Weighs an encoded [`TurnRequest`]. It is no part of the schema, and so has no shape.
    pub(crate) fn of_turn_request(bytes: &[u8]) -> Self {
        let field = |number| match number {
            TurnRequest::MESSAGE => Some(Shape::Message),
            TurnRequest::METADATA => Some(Shape::Struct),
            _ => None,
        };
        let mut weight = Self::default();
        weight.values += weight.add_fields(field, bytes, 0);
        weight
    }

    fn add_message(&mut self, shape: Shape, bytes: &[u8], depth: usize) {
        self.objects += usize::from(matches!(shape, Shape::Struct | Shape::ListValue));
        self.parts += usize::from(matches!(shape, Shape::Part));
        let fields = self.add_fields(|number| shape.field(number), bytes, depth);
        // A part or a value holds its fields within itself.
        if !matches!(shape, Shape::Part | Shape::Value) {
            self.values += fields;
        }
    }

    /// Adds the messages among some fields, and returns how many fields there are.
    fn add_fields(
        &mut self,
        shape_of: impl Fn(u32) -> Option<Shape>,
        mut bytes: &[u8],
        depth: usize,
    ) -> usize {
        let mut fields = 0;
        while depth <= DEEPEST
            && !bytes.is_empty()
            && let Ok((number, wire_type)) = decode_key(&mut bytes)
        {
            fields += 1;
            if let (Some(inner_shape), WireType::LengthDelimited) = (shape_of(number), wire_type) {
                let length = decode_varint(&mut bytes).ok().and_then(|it| it.try_into().ok());
                let Some(inner) = length.and_then(|it| bytes.split_off(..it)) else { break };
                self.add_message(inner_shape, inner, depth + 1);
            } else if skip_field(wire_type, number, &mut bytes, DecodeContext::default()).is_err() {
                break;
            }
        }
        fields
    }
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        self.objects += other.objects;
        self.parts += other.parts;
        self.values += other.values;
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
        let send = serde_json::from_value::<SendMessageRequest>(send).unwrap();
        let message = send.message.clone().unwrap();
        let stored = TurnRequest { message, metadata: send.metadata.clone(), ..Default::default() };
        assert_eq!(Weight::of_turn_request(&stored.encode_to_vec()).objects, 4 * 3);
        let send = send.encode_to_vec();
        assert_eq!(objects(Shape::SendMessageRequest, &send), 4 * 3);
        for end in 0..send.len() {
            assert!(objects(Shape::SendMessageRequest, &send[..end]) < 4 * 3);
        }
        let cancel: CancelTaskRequest = serde_json::from_value(json!({"metadata": three})).unwrap();
        assert_eq!(objects(Shape::CancelTaskRequest, &cancel.encode_to_vec()), 3);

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
