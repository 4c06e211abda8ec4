//! Running turns: the agent API, the queue, the log that turns write and subscribers follow, and recovery.

mod agents;
mod answer;
mod api;
mod ask;
mod attempt;
mod change_poller;
mod children;
mod clock;
mod conversation;
mod damage_handler;
mod driver;
mod dyn_agent;
mod end;
mod intake;
mod lease;
mod limits;
mod log;
mod memory;
mod queue;
mod quota;
mod replica;
mod retry;
mod status;
mod steps;
mod sweeper;
#[cfg(test)]
mod tests;
mod verify;
pub(crate) mod worker_slots;

pub use agents::Overlap;
pub use api::{
    Abandoned, AbandonedStep, Agent, AgentResult, ArtifactStream, Call, FileStream, Incoming,
    Outcome, ProtocolError, Question, Step, StepError, StepTry, Stopped, TaskHandle, Turn,
};

pub(crate) use agents::*;
pub(crate) use attempt::GRACE;
pub(crate) use change_poller::ChangePoller;
pub(crate) use clock::clock;
pub(crate) use damage_handler::DamageHandler;
pub(crate) use driver::queue_drained_turns;
pub(crate) use dyn_agent::DynAgent;
pub(crate) use end::cancel;
#[cfg(feature = "admin")]
pub(crate) use end::stop_for_purge;
pub(crate) use intake::{Delivery, Intake, Started, check_context};
pub(crate) use lease::LeaseRenewer;
pub use limits::Limit;
pub(crate) use limits::LimitBroker;
pub(crate) use log::*;
pub(crate) use queue::{Capacity, Dispatcher, count_stored_messages};
pub(crate) use quota::{Quota, QuotaPermit};
pub(crate) use replica::{DueWebhook, Replica, ReplicaLimits};
#[cfg(feature = "admin")]
pub(crate) use retry::{Retried, RetryFrom, retry};
pub(crate) use status::StatusReporter;
#[cfg(feature = "admin")]
pub(crate) use status::{AgentStatus, ReplicaStatus};
pub(crate) use steps::{Next, OpenStep, RunningTry, StepOutcome, TryPlace};
pub(crate) use sweeper::Sweeper;
pub use verify::Verification;
