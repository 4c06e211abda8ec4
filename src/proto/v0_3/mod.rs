//! A2A 0.3's JSON, rewritten to and from that of 1.0. There is no second data model: requests are
//! upgraded before they are read, and answers are downgraded after they are printed.
//!
//! That version's routes, the printer of large tasks and the upstream agent all use it.

pub(crate) mod downgrade;
pub(crate) mod upgrade;

use serde_json::Value as Json;

/// The metadata key by which the SDKs mark a data part whose value 0.3 had to wrap in an object.
const WRAPPED_DATA: &str = "data_part_compat";

/// A file part's fields in 1.0, each with its name inside 0.3's `file`.
const FILE_FIELDS: [(&str, &str); 4] =
    [("raw", "bytes"), ("url", "uri"), ("mediaType", "mimeType"), ("filename", "name")];

/// The members of a `StreamResponse`, each with the `kind` of its bare object in 0.3.
const EVENTS: [(&str, &str); 4] = [
    ("task", "task"),
    ("message", "message"),
    ("statusUpdate", "status-update"),
    ("artifactUpdate", "artifact-update"),
];

/// Whether `version` names 0.3, or 0.2, whose JSON-RPC is the same.
pub(crate) fn is_its_version(version: &str) -> bool {
    let mut numbers = version.trim().split('.');
    numbers.next() == Some("0") && matches!(numbers.next(), Some("2" | "3"))
}

/// Removes a field of an object. A `null` counts as missing.
pub(crate) fn take(object: &mut Json, key: &str) -> Option<Json> {
    object.as_object_mut()?.remove(key).filter(|value| !value.is_null())
}

/// Sets a field, unless `object` is something else, which is then refused when it is read.
pub(crate) fn set(object: &mut Json, key: &str, value: impl Into<Json>) {
    if let Some(object) = object.as_object_mut() {
        object.insert(key.into(), value.into());
    }
}

pub(crate) fn rename(object: &mut Json, from: &str, to: &str) {
    if let Some(value) = take(object, from) {
        set(object, to, value);
    }
}

/// The value of a field, or each of its items if it is an array.
pub(crate) fn each<'a>(object: &'a mut Json, key: &str) -> &'a mut [Json] {
    match object.get_mut(key) {
        Some(Json::Array(items)) => items,
        Some(value) => std::slice::from_mut(value),
        None => &mut [],
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::downgrade::Downgrade;
    use super::*;

    #[test]
    fn every_kind_of_event_and_part_survives_the_way_there_and_back() {
        let parts = json!([
            {"text": "", "metadata": {"kind": "mine"}},
            {"raw": "AP8=", "mediaType": "image/png", "filename": "a.png"},
            {"url": "https://files.example/a"},
            {"data": {"value": 1, "parts": [{"file": {}}]}},
            {"data": [1], "metadata": {"k": "v"}},
            {"data": null},
        ]);
        let message = json!({"messageId": "m", "role": "ROLE_AGENT", "parts": parts});
        let status = json!({"state": "TASK_STATE_INPUT_REQUIRED", "message": message});
        let artifact = json!({"artifactId": "a", "parts": parts});
        for event in [
            json!({"message": message}),
            json!({"task": {"id": "t", "status": status, "history": [message], "artifacts": [artifact]}}),
            json!({"statusUpdate": {"taskId": "t", "status": status}}),
            json!({"artifactUpdate": {"taskId": "t", "artifact": artifact, "append": true}}),
        ] {
            let read =
                |json| crate::proto::json::read::<crate::proto::StreamResponse>(json).unwrap();
            let mut old = Downgrade::default().event(event.clone(), false);
            assert_eq!(read(upgrade::event(old.clone())), read(event.clone()));
            take(&mut old, "kind");
            assert_eq!(read(upgrade::event(old)), read(event.clone()), "without a kind");
            assert_eq!(upgrade::event(event.clone()), event);
        }
    }
}
