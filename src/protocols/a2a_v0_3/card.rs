//! The fields that make a 1.0 agent card a 0.3 card as well.

use serde_json::{Map, Value as Json, json};

use crate::proto::AgentCard;
use crate::proto::v0_3::{each, rename, set};

/// The members of a `SecurityScheme`, each with its `type` in 0.3.
const SCHEMES: [(&str, &str); 5] = [
    ("apiKeySecurityScheme", "apiKey"),
    ("httpAuthSecurityScheme", "http"),
    ("oauth2SecurityScheme", "oauth2"),
    ("openIdConnectSecurityScheme", "openIdConnect"),
    ("mtlsSecurityScheme", "mutualTLS"),
];

/// fasta2a's client, which names no version, requires each skill to repeat the default modes.
pub(super) fn repeat_modes(card: &mut AgentCard) {
    for skill in &mut card.skills {
        if skill.input_modes.is_empty() {
            skill.input_modes.clone_from(&card.default_input_modes);
        }
        if skill.output_modes.is_empty() {
            skill.output_modes.clone_from(&card.default_output_modes);
        }
    }
}

/// Adds 0.3's fields beside those of 1.0. A card that lists no JSON-RPC interface is left alone,
/// since that is the only binding on which 0.3 is served.
pub(super) fn add_fields(card: &mut Json) {
    let is_json_rpc = |interface: &&Json| interface["protocolBinding"] == "JSONRPC";
    let Some(interface) = each(card, "supportedInterfaces").iter().find(is_json_rpc) else {
        return;
    };
    // 0.3 has no tenant field, so a named agent is reached by its path.
    let pieces = ["url", "tenant"].map(|key| interface[key].as_str());
    let url = pieces.into_iter().flatten().collect::<Vec<_>>().join("/");
    set(card, "url", url);
    set(card, "preferredTransport", "JSONRPC");
    set(card, "protocolVersion", "0.3.0");
    let extended = card["capabilities"]["extendedAgentCard"] == true;
    set(card, "supportsAuthenticatedExtendedCard", extended);

    for provider in each(card, "provider") {
        for key in ["organization", "url"] {
            set(provider, key, provider[key].as_str().unwrap_or_default().to_owned());
        }
    }

    let security = Vec::from_iter(each(card, "securityRequirements").iter().map(requirement));
    if !security.is_empty() {
        set(card, "security", security);
    }
    let schemes = card.get_mut("securitySchemes").and_then(Json::as_object_mut);
    for scheme in schemes.into_iter().flat_map(Map::values_mut) {
        add_scheme_fields(scheme);
    }
}

fn requirement(requirement: &Json) -> Json {
    let schemes = requirement["schemes"].as_object().into_iter().flatten();
    schemes.map(|(name, scopes)| (name, scopes.get("list").cloned().unwrap_or(json!([])))).collect()
}

fn add_scheme_fields(scheme: &mut Json) {
    for (member, kind) in SCHEMES {
        let Some(Json::Object(fields)) = scheme.get(member).cloned() else { continue };
        for (key, value) in fields {
            set(scheme, &key, value);
        }
        rename(scheme, "location", "in");
        set(scheme, "type", kind);
        // 0.3 requires the scopes of a flow even when there are none.
        let flows = scheme.get_mut("flows").and_then(Json::as_object_mut);
        let unscoped =
            flows.into_iter().flat_map(Map::values_mut).filter(|it| it["scopes"].is_null());
        for flow in unscoped {
            set(flow, "scopes", Map::new());
        }
    }
}
