//! The agents that a replica serves.

mod description;
mod habits;
mod modes;
mod served;
mod table;
mod worker_host;

pub(crate) use description::{Description, SEQUENCE_EXTENSION, fill_skills, overlay};
pub(crate) use habits::Habits;
pub use habits::Overlap;
pub(super) use habits::keep_sharing_habits;
pub(crate) use served::{Rules, ServedAgent, Standing};
pub(crate) use table::AgentTable;
pub(crate) use worker_host::{
    HostContext, LocalControl, NewWorker, Revoked, Suspect, WorkerHost, WorkerStatus,
};
