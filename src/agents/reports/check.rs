//! The checks that a report gets in either of its encodings.

use std::time::Duration;

use bytesize::ByteSize;

use super::Action;
use crate::basics::offload::HEAVY_BYTES;
use crate::proto::stream_response::Payload;
use crate::proto::{Task, TaskState, new_id};
use crate::task::{RetryPolicy, Weight, check};
use crate::{Question, Wait};

/// Checks an event from a program or a worker, and gives ids to whole artifacts that have none.
pub(in crate::agents) fn check_event(event: &mut Payload) -> Result<(), String> {
    let checked = match event {
        Payload::Message(message) => check::message(message).map_err(|it| it.within("message")),
        Payload::StatusUpdate(update) => {
            let status = update.status.as_ref().filter(|it| it.state() != TaskState::Unspecified);
            let said = &status.ok_or("statusUpdate.status.state: is required")?.message;
            said.iter()
                .try_for_each(check::message)
                .map_err(|it| it.within("statusUpdate.status.message"))
        }
        Payload::ArtifactUpdate(update) => {
            let artifact =
                update.artifact.as_mut().ok_or("artifactUpdate.artifact: is required")?;
            if artifact.artifact_id.is_empty() && !update.append {
                artifact.artifact_id = new_id();
            }
            check::artifact(artifact).map_err(|it| it.within("artifactUpdate.artifact"))
        }
        Payload::Task(Task { artifacts, .. }) => {
            for unnamed in artifacts.iter_mut().filter(|it| it.artifact_id.is_empty()) {
                unnamed.artifact_id = new_id();
            }
            artifacts.iter().try_for_each(check::artifact).map_err(|it| it.within("task.artifacts"))
        }
    };
    checked.map_err(|error| error.message)
}

/// Refuses an event of `size` bytes that would take too much memory once it is decoded.
pub(in crate::agents) fn check_weight(
    size: usize,
    weigh: impl FnOnce() -> Weight,
) -> Result<(), String> {
    const LIMIT: ByteSize = ByteSize::mib(256);
    match size > HEAVY_BYTES && weigh().bytes() as u64 > LIMIT.as_u64() {
        true => Err(format!("it has so many values that they would take over {LIMIT} of memory")),
        false => Ok(()),
    }
}

/// Joins a wait for children and a time into one wait. A time in the past counts as no time at all.
pub(in crate::agents) fn check_wait(
    for_children: Option<Wait>,
    seconds: Option<f64>,
) -> Result<Wait, String> {
    let time = |it: f64| Duration::try_from_secs_f64(it.max(0.0)).unwrap_or(Duration::MAX);
    match (for_children, seconds) {
        (Some(wait), None) => Ok(wait),
        (Some(wait), Some(seconds)) if !seconds.is_nan() => Ok(wait.at_most(time(seconds))),
        (None, Some(seconds)) if !seconds.is_nan() => Ok(Wait::time(time(seconds))),
        _ => Err("it needs children, a number of seconds, or both".into()),
    }
}

pub(in crate::agents) fn check_seconds(field: &str, seconds: f64) -> Result<Duration, String> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| format!("{field}: must be a finite number of seconds, and not negative"))
}

/// Makes a step's policy from the options that were given. No attempts count as one.
pub(in crate::agents) fn check_retries(
    attempts: u32,
    backoff: Option<f64>,
    max_backoff: Option<f64>,
) -> Result<RetryPolicy, String> {
    let default = RetryPolicy::default();
    let first = backoff.map(|it| check_seconds("backoff", it)).transpose()?;
    let longest = max_backoff.map(|it| check_seconds("max backoff", it)).transpose()?;
    let first_pause = first.unwrap_or(default.first_pause.min(longest.unwrap_or(Duration::MAX)));
    Ok(RetryPolicy {
        attempts,
        first_pause,
        longest_pause: longest.unwrap_or(default.longest_pause),
    })
}

/// Joins the terms of a question to the event that asks it. A time in the past counts as no time at all.
pub(in crate::agents) fn check_question(
    action: Option<Action>,
    seconds: Option<f64>,
    approvers: Option<Vec<String>>,
    schema: Option<serde_json::Value>,
) -> Result<Action, String> {
    let misplaced = "it must stand beside a status of TASK_STATE_INPUT_REQUIRED that has a message";
    let Some(Action::Event(event)) = action else { return Err(misplaced.into()) };
    let status = match &event {
        Payload::StatusUpdate(update) => update.status.as_ref(),
        Payload::Task(task) => task.status.as_ref(),
        _ => None,
    };
    let status = status.filter(|it| it.state() == TaskState::InputRequired);
    let message = status.and_then(|it| it.message.clone()).ok_or(misplaced)?;
    if seconds.is_some_and(f64::is_nan) {
        return Err("its timeout is not a number".into());
    }
    let timeout =
        seconds.map(|it| Duration::try_from_secs_f64(it.max(0.0)).unwrap_or(Duration::MAX));
    Ok(Action::Ask(event.into(), Question { message, timeout, approvers, schema }.into()))
}
