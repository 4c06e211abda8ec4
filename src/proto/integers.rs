//! Numbers in free-form data are doubles, so an integer that would read back as another is refused.

use prost_types::value::Kind;
use prost_types::{Struct, Value};
use serde_json::Number;

/// What is wrong with such an integer, and what to do about it.
pub(super) const ADVICE: &str =
    "would lose its last digits, since numbers are doubles; send it as a string";

/// The NaN that stands for such an integer where a conversion cannot fail. It is refused later,
/// when its message or artifact is checked.
const INEXACT: u64 = 0x7ff8_0000_0000_a2ad;

pub(super) fn to_double(number: &Number) -> f64 {
    let double = number.as_f64().unwrap_or(f64::NAN);
    match number.as_i128() {
        Some(integer) if integer != double as i128 => f64::from_bits(INEXACT),
        _ => double,
    }
}

/// Whether `literal` is an integer of more than 64 bits that differs from `double`, or from the
/// digits that `double` is printed with.
pub(super) fn is_rounded(literal: &[u8], double: f64) -> bool {
    let is_integer = literal.iter().all(|byte| matches!(byte, b'-' | b'0'..=b'9'));
    let spellings = [format!("{double:.0}"), double.to_string()];
    is_integer && spellings.iter().any(|spelling| spelling.as_bytes() != literal)
}

/// Refuses a value that was made from an integer which no double holds.
pub(crate) fn check_value(value: &Value) -> Result<(), String> {
    refuse(place_in(value))
}

/// As [`check_value`], for an object.
pub(crate) fn check_object(object: &Struct) -> Result<(), String> {
    refuse(place_in_object(object))
}

fn refuse(place: Option<String>) -> Result<(), String> {
    let Some(place) = place else { return Ok(()) };
    Err(match place.strip_prefix('.').unwrap_or(&place) {
        "" => format!("the integer {ADVICE}"),
        place => format!("the integer at `{place:.200}` {ADVICE}"),
    })
}

/// The path to the first such integer, as in `.orders[2].id`.
fn place_in(value: &Value) -> Option<String> {
    match value.kind.as_ref()? {
        Kind::NumberValue(number) if number.to_bits() == INEXACT => Some(String::new()),
        Kind::StructValue(object) => place_in_object(object),
        Kind::ListValue(list) => {
            let mut items = list.values.iter().enumerate();
            items.find_map(|(index, item)| place_in(item).map(|rest| format!("[{index}]{rest}")))
        }
        _ => None,
    }
}

fn place_in_object(object: &Struct) -> Option<String> {
    let mut fields = object.fields.iter();
    fields.find_map(|(key, value)| place_in(value).map(|rest| format!(".{key}{rest}")))
}
