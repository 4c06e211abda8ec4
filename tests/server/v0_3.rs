//! A2A 0.3 over JSON-RPC, beside 1.0.

use a2ad::AgentConfig;
use a2ad::agents::{Demo, Program};
use a2ad::proto::*;
use serde_json::{Value as Json, json};

use crate::support::*;

fn post(url: &str, method: &str, params: Json) -> reqwest::RequestBuilder {
    let body = json!({"jsonrpc": "2.0", "id": "r", "method": method, "params": params});
    http().post(url).header("content-type", "application/json").body(body.to_string())
}

/// The whole answer to a unary call.
async fn call(url: &str, method: &str, params: Json) -> Json {
    let text =
        within(method, post(url, method, params).send()).await.unwrap().text().await.unwrap();
    serde_json::from_str(&text).unwrap()
}

async fn result(url: &str, method: &str, params: Json) -> Json {
    let answer = call(url, method, params).await;
    answer.get("result").unwrap_or_else(|| panic!("{answer}")).clone()
}

/// Each event as its kind, its state if it has one, and its `final` if it has one; or its error code.
async fn brief_events(response: reqwest::Response) -> Vec<String> {
    assert_eq!(
        (response.status().as_u16(), response.headers()["content-type"].as_ref()),
        (200, &b"text/event-stream"[..])
    );
    let text = within("the stream to end", response.text()).await.unwrap();
    let brief = |data: &str| {
        let event: Json = serde_json::from_str(data).unwrap();
        let facts = ["/error/code", "/result/kind", "/result/status/state", "/result/final"];
        let facts = facts.into_iter().filter_map(|at| event.pointer(at)).map(Json::to_string);
        Vec::from_iter(facts).join(" ").replace('"', "")
    };
    text.lines().filter_map(|line| line.strip_prefix("data: ")).map(brief).collect()
}

async fn stream(url: &str, method: &str, params: Json) -> Vec<String> {
    brief_events(post(url, method, params).send().await.unwrap()).await
}

fn send(text: &str) -> Json {
    let parts = [json!({"kind": "text", "text": text})];
    json!({"message": {"kind": "message", "messageId": "m", "role": "user", "parts": parts}})
}

#[tokio::test]
async fn a_task_is_the_same_task_in_either_version() {
    let (server, client) = Embedded::of(Demo::default()).await;
    let (url, mut request) = (server.url("/"), send(""));
    let parts = json!([
        {"kind": "text", "text": "", "metadata": {"k": "v"}},
        {"kind": "file", "file": {"bytes": "AP8=", "mimeType": "image/png", "name": "a.png"}},
        {"kind": "file", "file": {"uri": "https://files.example/a"}},
        {"kind": "data", "data": {"a": [1]}},
        {"kind": "data", "data": {"value": [1]}, "metadata": {"data_part_compat": true}},
    ]);
    request["message"]["parts"] = parts.clone();
    let old = result(&url, "message/send", request).await;
    let new = json!(client.get(old["id"].as_str().unwrap()).await.unwrap());
    let (id, context) = (&new["id"], &new["contextId"]);
    assert_eq!(
        old,
        json!({
            "kind": "task", "id": id, "contextId": context,
            "status": {"state": "completed", "timestamp": new["status"]["timestamp"]},
            "artifacts": [{"artifactId": new["artifacts"][0]["artifactId"], "name": "echo", "parts": parts}],
            "history": [{"kind": "message", "messageId": "m", "role": "user", "taskId": id, "contextId": context, "parts": parts}],
        })
    );
    assert_eq!(
        new["artifacts"][0]["parts"],
        json!([
            {"text": "", "metadata": {"k": "v"}},
            {"raw": "AP8=", "mediaType": "image/png", "filename": "a.png"},
            {"url": "https://files.example/a"},
            {"data": {"a": [1]}},
            {"data": [1]},
        ])
    );
    assert_eq!(result(&url, "tasks/get", json!({"id": id, "historyLength": 0})).await, old);

    let (asked, mut answer) = (client.run("ask").await, send("this"));
    answer["message"]["taskId"] = json!(asked.id);
    answer["configuration"] = json!({"historyLength": 1});
    assert_eq!(result(&url, "message/send", answer).await["history"].as_array().unwrap().len(), 1);
    assert_eq!(output(&client.get(&asked.id).await.unwrap()), "this");
    let reply = result(&url, "message/send", send("say hi")).await;
    assert_eq!(
        [&reply["kind"], &reply["role"], &reply["parts"][0]["text"]],
        ["message", "agent", "hi"]
    );
}

