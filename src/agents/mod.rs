//! The agents that ship with a2ad. They drive their tasks through the public agent API.

mod demo;
mod diff;
mod forwarder;
mod process_group;
mod process_log;
mod program;
mod prose;
mod reports;
mod sailboat;
mod stop;
#[cfg(feature = "upstream")]
mod upstream;
mod workers;

pub use demo::Demo;
pub use program::Program;
#[cfg(feature = "upstream")]
pub use upstream::Upstream;
pub use workers::Workers;
