//! Who a caller is: keys, a sidecar's header and the library's hook.

use a2ad::proto::send_message_response::Payload as Answer;
use a2ad::proto::*;
use a2ad::{AgentResult, Auth, Turn};
use serde_json::{Value as Json, json};
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;

use crate::access::{alice_and_bob, refusals, with_keys};
use crate::support::*;

/// Flags for an agent that replies with its caller's name.
pub const WHO: [&str; 2] =
    ["--exec-json", r#"sed -E 's/.*"caller":("[^"]*").*/{"message":{"parts":[{"text":\1}]}}/'"#];

pub async fn who(client: &Client) -> Result<String, Code> {
    match client.send("who?").await.map_err(|failure| failure.code)? {
        Answer::Message(reply) => Ok(reply.text()),
        other => panic!("not a reply: {other:?}"),
    }
}

pub const STRANGER: Result<String, Code> = Err(Code::Unauthenticated);

/// The caller that these headers make, which must be the same over every binding.
async fn who_sends(server: &Daemon, headers: &[(&'static str, &str)]) -> Result<String, Code> {
    let mut names = Vec::new();
    for binding in BINDINGS {
        let add = |client: Client, &(name, value): &(_, &str)| client.header(name, value);
        names.push(who(&headers.iter().fold(server.over(binding), add)).await);
    }
    names.dedup();
    assert_eq!(names.len(), 1, "{names:?}");
    names.remove(0)
}

pub async fn who_bears(server: &Daemon, token: &str) -> Result<String, Code> {
    who_sends(server, &[("authorization", &format!("Bearer {token}"))]).await
}

pub async fn declared(card_url: String) -> Json {
    let card = http().get(card_url).send().await.unwrap().bytes().await.unwrap();
    let mut card: Json = serde_json::from_slice(&card).unwrap();
    let schemes = card["securitySchemes"].take();
    let required = card["securityRequirements"].as_array().unwrap();
    assert_eq!(required.len(), schemes.as_object().unwrap().len(), "any one scheme is enough");
    schemes
}

pub const CARD: &str = "/.well-known/agent-card.json";

#[tokio::test]
async fn a_key_names_its_caller_in_either_header() {
    let server = with_keys(&WHO).start().await;
    assert_eq!(who_bears(&server, "alice-s3cret").await.unwrap(), "key:alice");
    assert_eq!(who_sends(&server, &[("x-api-key", "bob-s3cret")]).await.unwrap(), "key:bob");
    for wrong in ["alice", "alice-s3cre", "alice-s3cret2", "ALICE-S3CRET", ""] {
        assert_eq!(who_sends(&server, &[("x-api-key", wrong)]).await, STRANGER);
    }
    let schemes = declared(server.url(CARD)).await;
    assert_eq!(schemes["apiKey"]["apiKeySecurityScheme"]["name"], "X-API-Key");
    assert_eq!(schemes["bearer"]["httpAuthSecurityScheme"]["scheme"], "Bearer");
}

#[tokio::test]
async fn only_health_and_the_public_card_are_open_without_credentials() {
    let setup = with_keys(&["--extended-card", "more"]).file("more", r#"{"name":"Inside"}"#);
    let server = setup.start().await;
    for binding in BINDINGS {
        let (stranger, [alice, _]) = (server.over(binding), alice_and_bob(&server.over(binding)));
        let mut all = refusals(&stranger, &alice.run("hi").await.id, &server.url("/")).await;
        for operation in ["ListTasks", "GetExtendedAgentCard"] {
            all.push(stranger.call::<Json>(operation, json!({})).await.err());
        }
        assert!(all.iter().all(|it| it.as_ref().unwrap().code == Code::Unauthenticated));
        let card: AgentCard = alice.call("GetExtendedAgentCard", json!({})).await.unwrap();
        assert_eq!(card.name, "Inside");
    }
    for path in ["/healthz", "/readyz", CARD] {
        assert_eq!(http().get(server.url(path)).send().await.unwrap().status(), 200);
    }
    let refused = http().get(server.url("/tasks")).send().await.unwrap();
    assert_eq!(refused.headers()["www-authenticate"], "Bearer");
}

#[tokio::test]
async fn keys_change_without_a_restart_and_a_bad_file_keeps_the_old_ones() {
    let server = with_keys(&WHO).start().await;
    let replace = |keys: &str| {
        let setup = server.setup.clone().file("next", keys);
        std::fs::rename(setup.path("next"), setup.path("keys")).unwrap();
    };
    replace("\u{feff}# rotated\r\n\r\nalice\tnew-s3cret  # since May\r\n");
    let name = eventually("the new key", async || {
        who(&server.client().header("x-api-key", "new-s3cret")).await.ok()
    });
    assert_eq!(name.await, "key:alice");
    assert_eq!(who_bears(&server, "alice-s3cret").await, STRANGER);

    replace("lonely-s3cret\n");
    eventually("a warning", async || {
        assert_eq!(who_bears(&server, "new-s3cret").await.unwrap(), "key:alice");
        server.setup.log().contains("line 1 is not two words").then_some(())
    })
    .await;
    assert!(!server.setup.log().contains("s3cret"));
}

#[tokio::test]
async fn a_bad_keys_file_is_refused_by_line_and_never_quoted() {
    for (keys, problem) in [
        ("# none yet\n", "holds no API keys"),
        ("# ours\ralice a\r\nalice smith s3cret\n", "line 3 is not two words"),
        ("alice s3cret\n\nbob s3cret\n", "line 3 repeats another caller's key"),
        ("alice s3creté\n", "line 1 has a key that is not plain ASCII"),
    ] {
        let line = with_keys(&[]).file("keys", keys).refusal(&["check"]).await;
        assert!(line.contains(problem) && !line.contains("s3cret"), "{line}");
    }
}

#[tokio::test]
async fn a_sidecars_header_is_believed_only_from_listed_peers() {
    let envoy = ("x-forwarded-client-cert", "URI=spiffe://c/forged,By=x;URI=spiffe://c/web");
    for (header, peer, name) in [
        (envoy, "127.0.0.0/8", Ok("header:spiffe://c/web".into())),
        (("l5d-client-id", "web.shop"), "127.0.0.1", Ok("header:web.shop".into())),
        (envoy, "127.0.0.6", STRANGER),
    ] {
        let setup = Setup::new(&["--trust-header", header.0, "--trust-peer", peer]);
        let server = setup.args(&WHO).start().await;
        assert_eq!(who_sends(&server, &[header]).await, name);
        assert_eq!(who_sends(&server, &[]).await, STRANGER);
        assert!(declared(server.url(CARD)).await["mesh"]["mtlsSecurityScheme"].is_object());
        let twice = http().get(server.url("/tasks")).header(header.0, "a").header(header.0, "b");
        assert_eq!(twice.send().await.unwrap().status(), 401);
        let cause = if name.is_ok() { "repeated or names nobody" } else { "found=127.0.0.1" };
        server.logged(cause).await;
    }
}

#[tokio::test]
async fn schemes_keep_their_names_apart_and_a_bad_key_is_not_overlooked() {
    let server = with_keys(&["--trust-header", "x-id", "--trust-peer", "127.0.0.1"])
        .args(&["--allow-caller", "header:*,key:*"])
        .args(&WHO)
        .start()
        .await;
    let id = ("x-id", "key:alice");
    assert_eq!(who_sends(&server, &[id]).await.unwrap(), "header:key:alice");
    assert_eq!(who_sends(&server, &[id, ("x-api-key", "bob-s3cret")]).await.unwrap(), "key:bob");
    assert_eq!(who_sends(&server, &[id, ("x-api-key", "wrong")]).await, STRANGER);
    server.logged("the token is not in the file of API keys").await;
    server.logged("serves every name in the trusted header").await;
}

#[tokio::test]
async fn beside_keys_a_header_names_a_caller_only_for_an_agent_that_lists_it() {
    let agents = r#"
        agents.open = { demo = true }
        agents.listed = { demo = true, allow-caller = ["header:web", "key:*"] }
        agents.mesh = { demo = true, allow-caller = ["header:*"] }
    "#;
    let setup = with_keys(&["--trust-header", "x-id", "--trust-peer", "127.0.0.1"]);
    let server = setup.args(&["--config", "a2ad.toml"]).file("a2ad.toml", agents).start().await;
    let (stranger, denied) = (Some(Code::Unauthenticated), Some(Code::PermissionDenied));
    for binding in BINDINGS {
        let gateway = server.over(binding).header("x-id", "gateway");
        let (web, [alice, _]) =
            (server.over(binding).header("x-id", "web"), alice_and_bob(&gateway));
        for (agent, expected) in [
            ("open", [stranger, stranger, None]),
            ("listed", [denied, None, None]),
            ("mesh", [None, None, denied]),
        ] {
            for (client, expected) in [&gateway, &web, &alice].into_iter().zip(expected) {
                let refusal = client.tenant(agent).send("hi").await.err();
                assert_eq!(refusal.map(|it| it.code), expected, "{agent} over {binding:?}");
            }
        }
        let task = alice.tenant("open").run("hi").await;
        let all = refusals(&gateway.tenant("open"), &task.id, &server.url("/")).await;
        assert!(all.iter().all(|it| it.as_ref().map(|it| it.code) == stranger), "{all:?}");
    }
    assert!(server.logged("serves nobody by the trusted header").await.contains("open"));
    assert!(server.logged("serves every name in the trusted header").await.contains("mesh"));
    assert!(server.logged("allow-caller does not list").await.contains("header:gateway"));
    assert!(!server.setup.log().contains(r#"tenant="listed""#));
}

#[tokio::test]
async fn risky_settings_of_a_trusted_header_are_warned_of_at_the_start() {
    let server = Daemon::start(&["--trust-header", "l5d-client-id", "--trust-peer", "::/0"]).await;
    for warning in ["treats as opaque", "every address may set", "serves every name"] {
        assert!(server.logged(warning).await.contains("WARN"));
    }
}

#[tokio::test]
async fn a_hook_names_refuses_or_fails_without_showing_why() {
    async fn name_caller(turn: Turn) -> AgentResult {
        let caller = turn.caller().to_owned();
        Ok(turn.reply(caller))
    }
    let scheme = json!({"apiKeySecurityScheme": {"location": "header", "name": "x-badge"}});
    let hook =
        Auth::custom(
            serde_json::from_value(scheme.clone()).unwrap(),
            async |headers| match headers.get("x-badge").map(|badge| badge.as_bytes()) {
                Some(b"7") => Ok(Some("alice".into())),
                Some(b"8") => Err("the directory is down".into()),
                _ => Ok(None),
            },
        );
    let server = Embedded::start(in_memory(name_caller).auth(hook)).await;
    for binding in BINDINGS {
        let badge = |number| server.over(binding).header("x-badge", number);
        assert_eq!(who(&badge(7)).await.unwrap(), "custom:alice");
        assert_eq!(who(&badge(9)).await, STRANGER);
        let failure = badge(8).send("hi").await.unwrap_err();
        assert!(failure.code == Code::Unavailable && !failure.message.contains("directory"));
    }
    let kind = "apiKeySecurityScheme";
    assert_eq!(declared(server.url(CARD)).await["custom"][kind], scheme[kind]);
}

/// Sends secrets by every way in, with the log at its most detailed.
async fn assert_secrets_stay_hidden(store: &str) {
    let mut receiver = Receiver::start().await;
    let setup = with_keys(&["--exec-json", "cat >> seen; env >> seen", "--store", store])
        .args(&["--push-allow", "127.0.0.1", "--push-attempts", "1"])
        .env("A2AD_UPSTREAM_TOKEN", "upstream-s3cret")
        .env("RUST_LOG", "trace");
    let server = setup.start().await;
    let hook = json!({
        "url": receiver.url("/"), "token": "token-s3cret",
        "authentication": {"scheme": "Bearer", "credentials": "hook-s3cret"},
    });
    let mut replies = String::new();
    for binding in BINDINGS {
        let alice = server.over(binding).header("authorization", "Bearer alice-s3cret");
        let request = json!({"message": Message::user("hi"), "configuration": {"taskPushNotificationConfig": hook}});
        let sent: Json = alice.call("SendMessage", &request).await.unwrap();
        receiver.next().await.answer(500, "");
        let hooks = json!({"taskId": sent["task"]["id"]});
        let hooks: Json = alice.call("ListTaskPushNotificationConfigs", hooks).await.unwrap();
        let refused = server.over(binding).header("x-api-key", "wrong-s3cret").send("hi").await;
        replies += &format!("{sent} {hooks} {:?}", refused.unwrap_err());
    }
    server.logged("giving up on a webhook").await;
    let seen = std::fs::read_to_string(setup.path("seen")).unwrap();
    assert!(seen.contains("key:alice") && seen.contains("A2A_TASK_ID"));
    let as_numbers = format!("{:?}", b"s3cret");
    for line in [replies, seen, setup.log()].iter().flat_map(|text| text.lines()) {
        let leaks = line.contains("s3cret") || line.contains(as_numbers.trim_matches(['[', ']']));
        assert!(!leaks, "{line}");
    }
}

#[tokio::test]
async fn no_secret_reaches_the_log_a_reply_or_an_agent() {
    assert_secrets_stay_hidden("memory").await;
}

/// Some of the driver's calls log their parameters, so the store must not use those.
#[tokio::test]
#[ignore = "needs PostgreSQL; run under scripts/with-postgres"]
async fn no_secret_reaches_the_log_through_the_postgres_driver() {
    let mut url: url::Url = std::env::var("A2AD_TEST_POSTGRES").unwrap().parse().unwrap();
    let (admin, connection) =
        tokio_postgres::connect(url.as_str(), tokio_postgres::NoTls).await.unwrap();
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let name = format!("secrets_{}", uuid::Uuid::new_v4().simple());
    admin.batch_execute(&format!("CREATE DATABASE {name}")).await.unwrap();
    url.set_path(&name);
    assert_secrets_stay_hidden(url.as_str()).await;
}
