//! Logs, metrics, health and the trace context.

use a2ad::proto::*;
use rustix::process::Signal;
use serde_json::{Value as Json, json};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::access::{alice_and_bob, with_keys};
use crate::support::*;

#[tokio::test]
async fn json_logs_name_the_task_context_and_caller_at_any_level_and_hold_no_content() {
    for level in ["warn", "info", "debug"] {
        let setup =
            with_keys(&["--log-format", "json", "--timeout", "50ms", "--exec", "cat; sleep 600"]);
        let server = setup.env("RUST_LOG", level).start().await;
        for binding in BINDINGS {
            let [alice, _] = alice_and_bob(&server.over(binding));
            let task = alice.run(in_context("trip", "confidential")).await;
            let line = eventually("a warning", async || {
                let is_it = |line: &&str| line.contains(&task.id) && line.contains("WARN");
                serde_json::from_str::<Json>(server.setup.log().lines().find(is_it)?).ok()
            });
            let line = line.await;
            let span =
                json!({"name": "turn", "task": task.id, "context": "trip", "caller": "key:alice"});
            assert_eq!((&line["message"], &line["span"]), (&json!("the task failed"), &span));
        }
        let log = server.kill().await.log();
        assert!(log.lines().all(|line| serde_json::from_str::<Json>(line).is_ok()), "{log}");
        assert!(!log.contains("confidential"), "{log}");
    }
}

#[tokio::test]
async fn http_probes_agree_with_grpc_health_through_a_drain() {
    let server = Daemon::start(&["--drain", "10m"]).await;
    let health = async || {
        let mut passing = Vec::new();
        for (path, service) in
            [("/healthz", "liveness"), ("/readyz", ""), ("/readyz", "lf.a2a.v1.A2AService")]
        {
            let mut grpc = HealthClient::new(server.client().channel());
            let status = grpc.check(HealthCheckRequest { service: service.into() }).await.unwrap();
            let http = http().get(server.url(path)).send().await.unwrap().status();
            passing.push(format!("{} {}", http.as_u16(), status.get_ref().status().as_str_name()));
        }
        passing
    };
    server.client().start("sleep 600000").await;
    assert_eq!(health().await, ["200 SERVING"; 3]);
    server.signal(Signal::TERM);
    let draining = ["200 SERVING", "503 NOT_SERVING", "503 NOT_SERVING"];
    eventually("the drain", async || (health().await == draining).then_some(())).await;
}

#[tokio::test]
async fn metrics_count_what_happens_under_documented_names_and_bounded_labels() {
    let (_reserved, address) = reserved_port();
    let setup = with_keys(&["--metrics-listen", &address, "--push-allow", "127.0.0.1"]).args(&[
        "--concurrency",
        "1",
        "--dedupe",
        "--dedupe-window",
        "1s",
    ]);
    let workers = "[agents.fleet]\nallow-worker = [\"key:bob\"]\n[limits.api]\nconcurrency = 1\n\
                   [schedules.rare]\nevery = '99years'\nmessage = 'hi'\ncaller = 'key:bob'";
    let server =
        setup.args(&["--demo", "--config", "a2ad.toml"]).file("a2ad.toml", workers).start().await;
    alice_and_bob(&server.client())[0].start("sleep 600000").await;
    let server = server.crash_and_restart().await;

    let (mut receiver, [alice, _]) =
        (Receiver::start().await, alice_and_bob(&server.over(Binding::Rest)));
    let configuration = json!({"taskPushNotificationConfig": {"url": receiver.url("/")}});
    let request = json!({"message": Message::user("hi"), "configuration": configuration});
    alice.call::<Json>("SendMessage", request).await.unwrap();
    receiver.next().await.answer(500, "");
    for _ in 0..4 {
        receiver.next().await;
    }
    let _running = alice.stream("sleep 600000").await.unwrap();
    let queued = alice.start("later").await;
    alice.tenant("made-up").get(&queued.id).await.unwrap_err();
    server.client().send("hi").await.unwrap_err();

    let expected = [
        r#"a2ad_calls_total{operation="SendMessage",binding="rest",code="OK"} 2"#,
        r#"a2ad_calls_total{operation="GetTask",binding="rest",code="INVALID_ARGUMENT"} 1"#,
        r#"a2ad_calls_total{operation="none",binding="none",code="UNAUTHENTICATED"} 1"#,
        r#"a2ad_call_seconds_count{operation="SendMessage",binding="rest"} 2"#,
        r#"a2ad_tasks{state="TASK_STATE_FAILED"} 1"#,
        r#"a2ad_tasks{state="TASK_STATE_SUBMITTED"} 1"#,
        r#"a2ad_running_turns{tenant=""} 1"#,
        r#"a2ad_queue_depth{tenant=""} 1"#,
        r#"a2ad_webhook_deliveries_total{result="delivered"} 4"#,
        r#"a2ad_webhook_deliveries_total{result="failed"} 1"#,
        r#"a2ad_workers{tenant="fleet"} 0"#,
        "a2ad_subscribers 1",
        "a2ad_takeovers_total 1",
    ];
    let mut page = String::new();
    for line in expected {
        eventually(line, async || {
            page = http()
                .get(format!("http://{address}/metrics"))
                .send()
                .await
                .ok()?
                .text()
                .await
                .ok()?;
            page.lines().any(|it| it == line).then_some(())
        })
        .await;
    }
    assert!(["alice", "made-up", &queued.id].iter().all(|it| !page.contains(it)), "{page}");

    let mut served: Vec<_> =
        page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let manual = include_str!("../../docs/observability.md").lines();
    let mut documented: Vec<_> = manual
        .filter(|row| row.starts_with("| `a2ad_"))
        .filter_map(|row| row.split('`').nth(1))
        .collect();
    served.sort_unstable();
    documented.sort_unstable();
    assert_eq!(served, documented);
}

