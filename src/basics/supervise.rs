//! Keeps a panic from silently ending work that the server depends on.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use metrics::counter;

use crate::basics::backoff::Backoff;
use crate::error::BoxError;

/// Runs the background task that `start` makes until it returns, and starts it again if it panics.
pub(crate) async fn supervise<F: Future<Output = ()>>(name: &'static str, start: impl Fn() -> F) {
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
    let restarts = counter!("a2ad_background_restarts_total", "task" => name);
    while let Err(cause) = catch_panic(async { start().await }).await {
        tracing::error!(name, %cause, "restarting a background task");
        restarts.increment(1);
        backoff.wait().await;
    }
}

/// Turns a panic in `work` into an error that holds the panic's message.
pub(crate) fn catch_panic<F: Future>(work: F) -> impl Future<Output = Result<F::Output, BoxError>> {
    AssertUnwindSafe(work).catch_unwind().map(|result| {
        result.map_err(|panic| {
            let owned = panic.downcast_ref::<String>().map(String::as_str);
            let message = owned.or(panic.downcast_ref().copied()).unwrap_or_default();
            format!("it panicked: {message}").into()
        })
    })
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_is_started_again_after_each_panic_and_not_after_it_returns() {
        let starts = Cell::new(0);
        supervise("test", || async {
            starts.update(|starts| starts + 1);
            assert!(starts.get() > 3, "not yet");
        })
        .await;
        assert_eq!(starts.get(), 4);
    }
}
