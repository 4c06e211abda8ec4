//! Why a turn has stopped.

use std::fmt;

/// Why a turn can write no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// A client canceled the task.
    Canceled,
    /// The turn ran past its [timeout](crate::AgentConfig::timeout), and the task failed.
    TimedOut,
    /// The task goes on without this run: the client sent another message, or this server lost
    /// the task and it is being recovered.
    Superseded,
    /// The server is shutting down, and the task will be recovered.
    Draining,
    /// The agent's output passed a size limit, and the task failed.
    OverLimit,
    /// The server failed the task for another reason, such as invalid output or damaged data.
    Failed,
    /// The agent ended the turn itself.
    Ended,
}

impl fmt::Display for StopReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Canceled => "canceled",
            Self::TimedOut => "timed out",
            Self::Superseded => "superseded",
            Self::Draining => "draining",
            Self::OverLimit => "over a limit",
            Self::Failed => "failed",
            Self::Ended => "ended",
        })
    }
}
