//! JSON Web Tokens, and the issuers that sign them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use a2ad::Auth;
use a2ad::agents::Demo;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use parking_lot::Mutex;
use serde_json::{Value as Json, json};
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;

use crate::identity::{CARD, STRANGER, WHO, declared, who, who_bears};
use crate::support::*;

struct Key {
    header: Header,
    secret: EncodingKey,
}

impl Key {
    fn new(id: &str) -> Self {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let secret = EncodingKey::from_ec_der(&pair.serialize_der());
        Self { header: Header { kid: Some(id.into()), ..Header::new(Algorithm::ES256) }, secret }
    }

    fn public(&self) -> Jwk {
        let mut jwk = Jwk::from_encoding_key(&self.secret, self.header.alg).unwrap();
        jwk.common.key_id = self.header.kid.clone();
        jwk
    }

    fn sign(&self, claims: &Json) -> String {
        jsonwebtoken::encode(&self.header, claims, &self.secret).unwrap()
    }
}

/// An OpenID Connect provider on loopback, which answers 503 while it has no keys.
struct Issuer {
    url: String,
    keys: Arc<Mutex<Vec<Jwk>>>,
    _serving: AbortOnDropHandle<()>,
}

impl Issuer {
    async fn start(keys: &[&Key]) -> Self {
        let mut receiver = Receiver::start().await;
        let keys = Arc::new(Mutex::new(Vec::from_iter(keys.iter().map(|key| key.public()))));
        let (url, published) = (receiver.url("/realm"), keys.clone());
        let serving = tokio::spawn(async move {
            loop {
                let (call, keys) = (receiver.next().await, published.lock().clone());
                match call.head.uri.path() {
                    _ if keys.is_empty() => call.answer(503, ""),
                    "/realm/keys" => call.answer(200, json!({"keys": keys})),
                    "/realm/.well-known/openid-configuration" => {
                        call.answer(200, json!({"jwks_uri": receiver.url("/realm/keys")}))
                    }
                    _ => call.answer(404, ""),
                }
            }
        });
        Self { url, keys, _serving: AbortOnDropHandle::new(serving) }
    }

    fn setup(&self) -> Setup {
        Setup::new(&["--jwt-issuer", &self.url, "--jwt-audience", "agents"]).args(&WHO)
    }

    fn claims(&self) -> Json {
        json!({"iss": self.url, "aud": "agents", "sub": "alice", "exp": get_current_timestamp() + 600})
    }
}

#[tokio::test]
async fn a_token_needs_the_right_issuer_audience_times_algorithm_and_signature() {
    let key = Key::new("one");
    let shared = Key {
        header: Header { kid: Some("shared".into()), ..Header::new(Algorithm::HS256) },
        secret: EncodingKey::from_secret(b"published, and so known to all").unwrap(),
    };
    let issuer = Issuer::start(&[&key, &shared]).await;
    let jwks = format!("{}/keys", issuer.url);
    let server = issuer.setup().args(&["--jwks-url", &jwks]).start().await;
    let (claims, now) = (issuer.claims(), get_current_timestamp());
    let name = who_bears(&server, &key.sign(&claims)).await.unwrap();
    assert_eq!(name, format!("jwt:{}#alice", issuer.url));

    let unsigned = [json!({"alg": "none", "kid": "one"}), claims.clone()];
    let mut bad = vec![
        Key::new("one").sign(&claims),
        shared.sign(&claims),
        unsigned.map(|part| BASE64.encode(part.to_string()) + ".").concat(),
        "not a token".into(),
    ];
    for (claim, value) in [
        ("iss", json!(jwks)),
        ("aud", json!("others")),
        ("exp", json!(now - 600)),
        ("nbf", json!(now + 600)),
        ("sub", json!("")),
    ] {
        let mut changed = claims.clone();
        changed[claim] = value;
        bad.push(key.sign(&changed));
        changed.as_object_mut().unwrap().remove(claim);
        bad.extend((claim != "nbf").then(|| key.sign(&changed)));
    }
    for (case, token) in bad.iter().enumerate() {
        assert_eq!(who_bears(&server, token).await, STRANGER, "case {case}");
    }
    let schemes = declared(server.url(CARD)).await;
    assert_eq!(schemes["jwt"]["httpAuthSecurityScheme"]["bearerFormat"], "JWT");
}

