//! Finding an upstream's card, and reading as much of it as makes sense.

use serde_json::{Value as Json, json};
use url::Url;

use super::answer_memory::AnswerMemory;
use super::binding::{CALL_TIMEOUT, UpstreamError};
use super::{UpstreamSettings, answer};
use crate::proto::v0_3::set;
use crate::proto::{AgentCard, json};

/// Returns the card, with the interfaces of a 0.3 card as 1.0 lists them, and where it was found.
pub(super) async fn fetch(
    settings: &UpstreamSettings,
    answer_memory: &AnswerMemory,
) -> Result<(AgentCard, Url), UpstreamError> {
    let client = settings.client(&settings.url)?;
    let mut failures = Vec::new();
    for url in places(&settings.url) {
        let request =
            client.get(url.clone()).headers(settings.headers.clone()).timeout(CALL_TIMEOUT);
        // If the server cannot be reached at one path, it cannot at the others.
        match answer::result(
            request.send().await.map_err(|it| UpstreamError::down(it.without_url()))?,
            answer_memory,
        )
        .await
        {
            Ok(card) if is_card(&card) => return Ok((read(card), url)),
            Ok(_) => failures.push(format!("{} is not a card", url.path())),
            Err(
                UpstreamError::Down(cause)
                | UpstreamError::Interrupted(cause)
                | UpstreamError::Broken(cause),
            ) => {
                failures.push(format!("{}: {cause}", url.path()));
            }
            Err(other) => failures.push(format!("{}: {other}", url.path())),
        }
    }
    Err(UpstreamError::Down(format!("no agent card was found: {}", failures.join("; "))))
}

/// The URLs at which to look for the card, likeliest first.
fn places(given: &Url) -> Vec<Url> {
    let below = |name| {
        let mut url = given.clone();
        url.set_path(&format!("{}/.well-known/{name}", given.path().trim_end_matches('/')));
        url
    };
    if given.path().ends_with(".json") {
        return vec![given.clone()];
    }
    vec![below("agent-card.json"), below("agent.json"), given.clone()]
}

fn is_card(json: &Json) -> bool {
    json["supportedInterfaces"].is_array()
        || json["supported_interfaces"].is_array()
        || json["url"].is_string()
}

fn read(mut card: Json) -> AgentCard {
    let listed = ["supportedInterfaces", "supported_interfaces"].map(|key| card[key].as_array());
    if listed.into_iter().flatten().all(Vec::is_empty) {
        let main = json!({"url": card["url"], "transport": card["preferredTransport"]});
        let others = card["additionalInterfaces"].as_array().into_iter().flatten();
        // Some cards claim 1.0 in this older form, and mean it.
        let version =
            card["protocolVersion"].as_str().filter(|it| it.starts_with("1.")).unwrap_or("0.3");
        let interface = |it: &Json| {
            let binding = it["transport"].as_str().unwrap_or("JSONRPC");
            json!({"url": it["url"], "protocolBinding": binding, "protocolVersion": version})
        };
        let interfaces: Json = [&main].into_iter().chain(others).map(interface).collect();
        set(&mut card, "supportedInterfaces", interfaces);
    }
    without_invalid_fields(card, &|card| card)
        .and_then(|card| json::read(card).ok())
        .unwrap_or_default()
}

/// Leaves out whatever does not fit the schema. `as_card` puts a value where it belongs in a card.
fn without_invalid_fields(value: Json, as_card: &dyn Fn(Json) -> Json) -> Option<Json> {
    let fits = |value: &Json| json::read::<AgentCard>(as_card(value.clone())).is_ok();
    let pruned = match value {
        _ if fits(&value) => return Some(value),
        Json::Array(items) => items
            .into_iter()
            .filter_map(|item| without_invalid_fields(item, &|it| as_card(json!([it]))))
            .collect(),
        Json::Object(fields) => {
            let prune = |(key, value): (String, Json)| {
                let value = without_invalid_fields(value, &|it| as_card(json!({&key: it})))?;
                Some((key, value))
            };
            fields.into_iter().filter_map(prune).collect()
        }
        _ => return None,
    };
    Some(pruned).filter(fits)
}
