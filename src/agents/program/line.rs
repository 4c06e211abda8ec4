//! Decodes one line of a JSON program's output into a report.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::step_lines::{decode_result, decode_step, decode_usage};
use crate::agents::reports::{
    Action, Report, TurnEnd, check_event, check_question, check_wait, check_weight,
};
use crate::proto::lossless::{self, ParseError};
use crate::proto::{Message, StreamResponse, json};
use crate::task::{Weight, check};
use crate::{Call, JsonText, Wait};

const ONE_ACTION: &str = "it needs one of message, statusUpdate, artifactUpdate, task, call, answer, wait, \
                          step, stepResult, usage and resumable, or a checkpoint or memory alone";

const EVENT_KEYS: [&str; 6] =
    ["message", "statusUpdate", "artifactUpdate", "task", "status_update", "artifact_update"];

pub(super) struct Line {
    pub(super) report: Report,
    /// A key beside the event that has no effect.
    pub(super) ignored_key: Option<String>,
}

impl Line {
    /// Parses a line. The error says what is wrong, and may quote the line.
    pub(super) fn parse(text: &[u8]) -> Result<Self, String> {
        let mut rest = text.into();
        let [checkpoint, others @ ..] =
            JsonText::take_members(&mut rest, ["checkpoint", "memory", "step", "stepResult"]);
        let [memory, step, result] = others.map(|text| text.filter(|it| it != "null"));
        check_weight(rest.len(), || Weight::of_json(&rest))?;
        let has_private_json = checkpoint.is_some() || memory.is_some();
        let checked = if has_private_json { lossless::check(text) } else { Ok(()) };
        let mut line =
            checked.and_then(|()| lossless::parse(&rest)).map_err(|refusal| match refusal {
                ParseError::NotJson(cause) if cause.is_eof() => {
                    "it is not JSON: it ends inside a value; print each event on one line".into()
                }
                ParseError::NotJson(cause) => format!("it is not JSON: {cause}"),
                ParseError::Lossy(mismatch) => mismatch.to_string(),
            })?;
        let fields = line.as_object_mut().ok_or("it is not a JSON object")?;
        let checkpoint =
            checkpoint.map(JsonText::new).transpose().map_err(|it| format!("checkpoint: {it}"))?;
        fields.retain(|key, value| !value.is_null() && key != "checkpoint" && key != "memory");
        let memory =
            memory.map(JsonText::object).transpose().map_err(|_| "memory: must be an object")?;
        let question = fields.remove("question");
        let mut command = take_command(|key| fields.remove(key))?;
        let step_key = step.as_ref().map(|_| "step").or(result.as_ref().map(|_| "stepResult"));
        // Beside an event, the keys for steps are ignored as any others are.
        let has_event = EVENT_KEYS.iter().any(|key| fields.contains_key(*key));
        if !has_event && let Some(action) = take_step(step, result, |key| fields.remove(key))? {
            if command.is_some() {
                return Err(ONE_ACTION.into());
            }
            command = Some(action);
        }
        let ignored_key = fields.keys().find(|key| !EVENT_KEYS.contains(&key.as_str())).cloned();
        let ignored_key = ignored_key.or(step_key.filter(|_| has_event).map(Into::into));
        let event = json::read::<StreamResponse>(line).map_err(|mismatch| mismatch.to_string())?;
        let mut action = match (event.payload, command) {
            (Some(mut event), None) => {
                check_event(&mut event)?;
                Some(Action::Event(event))
            }
            (Some(_), Some(_)) => return Err(ONE_ACTION.into()),
            // A misspelt event beside a checkpoint would otherwise be dropped.
            (None, _) if ignored_key.is_some() => return Err(ONE_ACTION.into()),
            (None, None) if checkpoint.is_none() && memory.is_none() => {
                return Err(ONE_ACTION.into());
            }
            (None, command) => command,
        };
        if let Some(question) = question {
            let QuestionLine { timeout_seconds, approvers, schema } = read("question", question)?;
            let asking = check_question(action, timeout_seconds, approvers, schema);
            action = Some(asking.map_err(|problem| format!("question: {problem}"))?);
        }
        Ok(Self { report: Report { action, checkpoint, memory }, ignored_key })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CallLine {
    key: String,
    agent: String,
    message: Json,
    detached: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AnswerLine {
    key: String,
    message: Json,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WaitLine {
    children: Option<String>,
    seconds: Option<f64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct RetryLine {
    key: String,
    new_key: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct QuestionLine {
    timeout_seconds: Option<f64>,
    approvers: Option<Vec<String>>,
    schema: Option<Json>,
}

fn take_command(mut take: impl FnMut(&str) -> Option<Json>) -> Result<Option<Action>, String> {
    Ok(Some(match (take("call"), take("answer"), take("wait"), take("retryChild")) {
        (None, None, None, None) => return Ok(None),
        (None, None, None, Some(retry)) => {
            let RetryLine { key, new_key } = read("retryChild", retry)?;
            Action::RetryChild { key, new_key }
        }
        (Some(call), None, None, None) => {
            let CallLine { key, agent, message, detached } = read("call", call)?;
            let call = Call::new(key, agent, read_message("call", message)?);
            Action::Call(Box::new(if detached == Some(true) { call.detached() } else { call }))
        }
        (None, Some(answer), None, None) => {
            let AnswerLine { key, message } = read("answer", answer)?;
            Action::AnswerChild { key, message: read_message("answer", message)?.into() }
        }
        (None, None, Some(wait), None) => {
            let WaitLine { children, seconds } = read("wait", wait)?;
            let for_children = match children.as_deref() {
                None => None,
                Some("any") => Some(Wait::any_child()),
                Some("all") => Some(Wait::all_children()),
                Some(_) => return Err(r#"wait.children: must be "all" or "any""#.into()),
            };
            let wait = check_wait(for_children, seconds).map_err(|it| format!("wait: {it}"))?;
            Action::End(TurnEnd::Wait(wait))
        }
        _ => return Err(ONE_ACTION.into()),
    }))
}

/// Takes what a line says of steps. `step` and `result` are the texts of those members.
fn take_step(
    step: Option<String>,
    result: Option<String>,
    mut take: impl FnMut(&str) -> Option<Json>,
) -> Result<Option<Action>, String> {
    Ok(Some(match (step, result, take("usage"), take("resumable")) {
        (None, None, None, None) => return Ok(None),
        (Some(step), None, None, None) => decode_step(&step)?,
        (None, Some(result), None, None) => decode_result(&result)?,
        (None, None, Some(usage), None) => decode_usage(usage)?,
        (None, None, None, Some(Json::Bool(true))) => Action::DeclareResumable,
        (None, None, None, Some(_)) => return Err("resumable: must be true".into()),
        _ => return Err(ONE_ACTION.into()),
    }))
}

pub(super) fn read<T: DeserializeOwned>(name: &str, value: Json) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|cause| format!("{name}: {cause}"))
}

fn read_message(name: &str, value: Json) -> Result<Message, String> {
    let message = json::read(value).map_err(|mismatch| format!("{name}.message: {mismatch}"))?;
    check::message(&message).map_err(|error| error.within(format!("{name}.message")).message)?;
    Ok(message)
}
