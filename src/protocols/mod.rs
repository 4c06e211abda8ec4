//! The protocols of the main port. Each is a set of routes and an encoder over the task API, and has
//! no rule about tasks of its own. Only the router knows them all.

mod a2a;
mod a2a_v0_3;
mod router;
mod workers;

pub use a2a::GrpcService;
#[cfg(feature = "jwt")]
pub use a2a::SigningKey;
pub(crate) use a2a::{CardBinding, Publisher};
pub(crate) use router::{Protocols, Router, is_agent_name, webhook_encoder};
pub(crate) use workers::serve_worker;
