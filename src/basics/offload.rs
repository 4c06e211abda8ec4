//! Keeps heavy work off the threads that answer calls and renew leases.

use std::cell::Cell;
use std::future::poll_fn;
use std::num::NonZeroUsize;
use std::sync::LazyLock;
use std::task::{Poll, Waker};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::block_in_place;

/// Decoding or printing more than this many bytes is heavy work.
pub(crate) const HEAVY_BYTES: usize = 64 << 10;

/// How many more polls may run at once, and who waits to. One poll for each core also bounds the
/// memory that heavy work takes for a moment. This is not a queue, since a future that has waited
/// may never be polled again, as when its client has stalled.
static PERMITS: LazyLock<Mutex<(usize, Vec<Waker>)>> = LazyLock::new(|| {
    Mutex::new((std::thread::available_parallelism().map_or(1, NonZeroUsize::get), Vec::new()))
});

thread_local! {
    static IS_OFFLOADED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`. If it `is_heavy`, the runtime moves its other tasks to another thread during each
/// poll. A runtime that has only one thread cannot, and runs it as usual.
pub(crate) fn offload_if<F: Future + Unpin>(
    is_heavy: bool,
    mut work: F,
) -> impl Future<Output = F::Output> + Unpin {
    poll_fn(move |context| {
        if !is_heavy
            || IS_OFFLOADED.get()
            || Handle::current().runtime_flavor() != RuntimeFlavor::MultiThread
        {
            return work.poll_unpin(context);
        }
        let Some(_permit) = Permit::take(context.waker()) else { return Poll::Pending };
        block_in_place(|| work.poll_unpin(context))
    })
}

/// As [`offload_if`], for work that never waits.
pub(crate) fn compute_if<T>(is_heavy: bool, work: impl FnOnce() -> T) -> impl Future<Output = T> {
    offload_if(is_heavy, futures_util::future::lazy(|_| work()))
}

/// Permission for one heavy poll on this thread.
struct Permit;

impl Permit {
    fn take(waker: &Waker) -> Option<Self> {
        let (free, waiting) = &mut *PERMITS.lock();
        if *free == 0 {
            waiting.push(waker.clone());
            return None;
        }
        *free -= 1;
        IS_OFFLOADED.set(true);
        Some(Self)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        IS_OFFLOADED.set(false);
        let mut permits = PERMITS.lock();
        permits.0 += 1;
        let waiting = std::mem::take(&mut permits.1);
        drop(permits);
        waiting.into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_tasks_run_while_heavy_work_holds_its_thread() {
        let (sender, receiver) = std::sync::mpsc::channel();
        let heavy = tokio::spawn(compute_if(true, move || {
            tokio::spawn(async move { sender.send(()) });
            receiver.recv_timeout(std::time::Duration::from_secs(60))
        }));
        heavy.await.unwrap().unwrap();
    }
}
