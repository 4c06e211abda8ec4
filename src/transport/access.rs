//! Ends a call in progress when its caller's access is withdrawn. As when a client leaves, a task
//! that the call started goes on.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::HeaderValue;
use http::request::Parts;
use http_body::Body as _;
use http_body_util::{BodyStream, StreamBody};
use tokio::time::sleep;
use tonic::body::Body;

use super::json::{Answer, Params};
use super::operation::Operation;
use super::{Received, RequestHandler, Response};
use crate::auth::Access;
use crate::basics::budget::Reservation;
use crate::error::{Error, Kind, Result};

/// How often the credentials of a call in progress are checked again.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);

impl RequestHandler {
    /// Completes, with the error for the client, once the access has been withdrawn.
    pub(super) async fn withdrawn(&self, access: &Access) -> Error {
        let Some(credentials) = &access.0 else { return std::future::pending().await };
        loop {
            sleep(RECHECK_INTERVAL).await;
            // This is boxed, so that a quick call does not carry the space for it.
            if let Err(error) = Box::pin(self.service.check_again(credentials)).await {
                return error;
            }
        }
    }

    pub(super) async fn while_allowed<T>(
        &self,
        access: &Access,
        operation: Operation,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            error = self.withdrawn(access) => Err(match operation {
                // A client would take a refusal to mean that nothing has run, and send a new message.
                Operation::SendMessage | Operation::SendStreamingMessage => Kind::Unavailable.because(
                    "access was withdrawn while the agent had the message; send the same message again with valid credentials",
                ),
                _ => error,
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

    /// As [`dispatch`](Self::dispatch), for as long as the caller has access.
    pub(super) async fn dispatch_while_allowed(
        self: &Arc<Self>,
        binding: &'static str,
        head: &Parts,
        received: Received,
        operation: Operation,
        params: Params,
    ) -> (Result<(Answer, Reservation)>, Option<HeaderValue>) {
        let access = received.call.access.clone();
        let work = pin!(self.dispatch(binding, head, received, operation, params));
        match self.while_allowed(&access, operation, work).await {
            Ok((Ok((Answer::Stream(events), reserved)), extensions)) => {
                let events = self.stream_while_allowed(&access, events);
                (Ok((Answer::Stream(events), reserved)), extensions)
            }
            Ok(answered) => answered,
            Err(error) => (Err(error), None),
        }
    }
}
