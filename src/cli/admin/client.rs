//! The connection to the admin service, and what its failures mean for the operator.

use std::error::Error;
use std::time::Duration;
use std::{env, iter};

use a2ad::BoxError;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};
use tonic_types::StatusExt;
use url::Url;

use super::proto::admin_service_client::AdminServiceClient;
use crate::cli::client_tls::ClientTls;

/// How long a connection may take to open, and a ping to be answered. Calls have no limit of their
/// own, since a purge or a watch can take any time.
const TIMEOUT: Duration = Duration::from_secs(15);

const KEY: &str = "A2AD_KEY";
const TLS_CA: &str = "A2AD_ADMIN_TLS_CA";
const TLS_CERT: &str = "A2AD_ADMIN_TLS_CERT";
const TLS_KEY: &str = "A2AD_ADMIN_TLS_KEY";

pub(super) struct Client {
    origin: String,
    channel: Channel,
    authorization: Authorization,
}

impl Client {
    /// Checks the address and the credentials. The first call connects.
    pub(super) fn new(address: Option<&str>) -> Result<Self, BoxError> {
        let address = address.map(str::trim).filter(|address| !address.is_empty()).ok_or(
            "no server is named; give the address of its --admin-listen as --admin or A2AD_ADMIN",
        )?;
        let origin = origin(address).ok_or(
            "--admin or A2AD_ADMIN must be a port, HOST:PORT, or an http:// or https:// URL",
        )?;
        let mut endpoint = Endpoint::from_shared(origin.clone())?
            .connect_timeout(TIMEOUT)
            .http2_keep_alive_interval(TIMEOUT)
            .keep_alive_timeout(TIMEOUT);
        if origin.starts_with("https:") {
            let tls = ClientTls::from_variables([TLS_CA, TLS_CERT, TLS_KEY], |it| env::var_os(it))?;
            endpoint = endpoint.tls_config(tls.for_grpc().timeout(TIMEOUT)).map_err(|error| {
                let cause = root_cause(&error);
                format!("cannot set up TLS: {cause}; check {TLS_CA}, {TLS_CERT} and {TLS_KEY}")
            })?;
        }
        Ok(Self { origin, channel: endpoint.connect_lazy(), authorization: Authorization::new()? })
    }

    pub(super) fn service(&self) -> AdminServiceClient<InterceptedService<Channel, Authorization>> {
        AdminServiceClient::with_interceptor(self.channel.clone(), self.authorization.clone())
            .max_decoding_message_size(usize::MAX)
    }

    /// What went wrong and what to do about it.
    pub(super) fn explain(&self, status: &Status) -> String {
        let origin = &self.origin;
        let message = status.message();
        if let Some(cause) = status.source().map(root_cause) {
            let advice = if cause.contains("peer certificate") {
                format!("use a name that its certificate has, and set {TLS_CA} to its authority")
            } else if cause.contains("fatal alert") {
                format!("check {TLS_CERT}, and that this is the server's --admin-listen")
            } else {
                "check that the server runs with this --admin-listen, and use https:// only if it has TLS".into()
            };
            return format!("no answer from {origin}: {cause}; {advice}");
        }
        match status.code() {
            Code::Unimplemented => {
                format!(
                    "{origin} is not an admin port; give the server's --admin-listen, not its --listen"
                )
            }
            Code::Unauthenticated if self.authorization.0.is_none() => {
                format!("{origin} needs credentials; set {KEY} to an operator's key or token")
            }
            Code::Unauthenticated => {
                format!("{origin} refused the credentials; set {KEY} to an operator's key or token")
            }
            Code::PermissionDenied => format!("{message}; check {KEY} and --admin"),
            // If the id is malformed, the server's message says so.
            Code::NotFound if status.get_details_bad_request().is_none() => {
                format!("{message}; check the id, and that {origin} is the right server")
            }
            Code::Unavailable if message.ends_with("again") => {
                format!("{origin} is unavailable: {message}")
            }
            Code::Unavailable => format!("{origin} is unavailable: {message}; try again"),
            code if message.is_empty() => format!("{origin} answered {code:?}; see its log"),
            _ => message.into(),
        }
    }
}

/// Whether the call failed for want of a connection, a store or room, so that it may work later.
/// A stream that a proxy has cut short ends with `Unknown`.
pub(super) fn is_transient(status: &Status) -> bool {
    status.source().is_some()
        || matches!(status.code(), Code::Unavailable | Code::ResourceExhausted | Code::Unknown)
}

/// A bare port means loopback. A URL's path is dropped, so that of any page of the console will do.
fn origin(address: &str) -> Option<String> {
    let url = match address.strip_prefix(':').unwrap_or(address) {
        port if port.bytes().all(|byte| byte.is_ascii_digit()) => {
            format!("http://127.0.0.1:{}", port.parse::<u16>().ok()?)
        }
        _ if address.contains("://") => address.into(),
        _ if address.contains(':') => format!("http://{address}"),
        _ => return None,
    };
    let url = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    Some(url.origin().ascii_serialization())
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// Adds the operator's key, if there is one, to each call.
#[derive(Clone)]
pub(super) struct Authorization(Option<AsciiMetadataValue>);

impl Authorization {
    fn new() -> Result<Self, String> {
        let key = env::var_os(KEY).unwrap_or_default();
        let key = key.to_string_lossy();
        if key.trim().is_empty() {
            return Ok(Self(None));
        }
        let value = format!("Bearer {}", key.trim()).parse().ok().filter(|_| key.is_ascii());
        let mut value: AsciiMetadataValue =
            value.ok_or_else(|| format!("{KEY} must be one line of ASCII"))?;
        value.set_sensitive(true);
        Ok(Self(Some(value)))
    }
}

impl Interceptor for Authorization {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}
