//! The pauses between retries. Everything that retries uses this one policy.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Pauses that double up to a limit. Each is up to a third shorter or longer at random, so that
/// replicas which failed together do not all retry together.
pub(crate) struct Backoff(ExponentialBackoff);

impl Backoff {
    pub(crate) fn new(first: Duration, longest: Duration) -> Self {
        // The library's jitter only lengthens a pause, by half on average.
        let policy = ExponentialBuilder::new()
            .with_min_delay(first * 2 / 3)
            .with_max_delay(longest * 2 / 3)
            .with_jitter()
            .without_max_times();
        Self(policy.build())
    }

    /// The pauses for a retry that a client may be waiting for, such as a call to the store.
    pub(crate) fn short() -> Self {
        Self::new(Duration::from_millis(25), Duration::from_millis(250))
    }

    /// The pause before a turn runs again, after it has lost this many attempts.
    pub(crate) fn before_rerun(losses: u32) -> Duration {
        Self::nth(Duration::from_millis(500), Duration::from_secs(10), losses)
    }

    /// The pause of this number, counted from 1.
    pub(crate) fn nth(first: Duration, longest: Duration, number: u32) -> Duration {
        const YEAR: Duration = Duration::from_secs(365 * 86_400);
        let first = first.min(YEAR);
        let mut pauses = Self::new(first, longest.clamp(first, YEAR)).0;
        // Even a nanosecond has stopped growing after this many doublings.
        pauses.nth(number.clamp(1, 64) as usize - 1).unwrap_or_default()
    }

    /// Sleeps for the next pause.
    pub(crate) async fn wait(&mut self) {
        tokio::time::sleep(self.0.next().unwrap_or_default()).await;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn pauses() -> Vec<Duration> {
        Backoff::new(Duration::from_secs(3), Duration::from_secs(30)).0.take(6).collect()
    }

    #[test]
    fn pauses_double_up_to_the_limit_within_a_third() {
        for (pause, mean) in pauses().into_iter().zip([3.0, 6.0, 12.0, 24.0, 30.0, 30.0]) {
            assert!((pause.as_secs_f64() / mean - 1.0).abs() < 0.34, "{pause:?} for {mean} s");
        }
    }

    #[test]
    fn a_rerun_waits_half_a_second_at_first_and_ten_at_most() {
        for (losses, mean) in [(0, 0.5), (1, 0.5), (2, 1.0), (5, 8.0), (u32::MAX, 10.0)] {
            let pause = Backoff::before_rerun(losses);
            assert!((pause.as_secs_f64() / mean - 1.0).abs() < 0.34, "{pause:?} for {mean} s");
        }
    }

    #[test]
    fn two_backoffs_do_not_keep_in_step() {
        assert!(HashSet::from([pauses(), pauses()]).len() == 2);
    }
}
