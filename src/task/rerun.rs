//! What decides whether, and how, a turn that was cut short runs again.

/// What a turn's lost attempts have left on its record. A new turn, and each wake, starts with none.
///
/// This is apart from the attempt's number, which rises with every rerun.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Losses {
    /// How many lost attempts are held against the agent's limit.
    pub(crate) counted: u32,
    /// The turn was on a worker that was lost, and may have been the cause.
    pub(crate) is_suspect: bool,
}

/// Why an attempt was cut short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interruption {
    /// Its server was told to stop.
    Drain,
    /// Its server has died, or its agent has given the attempt up.
    Crash,
    /// Its worker was lost. It `is_excused` if that is put down to another turn.
    WorkerLost { is_excused: bool },
}

/// The terms on which a turn's agent runs it again.
#[derive(Clone, Copy)]
pub(crate) struct Rerun {
    pub(crate) max_attempts: u32,
    /// The agent carries on with work that went on elsewhere, and so needs no attempt left.
    pub(crate) rejoins: bool,
    /// The turn will have to wait for a worker, and clients are to see that.
    pub(crate) awaits_worker: bool,
}

impl Losses {
    /// The record after one more attempt was cut short.
    pub(super) fn after(self, cause: Interruption) -> Self {
        let is_counted =
            matches!(cause, Interruption::Crash | Interruption::WorkerLost { is_excused: false });
        Self {
            counted: self.counted.saturating_add(is_counted.into()),
            is_suspect: self.is_suspect || matches!(cause, Interruption::WorkerLost { .. }),
        }
    }
}
