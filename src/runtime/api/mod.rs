//! The agent API: what an agent is given, and what it can do.

mod agent;
mod children;
mod file;
mod handle;
mod incoming;
mod lookups;
mod protocol_error;
mod turn;
mod undo;

pub use agent::{Abandoned, Agent, AgentResult, Outcome, Stopped};
pub use children::Call;
pub use file::FileStream;
pub use handle::{ArtifactStream, TaskHandle};
pub use incoming::Incoming;
pub use protocol_error::ProtocolError;
pub use turn::Turn;

pub(super) use agent::Ending;
