//! Task ids that hold their row's key, so that no index is needed to find a task.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use uuid::{Builder, Uuid};

/// A UUIDv7 has this many free bits between its version and its variant. They hold a counter.
const COUNTER_BITS: u32 = 12;
const COUNTER_MASK: u64 = (1 << COUNTER_BITS) - 1;

/// Returns an id's row key, made of its millisecond and counter. One file's ids sort as their keys
/// do.
pub(super) fn key(id: Uuid) -> i64 {
    let (high, _) = id.as_u64_pair();
    (((high >> 16) << COUNTER_BITS) | (high & COUNTER_MASK)) as i64
}

/// Returns the key of the context's founder: the task for which [`new_context_id`] made this id.
/// For an id that a client chose, the key need not belong to any task.
///
/// [`new_context_id`]: crate::store::new_context_id
pub(super) fn founder(context_id: &str) -> Option<i64> {
    Uuid::try_parse(context_id).ok().map(key)
}

/// Makes UUIDv7s whose keys only rise, even if the clock is set back.
pub(in crate::store) struct Keys(AtomicI64);

impl Keys {
    pub(in crate::store) const fn after(last: i64) -> Self {
        Self(AtomicI64::new(last))
    }

    pub(in crate::store) fn next_id(&self) -> Uuid {
        let millis = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        let random = Uuid::new_v4();
        // Counting from zero would tell a caller how many tasks others made in its millisecond.
        let start = i64::from(random.as_fields().1) & (COUNTER_MASK / 2) as i64;
        self.0.fetch_max((millis as i64) << COUNTER_BITS | start, Ordering::Relaxed);
        let key = self.0.fetch_add(1, Ordering::Relaxed) as u64 + 1;
        let mut rest = [0; 10];
        rest[..2].copy_from_slice(&((key & COUNTER_MASK) as u16).to_be_bytes());
        rest[2..].copy_from_slice(&random.as_bytes()[8..]);
        Builder::from_unix_timestamp_millis(key >> COUNTER_BITS, &rest).into_uuid()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_a_uuid_v7_of_its_moment() {
        let millis = |id: Uuid| key(id) >> COUNTER_BITS;
        let before = Uuid::now_v7();
        let id = Keys::after(0).next_id();
        let after = Uuid::now_v7();
        assert_eq!((id.get_version_num(), id.get_variant()), (7, uuid::Variant::RFC4122));
        assert!((millis(before)..=millis(after)).contains(&millis(id)));
    }

    #[test]
    fn the_counter_does_not_count_from_zero() {
        let first = || key(Keys::after(0).next_id()) as u64 & COUNTER_MASK;
        assert!((0..100).any(|_| first() > 100));
    }

    #[test]
    fn keys_and_ids_rise_together_when_the_counter_runs_over() {
        let last = key(Uuid::now_v7()) * 2;
        let keys = Keys::after(last);
        let ids: Vec<_> = (0..10_000).map(|_| keys.next_id()).collect();
        assert!(ids.is_sorted());
        assert!(ids.into_iter().map(key).eq(last + 1..=last + 10_000));
    }
}