#[tokio::test]
async fn discovered_keys_follow_an_outage_and_a_rotation() {
    let (old, new, issuer) = (Key::new("old"), Key::new("new"), Issuer::start(&[]).await);
    let server = issuer.setup().start().await;
    assert_eq!(who_bears(&server, &old.sign(&issuer.claims())).await, Err(Code::Unavailable));
    for key in [&old, &new] {
        *issuer.keys.lock() = vec![key.public()];
        let token = format!("Bearer {}", key.sign(&issuer.claims()));
        let client = server.client().header("authorization", token);
        eventually("the key to be known", async || who(&client).await.ok()).await;
    }
    assert_eq!(who_bears(&server, &old.sign(&issuer.claims())).await, STRANGER);
    assert_eq!(
        declared(server.url(CARD)).await["jwt"]["openIdConnectSecurityScheme"]["openIdConnectUrl"],
        format!("{}/.well-known/openid-configuration", issuer.url)
    );
}

/// The claims with one of them changed, or removed if `value` is null.
fn with(mut claims: Json, name: &str, value: Json) -> Json {
    claims[name] = value;
    claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    claims
}

#[tokio::test]
async fn an_issuer_may_differ_by_a_trailing_slash_and_client_id_may_stand_for_aud() {
    let key = Key::new("one");
    let issuer = Issuer::start(&[&key]).await;
    let slashed = format!("{}/", issuer.url);
    let by_client = with(issuer.claims(), "client_id", json!("agents"));
    for configured in [&issuer.url, &slashed] {
        let server = issuer.setup().args(&["--jwt-issuer", configured]).start().await;
        for claims in [
            issuer.claims(),
            with(issuer.claims(), "iss", json!(slashed)),
            with(by_client.clone(), "aud", Json::Null),
        ] {
            let name = who_bears(&server, &key.sign(&claims)).await;
            assert_eq!(name, Ok(format!("jwt:{configured}#alice")), "{claims}");
        }
        let for_others = with(by_client.clone(), "aud", json!("others"));
        assert_eq!(who_bears(&server, &key.sign(&for_others)).await, STRANGER);
    }
}

#[tokio::test]
async fn each_cause_of_a_refusal_is_logged_at_a_limited_rate_and_without_the_token() {
    let key = Key::new("one");
    let issuer = Issuer::start(&[&key]).await;
    let server = issuer.setup().start().await;
    let changed = |name, value| key.sign(&with(issuer.claims(), name, value));
    let by_client = with(issuer.claims(), "client_id", json!("app-7"));
    let shared = Key {
        header: Header::new(Algorithm::HS256),
        secret: EncodingKey::from_secret(&[7; 32]).unwrap(),
    };
    for (token, cause, detail) in [
        (changed("iss", json!("https://other.example")), "--jwt-issuer\"", "https://other.example"),
        (changed("aud", json!(["billing"])), "aud lacks the value of --jwt-audience", "billing"),
        (key.sign(&with(by_client, "aud", Json::Null)), "client_id is not the value", "app-7"),
        (changed("exp", json!(1000)), "exp has passed", "found=1000"),
        (changed("nbf", json!(9_000_000_000_u64)), "nbf is yet to come", "found=9000000000"),
        (changed("sub", Json::Null), "missing or malformed", "found=sub"),
        (Key::new("one").sign(&issuer.claims()), "signature", "not the issuer's"),
        (Key::new("two").sign(&issuer.claims()), "no key that fits", "--jwks-url"),
        (shared.sign(&issuer.claims()), "shared secret", "RS256"),
        ("opaque-s3cret".into(), "Bearer token", "not a signed JSON Web Token"),
    ] {
        let started = Instant::now();
        assert_eq!(who_bears(&server, &token).await, STRANGER, "{cause}");
        let line = server.logged(cause).await;
        assert!(line.contains("WARN") && line.contains(detail), "{line}");
        let log = server.setup.log();
        assert!(log.matches(cause).count() as u64 <= 1 + started.elapsed().as_secs() / 10, "{log}");
        assert!(token.split('.').all(|piece| !log.contains(piece)), "{log}");
    }
}

