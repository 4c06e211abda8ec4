//! Sums of usage.
//!
//! Each call to a model is a row of its task. Once the task is gone, and no link names it as a child,
//! its rows are folded into hourly totals. Both happen in one transaction, so each call is always in
//! exactly one of the two tables.

/// Which usage to sum, and what to keep apart.
#[derive(Clone, Debug)]
pub(crate) struct UsageQuery {
    /// The first stamp that counts, and the first that does not. A total has that of its hour's start.
    pub(crate) period: std::ops::Range<i64>,
    pub(crate) agent: Option<String>,
    pub(crate) caller: Option<String>,
    /// The length of the intervals to keep apart, which is a number of whole hours in microseconds.
    pub(crate) interval: Option<i64>,
    pub(crate) by_caller: bool,
    pub(crate) by_agent: bool,
    pub(crate) by_model: bool,
    pub(crate) limit: i64,
}

impl UsageQuery {
    /// One sum of everything.
    pub(crate) const ALL: Self = Self {
        period: i64::MIN..i64::MAX,
        agent: None,
        caller: None,
        interval: None,
        by_caller: false,
        by_agent: false,
        by_model: false,
        limit: 1,
    };
}

/// What the sum is not grouped by is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct UsageSum {
    /// The start of the interval.
    pub(crate) stamp: Option<i64>,
    pub(crate) caller: Option<String>,
    pub(crate) agent: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) calls: i64,
    pub(crate) input_tokens: i64,
    pub(crate) output_tokens: i64,
}
