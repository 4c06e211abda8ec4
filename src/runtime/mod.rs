//! Running turns: the agent API, the log that turns write and subscribers follow, and recovery.

mod admission;
mod agent_table;
mod api;
mod attempt;
mod capacity;
mod children;
mod damage_handler;
mod driver;
mod end;
mod log;
mod quota;
mod replicas;
mod rescuer;
mod runner;
mod scheduler;
mod start;
mod sweeper;
#[cfg(test)]
mod tests;
mod verify;
mod work_stealer;

pub use api::{
    Abandoned, Agent, AgentResult, ArtifactStream, Call, FileStream, Incoming, Outcome, Stopped,
    TaskHandle, Turn,
};

pub(crate) use agent_table::AgentTable;
pub(crate) use api::DynAgent;
pub(crate) use attempt::GRACE;
pub(crate) use capacity::Capacity;
pub(crate) use children::Callee;
pub(crate) use damage_handler::DamageHandler;
pub(crate) use log::*;
pub(crate) use quota::{Quota, QuotaPermit};
pub(crate) use replicas::{ChangePoller, LeaseRenewer};
pub(crate) use rescuer::Rescuer;
pub(crate) use runner::{AgentRunner, Rules, Turns};
pub(crate) use scheduler::Scheduler;
pub(crate) use start::{Delivery, Started, check_context};
pub(crate) use sweeper::Sweeper;
pub use verify::Verification;
pub(crate) use work_stealer::WorkStealer;
