//! What one shared limit allows.

use std::time::Duration;

use crate::error::SetupError;
use crate::task::check_name;

const LONGEST_PERIOD: Duration = Duration::from_secs(366 * 86_400);

/// Bounds the tries of the steps that [name it](crate::Step::limit), on all replicas together.
///
/// ```
/// # use std::time::Duration;
/// # use a2ad::{Limit, Server};
/// let openai = Limit::new().concurrency(10).rate(500, Duration::from_secs(60));
/// let builder = Server::builder().limit("openai", openai);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Limit {
    pub(super) concurrency: Option<u32>,
    rate: Option<(u32, Duration)>,
}

impl Limit {
    /// A limit that still needs a concurrency, a rate or both.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tries that run at once.
    pub fn concurrency(self, tries: u32) -> Self {
        Self { concurrency: Some(tries), ..self }
    }

    /// The most tries that start in any `period`. Their starts are spaced evenly.
    pub fn rate(self, tries: u32, period: Duration) -> Self {
        Self { rate: Some((tries, period)), ..self }
    }

    pub(crate) fn check(&self, name: &str) -> Result<(), SetupError> {
        let problem = match (self.concurrency, self.rate) {
            _ if check_name("limit", name).is_err() => "needs a short name that is not empty",
            (None, None) => "needs a concurrency, a rate or both",
            (Some(0), _) => "needs a concurrency of more than 0",
            (_, Some((0, _))) => "needs a rate of more than 0",
            (_, Some((_, period))) if period.is_zero() || period > LONGEST_PERIOD => {
                "needs a rate whose period is more than 0 and at most a year"
            }
            _ => return Ok(()),
        };
        Err(SetupError::new(format!("the limit {name:?} {problem}")))
    }

    /// The least time between two starts in microseconds, rounded up.
    pub(super) fn spacing(&self) -> Option<i64> {
        self.rate.map(|(tries, period)| period.as_nanos().div_ceil(u128::from(tries) * 1000) as i64)
    }
}
