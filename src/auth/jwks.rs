//! An issuer's published keys, which are kept fresh in the background.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Header};
use parking_lot::Mutex;
use reqwest::redirect::{Action, Attempt, Policy};
use serde::Deserialize;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::refusal::Warnings;
use crate::basics::backoff::Backoff;
use crate::error::{BoxError, SetupError, chain};

/// How long a key that the issuer has withdrawn may still be accepted, while the issuer answers.
const MAX_AGE: Duration = Duration::from_secs(300);
/// The least time between fetches, however many unknown keys callers name.
const MIN_PAUSE: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MOST_REDIRECTS: usize = 5;

pub(super) enum Source {
    Jwks(Url),
    Discovery(Url),
}

pub(super) struct Keys(Vec<(Jwk, DecodingKey)>);

impl Keys {
    /// Reads a key set. Keys of other kinds and for other uses are skipped. So are HMAC keys, since
    /// anyone can sign with a published secret.
    pub(super) fn parse(json: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Published {
            keys: Vec<serde_json::Value>,
        }
        let usable = |key| {
            let jwk: Jwk = serde_json::from_value(key).ok()?;
            let key = DecodingKey::from_jwk(&jwk)
                .ok()
                .filter(|key| key.family() != AlgorithmFamily::Hmac)?;
            matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature))
                .then_some((jwk, key))
        };
        let published: Published = serde_json::from_slice(json)?;
        Ok(Self(published.keys.into_iter().filter_map(usable).collect()))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn fitting<'a>(
        &'a self,
        header: &'a Header,
    ) -> impl Iterator<Item = &'a DecodingKey> {
        let fits = |jwk: &Jwk| {
            (header.kid.is_none() || jwk.common.key_id == header.kid)
                && jwk
                    .common
                    .key_algorithm
                    .is_none_or(|alg| alg.to_string().parse() == Ok(header.alg))
        };
        self.0.iter().filter(move |(jwk, _)| fits(jwk)).map(|(_, key)| key)
    }
}

pub(super) struct KeyCache {
    shared: Arc<Shared>,
    /// The first token starts this task, since there may be no runtime before that.
    refresher: OnceLock<AbortOnDropHandle<()>>,
}

struct Shared {
    source: Source,
    client: reqwest::Client,
    keys: Mutex<Option<Arc<Keys>>>,
    /// When the last fetch ended, and whether it succeeded. The lock is held during a fetch, so that
    /// only one runs at a time.
    last_fetch: tokio::sync::Mutex<Option<(Instant, bool)>>,
    warnings: Warnings,
}

impl KeyCache {
    pub(super) fn new(source: Source) -> Result<Self, SetupError> {
        let (Source::Jwks(url) | Source::Discovery(url)) = &source;
        let client = crate::basics::outbound::client_for(url, |client| {
            client.timeout(REQUEST_TIMEOUT).redirect(Policy::custom(follow_redirect))
        })
        .map_err(|cause| SetupError::caused("cannot set up a client for the issuer", cause))?;
        let keys = Mutex::default();
        let last_fetch = Default::default();
        let warnings = Warnings::new();
        let shared = Arc::new(Shared { source, client, keys, last_fetch, warnings });
        Ok(Self { shared, refresher: OnceLock::new() })
    }

    pub(super) fn source(&self) -> &Source {
        &self.shared.source
    }

    /// Returns the issuer's keys. It waits for a fetch only if no cached key fits the token.
    pub(super) async fn keys_for(&self, header: &Header) -> Result<Arc<Keys>, BoxError> {
        self.refresher.get_or_init(|| {
            AbortOnDropHandle::new(tokio::spawn(self.shared.clone().refresh_periodically()))
        });
        let cached = || self.shared.keys.lock().clone();
        if let Some(keys) = cached().filter(|keys| keys.fitting(header).next().is_some()) {
            return Ok(keys);
        }
        // The fetch is spawned, so that it counts towards the pause even if its caller leaves.
        let shared = self.shared.clone();
        tokio::spawn(async move { shared.refresh().await }).await?;
        cached().ok_or_else(|| "the token issuer's keys are unknown".into())
    }
}

/// Keys are public, so they may come from any host, but a fetch that began with TLS keeps it.
fn follow_redirect(redirect: Attempt<'_>) -> Action {
    let is_secure = |url: &Url| url.scheme() == "https";
    if redirect.previous().iter().any(is_secure) && !is_secure(redirect.url()) {
        redirect.error("a redirect leads from https to http; set --jwks-url to the keys' own URL")
    } else if redirect.previous().len() > MOST_REDIRECTS {
        redirect.error("there are too many redirects; set --jwks-url to the keys' own URL")
    } else {
        redirect.follow()
    }
}

impl Shared {
    async fn refresh_periodically(self: Arc<Self>) {
        loop {
            let mut backoff = Backoff::new(MIN_PAUSE, MAX_AGE);
            while !self.refresh().await {
                backoff.wait().await;
            }
            sleep(MAX_AGE).await;
        }
    }

    /// Fetches the keys, unless a fetch has just ended. Returns whether the latest one succeeded.
    async fn refresh(&self) -> bool {
        let mut last_fetch = self.last_fetch.lock().await;
        if let Some((_, succeeded)) = last_fetch.filter(|(time, _)| time.elapsed() < MIN_PAUSE) {
            return succeeded;
        }
        let fetched = self.fetch().await.map(|keys| *self.keys.lock() = Some(Arc::new(keys)));
        if let Err(cause) = &fetched
            && self.warnings.is_due("fetch")
        {
            tracing::warn!(cause = chain(&**cause), "cannot fetch the token issuer's keys");
        }
        *last_fetch = Some((Instant::now(), fetched.is_ok()));
        fetched.is_ok()
    }

    async fn fetch(&self) -> Result<Keys, BoxError> {
        #[derive(Deserialize)]
        struct Discovered {
            jwks_uri: String,
        }
        let url = match &self.source {
            Source::Jwks(url) => url.clone(),
            Source::Discovery(url) => {
                let parse = |json: &[u8]| serde_json::from_slice::<Discovered>(json);
                self.get(url.clone(), "discovery document", parse).await?.jwks_uri.parse()?
            }
        };
        self.get(url, "key set", Keys::parse).await
    }

    async fn get<T>(
        &self,
        url: Url,
        what: &str,
        parse: fn(&[u8]) -> serde_json::Result<T>,
    ) -> Result<T, BoxError> {
        let body = self.client.get(url).send().await?.error_for_status()?.bytes().await?;
        parse(&body).map_err(|cause| {
            format!("the answer is no {what} ({cause}); set --jwks-url to the keys' own URL").into()
        })
    }
}
