//! Waiting for something only as long as a turn lasts.

use crate::{Incoming, Stopped};

/// Runs `work` until it is done or the turn is over.
pub(super) async fn unless_stopped<T>(
    turn: &Incoming,
    work: impl Future<Output = T>,
) -> Result<T, Stopped> {
    tokio::select! {
        biased;
        stopped = turn.stopped() => Err(stopped),
        done = work => Ok(done),
    }
}
