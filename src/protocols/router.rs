//! Which protocol, or which of the server's own endpoints, a request is for. This is the one place
//! that lists the protocols.

use std::borrow::Cow;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use http::{HeaderValue, Method, StatusCode, header};
use percent_encoding::percent_decode_str;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};
use tower::{Layer, ServiceExt, service_fn};

use super::a2a::{self, A2a, GrpcService, Publisher};
use super::{a2a_v0_3, workers};
use crate::auth::Peer;
use crate::error::SetupError;
use crate::proto::DESCRIPTORS;
use crate::proto::worker::worker_service_server;
use crate::push::WebhookEncoder;
use crate::task::WebhookDialect;
use crate::transport::response::{refuse, without_body};
use crate::transport::{BrowserPolicy, Deadline, Endpoints, Request, RequestHandler, Response};

/// First path segments that the server's own routes use, and that so cannot name an agent.
const RESERVED: [&str; 8] = [
    "message:send",
    "message:stream",
    "tasks",
    "extendedAgentCard",
    ".well-known",
    "healthz",
    "readyz",
    "v1",
];

/// Whether `name` can be an agent's path prefix. Names that start with punctuation are reserved for
/// future routes.
pub(crate) fn is_agent_name(name: &str) -> bool {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    plain && name.len() <= 64 && !name.starts_with(['-', '_', '.']) && !RESERVED.contains(&name)
}

pub(crate) fn webhook_encoder(dialect: WebhookDialect) -> WebhookEncoder {
    match dialect {
        WebhookDialect::A2a => a2a::WEBHOOK_ENCODER,
        WebhookDialect::A2aV0_3 => a2a_v0_3::WEBHOOK_ENCODER,
    }
}

/// What each protocol keeps for as long as the server lives.
#[derive(Clone)]
pub(crate) struct Protocols {
    handler: Arc<RequestHandler>,
    a2a: Arc<A2a>,
}

impl Protocols {
    pub(crate) fn new(
        handler: Arc<RequestHandler>,
        publisher: Publisher,
        serves_v0_3: bool,
    ) -> Self {
        let older = Box::new(a2a_v0_3::Version { is_served: serves_v0_3 });
        Self { a2a: Arc::new(A2a::new(handler.clone(), publisher, older)), handler }
    }

    pub(crate) fn grpc_service(&self) -> GrpcService {
        GrpcService::new(self.a2a.clone())
    }
}

pub(crate) struct Router {
    protocols: Protocols,
    /// The gRPC health and reflection endpoints.
    others: Endpoints,
    browsers: BrowserPolicy,
    /// Whether the server relies on its loopback address alone, not authentication, to limit
    /// access.
    local_only: bool,
}

impl Router {
    pub(crate) fn new(
        protocols: Protocols,
        health: HealthReporter,
        browsers: BrowserPolicy,
        local_only: bool,
    ) -> Result<Self, SetupError> {
        let others = Endpoints::reflection(&[DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET])?
            .with(HealthServer::new(HealthService::from_health_reporter(health)));
        Ok(Self { protocols, others, browsers, local_only })
    }

    pub(crate) async fn handle(&self, request: Request, peer: &Peer) -> Response {
        let is_head = request.method() == Method::HEAD;
        let response = match request.headers().get(header::CONTENT_TYPE) {
            _ if request.headers().contains_key(header::ORIGIN) => {
                Box::pin(self.for_browser(request, peer)).await
            }
            Some(media_type) if media_type.as_bytes().starts_with(b"application/grpc") => {
                let deadline = Deadline::of(request.headers());
                return deadline.limit(pin!(self.grpc(request, peer))).await;
            }
            _ => {
                let mut response = Box::pin(self.http(request, peer)).await;
                // A cache must not give this answer, which has no CORS headers, to a web page.
                response.headers_mut().append(header::VARY, HeaderValue::from_static("Origin"));
                response
            }
        };
        if is_head { without_body(response) } else { response }
    }

    async fn for_browser(&self, request: Request, peer: &Peer) -> Response {
        let (head, body) = request.into_parts();
        if let Err(error) = self.browsers.check_origin(&head) {
            return refuse(&head, &error);
        }
        let inner =
            service_fn(
                |request| async move { Ok::<_, Infallible>(self.http(request, peer).await) },
            );
        let cors = self.browsers.cors(self.protocols.a2a.exposed_headers());
        let Ok(response) = cors.layer(inner).oneshot(Request::from_parts(head, body)).await;
        response
    }

    async fn grpc(&self, request: Request, peer: &Peer) -> Response {
        let Protocols { handler, a2a } = &self.protocols;
        match request.uri().path().split('/').nth(1).unwrap_or_default() {
            GrpcService::NAME => a2a.grpc(request, peer).await,
            worker_service_server::SERVICE_NAME => {
                Box::pin(workers::serve_remote_worker(handler, request, peer)).await
            }
            name if self.others.has(name) => self.others.call(request).await,
            name => a2a.refuse_service(name).into_http(),
        }
    }

    async fn http(&self, request: Request, peer: &Peer) -> Response {
        let (head, body) = request.into_parts();
        let segments = head.uri.path().split('/').filter(|segment| !segment.is_empty());
        let segments: Vec<Cow<'_, str>> =
            segments.map(|it| percent_decode_str(it).decode_utf8_lossy()).collect();
        let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
        let (agent, path) = match &segments[..] {
            ["healthz"] => return probe(true),
            ["readyz"] => return probe(self.protocols.handler.tasks.is_ready()),
            [agent, path @ ..] if !RESERVED.contains(agent) => (Some(*agent), path),
            path => (None, path),
        };
        if self.local_only
            && let Err(error) = self.browsers.check_host(&head)
        {
            return refuse(&head, &error);
        }
        // A2A answers every path, so any other protocol takes its own before this.
        self.protocols.a2a.http(&head, body, peer, agent, path).await
    }
}

fn probe(passing: bool) -> Response {
    let mut response =
        Response::new(Body::new(String::from(if passing { "SERVING\n" } else { "NOT_SERVING\n" })));
    if !passing {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    }
    response
}
