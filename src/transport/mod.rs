//! What any protocol needs of HTTP: who is calling and for how long, bodies within their limits,
//! deadlines, browsers, refusals, files and the metrics of calls.

mod access;
mod address;
mod body;
mod browser;
mod deadline;
mod download;
mod endpoints;
pub(crate) mod observe;
pub(crate) mod outgoing;
pub(crate) mod response;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::request::Parts;
use tonic::body::Body;

pub(crate) use address::PublicAddress;
pub(crate) use body::message_length;
pub(crate) use browser::BrowserPolicy;
pub(crate) use deadline::Deadline;
pub(crate) use endpoints::Endpoints;
use outgoing::Outgoing;

use crate::auth::{Authenticator, Peer};
use crate::basics::budget::Reservation;
use crate::basics::trace::Trace;
use crate::error::{Kind, Result};
use crate::tasks::{Caller, Tasks};

pub(crate) type Request = http::Request<Body>;
pub(crate) type Response = http::Response<Body>;

/// Does the work that every protocol needs before it calls the task API: it identifies the caller,
/// and reads the body within the limits.
pub(crate) struct RequestHandler {
    pub(crate) tasks: Tasks,
    pub(crate) authenticator: Authenticator,
    pub(crate) address: PublicAddress,
    pub(crate) size_limit: usize,
    pub(crate) read_timeout: Duration,
    pub(crate) outgoing: Arc<Outgoing>,
}

/// A request whose caller is known and whose body has arrived.
pub(crate) struct Received {
    pub(crate) caller: Caller,
    pub(crate) body: Bytes,
    /// The memory of the call, its request and at last its answer.
    pub(crate) reserved: Reservation,
}

impl RequestHandler {
    pub(crate) fn new(
        tasks: Tasks,
        authenticator: Authenticator,
        address: PublicAddress,
        read_timeout: Duration,
    ) -> Self {
        let outgoing = Outgoing::new(tasks.replica.reader.budget.clone(), read_timeout);
        Self { size_limit: tasks.size_limit, tasks, authenticator, address, read_timeout, outgoing }
    }

    /// Identifies the caller, and applies the connection limit and the caller's rate limit. This
    /// runs before the request's body is read.
    pub(crate) async fn admit(&self, headers: &HeaderMap, peer: &Peer) -> Result<Arc<str>> {
        if let Some(limit) = peer.over_limit {
            return Err(
                Kind::TooMany.because(format!("the limit of {limit} connections is reached"))
            );
        }
        let name = self.authenticator.identify(headers, peer).await?;
        self.tasks.count_call(&name)?;
        Ok(name)
    }

    /// Opens an empty reservation in a caller's share of memory.
    pub(crate) fn reserve_for(&self, caller: &Arc<str>) -> Reservation {
        self.tasks.replica.reader.budget.open(caller)
    }

    /// `framing` is how many bytes of the body are not the request itself.
    pub(crate) async fn receive(
        &self,
        head: &Parts,
        mut body: Body,
        peer: &Peer,
        framing: usize,
    ) -> Result<Received> {
        let receiving = async {
            let mut caller = Caller::new(self.admit(&head.headers, peer).await?);
            caller.access = self.authenticator.access(&caller.name, &head.headers, peer);
            caller.trace = Trace::from_headers(&head.headers);
            caller.base_url = self.address.base_url(head, peer);
            let mut reserved = self.reserve_for(&caller.name);
            let body = self.read(&mut body, framing, &mut reserved).await?;
            Ok(Received { caller, body, reserved })
        };
        let received = receiving.await;
        if let Err(error) = &received {
            observe::count_refusal(error);
            body::discard(head, body);
        }
        received
    }
}
