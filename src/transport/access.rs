//! Ends a call in progress when its caller's access is withdrawn. As when a client leaves, a task
//! that the call started goes on.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http_body::Body as _;
use http_body_util::{BodyStream, StreamBody};
use tokio::time::sleep;
use tonic::body::Body;

use super::{RequestHandler, Response};
use crate::auth::{Access, Credentials};
use crate::error::{Error, Kind, Result};

/// How often the credentials of a call in progress are checked again.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);

impl RequestHandler {
    /// Completes, with the error for the client, once the access has been withdrawn.
    pub(crate) async fn withdrawn(&self, access: &Access) -> Error {
        let Some(credentials) = &access.0 else { return std::future::pending().await };
        loop {
            sleep(RECHECK_INTERVAL).await;
            // This is boxed, so that a quick call does not carry the space for it.
            if let Err(error) = Box::pin(self.check_again(credentials)).await {
                return error;
            }
        }
    }

    /// Checks that a call in progress would still be let in.
    async fn check_again(&self, credentials: &Credentials) -> Result<()> {
        if !self.authenticator.still_accepts(credentials).await {
            return Err(Kind::Unauthenticated.because(
                "the credentials have expired or been withdrawn; a task that they started goes on",
            ));
        }
        match credentials.agent.get() {
            Some(agent) => self.tasks.check_still_allowed(&credentials.caller, agent),
            None => Ok(()),
        }
    }

    /// Runs `work` until the access is withdrawn. `is_send` says whether it sends a message.
    pub(crate) async fn while_allowed<T>(
        &self,
        access: &Access,
        is_send: bool,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            error = self.withdrawn(access) => Err(match is_send {
                // A client would take a refusal to mean that nothing has run, and send a new message.
                true => Kind::Unavailable.because(
                    "access was withdrawn while the agent had the message; send the same message again with valid credentials",
                ),
                false => error,
            }),
        }
    }

    /// Passes `items` on, and ends with an error if the access is withdrawn first.
    pub(crate) fn stream_while_allowed<T: Send + 'static, E: From<Error> + Send + 'static>(
        self: &Arc<Self>,
        access: &Access,
        items: BoxStream<'static, Result<T, E>>,
    ) -> BoxStream<'static, Result<T, E>> {
        if access.0.is_none() {
            return items;
        }
        let handler = self.clone();
        let access = access.clone();
        let mut items = items.take_until(Box::pin(async move { handler.withdrawn(&access).await }));
        Box::pin(async_stream::stream! {
            while let Some(item) = items.next().await {
                yield item;
            }
            let withdrawal = items.take_result();
            drop(items);
            if let Some(error) = withdrawal {
                yield Err(error.into());
            }
        })
    }

    /// Breaks a download off if the access is withdrawn. Its length tells the client that it is not whole.
    pub(crate) fn send_while_allowed(
        self: &Arc<Self>,
        access: &Access,
        download: Response,
    ) -> Response {
        if download.body().is_end_stream() {
            return download;
        }
        download.map(|body| {
            let frames = self.stream_while_allowed(access, BodyStream::new(body).boxed());
            Body::new(StreamBody::new(frames))
        })
    }
}
