//! Decodes the lines of a JSON program that concern steps and usage.

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value as Json;

use super::line::read;
use crate::JsonText;
use crate::agents::reports::{Action, StepEnd, check_retries, check_seconds, check_weight};
use crate::proto::lossless;
use crate::task::{StepCall, StepFailure, StepKind, TryOutcome, Usage, Weight};

/// Stands for the id of a call that has none. A program has one such call open at a time.
pub(super) const NO_ID: u64 = u64::MAX;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct StepLine {
    name: String,
    #[serde(rename = "input")]
    _input: Option<IgnoredAny>,
    id: Option<u32>,
    key: Option<String>,
    attempts: Option<u32>,
    backoff: Option<f64>,
    max_backoff: Option<f64>,
    limit: Option<String>,
    kind: Option<Kind>,
    parent: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Kind {
    Model,
    Tool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ResultLine {
    id: Option<u32>,
    #[serde(rename = "output")]
    _output: Option<IgnoredAny>,
    error: Option<String>,
    error_type: Option<String>,
    retry: Option<bool>,
    retry_after: Option<f64>,
    abandoned: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct UsageLine {
    model: String,
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    step: Option<u32>,
}

pub(super) fn decode_step(text: &str) -> Result<Action, String> {
    let (line, input): (StepLine, _) = read_around("step", text, "input")?;
    let input = input.as_deref().unwrap_or("null");
    let arguments = fingerprint(input).map_err(|it| format!("step.input: {it}"))?;
    let mut call = StepCall::new(line.name, line.key.unwrap_or_default(), &arguments, input);
    call.is_alone = line.id.is_none();
    call.parent = line.parent.unwrap_or_default();
    call.retries = check_retries(line.attempts.unwrap_or(1), line.backoff, line.max_backoff)
        .map_err(|it| format!("step: {it}"))?;
    call.limit = line.limit.unwrap_or_default();
    call.kind = match line.kind {
        None => StepKind::Other,
        Some(Kind::Model) => StepKind::Model,
        Some(Kind::Tool) => StepKind::Tool,
    };
    Ok(Action::BeginStep(line.id.map_or(NO_ID, u64::from), call.into()))
}

pub(super) fn decode_result(text: &str) -> Result<Action, String> {
    let (line, output): (ResultLine, _) = read_around("stepResult", text, "output")?;
    let id = line.id.map_or(NO_ID, u64::from);
    let is_abandoned = line.abandoned == Some(true);
    // Some languages print every field, so null is the output only if the line has no other outcome.
    let output = output.filter(|it| it != "null" || (line.error.is_none() && !is_abandoned));
    let outcome = match (output, line.error, is_abandoned) {
        (None, None, true) => return Ok(Action::EndStep(id, StepEnd::Abandoned)),
        (Some(output), None, false) => {
            let output = JsonText::new(output).map_err(|it| format!("stepResult.output: {it}"))?;
            TryOutcome::Output(output.into())
        }
        (None, Some(message), false) => {
            let pause = check_seconds("stepResult.retryAfter", line.retry_after.unwrap_or(0.0))?;
            let error_type = line.error_type.unwrap_or_else(|| "Error".into());
            let error = StepFailure { error_type, message, details: String::new() };
            TryOutcome::Error { error, retry_after: (line.retry != Some(false)).then_some(pause) }
        }
        _ => return Err("stepResult: it needs one of output, error and abandoned".into()),
    };
    Ok(Action::EndStep(
        id,
        StepEnd::Tried { outcome, hints: Vec::new(), is_still_running: false, keeps_turn: false },
    ))
}

pub(super) fn decode_usage(value: Json) -> Result<Action, String> {
    let line: UsageLine = read("usage", value)?;
    let usage = Usage {
        model: line.model,
        input_tokens: line.input_tokens.unwrap_or_default(),
        output_tokens: line.output_tokens.unwrap_or_default(),
    };
    Ok(Action::Usage(usage, line.step.unwrap_or_default()))
}

/// Reads the object called `name`, and returns its member `kept` as it was written.
fn read_around<T: DeserializeOwned>(
    name: &str,
    text: &str,
    kept: &str,
) -> Result<(T, Option<String>), String> {
    if !text.starts_with('{') {
        return Err(format!("{name}: must be an object"));
    }
    let mut rest = text.as_bytes().into();
    let [member] = JsonText::take_members(&mut rest, [kept]);
    let rest = parse(&rest).map_err(|it| format!("{name}: {it}"))?;
    Ok((read(name, rest)?, member))
}

fn parse(text: &[u8]) -> Result<Json, String> {
    check_weight(text.len(), || Weight::of_json(text))?;
    lossless::parse(text).map_err(|it| serde_json::Error::from(it).to_string())
}

/// A text that two inputs share if they differ only in spaces, escapes and the order of keys.
fn fingerprint(input: &str) -> Result<String, String> {
    let mut value = parse(&quote_numbers(input))?;
    value.sort_all_objects();
    Ok(value.to_string())
}

/// Turns each number of valid JSON into an array of a mark and its digits, so that parsing rounds none.
/// Every other array gets another mark, so that none can pass for a number.
fn quote_numbers(json: &str) -> Vec<u8> {
    let mut quoted = Vec::with_capacity(json.len());
    let mut bytes = json.bytes().peekable();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                quoted.push(byte);
                while let Some(byte) = bytes.next_if(|it| *it != b'"') {
                    quoted.push(byte);
                    if byte == b'\\' {
                        quoted.extend(bytes.next());
                    }
                }
                quoted.extend(bytes.next());
            }
            b'-' | b'0'..=b'9' => {
                quoted.extend(b"[0,\"");
                quoted.push(byte);
                while let Some(digit) = bytes.next_if(|it| b"0123456789+-.eE".contains(it)) {
                    quoted.push(digit);
                }
                quoted.extend(b"\"]");
            }
            b'[' => {
                while bytes.next_if(u8::is_ascii_whitespace).is_some() {}
                quoted.extend(if bytes.peek() == Some(&b']') { "[" } else { "[1," }.bytes());
            }
            _ => quoted.push(byte),
        }
    }
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_ignores_spaces_escapes_and_the_order_of_keys() -> Result<(), String> {
        let first = fingerprint(r#"{"b": [ ], "a": {"y": [true, -1e3], "x": "\u00e9\"1["}}"#)?;
        assert_eq!(first, fingerprint(r#"{"a":{"x":"é\"1[","y":[true,-1e3]},"b":[]}"#)?);
        Ok(())
    }

    #[test]
    fn a_fingerprint_keeps_every_digit_and_type() -> Result<(), String> {
        for [one, other] in [
            ["9007199254740992", "9007199254740993"],
            ["100000000000000000000000", "100000000000000000000001"],
            ["0.10000000000000000001", "0.10000000000000000002"],
            ["7", r#""7""#],
            ["7", r#"[0,"7"]"#],
            ["[1,2]", "[2,1]"],
        ] {
            assert_ne!(fingerprint(one)?, fingerprint(other)?);
        }
        Ok(())
    }
}
