//! Webhooks. Each is a stored cursor over its task's log, which its own webhook sender advances.

mod allowlist;
mod encoder;
mod sender;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, header};
use prost::Message as _;
use tokio::sync::{Mutex, OnceCell, mpsc};
use tokio::task::{JoinSet, spawn_blocking};

pub(crate) use allowlist::Allowlist;
pub(crate) use encoder::{WebhookBody, WebhookEncoder};

use crate::error::{BoxError, Error, Result};
use crate::proto::TaskPushNotificationConfig;
use crate::runtime::{DueWebhook, Replica};
use crate::store::WebhookKey;
use crate::task::{WebhookDialect, check};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONFIG_BYTES: usize = 16 << 10;

/// Starts one sender for each webhook that this replica owns.
pub(crate) struct WebhookDispatcher {
    replica: Arc<Replica>,
    allowlist: Arc<Allowlist>,
    client: OnceCell<reqwest::Client>,
    /// How often one event is tried before its webhook is given up, if that is not left to time.
    attempts: Option<u32>,
    inline_limit: Option<usize>,
    encoder_of: fn(WebhookDialect) -> WebhookEncoder,
    due: Mutex<mpsc::UnboundedReceiver<DueWebhook>>,
}

impl WebhookDispatcher {
    pub(crate) fn new(
        replica: Arc<Replica>,
        due: mpsc::UnboundedReceiver<DueWebhook>,
        allowlist: Allowlist,
        attempts: Option<u32>,
        inline_limit: Option<usize>,
        encoder_of: fn(WebhookDialect) -> WebhookEncoder,
    ) -> Arc<Self> {
        Arc::new(Self {
            replica,
            allowlist: Arc::new(allowlist),
            client: OnceCell::new(),
            attempts,
            inline_limit,
            encoder_of,
            due: due.into(),
        })
    }

    /// The client is made on another thread, since reading the CA bundle would be a third of a start.
    async fn client(&self) -> Result<&reqwest::Client, BoxError> {
        let allowlist = self.allowlist.clone();
        // A proxy would look names up itself, and the allowlist would never see the addresses.
        let build = move || {
            crate::basics::outbound::client(|client| {
                client
                    .no_proxy()
                    .dns_resolver(allowlist::Resolver(allowlist.clone()))
                    .timeout(TIMEOUT)
            })
        };
        self.client.get_or_try_init(async || Ok(spawn_blocking(build).await??)).await
    }

    /// Refuses a config that could never be delivered to.
    pub(crate) fn check(&self, config: &TaskPushNotificationConfig) -> Result<()> {
        check::id("id", &config.id)?;
        if config.encoded_len() > MAX_CONFIG_BYTES {
            return Err(Error::too_large("webhook config", MAX_CONFIG_BYTES));
        }
        self.allowlist.check(&config.url)?;
        credentials(config).map(drop)
    }

    /// Delivers every webhook that comes due, until dropped.
    pub(crate) async fn run(self: Arc<Self>) {
        // If this loop panics, its senders end with it, and the dispatcher must find their webhooks.
        let _rescan = RescanOnDrop(&self.replica);
        if let Err(cause) = self.client().await {
            tracing::error!(%cause, "cannot set up an HTTP client for webhooks");
        }
        let mut due = self.due.lock().await;
        let mut senders = JoinSet::new();
        let mut active = HashSet::<WebhookKey>::new();
        loop {
            tokio::select! {
                Some((key, permit)) = due.recv() => {
                    if active.insert(key.clone()) {
                        senders.spawn(sender::run(self.clone(), key, permit));
                    }
                }
                Some(Ok(key)) = senders.join_next() => drop(active.remove(&key)),
                else => return,
            }
        }
    }
}

struct RescanOnDrop<'a>(&'a Replica);

impl Drop for RescanOnDrop<'_> {
    fn drop(&mut self) {
        self.0.request_rescan();
    }
}

/// Builds the headers that authenticate a delivery to its receiver.
fn credentials(config: &TaskPushNotificationConfig) -> Result<HeaderMap> {
    let secret = |field: &str, text: &str| {
        let plain = text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic());
        let value = HeaderValue::from_str(text.trim()).ok().filter(|_| plain);
        let mut value = value.ok_or_else(|| {
            Error::invalid(field, "must be printable ASCII, as it goes into a header")
        })?;
        value.set_sensitive(true);
        Ok::<_, Error>(value)
    };
    let mut headers = HeaderMap::new();
    if !config.token.is_empty() {
        headers.insert("x-a2a-notification-token", secret("token", &config.token)?);
    }
    if let Some(auth) = &config.authentication {
        if auth.scheme.parse::<http::HeaderName>().is_err() {
            return Err(Error::invalid(
                "authentication.scheme",
                "must be one word, such as Bearer",
            ));
        }
        let value = format!("{} {}", auth.scheme, auth.credentials);
        headers.insert(header::AUTHORIZATION, secret("authentication.credentials", &value)?);
    }
    Ok(headers)
}
