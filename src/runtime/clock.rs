//! The time as the store records it: in microseconds since 1970.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The system's time.
pub(crate) fn clock() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

/// The system's time after `delay`.
pub(super) fn clock_after(delay: Duration) -> i64 {
    clock().saturating_add(i64::try_from(delay.as_micros()).unwrap_or(i64::MAX))
}

/// Gives the time, but never the same twice, so that it orders one replica's statuses and turns.
#[derive(Default)]
pub(crate) struct Stamps(AtomicI64);

impl Stamps {
    pub(crate) fn next(&self) -> i64 {
        let clock = clock();
        let next = |last| Some(next_stamp(last, clock));
        let (Ok(last) | Err(last)) =
            self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
        next_stamp(last, clock)
    }
}

/// Stamps keep rising while the clock catches up with a small step back. After a step of more than
/// a minute they follow the clock, which was probably wrong before.
fn next_stamp(last: i64, clock: i64) -> i64 {
    if (0..60_000_000).contains(&(last - clock)) { last + 1 } else { clock }
}

#[cfg(test)]
mod tests {
    use super::next_stamp;

    #[test]
    fn stamps_rise_through_a_small_step_back_and_follow_a_large_one() {
        let now = 1_800_000_000_000_000;
        let year = 365 * 86_400_000_000;
        assert_eq!(next_stamp(now - 5, now), now);
        assert_eq!(next_stamp(now, now), now + 1);
        assert_eq!(next_stamp(now + 1_000_000, now), now + 1_000_001);
        assert_eq!(next_stamp(now + year, now), now);
    }
}
