//! Lets the answers that are ready on a connection share one write.
//!
//! Without this, HTTP/2 makes one system call and one packet for every message over 256 bytes.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, BufWriter, ReadBuf};

use crate::error::BoxError;

const BUFFER_BYTES: usize = 64 << 10;

/// A socket that can ignore flushes. The connection that writes to it must be run by
/// [`drive`](Self::drive), on a clone of the socket.
pub(super) struct Corked<S>(Arc<Shared<S>>);

struct Shared<S> {
    socket: Mutex<BufWriter<S>>,
    corked: AtomicBool,
    has_read: Arc<AtomicBool>,
}

impl<S: AsyncWrite + Unpin> Corked<S> {
    pub(super) fn new(socket: S) -> Self {
        let socket = Mutex::new(BufWriter::with_capacity(BUFFER_BYTES, socket));
        Self(Arc::new(Shared { socket, corked: AtomicBool::new(false), has_read: Arc::default() }))
    }

    /// A flag that is set whenever something is read.
    pub(super) fn has_read(&self) -> Arc<AtomicBool> {
        self.0.has_read.clone()
    }

    /// Ignores flushes from now on. Do not use this with HTTP/1, which assumes that a flushed
    /// answer has been sent, and would time out a client that is still reading it.
    pub(super) fn cork(&self) {
        self.0.corked.store(true, Ordering::Relaxed);
    }

    /// Runs `connection`, and sends what it has written whenever it has nothing more to do. A busy
    /// connection yields to other tasks each time that it is woken, so that more answers collect.
    pub(super) fn drive(
        &self,
        mut connection: Pin<&mut impl Future<Output = Result<(), BoxError>>>,
        is_busy: impl Fn() -> bool,
    ) -> impl Future<Output = Result<(), BoxError>> {
        let mut yielded = false;
        poll_fn(move |context| {
            yielded = !yielded && is_busy();
            if yielded {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            let ended = connection.as_mut().poll(context);
            match self.with(|socket| socket.poll_flush(context)) {
                Poll::Ready(Err(cause)) if ended.is_pending() => Poll::Ready(Err(cause.into())),
                _ => ended,
            }
        })
    }
}

impl<S: Unpin> Corked<S> {
    fn with<T>(&self, act: impl FnOnce(Pin<&mut BufWriter<S>>) -> T) -> T {
        act(Pin::new(&mut *self.0.socket.lock()))
    }
}

impl<S> Clone for Corked<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Corked<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = self.with(|socket| socket.poll_read(context, into));
        if read.is_ready() {
            self.0.has_read.store(true, Ordering::Relaxed);
        }
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Corked<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.with(|socket| socket.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.with(|socket| socket.poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.0.corked.load(Ordering::Relaxed) {
            return Poll::Ready(Ok(()));
        }
        self.with(|socket| socket.poll_flush(context))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.with(|socket| socket.poll_shutdown(context))
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::pin::pin;

    use futures_util::future::poll_immediate;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    async fn write_each(mut socket: Corked<DuplexStream>, answers: &[&[u8]]) -> io::Result<()> {
        socket.cork();
        for answer in answers {
            socket.write_all(answer).await?;
            socket.flush().await?;
        }
        Ok(())
    }

    #[tokio::test]
    async fn until_it_is_corked_a_flush_waits_for_the_reader() {
        let (near, _far) = duplex(7);
        let mut socket = Corked::new(near);
        socket.write_all(&[1; 300]).await.unwrap();
        assert!(poll_immediate(socket.flush()).await.is_none());
    }

    #[tokio::test]
    async fn nothing_is_sent_until_the_connection_has_no_more_to_do() {
        let (near, mut far) = duplex(100);
        let socket = Corked::new(near);
        let mut read = [0; 100];
        let connection = async {
            write_each(socket.clone(), &[b"one ", b"two"]).await?;
            assert!(poll_immediate(far.read(&mut read)).await.is_none());
            Ok(())
        };
        socket.drive(pin!(connection), || true).await.unwrap();
        let length = far.read(&mut read).await.unwrap();
        assert_eq!(&read[..length], b"one two");
    }

    #[tokio::test]
    async fn a_slow_reader_gets_everything_from_a_connection_that_has_gone_quiet() {
        let (near, mut far) = duplex(7);
        let answers = [&[1; 300][..], &[2; BUFFER_BYTES + 1], &[3; 300]];
        let socket = Corked::new(near);
        let mut read = vec![0; answers.concat().len()];
        let connection = pin!(async {
            write_each(socket.clone(), &answers).await?;
            pending().await
        });
        tokio::select! {
            ended = socket.drive(connection, || false) => panic!("{ended:?}"),
            length = far.read_exact(&mut read) => length.unwrap(),
        };
        assert_eq!(read, answers.concat());
    }

    #[tokio::test]
    async fn a_failed_write_ends_the_connection() {
        let socket = Corked::new(duplex(100).0);
        let connection = pin!(async {
            write_each(socket.clone(), &[b"unheard"]).await.unwrap();
            pending().await
        });
        assert_eq!(
            socket.drive(connection, || false).await.unwrap_err().to_string(),
            "broken pipe"
        );
    }
}
