//! Reads a card file, and refuses the fields that no card has.

use std::path::Path;

use a2ad::BoxError;
use a2ad::proto::{AgentCard, from_json};
use serde_json::Value as Json;

use super::values::read_text;

/// Fields that a card of A2A 0.3 or an editor may add, or write in another form. The server fills in
/// what they describe.
const NOT_CHECKED: [&str; 10] = [
    "$schema",
    "additionalInterfaces",
    "preferredTransport",
    "protocolVersion",
    "protocolVersions",
    "security",
    "securitySchemes",
    "stateTransitionHistory",
    "supportsAuthenticatedExtendedCard",
    "url",
];

pub(super) fn read(file: &Path) -> Result<AgentCard, BoxError> {
    let text = read_text(file)?;
    Ok(parse(text.as_bytes()).map_err(|cause| format!("{}: {cause}", file.display()))?)
}

fn parse(text: &[u8]) -> Result<AgentCard, BoxError> {
    let card = from_json(text)?;
    let mut json = from_json(text)?;
    remove_unchecked(&mut json);
    let mut unknown = Vec::new();
    let _: AgentCard = serde_ignored::deserialize(json, |path| unknown.push(path.to_string()))?;
    match unknown.first() {
        Some(path) => Err(format!("a card has no field `{}`", path.replace("?.", "")).into()),
        None => Ok(card),
    }
}

fn remove_unchecked(json: &mut Json) {
    match json {
        Json::Object(fields) => {
            fields.retain(|name, _| {
                let name = name.replace('_', "");
                !NOT_CHECKED.iter().any(|it| it.eq_ignore_ascii_case(&name))
            });
            for value in fields.values_mut() {
                remove_unchecked(value);
            }
        }
        Json::Array(items) => {
            for item in items {
                remove_unchecked(item);
            }
        }
        _ => {}
    }
}