#[tokio::test]
async fn a_stream_is_final_on_exactly_its_last_event() {
    let (server, client) = Embedded::of(Demo::default()).await;
    let url = server.url("/");
    let opening = ["task submitted", "status-update working false"];
    for (text, rest) in [
        ("stream 2", &["artifact-update", "artifact-update", "status-update completed true"][..]),
        ("ask", &["status-update input-required true"]),
    ] {
        assert_eq!(stream(&url, "message/stream", send(text)).await, [&opening[..], rest].concat());
    }
    assert_eq!(stream(&url, "message/stream", send("say hi")).await, ["message"]);

    let waiting = json!({"id": client.run("auth").await.id});
    assert_eq!(
        stream(&url, "tasks/resubscribe", waiting).await,
        ["task auth-required", "status-update auth-required true"]
    );
    let mut request = send("sleep 600000");
    request["configuration"] = json!({"blocking": false});
    let running = json!({"id": result(&url, "message/send", request).await["id"]});
    let events = post(&url, "tasks/resubscribe", running.clone()).send().await.unwrap();
    assert_eq!(result(&url, "tasks/cancel", running).await["status"]["state"], "canceled");
    assert_eq!(brief_events(events).await, ["task working", "status-update canceled true"]);
}

#[tokio::test]
async fn errors_have_the_codes_of_0_3_and_a_stream_is_refused_by_an_event() {
    let extension =
        json!({"capabilities": {"extensions": [{"uri": "urn:must", "required": true}]}});
    let strict = AgentConfig::new(Demo::default())
        .tenant("strict")
        .card(serde_json::from_value(extension).unwrap());
    let server = Embedded::start(in_memory(Demo::default()).agent(strict)).await;
    let (url, ended) = (server.url("/"), json!({"id": server.client().run("hi").await.id}));
    for (method, params, code) in [
        ("tasks/get", json!({"id": "none"}), -32001),
        ("tasks/cancel", ended.clone(), -32002),
        (
            "message/send",
            json!({"message": {"messageId": "m", "role": "user", "parts": [{"kind": "file", "file": 1}]}}),
            -32602,
        ),
        ("message/send", json!({"message": [], "configuration": {"blocking": "no"}}), -32602),
        ("tasks/pushNotificationConfig/set", json!({"taskId": ended["id"]}), -32602),
        ("tasks/pushNotificationConfig/get", ended.clone(), -32001),
        ("agent/getAuthenticatedExtendedCard", Json::Null, -32007),
        ("tasks/send", json!({}), -32601),
    ] {
        assert_eq!(call(&url, method, params).await["error"]["code"], code, "{method}");
    }
    assert_eq!(stream(&url, "message/stream", json!({})).await, ["-32602"]);
    assert_eq!(stream(&url, "tasks/resubscribe", ended).await, ["-32004"]);

    let url = server.url("/strict");
    assert_eq!(call(&url, "message/send", send("hi")).await["error"]["code"], -32600);
    let named = post(&url, "message/send", send("hi"))
        .header("x-a2a-extensions", "urn:must")
        .header("a2a-version", "0.3.0");
    let response = named.send().await.unwrap();
    assert_eq!(response.headers()["x-a2a-extensions"], "urn:must");
    assert!(response.text().await.unwrap().contains(r#""state":"completed""#));
}

#[tokio::test]
async fn webhooks_are_managed_in_the_old_form_and_get_the_whole_task_at_each_status_after_a_crash_too()
 {
    let server = Daemon::start(&["--push-allow", "127.0.0.1"]).await;
    let (url, mut receiver) = (server.url("/"), Receiver::start().await);
    let id = server.client().run("ask").await.id;
    let method = |verb| format!("tasks/pushNotificationConfig/{verb}");
    let authentication = json!({"schemes": ["Bearer"], "credentials": "secret"});
    for path in ["/replaced", "/kept"] {
        let config =
            json!({"url": receiver.url(path), "token": "token", "authentication": authentication});
        result(&url, &method("set"), json!({"taskId": id, "pushNotificationConfig": config})).await;
    }
    let other =
        json!({"taskId": id, "pushNotificationConfig": {"id": "0", "url": receiver.url("/other")}});
    assert_eq!(result(&url, &method("set"), other.clone()).await, other);
    let config =
        json!({"id": id, "url": receiver.url("/kept"), "authentication": {"schemes": ["Bearer"]}});
    let (kept, named) = (
        json!({"taskId": id, "pushNotificationConfig": config}),
        json!({"id": id, "pushNotificationConfigId": "0"}),
    );
    assert_eq!(result(&url, &method("get"), json!({"id": id})).await, kept);
    assert_eq!(result(&url, &method("get"), named.clone()).await, other);
    assert_eq!(result(&url, &method("delete"), named).await, Json::Null);
    assert_eq!(result(&url, &method("list"), json!({"id": id})).await, json!([kept]));

    let server = server.crash_and_restart().await;
    server.client().run(Message { task_id: id.clone(), ..Message::user("this") }).await;
    assert_eq!(receiver.next().await.json()["status"]["state"], "working");
    let last = receiver.next().await;
    assert_eq!(last.json(), result(&server.url("/"), "tasks/get", json!({"id": id})).await);
    let headers = ["content-type", "authorization", "x-a2a-notification-token"]
        .map(|it| last.header(it).unwrap());
    assert_eq!(
        (last.head.uri.path(), headers),
        ("/kept", ["application/json", "Bearer secret", "token"])
    );
}

#[tokio::test]
async fn the_old_names_of_a_sends_configuration_are_used_and_its_version_decides_the_webhooks_form()
{
    let server = Embedded::start(in_memory(Demo::default()).push_allow("127.0.0.1")).await;
    let mut receiver = Receiver::start().await;
    for (method, state, expected) in [
        ("message/send", "/status/state", "submitted"),
        ("SendMessage", "/task/status/state", "TASK_STATE_SUBMITTED"),
    ] {
        let mut request = send("sleep 600000");
        request["message"]["messageId"] = json!(method);
        request["configuration"] =
            json!({"blocking": false, "pushNotificationConfig": {"url": receiver.url("/")}});
        assert_eq!(
            result(&server.url("/"), method, request).await.pointer(state).unwrap(),
            expected
        );
        assert_eq!(receiver.next().await.json().pointer(state).unwrap(), expected);
        receiver.next().await;
    }
}

#[tokio::test]
async fn a_client_that_mixes_the_versions_finds_the_answer_in_both_forms() {
    let (server, _) = Embedded::of(Program::file("cat", "image/png")).await;
    let message = json!({"messageId": "m", "role": "user", "parts": [{"raw": "AP8="}]});
    let answer = result(&server.url("/"), "message/send", json!({"message": message})).await;
    for task in [&answer, &answer["task"]] {
        let part = &task["artifacts"][0]["parts"][0];
        assert_eq!(
            [&task["status"]["state"], &part["raw"], &part["file"]["bytes"]],
            ["completed", "AP8=", "AP8="]
        );
    }
}

#[tokio::test]
async fn one_card_serves_both_versions_and_a_client_of_1_0_gets_it_pure() {
    let config = "[agents.named]\ndemo = true\nextended-card = 'more.json'";
    let setup =
        Setup::new(&["--config", "a2ad.toml", "--api-keys", "keys"]).file("a2ad.toml", config);
    let server = setup
        .file("keys", "alice key\n")
        .file("more.json", r#"{"description":"More."}"#)
        .start()
        .await;
    let fetch = async |name: &str, version: &str| {
        let request = http()
            .get(server.url(&format!("/named/.well-known/{name}")))
            .header("a2a-version", version);
        let response = request.send().await.unwrap();
        assert_eq!(response.headers()["vary"], "A2A-Version");
        (
            response.headers()["etag"].clone(),
            serde_json::from_str::<Json>(&response.text().await.unwrap()).unwrap(),
        )
    };
    let ((pure_tag, pure), (tag, card)) =
        (fetch("agent-card.json", "1.0").await, fetch("agent-card.json", "").await);
    assert!(
        tag != pure_tag
            && pure.get("url").is_none()
            && pure["securitySchemes"]["bearer"].get("type").is_none()
    );
    assert_eq!(fetch("agent.json", "0.2").await.1, card);
    assert_eq!(card["supportedInterfaces"], pure["supportedInterfaces"]);
    for (field, expected) in [
        ("/url", json!(server.url("/named"))),
        ("/protocolVersion", json!("0.3.0")),
        ("/preferredTransport", json!("JSONRPC")),
        ("/supportsAuthenticatedExtendedCard", json!(true)),
        ("/security", json!([{"apiKey": []}, {"bearer": []}])),
        ("/securitySchemes/apiKey/type", json!("apiKey")),
        ("/securitySchemes/apiKey/in", json!("header")),
        ("/securitySchemes/apiKey/name", json!("X-API-Key")),
        ("/securitySchemes/bearer/type", json!("http")),
        ("/securitySchemes/bearer/scheme", json!("Bearer")),
    ] {
        assert_eq!(card.pointer(field), Some(&expected), "{field}");
    }
    let extended = || post(&server.url("/named"), "agent/getAuthenticatedExtendedCard", Json::Null);
    assert_eq!(extended().send().await.unwrap().status(), 401);
    let text = extended().header("x-api-key", "key").send().await.unwrap().text().await.unwrap();
    let mut expected = card;
    expected["description"] = json!("More.");
    assert_eq!(serde_json::from_str::<Json>(&text).unwrap()["result"], expected);
}

#[tokio::test]
async fn a_sends_webhook_takes_its_tasks_id_and_an_unknown_kind_of_part_is_refused() {
    let receiver = Receiver::start().await;
    let server = Embedded::start(in_memory(Demo::default()).push_allow("127.0.0.1")).await;
    let (url, hook) = (server.url("/"), json!({"url": receiver.url("/")}));
    let send = |kind| {
        let parts = json!([{"kind": kind, "text": "ask"}]);
        let message = json!({"kind": "message", "messageId": "1", "role": "user", "parts": parts});
        json!({"message": message, "configuration": {"pushNotificationConfig": hook}})
    };
    assert_eq!(call(&url, "message/send", send("bogus")).await["error"]["code"], -32602);
    let id = result(&url, "message/send", send("text")).await["id"].clone();
    let listed = result(&url, "tasks/pushNotificationConfig/list", json!({"id": id})).await;
    assert_eq!(listed[0]["pushNotificationConfig"]["id"], id);
}
