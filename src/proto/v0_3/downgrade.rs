//! From the JSON that the generated types print to 0.3's.

use serde_json::{Map, Value as Json, json};

use super::{EVENTS, FILE_FIELDS, WRAPPED_DATA, each, set, take};

#[derive(Clone, Copy, Default)]
pub(crate) struct Downgrade {
    /// Keeps 1.0's wrappers and file fields beside 0.3's, for a client that mixes the two versions.
    pub(crate) keeps_new_fields: bool,
}

impl Downgrade {
    /// Turns a `StreamResponse` or a `SendMessageResponse` into the bare object that it holds.
    /// `is_final` says whether the stream closes after it.
    pub(crate) fn event(self, mut response: Json, is_final: bool) -> Json {
        let held = |(member, kind)| Some((member, kind, take(&mut response, member)?));
        let Some((member, kind, mut event)) = EVENTS.into_iter().find_map(held) else {
            return response;
        };
        if member == "message" {
            self.message(&mut event)
        } else {
            self.task(&mut event)
        }
        set(&mut event, "kind", kind);
        if member == "statusUpdate" {
            set(&mut event, "final", is_final);
        }
        if self.keeps_new_fields {
            let copy = event.clone();
            set(&mut event, member, copy);
        }
        event
    }

    /// Downgrades a task. An update holds the same things, and so goes through here too.
    pub(crate) fn task(self, task: &mut Json) {
        set(task, "kind", "task");
        for message in each(task, "history") {
            self.message(message);
        }
        for key in ["artifacts", "artifact"] {
            for artifact in each(task, key) {
                self.parts(artifact);
            }
        }
        for status in each(task, "status") {
            let state = status["state"].as_str().unwrap_or("unknown");
            let state =
                state.trim_start_matches("TASK_STATE_").to_ascii_lowercase().replace('_', "-");
            set(status, "state", state);
            for message in each(status, "message") {
                self.message(message);
            }
        }
    }

    pub(crate) fn message(self, message: &mut Json) {
        let role = if message["role"] == "ROLE_USER" { "user" } else { "agent" };
        set(message, "role", role);
        set(message, "kind", "message");
        self.parts(message);
    }

    pub(crate) fn parts(self, content: &mut Json) {
        for part in each(content, "parts") {
            let kind =
                ["text", "data"].into_iter().find(|key| part.get(key).is_some()).unwrap_or("file");
            let field = |(new, old): (&str, &str)| {
                let value =
                    if self.keeps_new_fields { part.get(new).cloned() } else { take(part, new) };
                Some((old.into(), value?))
            };
            let file: Map<_, _> = FILE_FIELDS.into_iter().filter_map(field).collect();
            match kind {
                "file" => set(part, "file", file),
                "data" if !part["data"].is_object() => {
                    part["data"] = json!({"value": part["data"].take()});
                    part["metadata"][WRAPPED_DATA] = true.into();
                }
                _ => {}
            }
            set(part, "kind", kind);
        }
    }
}

/// Turns a `TaskPushNotificationConfig` into 0.3's pair of a task's id and a config.
pub(crate) fn webhook(mut config: Json) -> Json {
    take(&mut config, "tenant");
    for authentication in each(&mut config, "authentication") {
        let schemes = Vec::from_iter(take(authentication, "scheme"));
        set(authentication, "schemes", schemes);
    }
    json!({"taskId": take(&mut config, "taskId"), "pushNotificationConfig": config})
}
