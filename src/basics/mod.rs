//! Small parts that any layer may use. None of them knows what a task is.

pub(crate) mod allowance;
pub(crate) mod backoff;
pub(crate) mod budget;
pub(crate) mod net;
pub(crate) mod offload;
pub(crate) mod outbound;
mod pipe;
pub(crate) mod supervise;
pub(crate) mod text_file;
pub(crate) mod trace;
pub(crate) mod watched_files;
