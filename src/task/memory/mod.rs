//! A conversation's memory as text: what a turn changed in it, and how two turns' changes are merged.

mod change;
mod merge;
#[cfg(test)]
mod tests;
mod text;

pub(crate) use change::{MemoryChange, replay_changes};
pub(crate) use merge::merge_memories;
