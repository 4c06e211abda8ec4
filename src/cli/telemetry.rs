//! Logs, metrics and traces. The library only emits them; this decides where they go.

use std::env;
use std::io::{self, IsTerminal};
use std::time::Duration;

use a2ad::BoxError;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::{FilterExt, filter_fn};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use super::log_fields::QuickFields;
use super::otlp;
use super::settings::{LogFormat, ServerSettings};

const SECONDS: [f64; 12] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0, 300.0];
const BATCH_SIZES: [f64; 6] = [1.0, 4.0, 16.0, 64.0, 256.0, 1024.0];

pub(super) struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    pub(super) fn start(settings: &ServerSettings) -> Result<Self, BoxError> {
        let log = fmt::layer().with_writer(io::stderr).with_target(false);
        let log = match settings.log_format {
            LogFormat::Text => {
                log.with_ansi(io::stderr().is_terminal()).fmt_fields(QuickFields).boxed()
            }
            LogFormat::Json => log.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let our_spans = |level: Level| {
            filter_fn(move |it| {
                it.is_span() && *it.level() <= level && it.target().starts_with("a2ad")
            })
            .with_max_level_hint(level)
        };
        let level = EnvFilter::builder()
            .with_default_directive(LevelFilter::INFO.into())
            .from_env_lossy()
            // A warning names its task and caller however quiet the log is.
            .or(our_spans(Level::INFO));
        let mut ignored = Vec::new();
        let provider = tracer_provider(&mut ignored)?;
        // Spans alone: an event may quote what a program wrote.
        let ours = our_spans(Level::DEBUG);
        let traces = provider.as_ref().map(|it| {
            tracing_opentelemetry::layer().with_tracer(it.tracer("a2ad")).with_filter(ours)
        });
        tracing_subscriber::registry().with(log.with_filter(level)).with(traces).try_init()?;
        for warning in ignored {
            tracing::warn!("{warning}");
        }

        if let Some(address) = settings.metrics_listen.map(super::address::bindable) {
            PrometheusBuilder::new()
                .with_http_listener(address)
                .set_buckets(&SECONDS)?
                .set_buckets_for_metric(Matcher::Suffix("batch_size".into()), &BATCH_SIZES)?
                .install()
                .map_err(|cause| format!("cannot serve metrics on {address}: {cause}"))?;
        }
        Ok(Self(provider))
    }

    pub(super) fn flush(self) {
        if let Some(Err(cause)) =
            self.0.map(|provider| provider.shutdown_with_timeout(Duration::from_secs(1)))
        {
            tracing::warn!(%cause, "the last spans were not exported");
        }
    }
}

/// Traces are on only when the standard variables ask for an exporter. Agents' programs share those
/// variables, so a value that a2ad cannot use only adds a warning to `ignored`.
fn tracer_provider(ignored: &mut Vec<String>) -> Result<Option<SdkTracerProvider>, BoxError> {
    let variable = |name: &str| {
        env::var(format!("OTEL_{name}"))
            .ok()
            .filter(|it| !it.is_empty())
            .map(|it| it.to_lowercase())
    };
    if variable("SDK_DISABLED").as_deref() == Some("true") {
        return Ok(None);
    }
    let exporters = variable("TRACES_EXPORTER").unwrap_or_default();
    let exporters = exporters.split(',').map(str::trim).filter(|name| !name.is_empty());
    let (known, unknown): (Vec<_>, Vec<_>) =
        exporters.partition(|name| ["otlp", "none"].contains(name));
    for name in unknown {
        ignored.push(format!("OTEL_TRACES_EXPORTER names {name:?}, but a2ad has only otlp"));
    }
    let is_wanted = if known.is_empty() {
        otlp::setting("ENDPOINT").is_some()
    } else {
        known.contains(&"otlp")
    };
    if !is_wanted {
        return Ok(None);
    }
    let exporter = otlp::Exporter::from_env(ignored)?;
    let named = variable("SERVICE_NAME").is_some()
        || variable("RESOURCE_ATTRIBUTES").is_some_and(|it| it.contains("service.name="));
    let resource =
        if named { Resource::builder() } else { Resource::builder().with_service_name("a2ad") };
    opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
    Ok(Some(
        SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(exporter)
            .build(),
    ))
}
