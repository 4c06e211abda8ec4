//! Times the wait for an HTTP/1 request's head.
//!
//! hyper has one timeout for that wait, and it starts as soon as the previous answer is sent. This
//! timer splits it in two: a long one while the connection is idle, and a short one from the first byte.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::rt::{Sleep, Timer};
use tokio::time::sleep;

/// A balancer must be the one to close an idle connection, or it may send a request into one that is
/// closing. Many keep theirs for 60 seconds, and some for 600.
const IDLE_TIMEOUT: Duration = Duration::from_secs(620);

/// Holds a flag that the socket sets whenever it reads something.
pub(super) struct HeadTimer(pub(super) Arc<AtomicBool>);

impl Timer for HeadTimer {
    fn sleep(&self, for_head: Duration) -> Pin<Box<dyn Sleep>> {
        self.0.store(false, Ordering::Relaxed);
        let timer = Box::pin(sleep(IDLE_TIMEOUT.max(for_head)));
        Box::pin(HeadWait { timer, has_read: self.0.clone(), for_head: Some(for_head) })
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        self.sleep(deadline.saturating_duration_since(self.now()))
    }
}

struct HeadWait {
    timer: Pin<Box<tokio::time::Sleep>>,
    has_read: Arc<AtomicBool>,
    /// The time that the head may take. It is `None` once the head has begun.
    for_head: Option<Duration>,
}

impl Sleep for HeadWait {}

impl Future for HeadWait {
    type Output = ();

    /// hyper calls this after each read that leaves the head incomplete.
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if self.has_read.load(Ordering::Relaxed)
            && let Some(time) = self.for_head.take()
        {
            self.timer.set(sleep(time));
        }
        self.timer.as_mut().poll(context)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use hyper::server::conn::http1;
    use hyper::service::service_fn;
    use hyper_util::rt::TokioIo;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;
    use crate::server::cork::Corked;

    /// How many seconds a connection lasts that makes one call, and then sends `bytes` ten seconds apart.
    async fn lifetime(bytes: &'static [u8]) -> u64 {
        let (near, mut far) = duplex(1000);
        let socket = Corked::new(near);
        let began = tokio::time::Instant::now();
        tokio::spawn(async move {
            far.write_all(b"GET / HTTP/1.1\r\n\r\n").await?;
            for byte in bytes {
                sleep(Duration::from_secs(10)).await;
                far.write_u8(*byte).await?;
            }
            far.read_to_end(&mut Vec::new()).await
        });
        let answer = async |_| Ok::<_, Infallible>(http::Response::new(String::new()));
        let ended = http1::Builder::new()
            .timer(HeadTimer(socket.has_read()))
            .header_read_timeout(Duration::from_millis(30_500))
            .serve_connection(TokioIo::new(socket), service_fn(answer))
            .await;
        assert!(ended.unwrap_err().is_timeout());
        began.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_connection_lasts_long_and_a_slow_head_is_timed_from_its_first_byte() {
        assert_eq!(lifetime(b"").await, 620);
        assert_eq!(lifetime(b"GET /slowly").await, 40);
    }
}
