//! JSON as people really write and save it.

use std::io::Write;

use a2ad::agents::Demo;
use a2ad::proto::*;
use serde_json::{Value as Json, json};

use crate::support::*;

const CLEAN: &str = r#"{"message":{"messageId":"1","role":"ROLE_USER","parts":[{"text":"안녕"},{"raw":"+/8=","mediaType":"a/b"}]}}"#;

async fn post(server: &Embedded, body: impl Into<reqwest::Body>, encoding: &str) -> Json {
    let response = http()
        .post(server.url("/message:send"))
        .header("content-encoding", encoding)
        .body(body)
        .send()
        .await;
    serde_json::from_str(&response.unwrap().text().await.unwrap()).unwrap()
}

#[tokio::test]
async fn every_spelling_reads_as_the_clean_one() {
    let (server, _) = Embedded::of(Demo::default()).await;
    let pretty = format!("{:#}", serde_json::from_str::<Json>(CLEAN).unwrap());
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(CLEAN.as_bytes()).unwrap();
    let mut answers = vec![post(&server, packed.finish().unwrap(), "gzip").await];
    for body in [
        CLEAN.into(),
        format!("\u{feff}{}\r\n", pretty.replace('\n', "\r\n")),
        CLEAN.replace("안녕", r"\uc548\ub155"),
        CLEAN.replace("messageId", "message_id").replace("mediaType", "media_type"),
        CLEAN.replace("ROLE_USER", "user"),
        CLEAN.replace(r#""ROLE_USER""#, "1"),
        CLEAN.replace("+/8=", "-_8"),
        CLEAN.replace(
            r#""role""#,
            r#""taskId":null,"extensions":null,"metadata":null,"later":{"role":1},"role""#,
        ),
        CLEAN.replace(
            r#"{"text""#,
            r#"{"kind":"text","data":null,"raw":null,"filename":null,"text""#,
        ),
        CLEAN.replace(
            r#"{"message""#,
            r#"{"configuration":{"returnImmediately":null,"historyLength":"5"},"message""#,
        ),
    ] {
        answers.push(post(&server, body, "identity").await);
    }
    for answer in answers {
        assert_eq!(
            answer["task"]["artifacts"][0]["parts"],
            json!([{"text": "안녕"}, {"raw": "+/8=", "mediaType": "a/b"}]),
            "{answer}"
        );
    }
}

#[tokio::test]
async fn free_form_data_is_never_adjusted() {
    let (server, _) = Embedded::of(Demo::default()).await;
    let data = json!({"role": "user", "gone": null, "parts": [{"file": 1}], "n": [1, -0.5, 1e300, 9_007_199_254_740_992_u64]});
    let body = json!({"message": {"messageId": "1", "role": 1, "parts": [{"data": data, "metadata": data}]}});
    let answer = post(&server, body.to_string(), "identity").await;
    assert_eq!(answer["task"]["artifacts"][0]["parts"], body["message"]["parts"]);
}

#[tokio::test]
async fn a_malformed_body_gets_an_error_that_names_the_place_and_stores_nothing() {
    let (server, client) = Embedded::of(Demo::default()).await;
    let part = |part: &str| CLEAN.replace(r#"{"text":"안녕"}"#, part).into_bytes();
    for (body, place) in [
        (b"{\n \"message\": {,}\n}".to_vec(), "line 2 column 14"),
        (b"{\"message\": \"caf\xe9\"}".to_vec(), "not UTF-8"),
        (b"[]".to_vec(), "must be a JSON object"),
        (CLEAN.replace("ROLE_USER", "boss").into_bytes(), "message.role: unknown variant `boss`"),
        (part(r#"{"text":5}"#), "message.parts[0].text: invalid type"),
        (part(r#"{"raw":"not base64!"}"#), "message.parts[0].raw"),
        (part(r#"{"text":"a","url":"b"}"#), "message.parts[0]: duplicate field"),
        (
            part(r#"{"kind":"file","file":{"uri":"x"}}"#),
            "message.parts[0]: is a file part of A2A 0.3",
        ),
        (
            part(&format!(r#"{{"data":{}{}}}"#, "[".repeat(500), "]".repeat(500))),
            "depth limit of 28",
        ),
    ] {
        let error = &post(&server, body, "identity").await["error"];
        assert!(
            error["code"] == 400 && error["message"].as_str().unwrap().contains(place),
            "no {place} in {error}"
        );
    }
    assert_eq!(client.list(json!({})).await.unwrap().total_size, 0);
}

#[tokio::test]
async fn a_value_that_would_read_back_as_another_is_refused_with_its_name() {
    let (server, client) = Embedded::of(Demo::default()).await;
    let with = |part: &str| CLEAN.replace(r#"{"text":"안녕"}"#, part);
    let digits = "would lose its last digits, since numbers are doubles; send it as a string";
    for (body, expected) in [
        (
            with(r#"{"data":{"orders":[{"id":1234567890123456789}]}}"#),
            format!("message.parts[0].data: the integer at `orders[0].id` {digits}"),
        ),
        (
            with(r#"{"text":"a","metadata":{"id":-9007199254740993}}"#),
            format!("message.parts[0].metadata: the integer at `id` {digits}"),
        ),
        (
            with(r#"{"data":18446744073709551615}"#),
            format!("message.parts[0].data: the integer {digits}"),
        ),
        (
            with(r#"{"data":["\"1",-2.5e3,1e30,7,18446744073709551617]}"#),
            format!("message.parts[0].data[4]: the integer {digits}"),
        ),
        (
            with(r#"{"data":{"amount":5,"amount":500}}"#),
            "message.parts[0].data.amount: is given twice, with different values; give it once"
                .into(),
        ),
    ] {
        assert_eq!(post(&server, body.clone(), "identity").await["error"]["message"], expected);
        let call = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"SendMessage","params":{body}}}"#);
        let answer = http().post(server.url("/")).body(call).send().await.unwrap().text().await;
        let error = &serde_json::from_str::<Json>(&answer.unwrap()).unwrap()["error"];
        assert_eq!((&error["code"], &error["message"]), (&json!(-32602), &json!(expected)));
    }
    assert_eq!(client.list(json!({})).await.unwrap().total_size, 0);

    let exact =
        "[1152921504606846976,-9223372036854775808,9223372036854775808,100000000000000000000,0.1]";
    let body = with(&format!(r#"{{"data":1,"data":1}},{{"data":{exact}}}"#));
    assert_eq!(
        post(&server, body, "identity").await["task"]["artifacts"][0]["parts"][1]["data"],
        serde_json::from_str::<Json>(exact).unwrap()
    );
}

#[tokio::test]
async fn an_integer_that_rust_code_cannot_keep_is_refused_wherever_it_is_sent() {
    const ORDER: u64 = 1_234_567_890_123_456_789;
    let part = || Part::data(json!({"order": ORDER}));
    let agent = move |turn: a2ad::Turn| async move {
        let task = turn.accept();
        match &*task.text() {
            "data" => drop(task.add_artifact(Artifact::new("a", part())).await?),
            "metadata" => task.set_metadata(Struct::from_iter([("order", ORDER)])).await?,
            _ => drop(task.call(a2ad::Call::new("a", "", part())).await?),
        }
        a2ad::AgentResult::Ok(task.complete())
    };
    let (_server, client) = Embedded::of(a2ad::AgentConfig::new(agent).calls("")).await;
    for text in ["data", "metadata", "call"] {
        assert_has(&said(&client.run(text).await), "data: the integer at `order` would lose");
    }
    let request = SendMessageRequest::from(Message::user(part()));
    assert_has(client.grpc().send_message(request).await.unwrap_err().message(), "as a string");
}

#[test]
fn timestamps_parse_with_any_offset_and_print_in_utc_in_groups_of_three() {
    for (given, printed) in [
        ("2026-01-31T09:30:00+09:00", "2026-01-31T00:30:00Z"),
        ("2026-01-31T00:30:00.5Z", "2026-01-31T00:30:00.500Z"),
        ("2026-01-30T23:00:00.000012-01:30", "2026-01-31T00:30:00.000012Z"),
        ("0001-01-01T00:00:00.000000001Z", "0001-01-01T00:00:00.000000001Z"),
    ] {
        assert_eq!(json!(serde_json::from_value::<Timestamp>(json!(given)).unwrap()), printed);
    }
    assert!(serde_json::from_value::<Timestamp>(json!("yesterday")).is_err());
}

#[test]
fn a_card_with_every_kind_of_scheme_prints_as_it_parses() {
    let flow = |name: &str, fields: Json| json!({"oauth2SecurityScheme": {"flows": {name: fields}, "oauth2MetadataUrl": "m"}});
    let card = json!({
        "name": "n", "provider": {"url": "u", "organization": "o"}, "documentationUrl": "", "iconUrl": "i",
        "capabilities": {"streaming": false, "extensions": [{"uri": "e", "required": true, "params": {"p": null}}]},
        "securitySchemes": {
            "a": {"apiKeySecurityScheme": {"location": "header", "name": "k"}},
            "b": {"httpAuthSecurityScheme": {"scheme": "Bearer", "bearerFormat": "JWT"}},
            "c": {"openIdConnectSecurityScheme": {"openIdConnectUrl": "u"}},
            "d": {"mtlsSecurityScheme": {}},
            "e": flow("authorizationCode", json!({"authorizationUrl": "a", "pkceRequired": true, "scopes": {"s": "t"}})),
            "f": flow("clientCredentials", json!({"tokenUrl": "t"})),
            "g": flow("implicit", json!({"refreshUrl": "r"})),
            "h": flow("password", json!({"tokenUrl": "t"})),
            "i": flow("deviceCode", json!({"deviceAuthorizationUrl": "d"})),
        },
        "skills": [{"id": "s", "inputModes": ["a/b"], "securityRequirements": [{"schemes": {"e": {"list": ["s"]}}}]}],
        "signatures": [{"protected": "p", "signature": "s", "header": {"kid": "k"}}],
    });
    assert_eq!(json!(from_json::<AgentCard>(card.to_string().as_bytes()).unwrap()), card);
}

#[tokio::test]
async fn a_key_that_serde_json_reserves_is_data_like_any_other() {
    let server = Daemon::start(&["--store", "memory"]).await;
    let data = r#"{"data":{"$serde_json::private::RawValue":"[1]"}}"#;
    let body = format!(r#"{{"message":{{"messageId":"1","role":"ROLE_USER","parts":[{data}]}}}}"#);
    let request =
        http().post(server.url("/message:send")).header("content-type", "application/json");
    let answer = request.body(body).send().await.unwrap().text().await.unwrap();
    assert_eq!(answer.matches(data).count(), 2, "{answer}");
}

#[test]
fn a_timestamp_converts_to_and_from_system_time() {
    let time = std::time::UNIX_EPOCH + std::time::Duration::from_millis(86_400_250);
    let stamp: a2ad::proto::Timestamp =
        serde_json::from_str(r#""1970-01-02T00:00:00.250Z""#).unwrap();
    assert_eq!((stamp, stamp.to_system_time()), (time.into(), Some(time)));
}
