//! The A2A (Agent2Agent) task server that never loses a task.
//!
//! You write the [`Agent`]. The [`Server`] does the protocol over gRPC, JSON-RPC and REST, the
//! lifecycle of tasks, storage, streaming, webhooks, recovery and access.
//!
//! ```no_run
#![doc = include_str!("../examples/shout.rs")]
//! ```
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cli` (default) | The `a2ad` binary, and all of the below |
//! | `admin` | The admin port: a gRPC service and a web console for operators |
//! | `postgres` | Replicas that share a PostgreSQL database |
//! | `schedules` | Tasks that start at set times |
//! | `tls` | TLS and mutual TLS on the listener |
//! | `jwt` | Callers identified by JSON Web Tokens, and signed cards |
//! | `schema` | Answers checked against the JSON Schema of their [`Question`] |
//! | `upstream` | The agent that fronts another A2A server |
//! | `otel` | Spans joined to the caller's OpenTelemetry trace |
//!
//! Logs go through `tracing` and measurements through `metrics`. Install a subscriber and a
//! recorder, if you want them, before building the server.

#[cfg(feature = "admin")]
mod admin;
pub mod agents;
mod auth;
mod basics;
mod error;
pub mod proto;
mod protocols;
mod push;
mod runtime;
#[cfg(feature = "schedules")]
mod schedules;
mod server;
mod store;
mod task;
mod tasks;
mod transport;

pub use auth::Auth;
pub use basics::allowance::Allowance;
pub use error::{BoxError, SetupError};
pub use proto::json_text::JsonText;
pub use protocols::GrpcService;
#[cfg(feature = "jwt")]
pub use protocols::SigningKey;
pub use runtime::{
    Abandoned, AbandonedStep, Agent, AgentResult, ArtifactStream, Call, FileStream, Incoming,
    Limit, Outcome, Overlap, ProtocolError, Question, Step, StepError, StepTry, Stopped,
    TaskHandle, Turn, Verification,
};
#[cfg(feature = "schedules")]
pub use schedules::Schedule;
#[cfg(feature = "tls")]
pub use server::Tls;
pub use server::{AgentConfig, Builder, Reloader, Server};
pub use store::Storage;
pub use task::{StopReason, Wait, WokenBy};
