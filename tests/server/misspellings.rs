//! A setting that could have no effect is refused at the start.

use serde_json::json;

use crate::access::with_keys;
use crate::support::*;

#[tokio::test]
async fn a_misspelt_variable_is_refused_and_any_other_unknown_one_is_logged() {
    for (written, meant) in [
        ("A2AD_API_KEY", "A2AD_API_KEYS"),
        ("A2AD_ALLOWED_CALLERS", "A2AD_ALLOW_CALLER"),
        ("A2AD_STROE", "A2AD_STORE"),
        ("A2AD_UPSTREAM_TOKN", "A2AD_UPSTREAM_TOKEN"),
    ] {
        for command in [&["check"][..], &["serve", "--listen", "0"]] {
            let refusal = Setup::new(&[]).env(written, "s3cret").refusal(command).await;
            assert_has(&refusal, &format!("{written} is not a setting; did you mean {meant}?"));
        }
    }
    let others = ["A2AD_PORT", "A2AD_DB_SERVICE_HOST", "A2AD_KEY", "A2AD_BUILD_NUMBER"];
    let setup = others.iter().fold(Setup::new(&[]), |setup, name| setup.env(name, "1"));
    let log = setup.start().await.setup.log();
    assert_eq!(others.map(|name| log.contains(name)), [false, false, false, true], "{log}");
}

#[tokio::test]
async fn a_card_file_with_an_unknown_field_is_refused_unless_that_is_from_0_3() {
    for (card, field) in [
        (json!({"descripton": "a"}), "`descripton`"),
        (json!({"capabilities": {"pushNotification": false}}), "`capabilities.pushNotification`"),
        (json!({"iconUrl": null, "skills": [{"id": "a", "example": []}]}), "`skills.0.example`"),
    ] {
        for flag in ["--card", "--extended-card"] {
            let setup = with_keys(&[flag, "card"]).file("card", card.to_string());
            assert_has(&setup.refusal(&["check"]).await, field);
        }
    }
    let old = json!({
        "name": "Old", "url": "https://old.example", "protocolVersion": "0.3.0", "preferredTransport": "JSONRPC",
        "capabilities": {"stateTransitionHistory": false, "extensions": [{"uri": "urn:x", "params": {"any": 1}}]},
        "securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "key"}}, "security": [{"key": []}],
        "skills": [{"id": "a", "security": []}], "default_input_modes": ["text/plain"],
    });
    Setup::new(&["--card", "card"]).file("card", old.to_string()).start().await;
}

#[tokio::test]
async fn every_list_of_callers_refuses_an_entry_that_could_match_nobody() {
    for (entry, problem) in [
        ("key:team-*", "cannot be a pattern"),
        ("*", "must start with its scheme"),
        ("key:", "must start with its scheme"),
        ("cert:fleet", "a scheme that the server does not use"),
        ("jwt:alice", "jwt:ISSUER#SUBJECT"),
    ] {
        for list in
            [&["--allow-caller"][..], &["--allow-worker"], &["--admin-listen=0", "--operator"]]
        {
            let tokens = ["--jwt-issuer", "http://127.0.0.1:1", "--jwt-audience", "agents"];
            let refusal = with_keys(&tokens).args(list).args(&[entry]).refusal(&["check"]).await;
            assert_has(&refusal, problem);
        }
    }
}
