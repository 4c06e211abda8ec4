//! Small pieces that several pages share.

use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use maud::{Markup, html};

use super::links;
use crate::proto::admin::{Activity, TaskDetails, TaskSummary};
use crate::proto::{TaskState, Timestamp};

/// Each state with its name in URLs and style sheets, and its name for people.
pub(super) const STATES: [(TaskState, &str, &str); 8] = [
    (TaskState::Submitted, "submitted", "Submitted"),
    (TaskState::Working, "working", "Working"),
    (TaskState::InputRequired, "input-required", "Input required"),
    (TaskState::AuthRequired, "auth-required", "Auth required"),
    (TaskState::Completed, "completed", "Completed"),
    (TaskState::Failed, "failed", "Failed"),
    (TaskState::Rejected, "rejected", "Rejected"),
    (TaskState::Canceled, "canceled", "Canceled"),
];

pub(super) fn state_names(state: TaskState) -> (&'static str, &'static str) {
    STATES.iter().find(|it| it.0 == state).map_or(("unknown", "Unknown"), |it| (it.1, it.2))
}

pub(super) fn state(state: TaskState) -> Markup {
    let (slug, name) = state_names(state);
    badge(slug, name)
}

/// A word in the colour of the state that `slug` names.
pub(super) fn badge(slug: &str, text: &str) -> Markup {
    html! { span .badge data-state=(slug) { (text) } }
}

/// A task's state, and what it waits for if that is not plain from the state.
pub(super) fn progress(task: &TaskSummary) -> Markup {
    html! {
        (state(task.state()))
        @match task.activity() {
            Activity::Queued => span .activity { "queued" },
            Activity::Parked => span .activity { "parked" },
            _ => {},
        }
    }
}

pub(super) fn agent_name(name: &str) -> &str {
    if name.is_empty() { "default" } else { name }
}

pub(super) fn agent(name: &str) -> Markup {
    let link = links::to("tasks", &[("agent", links::agent_value(name))]);
    html! { a href=(link) { (agent_name(name)) } }
}

pub(super) fn caller(name: &str) -> Markup {
    let link = links::to("tasks", &[("caller", name)]);
    html! { a href=(link) title=(name) { (name) } }
}

/// The end of an id. Ids that were made at about the same time start alike.
pub(super) fn short(id: &str) -> String {
    match id.char_indices().nth_back(7) {
        Some((start, _)) if start > 12 => format!("…{}", &id[start..]),
        _ => id.into(),
    }
}

/// Looks like [`short`], but selecting it copies the whole id.
pub(super) fn id(id: &str) -> Markup {
    let short = short(id);
    let end = short.strip_prefix('…').filter(|_| short != id);
    html! {
        @match end.and_then(|end| Some((id.strip_suffix(end)?, end))) {
            Some((start, end)) => span .shortened { span { (start) } (end) },
            None => (id),
        }
    }
}

pub(super) fn task_link(task_id: &str) -> Markup {
    html! { a .id href=(links::task(task_id)) title=(task_id) { (id(task_id)) } }
}

/// Says why a task waits, if that is because its agent is paused or its conversation is busy.
pub(super) fn pause_notice(task: &TaskSummary, details: &TaskDetails) -> Markup {
    html! {
        @if !details.waits_for_task_id.is_empty() {
            p id={ "busy-" (task.id) } .warning {
                "This task waits for its conversation, which is busy with the task "
                code { (details.waits_for_task_id) } "."
            }
        }
        @if details.waits_for_resume {
            p id={ "paused-" (task.id) } .warning {
                "The " (agent_name(&task.agent)) " agent is paused, so this task waits until it is "
                a href="./#agents" { "resumed" } "."
            }
        }
    }
}

pub(super) fn title(task: &TaskDetails) -> &str {
    if task.title.trim().is_empty() { "Task without text" } else { &task.title }
}

pub(super) fn count(number: impl ToString) -> String {
    let mut digits = number.to_string();
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

pub(super) fn size(bytes: impl TryInto<u64>) -> String {
    ByteSize(bytes.try_into().unwrap_or_default()).to_string()
}

pub(super) fn duration(length: Duration) -> String {
    match length.as_secs() {
        0 => format!("{} ms", length.as_millis()),
        1..10 => format!("{:.1} s", length.as_secs_f64()),
        seconds @ 10..60 => format!("{seconds} s"),
        seconds @ 60..3600 => format!("{} min", seconds / 60),
        seconds @ 3600..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// The time from `start` to `end`, or to now.
fn between(start: Option<Timestamp>, end: Option<Timestamp>) -> Duration {
    let time = |it: Option<Timestamp>| it.and_then(Timestamp::to_system_time);
    let end = time(end).unwrap_or_else(SystemTime::now);
    time(start).and_then(|start| end.duration_since(start).ok()).unwrap_or_default()
}

/// How long a task took, or has taken so far.
pub(super) fn lifetime(task: &TaskSummary) -> String {
    duration(between(task.create_time, task.update_time.filter(|_| task.state().is_terminal())))
}

pub(super) fn ago(time: Option<Timestamp>) -> Markup {
    let Some(exact) = time.map(|time| time.0.to_string()) else { return html! { "–" } };
    let age = between(time, None);
    html! {
        time datetime=(exact) title=(exact) {
            @if age.as_secs() < 10 { "just now" } @else { (duration(age)) " ago" }
        }
    }
}

/// The time of day in UTC, as the log has it.
pub(super) fn clock(time: Timestamp) -> Markup {
    let second = time.0.seconds.rem_euclid(86_400);
    let milli = time.0.nanos / 1_000_000;
    let text =
        format!("{:02}:{:02}:{:02}.{milli:03}", second / 3600, second / 60 % 60, second % 60);
    html! { time datetime=(time.0.to_string()) title=(time.0.to_string()) { (text) } }
}

/// An error's message as a sentence.
pub(super) fn sentence(message: &str) -> String {
    let mut letters = message.trim_end_matches('.').chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

pub(super) fn problem(message: &str) -> Markup {
    html! { p .problem role="alert" { (sentence(message)) } }
}

/// A table that scrolls sideways by itself in a narrow window.
pub(super) fn table(class: &str, columns: &[&str], rows: Markup) -> Markup {
    html! {
        div .scroll {
            table class=(class) {
                thead { tr { @for column in columns { th scope="col" { (column) } } } }
                tbody { (rows) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_grouped_in_thousands() {
        let printed = [0, 999, 1000, 123_456, 1_234_567].map(count);
        assert_eq!(printed, ["0", "999", "1,000", "123,456", "1,234,567"]);
    }
}
