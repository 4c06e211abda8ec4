//! The eleven operations, shared by all bindings: validation, capabilities and the caller's scope.

mod call;
mod card;
mod events;
mod list;
mod reply;
mod send;
#[cfg(feature = "jwt")]
mod signing;
mod tasks;
mod webhooks;

use std::num::NonZeroU32;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use governor::{DefaultKeyedRateLimiter, RateLimiter};

pub(crate) use call::{Call, CallOptions};
pub(crate) use card::{Address, CardBinding, CardForm, Publisher};
pub(crate) use events::{EventStream, StreamItem};
pub(crate) use reply::Reply;
pub(crate) use send::Dedupe;
#[cfg(feature = "jwt")]
pub use signing::SigningKey;

use crate::auth::Authenticator;
use crate::error::{Error, Result};
use crate::push::WebhookDispatcher;
use crate::runtime::{LogReader, Quota, Replica};

pub(crate) struct Service {
    pub(crate) reader: Arc<LogReader>,
    pub(crate) replica: Arc<Replica>,
    pub(crate) push: Arc<WebhookDispatcher>,
    pub(crate) authenticator: Authenticator,
    pub(crate) publisher: Publisher,
    pub(crate) serves_v0_3: bool,
    pub(crate) dedupe: Dedupe,
    /// A text or file of an artifact over this size is shown as a link.
    pub(crate) inline_limit: Option<usize>,
    pub(crate) streams: Arc<Quota>,
    /// The limit on each caller's calls per second, and the limiter that enforces it.
    pub(crate) rate: ArcSwapOption<(NonZeroU32, DefaultKeyedRateLimiter<Arc<str>>)>,
}

impl Service {
    /// Whether new messages should be sent to this server.
    pub(crate) fn is_ready(&self) -> bool {
        !self.replica.shutdown.stopping.is_cancelled()
            && self.reader.health.check_writable().is_ok()
    }

    /// Returns whether the limit has changed. If so, each caller's count starts afresh.
    pub(crate) fn set_rate(&self, calls: Option<u32>) -> bool {
        let calls = calls.and_then(NonZeroU32::new);
        let differs = self.rate.load().as_ref().map(|rate| rate.0) != calls;
        if differs {
            let limiter = |calls| RateLimiter::keyed(governor::Quota::per_second(calls));
            self.rate.store(calls.map(|calls| Arc::new((calls, limiter(calls)))));
        }
        differs
    }
}

fn history_length(field: &str, length: Option<i32>) -> Result<Option<usize>> {
    length
        .map(usize::try_from)
        .transpose()
        .map_err(|_| Error::invalid(field, "must not be negative"))
}

/// Hashes `pieces` with their lengths, so that the same bytes split differently hash differently.
fn digest(pieces: &[&[u8]]) -> [u8; 32] {
    use sha2::Digest;
    let add = |hash: sha2::Sha256, piece: &&[u8]| {
        hash.chain_update((piece.len() as u64).to_be_bytes()).chain_update(piece)
    };
    pieces.iter().fold(sha2::Sha256::new(), add).finalize().into()
}
