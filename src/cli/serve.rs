//! `a2ad serve`: from settings to exit.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use a2ad::{BoxError, Storage};
use clap::ArgMatches;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

use super::config::Config;
use super::telemetry::Telemetry;

/// `given` holds the flags and the environment.
pub(super) fn run(file: Option<&Path>, given: &ArgMatches) -> Result<(), BoxError> {
    // The usual soft limit of 1,024 files is far below the connection limit.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let runtime = tokio::runtime::Runtime::new()?;
    // This comes before the file is read, so that a SIGHUP during the start waits for its end.
    let hangups = runtime.block_on(async { signal(SignalKind::hangup()) })?;
    let warnings = super::variables::check()?;
    let config = Config::load(file, Some(given))?;
    let builder = config.builder()?;
    let telemetry = runtime.block_on(async { Telemetry::start(&config.settings) })?;
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    let served = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        // Handled, a file size limit is a failed write like any other, and not the server's end.
        let _size_limit = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
        let address = super::address::bindable(config.settings.listen);
        let listener =
            listen(address).map_err(|cause| format!("cannot listen on {address}: {cause}"))?;
        let mut next_signal =
            async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        // Opening the store can wait for a long time, as when a migration needs a busy table, and so can workers.
        let server = tokio::select! {
            server = builder.build() => server?,
            () = next_signal() => return Err("stopped before the server had started".into()),
        };
        // The server is of use even if nobody reads its stdout.
        let _ = io::stdout().write_all(
            greeting(&config, listener.local_addr()?, server.admin_address())?.as_bytes(),
        );

        let (drain, draining) = tokio::sync::oneshot::channel();
        let signals = async {
            next_signal().await;
            tracing::info!(
                "stopping, after any drain-delay and the drain; a second signal stops at once"
            );
            let _ = drain.send(());
            next_signal().await;
        };
        let reloads = super::reload::on_signal(hangups, server.reloader(), &config, given);
        tokio::select! {
            never = reloads => never,
            served = server.serve(listener, async { drop(draining.await) }) => Ok(served?),
            () = signals => Err::<(), BoxError>("stopped before the drain had finished".into()),
        }
    });
    telemetry.flush();
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    served
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

fn greeting(
    config: &Config,
    address: SocketAddr,
    admin: Option<SocketAddr>,
) -> Result<String, BoxError> {
    let store: Storage = config.settings.store.parse()?;
    let reachable = |address: SocketAddr| match address.ip().is_unspecified() {
        true => (Ipv4Addr::LOCALHOST, address.port()).into(),
        false => address,
    };
    let host = reachable(address);
    let scheme = if config.settings.security.tls_cert.is_some() { "https" } else { "http" };
    let agent = config.named.keys().next().filter(|_| !config.has_default_agent());
    let prefix = agent.map(|name| format!("/{name}")).unwrap_or_default();
    let credentials = match config.settings.security.takes_tokens() {
        true => r#" -H "Authorization: Bearer $TOKEN""#,
        false => "",
    };
    let body =
        r#"{"message":{"messageId":"1","role":"ROLE_USER","parts":[{"text":"one two three"}]}}"#;
    let console =
        admin.map(|it| format!("console: {scheme}://{}/\n", reachable(it))).unwrap_or_default();
    Ok(format!(
        "a2ad listening on {address}\n\
         tasks are kept in {store}\n\
         try: curl {scheme}://{host}{prefix}/message:send{credentials} -H 'Content-Type: application/json' -d '{body}'\n{console}"
    ))
}
