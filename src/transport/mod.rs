//! The three bindings on one port. They admit a request, decode it, call the service and encode.
//! No rule about tasks lives here.

mod access;
mod body;
mod browser;
mod deadline;
mod download;
mod endpoints;
mod grpc;
mod headers;
mod json;
mod jsonrpc;
mod operation;
mod outgoing;
mod print;
mod rest;
mod router;
mod sse;
mod v0_3;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use http::request::Parts;
use tonic::body::Body;

pub(crate) use browser::BrowserPolicy;
pub(crate) use endpoints::Endpoints;
pub use grpc::GrpcService;
use outgoing::Outgoing;
#[cfg(feature = "admin")]
pub(crate) use rest::refuse;
pub(crate) use router::Router;
#[cfg(feature = "admin")]
pub(crate) use router::without_body;
pub(crate) use workers::serve_worker;

use crate::auth::Peer;
use crate::basics::budget::Reservation;
use crate::error::Result;
use crate::service::{Call, Service};

pub(crate) type Request = http::Request<Body>;
pub(crate) type Response = http::Response<Body>;

/// Does the work that every binding needs before it calls the service: it identifies the caller,
/// and reads the body within the limits.
pub(crate) struct RequestHandler {
    pub(crate) service: Service,
    pub(crate) size_limit: usize,
    pub(crate) read_timeout: Duration,
    pub(crate) outgoing: Arc<Outgoing>,
}

/// A request whose caller is known and whose body has arrived.
struct Received {
    call: Call,
    body: Bytes,
    /// The memory of the call, its request and at last its answer.
    reserved: Reservation,
}

impl RequestHandler {
    pub(crate) fn new(service: Service, size_limit: usize, read_timeout: Duration) -> Self {
        let outgoing = Outgoing::new(service.reader.budget.clone(), read_timeout);
        Self { service, size_limit, read_timeout, outgoing }
    }

    /// `framing` is how many bytes of the body are not the request itself.
    async fn receive(
        &self,
        head: &Parts,
        mut body: Body,
        peer: &Peer,
        framing: usize,
    ) -> Result<Received> {
        let received = async {
            let caller = self.service.admit(&head.headers, peer).await?;
            let mut reserved = self.service.reader.budget.open(&caller);
            let mut call = Call::new(caller, headers::call_options(head, peer));
            call.access = self.service.authenticator.access(&call.caller, &head.headers, peer);
            let body = self.read(&mut body, framing, &mut reserved).await?;
            Ok(Received { call, body, reserved })
        };
        received.await.inspect_err(|error| {
            operation::count_refusal(error);
            body::discard(head, body);
        })
    }
}

/// The value of the header that tells a client which of its extensions are active, if any is.
fn active_extensions(call: &Call) -> Option<HeaderValue> {
    let active = Some(call.extensions()).filter(|active| !active.is_empty())?;
    active.join(", ").try_into().ok()
}
