//! The agent API: what an agent is given, and what it can do.

mod abandoned;
mod agent;
mod children;
mod file;
mod handle;
mod incoming;
mod lookups;
mod protocol_error;
mod question;
mod steps;
mod turn;
mod undo;

pub use abandoned::{Abandoned, AbandonedStep};
pub use agent::{Agent, AgentResult, Outcome, Stopped};
pub use children::Call;
pub use file::FileStream;
pub use handle::{ArtifactStream, TaskHandle};
pub use incoming::Incoming;
pub use protocol_error::ProtocolError;
pub use question::Question;
pub use steps::{Step, StepError, StepTry};
pub use turn::Turn;

pub(super) use agent::Ending;
