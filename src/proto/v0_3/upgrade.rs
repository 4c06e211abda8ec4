//! From 0.3's JSON to 1.0's. Whatever is already in 1.0's form is left alone, since real clients
//! and servers mix the two.

use serde_json::{Value as Json, json};

use super::{FILE_FIELDS, WRAPPED_DATA, each, rename, set, take};
#[cfg(feature = "upstream")]
use {super::EVENTS, crate::proto::Timestamp, serde::Deserialize};

/// Upgrades a message or an artifact, which differ from 1.0's only in their parts.
pub(crate) fn content(content: &mut Json) {
    for part in each(content, "parts") {
        if let Some(mut file) = take(part, "file") {
            rename(&mut file, "mime_type", "mimeType");
            for (new, old) in FILE_FIELDS {
                if let Some(value) = take(&mut file, old) {
                    set(part, new, value);
                }
            }
        }
        if part["metadata"][WRAPPED_DATA] == true && part["data"].get("value").is_some() {
            part["data"] = take(&mut part["data"], "value").unwrap_or_default();
            take(&mut part["metadata"], WRAPPED_DATA);
            if part["metadata"] == json!({}) {
                take(part, "metadata");
            }
        }
    }
}

/// Upgrades a task, or an update of its status or of an artifact.
#[cfg(feature = "upstream")]
pub(crate) fn task(task: &mut Json) {
    for key in ["history", "artifacts", "artifact"] {
        for item in each(task, key) {
            content(item);
        }
    }
    for status in each(task, "status") {
        for message in each(status, "message") {
            content(message);
        }
        if let Some(state) = status["state"].as_str().filter(|it| !it.starts_with("TASK_STATE_")) {
            let state = match &*state.to_ascii_uppercase().replace('-', "_") {
                "UNKNOWN" => "UNSPECIFIED".into(),
                "CANCELLED" => "CANCELED".into(),
                state => state.to_owned(),
            };
            set(status, "state", format!("TASK_STATE_{state}"));
        }
        // Python servers often leave the time zone out.
        if let Some(Json::String(time)) = take(status, "timestamp") {
            let spellings = [format!("{time}Z"), time].map(Json::from);
            let valid = spellings.into_iter().find(|time| Timestamp::deserialize(time).is_ok());
            if let Some(time) = valid {
                set(status, "timestamp", time);
            }
        }
    }
}

/// Turns a result, bare as in 0.3 or wrapped as in 1.0, into a `StreamResponse`.
#[cfg(feature = "upstream")]
pub(crate) fn event(mut result: Json) -> Json {
    let has = |key| result.get(key).is_some();
    let named = EVENTS.into_iter().find(|(_, kind)| result["kind"] == *kind);
    let member = match named {
        Some((member, _)) => Some(member),
        None if has("artifact") => Some("artifactUpdate"),
        None if has("status") && has("id") => Some("task"),
        None if has("status") => Some("statusUpdate"),
        None => has("parts").then_some("message"),
    };
    if let Some(member) = member {
        result = Json::Object([(member.into(), result)].into_iter().collect());
    }
    for (member, _) in EVENTS {
        for held in each(&mut result, member) {
            if member == "message" { content(held) } else { task(held) }
        }
    }
    result
}

/// Gives the fields of a send's configuration their new names, unless those are in use too.
pub(crate) fn configuration(configuration: &mut Json) {
    let has = |it: &Json, names: [&str; 2]| names.iter().any(|name| !it[name].is_null());
    if let Some(blocking) = take(configuration, "blocking")
        && !has(configuration, ["returnImmediately", "return_immediately"])
    {
        set(
            configuration,
            "returnImmediately",
            blocking.as_bool().map_or(blocking, |it| (!it).into()),
        );
    }
    let new = "taskPushNotificationConfig";
    if !has(configuration, [new, "task_push_notification_config"]) {
        rename(configuration, "pushNotificationConfig", new);
        rename(configuration, "push_notification_config", new);
    }
    for config in each(configuration, new) {
        webhook(config);
    }
}

/// Upgrades a push notification config. 1.0 has one authentication scheme, where 0.3 has a list.
pub(crate) fn webhook(config: &mut Json) {
    for authentication in each(config, "authentication") {
        if let Some(first) = each(authentication, "schemes").first().cloned() {
            set(authentication, "scheme", first);
        }
    }
}
