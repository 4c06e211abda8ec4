//! The exporter of spans. It adds what the OpenTelemetry crates leave out: the standard variables
//! for TLS, and a warning when an export fails.

use std::env;
use std::error::Error;
use std::sync::LazyLock;
use std::time::Duration;

use a2ad::BoxError;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::{SpanData, SpanExporter};

use super::client_tls::ClientTls;
use super::error_line;

/// Failed exports are logged no more often than this.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Stands for a timeout of zero, which the specification reads as no limit.
const NO_LIMIT: Duration = Duration::from_millis(i32::MAX as u64);

/// The value of `OTEL_EXPORTER_OTLP_TRACES_NAME`, or else of `OTEL_EXPORTER_OTLP_NAME`.
pub(super) fn setting(name: &str) -> Option<String> {
    let variable = |signal| env::var(format!("OTEL_EXPORTER_OTLP_{signal}{name}")).ok();
    ["TRACES_", ""].into_iter().filter_map(variable).find(|value| !value.is_empty())
}

#[derive(Debug)]
pub(super) struct Exporter(opentelemetry_otlp::SpanExporter);

impl Exporter {
    /// Adds a warning to `ignored` for each value that it cannot use.
    pub(super) fn from_env(ignored: &mut Vec<String>) -> Result<Self, BoxError> {
        let lowercase = |name| setting(name).map(|value| value.to_lowercase());
        let is_grpc = match lowercase("PROTOCOL").as_deref() {
            Some("grpc") => true,
            None | Some("http/protobuf") => false,
            Some(other) => {
                ignored.push(format!(
                    "OTEL_EXPORTER_OTLP_PROTOCOL is {other:?}, which a2ad lacks, so it uses http/protobuf"
                ));
                false
            }
        };
        let uses_tls = lowercase("ENDPOINT").is_some_and(|url| match url.split_once("://") {
            Some((scheme, _)) => scheme == "https",
            None => is_grpc && lowercase("INSECURE").as_deref() != Some("true"),
        });
        let tls = if uses_tls { Some(tls_from_env()?) } else { None };
        let timeout = setting("TIMEOUT").and_then(|milliseconds| milliseconds.parse().ok());
        let timeout = match timeout {
            None => OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT,
            Some(0) => NO_LIMIT,
            Some(milliseconds) => Duration::from_millis(milliseconds).min(NO_LIMIT),
        };

        let builder = opentelemetry_otlp::SpanExporter::builder();
        let built = match (is_grpc, tls) {
            (true, None) => {
                builder.with_tonic().with_protocol(Protocol::Grpc).with_timeout(timeout).build()
            }
            (true, Some(tls)) => {
                let builder = builder.with_tonic().with_protocol(Protocol::Grpc);
                builder
                    .with_timeout(timeout)
                    .with_tls_config(tls.for_grpc().timeout(timeout))
                    .build()
            }
            (false, tls) => {
                let client = Client::new(tls, timeout).map_err(|cause| setup_error(&cause))?;
                let builder = builder.with_http().with_protocol(Protocol::HttpBinary);
                builder.with_timeout(timeout).with_http_client(client).build()
            }
        };
        Ok(Self(built.map_err(|cause| setup_error(&cause))?))
    }
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let exported = self.0.export(batch).await;
        match &exported {
            Ok(()) => {}
            Err(OTelSdkError::InternalFailure(cause)) => warn(cause),
            Err(other) => warn(&other.to_string()),
        }
        exported
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

fn tls_from_env() -> Result<ClientTls, String> {
    const PREFIX: &str = "OTEL_EXPORTER_OTLP_";
    let variables =
        ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"].map(|name| format!("{PREFIX}{name}"));
    ClientTls::from_variables(variables.each_ref().map(String::as_str), |variable| {
        setting(variable.strip_prefix(PREFIX)?).map(Into::into)
    })
}

/// Logs why a request failed, since the exporter reports only that there was a network error.
#[derive(Debug)]
struct Client(reqwest::blocking::Client);

impl Client {
    fn new(tls: Option<ClientTls>, timeout: Duration) -> reqwest::Result<Self> {
        let mut client = reqwest::blocking::Client::builder().timeout(timeout);
        match tls {
            // Plain HTTP must not depend on the system's CA bundle.
            None => client = client.tls_certs_only([]),
            Some(ClientTls { authorities, identity }) => {
                if let Some(pem) = authorities {
                    let roots = reqwest::Certificate::from_pem_bundle(pem.as_bytes())?;
                    client = client.tls_certs_only(roots);
                }
                if let Some((certificate, key)) = identity {
                    let pem = format!("{certificate}\n{key}");
                    client = client.identity(reqwest::Identity::from_pem(pem.as_bytes())?);
                }
            }
        }
        tokio::task::block_in_place(|| client.build()).map(Self)
    }
}

#[tonic::async_trait]
impl HttpClient for Client {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let sent = self.0.send_bytes(request).await;
        if let Err(error) = &sent {
            // The outermost error only quotes the URL, which may hold a secret.
            warn(&error_line(error.source().unwrap_or(&**error)));
        }
        sent
    }
}

fn warn(cause: &str) {
    static LIMIT: LazyLock<DefaultDirectRateLimiter> = LazyLock::new(|| {
        RateLimiter::direct(Quota::with_period(WARNING_INTERVAL).expect("the interval is not zero"))
    });
    if LIMIT.check().is_ok() {
        tracing::warn!(cause, "cannot export spans");
    }
}

fn setup_error(cause: &(dyn Error + 'static)) -> String {
    format!("cannot set up the OTLP exporter: {}", error_line(cause))
}
