//! Where an unfinished turn is, as the store records it.

/// These numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// It waits for a slot. It has an owner only for the moment between being acquired and starting.
    Queued = 1,
    /// Its owner is running an attempt.
    Running = 2,
    /// It has no owner, and is queued at its due time, or when its children have news.
    Parked = 3,
    /// Its owner has taken it from another replica in order to cancel it.
    Canceling = 4,
}

impl Phase {
    pub(crate) fn numbered(number: i32) -> Option<Self> {
        let all = [Self::Queued, Self::Running, Self::Parked, Self::Canceling];
        all.into_iter().find(|phase| *phase as i32 == number)
    }
}
