//! The one task API, which every protocol and the operator's service call. It takes a caller and the
//! generated types, and holds every rule: validation, capabilities, the caller's scope, deduplication
//! and limits. It knows no wire format.

mod approver;
mod base_url;
mod caller;
mod events;
mod list;
#[cfg(feature = "admin")]
mod operator;
#[cfg(feature = "schedules")]
mod scheduled;
mod send;
mod task;
mod webhooks;

use std::num::NonZeroU32;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use governor::{DefaultKeyedRateLimiter, RateLimiter};

pub(crate) use base_url::BaseUrl;
pub(crate) use caller::Caller;
pub(crate) use events::{EventStream, Output, StreamItem};
pub(crate) use list::Page;
#[cfg(feature = "admin")]
pub(crate) use operator::{OperatorTasks, Sent};
pub(crate) use send::{Dedupe, SendOptions};
pub(crate) use task::Resume;
pub(crate) use webhooks::WebhookStyle;

use crate::error::{Error, Kind, Result};
use crate::push::WebhookDispatcher;
use crate::runtime::{Quota, Replica};

pub(crate) struct Tasks {
    pub(crate) replica: Arc<Replica>,
    pub(crate) push: Arc<WebhookDispatcher>,
    /// The most bytes in one request.
    pub(crate) size_limit: usize,
    pub(crate) dedupe: Dedupe,
    /// A text or file of an artifact over this size is shown as a link.
    pub(crate) inline_limit: Option<usize>,
    pub(crate) streams: Arc<Quota>,
    /// The limit on each caller's calls per second, and the limiter that enforces it.
    pub(crate) rate: ArcSwapOption<(NonZeroU32, DefaultKeyedRateLimiter<Arc<str>>)>,
}

impl Tasks {
    /// Whether new messages should be sent to this server.
    pub(crate) fn is_ready(&self) -> bool {
        !self.replica.shutdown.stopping.is_cancelled()
            && self.replica.health().check_writable().is_ok()
    }

    /// Counts one call against its caller's rate. This comes before the request is read.
    pub(crate) fn count_call(&self, caller: &Arc<str>) -> Result<()> {
        if let Some((limit, rate)) = self.rate.load().as_deref()
            && rate.check_key(caller).is_err()
        {
            return Err(Kind::TooMany
                .because(format!("the limit of {limit} calls a second per caller is reached")));
        }
        Ok(())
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
pub(crate) fn digest(pieces: &[&[u8]]) -> [u8; 32] {
    use sha2::Digest;
    let add = |hash: sha2::Sha256, piece: &&[u8]| {
        hash.chain_update((piece.len() as u64).to_be_bytes()).chain_update(piece)
    };
    pieces.iter().fold(sha2::Sha256::new(), add).finalize().into()
}
