//! Tasks that start at set times. Every replica tries every tick, and the store lets one of them win.

mod schedule;
mod scheduler;
mod ticker;
mod timing;

pub(crate) use schedule::Plan;
pub use schedule::Schedule;
pub(crate) use scheduler::Scheduler;
#[cfg(feature = "admin")]
pub(crate) use ticker::Ticker;

/// The system's time, in seconds since 1970.
fn now() -> i64 {
    crate::runtime::clock() / 1_000_000
}
