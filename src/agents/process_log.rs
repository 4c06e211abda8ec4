//! Logs what processes write, at a rate that a flood cannot raise.

use std::num::NonZeroU32;
use std::sync::LazyLock;
use std::time::Duration;

use governor::{DefaultDirectRateLimiter as Limiter, Quota};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::sync::Semaphore;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout_at};

const READ_BYTES: usize = 64 << 10;
const LINE_BYTES: u64 = 8 << 10;
/// What a line costs beyond its text, since the log adds a time and ids to each.
const LINE_OVERHEAD: NonZeroU32 = NonZeroU32::new(128).unwrap();

/// How many bytes one pipe may log, and how many all pipes may log together.
const EACH_PIPE: Quota = quota(32 << 10, 1 << 20);
static ALL_PIPES: LazyLock<Limiter> = LazyLock::new(|| Limiter::direct(quota(1 << 20, 16 << 20)));

/// After dropping output, a reader pauses for this long, so that the full pipe slows the writer.
const PAUSE: Duration = Duration::from_millis(10);
/// A pause takes one of these, which bounds the reads of any number of floods together.
static PAUSES: Semaphore = Semaphore::const_new(4);
const REPORT_EVERY: Duration = Duration::from_secs(1);

const fn quota(per_second: u32, burst: u32) -> Quota {
    Quota::per_second(NonZeroU32::new(per_second).expect("the rate is not zero"))
        .allow_burst(NonZeroU32::new(burst).expect("the burst is not zero"))
}

/// Passes each line of a process's output to `log`. A very long one comes in pieces, and those
/// over the rate limit are dropped and counted. `keep` is given every byte.
pub(super) async fn for_each_line(
    output: impl AsyncRead + Unpin,
    log: impl Fn(&str),
    mut keep: impl FnMut(&[u8]),
) {
    let mut output = BufReader::with_capacity(READ_BYTES, output);
    let mut line = Vec::new();
    let this_pipe = Limiter::direct(EACH_PIPE);
    let mut dropped = None::<DroppedOutput>;
    loop {
        if let Some(due) = dropped.as_ref().map(|it| it.report_at)
            && (due <= Instant::now() || timeout_at(due, output.fill_buf()).await.is_err())
        {
            dropped = None;
        }
        line.clear();
        let Ok(1..) = (&mut output).take(LINE_BYTES).read_until(b'\n', &mut line).await else {
            return;
        };
        keep(&line);
        let cost = LINE_OVERHEAD.saturating_add(line.len() as u32);
        if [&this_pipe, &*ALL_PIPES].iter().all(|it| matches!(it.check_n(cost), Ok(Ok(())))) {
            log(String::from_utf8_lossy(&line).trim_end());
            // One read can hold thousands of lines, and calls must not wait for them all.
            yield_now().await;
            continue;
        }
        let rest = output.buffer();
        let skipped = rest.iter().rposition(|byte| *byte == b'\n').map_or(rest.len(), |at| at + 1);
        keep(&rest[..skipped]);
        output.consume(skipped);
        let begin = || DroppedOutput { bytes: 0, report_at: Instant::now() + REPORT_EVERY };
        dropped.get_or_insert_with(begin).bytes += line.len() + skipped;
        let _permit = PAUSES.acquire().await;
        sleep(PAUSE).await;
    }
}

/// A count of output that was not logged. Dropping it logs the count, so a reader that is aborted
/// still reports.
struct DroppedOutput {
    bytes: usize,
    report_at: Instant,
}

impl Drop for DroppedOutput {
    fn drop(&mut self) {
        tracing::warn!(bytes = self.bytes, "dropped output that came too fast to log");
    }
}
