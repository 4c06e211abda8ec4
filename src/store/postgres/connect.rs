//! Opening one connection to one of a URL's hosts, if that host takes writes.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_postgres::config::Host;
use tokio_postgres::{AsyncMessage, Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Address;
use crate::store::StoreResult;

/// How long a retired connection stays open. A pooler passes a cancel request on only until then.
const CLOSE_DELAY: Duration = Duration::from_millis(200);

/// One of a URL's hosts.
pub(super) struct Endpoint {
    pub(super) host: Host,
    pub(super) port: u16,
    pub(super) config: Config,
    address: Address,
}

pub(super) struct Connection {
    pub(super) client: Client,
    pub(super) endpoint: Arc<Endpoint>,
    /// Whether the session's defaults differ from those that our statements need.
    pub(super) needs_overrides: bool,
    /// Once this is canceled, the connection takes no more statements and soon closes.
    pub(super) retired: CancellationToken,
    _driver: AbortOnDropHandle<()>,
}

impl Endpoint {
    pub(super) fn all(address: &Address) -> Vec<Arc<Self>> {
        let all = address.config();
        let hosts = all.get_hosts();
        let ips = all.get_hostaddrs();
        let ports = all.get_ports();
        let endpoint = |(index, host): (usize, &Host)| {
            let mut config = without_hosts(&all);
            let port = *ports.get(index).or(ports.first()).unwrap_or(&5432);
            config.port(port);
            ips.get(index).map(|ip| config.hostaddr(*ip));
            match host {
                Host::Tcp(name) => config.host(name),
                Host::Unix(folder) => config.host_path(folder),
            };
            Arc::new(Self { host: host.clone(), port, config, address: address.clone() })
        };
        hosts.iter().enumerate().map(endpoint).collect()
    }

    /// `on_unreplicated` is called whenever the server stops waiting for its synchronous standby to
    /// confirm a commit. That happens before the statement returns.
    pub(super) async fn connect(
        self: &Arc<Self>,
        retired: CancellationToken,
        on_unreplicated: impl Fn() + Send + 'static,
    ) -> StoreResult<Connection> {
        // The password is read anew too, since its file may have changed.
        let address = self.address.clone();
        let mut config = self.config.clone();
        spawn_blocking(move || address.config())
            .await?
            .get_password()
            .map(|it| config.password(it));
        let (client, mut socket) = config.connect(self.tls().await?).await?;
        let closing = retired.clone();
        let driver = AbortOnDropHandle::new(tokio::spawn(async move {
            let closed = async {
                closing.cancelled().await;
                sleep(CLOSE_DELAY).await;
            };
            let messages = stream::poll_fn(|context| socket.poll_message(context));
            let mut messages = std::pin::pin!(messages.take_until(closed));
            while let Some(message) = messages.next().await {
                match message {
                    // This warning has no code of its own, and its text depends on the locale.
                    Ok(AsyncMessage::Notice(it)) if it.routine() == Some("SyncRepWaitForLSN") => {
                        on_unreplicated();
                    }
                    Ok(AsyncMessage::Notice(notice)) => {
                        tracing::debug!(%notice, "the database sent a notice")
                    }
                    Ok(_) => {}
                    Err(cause) => return tracing::debug!(%cause, "a database connection closed"),
                }
            }
        }));
        let sql = "SELECT current_setting('transaction_read_only') = 'on',
                          current_setting('transaction_isolation') <> 'read committed'
                          OR current_setting('client_min_messages') = 'error'";
        let settings = client.query_typed_one(sql, &[]).await?;
        if settings.try_get(0)? {
            return Err("the database is read-only, as a standby is".into());
        }
        let endpoint = self.clone();
        let needs_overrides = settings.try_get(1)?;
        Ok(Connection { client, endpoint, needs_overrides, retired, _driver: driver })
    }

    /// Reads the certificates anew, since they may have been rotated.
    pub(super) async fn tls(&self) -> StoreResult<MakeRustlsConnect> {
        let address = self.address.clone();
        spawn_blocking(move || address.tls()).await?
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Tcp(name) => write!(formatter, "{name}:{}", self.port),
            Host::Unix(folder) => write!(formatter, "{}:{}", folder.display(), self.port),
        }
    }
}

impl Connection {
    pub(super) fn is_usable(&self) -> bool {
        !self.client.is_closed() && !self.retired.is_cancelled()
    }
}

/// Copies every other setting, since a `Config` offers no way to remove a host.
fn without_hosts(all: &Config) -> Config {
    let mut config = Config::new();
    config
        .ssl_mode(all.get_ssl_mode())
        .ssl_negotiation(all.get_ssl_negotiation())
        .channel_binding(all.get_channel_binding())
        .keepalives(all.get_keepalives())
        .keepalives_idle(all.get_keepalives_idle())
        .target_session_attrs(all.get_target_session_attrs())
        .load_balance_hosts(all.get_load_balance_hosts());
    all.get_user().map(|it| config.user(it));
    all.get_password().map(|it| config.password(it));
    all.get_dbname().map(|it| config.dbname(it));
    all.get_options().map(|it| config.options(it));
    all.get_application_name().map(|it| config.application_name(it));
    all.get_connect_timeout().map(|it| config.connect_timeout(*it));
    all.get_tcp_user_timeout().map(|it| config.tcp_user_timeout(*it));
    all.get_keepalives_interval().map(|it| config.keepalives_interval(it));
    all.get_keepalives_retries().map(|it| config.keepalives_retries(it));
    config
}
