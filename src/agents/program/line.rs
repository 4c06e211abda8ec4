//! Decodes one line of a JSON program's output into a report.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::agents::reports::{Action, Report, TurnEnd, check_event, check_wait, check_weight};
use crate::proto::lossless::{self, ParseError};
use crate::proto::{Message, StreamResponse, json};
use crate::task::{Weight, check};
use crate::{Call, JsonText, Wait};

const ONE_ACTION: &str = "it needs one of message, statusUpdate, artifactUpdate, task, call, answer and wait, \
                          or a checkpoint or memory alone";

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
        let [checkpoint, memory] = JsonText::take_members(&mut rest, ["checkpoint", "memory"]);
        let memory = memory.filter(|it| it != "null");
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
        let command = take_command(|key| fields.remove(key))?;
        let command = or_retry_child(command, fields.remove("retryChild"))?;
        let ignored_key = fields.keys().find(|key| !EVENT_KEYS.contains(&key.as_str())).cloned();
        let event = json::read::<StreamResponse>(line).map_err(|mismatch| mismatch.to_string())?;
        let action = match (event.payload, command) {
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

fn take_command(mut take: impl FnMut(&str) -> Option<Json>) -> Result<Option<Action>, String> {
    Ok(Some(match (take("call"), take("answer"), take("wait")) {
        (None, None, None) => return Ok(None),
        (Some(call), None, None) => {
            let CallLine { key, agent, message, detached } = read("call", call)?;
            let call = Call::new(key, agent, read_message("call", message)?);
            Action::Call(Box::new(if detached == Some(true) { call.detached() } else { call }))
        }
        (None, Some(answer), None) => {
            let AnswerLine { key, message } = read("answer", answer)?;
            Action::AnswerChild { key, message: read_message("answer", message)?.into() }
        }
        (None, None, Some(wait)) => {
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

fn or_retry_child(command: Option<Action>, line: Option<Json>) -> Result<Option<Action>, String> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "camelCase")]
    struct RetryLine {
        key: String,
        new_key: String,
    }
    let Some(line) = line else { return Ok(command) };
    let RetryLine { key, new_key } = read("retryChild", line)?;
    command.map_or(Ok(Some(Action::RetryChild { key, new_key })), |_| Err(ONE_ACTION.into()))
}

fn read<T: DeserializeOwned>(name: &str, value: Json) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|cause| format!("{name}: {cause}"))
}

fn read_message(name: &str, value: Json) -> Result<Message, String> {
    let message = json::read(value).map_err(|mismatch| format!("{name}.message: {mismatch}"))?;
    check::message(&message).map_err(|error| error.within(format!("{name}.message")).message)?;
    Ok(message)
}
