//! The signal that stops a turn.

use std::sync::{Arc, OnceLock};

use tokio_util::sync::CancellationToken;

use crate::task::StopReason;

/// Tells one turn that it can write no more, and why.
#[derive(Clone)]
pub(crate) struct StopSignal(Arc<(CancellationToken, OnceLock<StopReason>)>);

impl StopSignal {
    pub(super) fn new(halt: &CancellationToken) -> Self {
        Self(Arc::new((halt.child_token(), OnceLock::new())))
    }

    pub(super) fn stop(&self, reason: StopReason) {
        self.0.1.get_or_init(|| reason);
        self.0.0.cancel();
    }

    pub(crate) fn reason(&self) -> Option<StopReason> {
        // Only a halt of the whole server cancels the token without giving a reason.
        self.0.0.is_cancelled().then(|| *self.0.1.get_or_init(|| StopReason::Draining))
    }

    pub(crate) async fn stopped(&self) {
        self.0.0.cancelled().await;
    }
}
