//! The trait that an agent implements, and what it returns.

use std::time::Duration;

use super::{Abandoned, Turn};
use crate::error::BoxError;
use crate::proto::AgentCard;
use crate::runtime::StopSignal;
use crate::task::{StopReason, Wait};

/// How a turn ends. An error fails the task with a plain message, and its text goes to the log.
pub type AgentResult = Result<Outcome, BoxError>;

/// The code that does the thinking. Any `async fn(Turn) -> AgentResult` is one.
pub trait Agent: Send + Sync + 'static {
    /// Handles one message: replies to it, or accepts it and works on the task.
    ///
    /// Once the turn is over, by its outcome or from outside, the future has three seconds before it is dropped.
    fn run(&self, turn: Turn) -> impl Future<Output = AgentResult> + Send;

    /// What the agent says of itself: its name, skills, modes and extensions. The server fills in
    /// the rest. It asks until it gets an answer, and calls get UNAVAILABLE until then.
    fn card(&self) -> impl Future<Output = Result<AgentCard, BoxError>> + Send {
        async { Ok(AgentCard::default()) }
    }

    /// How long the server may use a card before it asks for it again. By default it asks only once.
    fn card_max_age(&self) -> Option<Duration> {
        None
    }

    /// Whether the agent itself judges what it can read. If so, the input modes of its card are only
    /// advertised, and the server enforces none but those in the [configuration](crate::AgentConfig::card).
    fn judges_input_modes(&self) -> bool {
        false
    }

    /// Whether every turn is safe to run again from the top. If not, a turn that a crash cuts short runs
    /// again only once it has begun a [step](crate::TaskHandle::step) or saved a checkpoint.
    fn is_resumable(&self) -> bool {
        false
    }

    /// Whether each turn is handed the memory unasked, so that only its end shows whether it was used. Until
    /// that is known, the turns of a conversation then wait for each other for longer.
    fn hides_memory_reads(&self) -> bool {
        false
    }

    /// Whether running a turn again from a checkpoint repeats no side effect. If so, a turn that
    /// has a checkpoint is carried on after a crash however many attempts it has used.
    fn rejoins(&self) -> bool {
        false
    }

    /// Whether the agent looks at the history or the artifacts of [`Incoming::task`](crate::Incoming::task).
    /// If not, that has neither, and a late turn of a long conversation costs what an early one does.
    fn reads_past(&self) -> bool {
        true
    }

    /// Whether a conversation's turns depend on each other through its [memory](crate::Incoming::memory), so
    /// that they are queued unless [`overlap`](crate::AgentConfig::overlap) is set. By default the
    /// server learns this from what the turns do.
    fn uses_memory(&self) -> Option<bool> {
        None
    }

    /// How many turns run at once on each replica, unless the
    /// [configuration](crate::AgentConfig::concurrency) says otherwise.
    fn concurrency(&self) -> usize {
        10_000
    }

    /// Calls off work that goes on elsewhere, once the server itself has ended a task: by a cancel,
    /// a timeout or any other failure. A crash can cut it short.
    fn abandon(&self, task: Abandoned) -> impl Future<Output = Result<(), BoxError>> + Send {
        drop(task);
        async { Ok(()) }
    }
}

impl<F, Fut> Agent for F
where
    F: Fn(Turn) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = AgentResult> + Send,
{
    fn run(&self, turn: Turn) -> impl Future<Output = AgentResult> + Send {
        self(turn)
    }
}

/// Proof that a turn was given an ending. Only [`Turn`] and [`TaskHandle`](super::TaskHandle)
/// make one, by methods that use them up.
#[derive(Debug)]
#[must_use = "return the outcome from the agent"]
pub struct Outcome(pub(in crate::runtime) Ending);

#[derive(Debug)]
pub(in crate::runtime) enum Ending {
    /// The last event is already queued, or the turn had been stopped.
    Written,
    Unavailable(String),
    /// If there is a task, it goes to the state `then`.
    Refused {
        refusal: Box<crate::task::Refusal>,
        then: crate::proto::TaskState,
    },
    Ask {
        question: Box<super::Question>,
        checkpoint: Option<Vec<u8>>,
    },
    Park {
        wait: Wait,
        checkpoint: Option<Vec<u8>>,
    },
}

/// The turn is over and can write no more. [`reason`](Self::reason) says why.
#[derive(Debug, thiserror::Error)]
#[error("the turn was stopped: {reason}")]
#[non_exhaustive]
pub struct Stopped {
    reason: StopReason,
}

impl Stopped {
    /// Why the turn was stopped.
    pub fn reason(&self) -> StopReason {
        self.reason
    }

    pub(in crate::runtime) fn by(signal: &StopSignal) -> Self {
        Self { reason: signal.reason().unwrap_or(StopReason::Superseded) }
    }
}
