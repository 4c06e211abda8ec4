//! The bodies of responses. Their bytes count against the caller's share of the memory budget until
//! they are on the socket, and a client that has stopped reading gives its share back.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use http_body::Frame;
use parking_lot::Mutex;
use tokio::time::{Sleep, sleep};
use tokio_stream::Stream;
use tonic::body::Body;

use crate::basics::budget::{Budget, Reservation};
use crate::error::{Error, Kind, Result};

/// The most bytes that are handed to a connection at once.
const FRAME_BYTES: usize = 64 << 10;

/// A reply of up to this size is handed over whole, and is not watched for stalls.
pub(crate) const WHOLE_BYTES: usize = 16 << 10;

/// Events that are ready together go out in writes of about this size.
pub(crate) const WRITE_BYTES: usize = 32 << 10;

/// How long a body whose caller has no memory left waits before it looks again.
const EXHAUSTED_PAUSE: Duration = Duration::from_millis(100);

/// Bytes that keep their reservation for as long as the connection keeps them.
pub(crate) fn charged(bytes: Bytes, mut reserved: Reservation) -> Bytes {
    struct Owner(
        Bytes,
        #[expect(dead_code, reason = "it is held until it is dropped")] Reservation,
    );
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    reserved.force(bytes.len());
    Bytes::from_owner(Owner(bytes, reserved))
}

pub(crate) trait Frames: Stream<Item = Result<Frame<Bytes>>> + Send + 'static {}

impl<S: Stream<Item = Result<Frame<Bytes>>> + Send + 'static> Frames for S {}

/// The streamed bodies that are being sent.
pub(crate) struct Outgoing {
    budget: Arc<Budget>,
    read_timeout: Duration,
    bodies: Mutex<Vec<Weak<Mutex<State>>>>,
}

struct State {
    /// This is `None` once the client has been cut off.
    source: Option<Source>,
    /// For how long the connection has not asked for more. It is `None` while the source has nothing.
    stalled: Option<Duration>,
}

struct Source {
    frames: BoxStream<'static, Result<Frame<Bytes>>>,
    /// What is left of a large frame.
    rest: Bytes,
    reserved: Reservation,
    /// The frames are new events, as opposed to a reply whose memory is reserved already.
    is_live: bool,
    pause: Option<Pin<Box<Sleep>>>,
}

struct StreamedBody(Arc<Mutex<State>>);

impl Outgoing {
    pub(crate) fn new(budget: Arc<Budget>, read_timeout: Duration) -> Arc<Self> {
        Arc::new(Self { budget, read_timeout, bodies: Mutex::default() })
    }

    /// The body of a reply, which holds `reserved` until it ends.
    pub(crate) fn reply(&self, frames: impl Frames, reserved: Reservation) -> Body {
        self.body(frames, reserved, false)
    }

    /// The body of a stream of events. It pauses while the caller has no memory left.
    pub(crate) fn events(&self, frames: impl Frames, mut reserved: Reservation) -> Body {
        reserved.force(0);
        self.body(frames, reserved, true)
    }

    fn body(&self, frames: impl Frames, reserved: Reservation, is_live: bool) -> Body {
        let source =
            Source { frames: frames.boxed(), rest: Bytes::new(), reserved, is_live, pause: None };
        let state = State { source: Some(source), stalled: Some(Duration::ZERO) };
        let state = Arc::new(Mutex::new(state));
        self.bodies.lock().push(Arc::downgrade(&state));
        Body::new(StreamedBody(state))
    }

    /// Drops what is held for clients that have read nothing for the read timeout, if memory is short.
    /// A connection does not poll such a body, so the body cannot do this itself.
    pub(crate) async fn cut_off_stalled_readers(self: Arc<Self>) {
        let interval = Duration::from_secs(1).min(self.read_timeout / 4);
        loop {
            metrics::gauge!("a2ad_memory_reserved_bytes").set(self.budget.used() as f64);
            sleep(interval).await;
            let mut bodies = std::mem::take(&mut *self.bodies.lock());
            bodies.retain(|body| body.strong_count() > 0);
            for body in bodies.iter().filter_map(Weak::upgrade) {
                let Some(mut state) = body.try_lock() else { continue };
                state.stalled = state.stalled.map(|time| time + interval);
                if state.stalled > Some(self.read_timeout)
                    && self.budget.is_under_pressure()
                    && state.source.take().is_some()
                {
                    tracing::debug!("cutting off a client that has stopped reading");
                }
            }
            self.bodies.lock().append(&mut bodies);
        }
    }
}

impl Source {
    /// Waits while the caller's share is used up, so that no more is made for it.
    fn poll_room(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while self.is_live && self.reserved.is_exhausted() {
            ready!(
                self.pause
                    .get_or_insert_with(|| Box::pin(sleep(EXHAUSTED_PAUSE)))
                    .poll_unpin(context)
            );
            self.pause = None;
        }
        Poll::Ready(())
    }

    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>>>> {
        while self.rest.is_empty() {
            self.rest = match ready!(self.frames.poll_next_unpin(context))
                .map(|it| it.map(Frame::into_data))
            {
                Some(Ok(Ok(data))) if (1..=FRAME_BYTES).contains(&data.len()) => {
                    return Poll::Ready(Some(Ok(Frame::data(charged(
                        data,
                        self.reserved.another(),
                    )))));
                }
                Some(Ok(Ok(data))) => data,
                Some(Ok(Err(trailers))) => return Poll::Ready(Some(Ok(trailers))),
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => return Poll::Ready(None),
            };
        }
        // This is copied, since a slice that waits in the connection would keep the whole alive.
        let piece = Bytes::copy_from_slice(&self.rest.split_to(FRAME_BYTES.min(self.rest.len())));
        if self.rest.is_empty() {
            self.rest = Bytes::new();
        }
        Poll::Ready(Some(Ok(Frame::data(charged(piece, self.reserved.another())))))
    }
}

impl http_body::Body for StreamedBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let State { source, stalled } = &mut *self.0.lock();
        let Some(source) = source else {
            let cause = "the client read nothing for the read timeout, while memory was short";
            return Poll::Ready(Some(Err(Kind::TooSlow.because(cause))));
        };
        // A caller that has no memory left counts as stalled, so that some of its share is freed.
        stalled.get_or_insert_default();
        ready!(source.poll_room(context));
        let frame = source.poll_frame(context);
        *stalled = frame.is_ready().then_some(Duration::ZERO);
        frame
    }
}
