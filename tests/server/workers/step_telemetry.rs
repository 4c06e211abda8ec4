//! The spans and metrics of steps.

use prost::Message as _;

use super::steps::{end, reply, started};
use super::*;
use crate::support::worker::protocol::Usage;

/// As much of OTLP's `ExportTraceServiceRequest` as these tests read.
#[derive(prost::Message)]
struct Export {
    #[prost(message, repeated, tag = "1")]
    resources: Vec<ResourceSpans>,
}

#[derive(prost::Message)]
struct ResourceSpans {
    #[prost(message, repeated, tag = "2")]
    scopes: Vec<ScopeSpans>,
}

#[derive(prost::Message)]
struct ScopeSpans {
    #[prost(message, repeated, tag = "2")]
    spans: Vec<Span>,
}

#[derive(prost::Message)]
struct Span {
    #[prost(bytes = "vec", tag = "2")]
    id: Vec<u8>,
    #[prost(bytes = "vec", tag = "4")]
    parent: Vec<u8>,
    #[prost(string, tag = "5")]
    name: String,
    #[prost(message, repeated, tag = "9")]
    attributes: Vec<Attribute>,
}

#[derive(prost::Message)]
struct Attribute {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, required, tag = "2")]
    value: AttributeValue,
}

#[derive(prost::Message)]
struct AttributeValue {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(int64, tag = "3")]
    number: i64,
}

/// Runs a task whose one step uses a model.
async fn run_a_step(server: &Daemon) {
    let task = caller(server, "alice").start("hi").await;
    let mut worker = connect(server, 1).await;
    let turn = worker.turn().await;
    started(&mut worker, &turn, "ask").await;
    let usage = Usage { model: "small".into(), input_tokens: 3, output_tokens: 4, step: 1 };
    worker.report(&turn, [action(Action::Usage(usage))]);
    reply(&mut worker, &turn, end("null")).await;
    worker.report(&turn, [finished()]);
    caller(server, "alice").settled(&task.id).await;
}

#[tokio::test]
async fn a_steps_span_is_exported_under_its_turns() {
    let mut collector = Receiver::start().await;
    let setup = setup(&[]).env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url(""));
    let server = setup.env("OTEL_BSP_SCHEDULE_DELAY", "20").start().await;
    run_a_step(&server).await;
    let mut spans: Vec<Span> = Vec::new();
    let (step, turn) = loop {
        let export = Export::decode(collector.next().await.body).unwrap();
        spans.extend(export.resources.into_iter().flat_map(|it| it.scopes).flat_map(|it| it.spans));
        let named = |name| spans.iter().find(|span| span.name.starts_with(name));
        if let Some(both) = named("step ask").zip(named("turn")) {
            break both;
        }
    };
    assert_eq!(step.parent, turn.id);
    let value = |key| &step.attributes.iter().find(|it| it.key == key).unwrap().value;
    assert_eq!(value("gen_ai.request.model").text, "small");
    assert_eq!(value("gen_ai.usage.input_tokens").number, 3);
    assert_eq!(value("gen_ai.usage.output_tokens").number, 4);
}

#[tokio::test]
async fn tries_and_tokens_are_counted() {
    let (_reserved, address) = reserved_port();
    let server = setup(&["--metrics-listen", &address]).start().await;
    run_a_step(&server).await;
    let metrics = http().get(format!("http://{address}/metrics")).send().await.unwrap();
    let metrics = metrics.text().await.unwrap();
    for line in [
        r#"a2ad_tokens_total{tenant="",model="small",direction="input"} 3"#,
        r#"a2ad_tokens_total{tenant="",model="small",direction="output"} 4"#,
        r#"a2ad_step_tries_total{tenant="",outcome="done"} 1"#,
        r#"a2ad_step_seconds_bucket{tenant="",le="+Inf"} 1"#,
    ] {
        assert_has(&metrics, line);
    }
}
