//! Sending a cancel request as libpq does: the socket stays open until the server closes it.
//!
//! tokio-postgres closes it at once, and PgBouncer then drops the request.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::{MapOk, join_all};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::time::timeout;
use tokio_postgres::CancelToken;
use tokio_postgres::config::Host;
use tokio_postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};

use super::connect::{Connection, Endpoint};
use crate::store::StoreResult;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Asks the server to cancel the statement that a connection is running. The server does not say
/// whether it did.
pub(super) async fn cancel(connection: &Connection) {
    let endpoint = connection.endpoint.clone();
    let token = connection.client.cancel_token();
    // This goes on if the caller stops waiting, since PgBouncer 1.18 exits if a request's socket
    // closes while it passes the request on.
    let request = tokio::spawn(async move {
        if let Ok(Err(cause)) = timeout(REQUEST_TIMEOUT, send_to(&endpoint, &token)).await {
            tracing::debug!(%cause, "cannot cancel a statement");
        }
    });
    let _ = request.await;
}

async fn send_to(endpoint: &Endpoint, token: &CancelToken) -> StoreResult<()> {
    let port = endpoint.port;
    let ip = endpoint.config.get_hostaddrs().first().map(ToString::to_string);
    let name = match (&endpoint.host, &ip) {
        (Host::Tcp(name), _) | (_, Some(name)) => name,
        (Host::Unix(folder), None) => {
            let socket = UnixStream::connect(folder.join(format!(".s.PGSQL.{port}"))).await?;
            return send(endpoint, token, "localhost", socket).await;
        }
    };
    // A name may have several addresses. Only the server that gave out the token acts on it.
    let addresses = lookup_host((ip.as_ref().unwrap_or(name).as_str(), port)).await?;
    let sends = addresses.map(|address| async move {
        send(endpoint, token, name, TcpStream::connect(address).await?).await
    });
    join_all(sends).await.into_iter().reduce(Result::or).unwrap_or(Ok(()))
}

async fn send<S>(endpoint: &Endpoint, token: &CancelToken, name: &str, socket: S) -> StoreResult<()>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let tls = MakeTlsConnect::<HeldOpen<S>>::make_tls_connect(&mut endpoint.tls().await?, name)?;
    Ok(token.cancel_query_raw(HeldOpen(socket), HeldOpen(tls)).await?)
}

/// A stream whose shutdown waits for the other side to close, or a connector that makes one.
struct HeldOpen<T>(T);

impl<S: AsyncRead + Unpin> AsyncRead for HeldOpen<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for HeldOpen<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        // A server that closes without ending its TLS session has still taken the request.
        self.poll_read(context, &mut ReadBuf::new(&mut [0])).map(|_| Ok(()))
    }
}

impl<S: TlsStream + Unpin> TlsStream for HeldOpen<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.0.channel_binding()
    }
}

impl<S, T: TlsConnect<S>> TlsConnect<S> for HeldOpen<T> {
    type Stream = HeldOpen<T::Stream>;
    type Error = T::Error;
    type Future = MapOk<T::Future, fn(T::Stream) -> Self::Stream>;

    fn connect(self, stream: S) -> Self::Future {
        self.0.connect(stream).map_ok(HeldOpen as fn(_) -> _)
    }
}