#[tokio::test]
async fn a_traceparent_reaches_the_program_the_upstream_and_webhooks_without_an_exporter() {
    const PARENT: &str = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01";
    let upstream = Daemon::start(&["--exec", r#"printf %s "$TRACEPARENT $TRACESTATE""#]).await;
    let server =
        Daemon::start(&["--upstream", &upstream.url(""), "--push-allow", "127.0.0.1"]).await;
    for binding in BINDINGS {
        let mut receiver = Receiver::start().await;
        let client = server.over(binding).header("traceparent", PARENT).header("tracestate", "a=b");
        let mut request = "hi".request();
        request.configuration.get_or_insert_default().task_push_notification_config =
            Some(TaskPushNotificationConfig { url: receiver.url("/"), ..Default::default() });
        assert_eq!(output(&client.run(request).await), format!("{PARENT} a=b"));
        assert_eq!(receiver.next().await.header("traceparent"), Some(PARENT));
        assert_eq!(output(&client.header("traceparent", "00-malformed").run("hi").await), " ");
    }
}

#[tokio::test]
async fn several_tracestate_headers_are_joined_and_a_long_one_keeps_the_entries_that_fit() {
    let server = Daemon::start(&["--exec", r#"printf '[%s]' "$TRACESTATE""#]).await;
    let long = format!("long={},c=3", "x".repeat(600));
    let sent = http()
        .post(server.url("/message:send"))
        .header("traceparent", "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01")
        .header("tracestate", "a=1")
        .header("tracestate", "b=2")
        .header("tracestate", long)
        .body(json!({"message": Message::user("hi")}).to_string());
    assert_has(&sent.send().await.unwrap().text().await.unwrap(), "[a=1,b=2,c=3]");
}

#[tokio::test]
async fn otel_variables_that_are_meant_for_the_agent_stop_neither_the_server_nor_its_spans() {
    let setup = Setup::new(&[]).env("OTEL_TRACES_EXPORTER", "console");
    assert_has(&setup.start().await.logged("OTEL_TRACES_EXPORTER").await, "WARN");
    let disabled = Setup::new(&[]).env("OTEL_TRACES_EXPORTER", "console");
    let log = disabled.env("OTEL_SDK_DISABLED", "true").start().await.setup.log();
    assert!(!log.contains("OTEL"), "{log}");

    for (name, value) in [
        ("OTEL_TRACES_EXPORTER", "otlp, console"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "0"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
    ] {
        let mut collector = Receiver::start().await;
        let setup = Setup::new(&[])
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url(""))
            .env("OTEL_BSP_SCHEDULE_DELAY", "10")
            .env(name, value);
        let server = setup.start().await;
        server.client().run("hi").await;
        let export = collector.next().await;
        assert_eq!(export.header("content-type"), Some("application/x-protobuf"), "{name}");
        assert_eq!(export.header("content-encoding").is_some(), value == "gzip", "{name}");
    }
}
