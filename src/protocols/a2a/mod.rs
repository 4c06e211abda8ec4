//! A2A 1.0: its gRPC, JSON-RPC and REST bindings, and the agent cards.

mod card;
mod grpc;
mod headers;
mod json;
mod jsonrpc;
mod older;
mod operation;
mod print;
mod reply;
mod rest;
#[cfg(feature = "jwt")]
mod signing;
mod sse;

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderName, Method};
use tonic::Status;
use tonic::body::Body;
use tonic::server::NamedService;

pub(crate) use card::{CardBinding, Publisher};
pub use grpc::GrpcService;
pub(super) use json::Params;
pub(super) use older::{OlderMethod, OlderVersion, Translation};
pub(super) use operation::Operation;
pub(super) use print::Pieces;
#[cfg(feature = "jwt")]
pub use signing::SigningKey;

use crate::auth::Peer;
use crate::error::{Error, Result};
use crate::proto::Update;
use crate::push::{WebhookBody, WebhookEncoder};
use crate::transport::response::{A2A_JSON, refuse};
use crate::transport::{RequestHandler, Response};

pub(super) const WEBHOOK_ENCODER: WebhookEncoder =
    WebhookEncoder { media_type: A2A_JSON, body: WebhookBody::Event(print_event) };

pub(super) struct A2a {
    handler: Arc<RequestHandler>,
    publisher: Publisher,
    older: Box<dyn OlderVersion>,
}

impl A2a {
    pub(super) fn new(
        handler: Arc<RequestHandler>,
        publisher: Publisher,
        older: Box<dyn OlderVersion>,
    ) -> Self {
        Self { handler, publisher, older }
    }

    /// Answers any request but gRPC's. `path` is what follows the agent's name, if the URL has one.
    pub(super) async fn http(
        self: &Arc<Self>,
        head: &Parts,
        body: Body,
        peer: &Peer,
        agent: Option<&str>,
        path: &[&str],
    ) -> Response {
        if let Some(refusal) = self.older.refuse_path(path) {
            return refuse(head, &refusal);
        }
        match (&head.method, path) {
            (&Method::POST, []) => self.json_rpc(head, body, peer, agent).await,
            (_, [".well-known", file]) if card::FILES.contains(file) => {
                Box::pin(self.card(head, peer, agent.unwrap_or_default(), file)).await
            }
            (_, ["tasks", task, "artifacts", artifact]) => {
                let names = [agent.unwrap_or_default(), task, artifact];
                Box::pin(self.download(head, body, peer, names)).await
            }
            _ => self.rest(head, body, peer, agent, path).await,
        }
    }

    /// The refusal of a call to a gRPC service that the server does not have.
    pub(super) fn refuse_service(&self, name: &str) -> Status {
        match self.older.refuse_service(name) {
            Some(refusal) => refusal.into(),
            None => Status::unimplemented(format!("the service here is {}", GrpcService::NAME)),
        }
    }

    /// The headers of answers that a web page may read.
    pub(super) fn exposed_headers(&self) -> Vec<HeaderName> {
        vec![headers::EXTENSIONS.clone(), self.older.extensions_header().clone()]
    }
}

fn print_event(update: Update) -> Result<Vec<u8>> {
    serde_json::to_vec(&update.response()?).map_err(Error::internal)
}
