//! The limits that steps share across replicas.

use super::driver::TurnDriver;
use crate::error::{Error, Result};

#[derive(Default)]
pub(crate) struct Limits;

/// A try's place under its limit, which is freed when this is dropped.
pub(super) struct LimitPermit;

impl Limits {
    /// Refuses a name that no limit has. The empty name stands for no limit.
    pub(super) fn check(&self, name: &str) -> Result<()> {
        if name.is_empty() {
            return Ok(());
        }
        Err(Error::invalid("limit", format!("the server has no limit named {name:?}")))
    }

    /// Waits until a try of the turn's step may start. Returns `None` if the turn is over.
    pub(super) async fn acquire(
        &self,
        _name: &str,
        _turn: &TurnDriver,
        _step: u32,
    ) -> Option<LimitPermit> {
        Some(LimitPermit)
    }
}