#[tokio::test]
async fn a_key_url_may_redirect_to_another_origin_but_not_for_ever() {
    let key = Key::new("one");
    let (issuer, mut old_host) = (Issuer::start(&[&key]).await, Receiver::start().await);
    let (moved, looping) = (old_host.url("/moved"), old_host.url("/looping"));
    let keys = format!("{}/keys", issuer.url);
    let _redirecting = AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            let call = old_host.next().await;
            let location = if call.head.uri == "/moved" { &keys } else { "/looping" };
            let response = http::Response::builder().status(302).header("location", location);
            call.respond(response.body(String::new()).unwrap());
        }
    }));
    let token = key.sign(&issuer.claims());
    let server = issuer.setup().args(&["--jwks-url", &moved]).start().await;
    assert_eq!(who_bears(&server, &token).await, Ok(format!("jwt:{}#alice", issuer.url)));
    let server = issuer.setup().args(&["--jwks-url", &looping]).start().await;
    assert_eq!(who_bears(&server, &token).await, Err(Code::Unavailable));
    server.logged("too many redirects; set --jwks-url").await;
}

#[tokio::test]
async fn keys_refresh_without_a_call_and_an_issuer_that_hangs_stops_no_cached_key() {
    let (key, mut issuer) = (Key::new("one"), Receiver::start().await);
    let auth = Auth::jwt("issuer", "agents", Some(&issuer.url("/keys"))).unwrap();
    let server = Embedded::start(in_memory(Demo::default()).auth(auth)).await;
    let claims = json!({"iss": "issuer", "aud": "agents", "sub": "alice", "exp": get_current_timestamp() + 600});
    let call = async || {
        let client =
            server.client().header("authorization", format!("Bearer {}", key.sign(&claims)));
        client.list(json!({})).await.map(drop).map_err(|failure| failure.code)
    };
    let publish = async { issuer.next().await.answer(200, json!({"keys": [key.public()]})) };
    assert_eq!(tokio::join!(call(), publish).0, Ok(()));

    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(301)).await;
    tokio::time::resume();
    let unanswered = issuer.next().await;
    assert_eq!(call().await, Ok(()));
    // This answer would come too late if the call had waited for the fetch to time out.
    unanswered.answer(200, json!({"keys": []}));
    eventually("the key to be withdrawn", async || {
        (call().await == Err(Code::Unauthenticated)).then_some(())
    })
    .await;
}

#[tokio::test]
async fn an_issuer_over_plain_http_needs_no_ca_bundle() {
    let key = Key::new("one");
    let issuer = Issuer::start(&[&key]).await;
    let server = crate::machine::without_ca_bundle(issuer.setup()).start().await;
    let name = who_bears(&server, &key.sign(&issuer.claims())).await;
    assert_eq!(name, Ok(format!("jwt:{}#alice", issuer.url)));
}

#[tokio::test]
async fn a_stream_ends_when_its_token_expires() {
    let key = Key::new("one");
    let issuer = Issuer::start(&[&key]).await;
    let server = Daemon::start(&["--jwt-issuer", &issuer.url, "--jwt-audience", "agents"]).await;
    let token = key.sign(&with(issuer.claims(), "exp", json!(get_current_timestamp() + 2)));
    let client = server.client().header("authorization", format!("Bearer {token}"));
    let id = client.start("sleep 600000").await.id;
    let events = client.subscribe(&id).await.unwrap();
    assert_eq!(events.try_rest().await.unwrap_err().code, Code::Unauthenticated);
}

#[tokio::test]
async fn keys_can_come_from_a_file_that_changes_and_googles_iss_needs_no_scheme() {
    const GOOGLE: &str = "https://accounts.google.com";
    let set = |key: &Key| json!({"keys": [key.public()]}).to_string();
    let claims = |issuer: &str| json!({"iss": issuer, "aud": "agents", "sub": "alice", "exp": get_current_timestamp() + 600});
    let flags = ["--jwt-issuer", GOOGLE, "--jwt-audience", "agents", "--jwks-file", "jwks"];
    let setup = Setup::new(&flags).args(&WHO).file("jwks", r#"{"keys": []}"#);
    assert_has(&setup.refusal(&["check"]).await, "no public key");

    let old = Key::new("old");
    let server = setup.file("jwks", set(&old)).start().await;
    for issuer in [GOOGLE, "accounts.google.com"] {
        let name = who_bears(&server, &old.sign(&claims(issuer))).await;
        assert_eq!(name, Ok(format!("jwt:{GOOGLE}#alice")));
    }
    assert_eq!(who_bears(&server, &old.sign(&claims("google.com"))).await, STRANGER);

    let new = Key::new("new");
    std::fs::write(server.setup.path("jwks"), set(&new)).unwrap();
    let client =
        server.client().header("authorization", format!("Bearer {}", new.sign(&claims(GOOGLE))));
    eventually("the new key", async || who(&client).await.ok()).await;
    assert_eq!(who_bears(&server, &old.sign(&claims(GOOGLE))).await, STRANGER);
}
