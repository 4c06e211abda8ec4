//! What a replica asks of the store under one shared limit, and what it is given.

use std::time::Duration;

/// How far ahead a rate's starts are given out, so that one write covers many at a high rate.
pub(crate) const START_HORIZON: Duration = Duration::from_millis(100);

/// All that a replica holds and wants of a limit. It replaces the one before, so a lost answer or
/// a failed call leaks nothing.
#[cfg_attr(not(feature = "postgres"), expect(dead_code, reason = "SQLite has no other replica"))]
pub(crate) struct LimitDemand {
    pub(crate) name: String,
    pub(crate) concurrency: Option<u32>,
    /// The least time between two starts, in microseconds.
    pub(crate) spacing: Option<i64>,
    /// The replica's time, for a store that has no clock of its own.
    pub(crate) now: i64,
    /// Rises with each demand, so that one which arrives late is ignored.
    pub(crate) sequence: i64,
    /// Whether the store may have anything else on record.
    pub(crate) has_changed: bool,
    /// Whether the places of replicas without a lease are free.
    pub(crate) frees_lost: bool,
    pub(crate) held: i64,
    /// The tries that need a place and a start.
    pub(crate) outer: Waiting,
    /// The tries that run in the place of a step around them, and need only a start.
    pub(crate) nested: Waiting,
}

#[cfg_attr(not(feature = "postgres"), expect(dead_code, reason = "SQLite has no other replica"))]
pub(crate) struct Waiting {
    pub(crate) tries: i64,
    /// For how many microseconds each of the next callers has gone unserved, longest first.
    pub(crate) unserved: Vec<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct LimitGrant {
    /// How many tries may start, with the limit's spacing between them.
    pub(crate) starts: i64,
    /// How many of those may take a place.
    pub(crate) places: i64,
    /// The microseconds until the rate allows the next start, even if none is given.
    pub(crate) delay: i64,
}
