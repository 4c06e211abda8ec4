//! Reading checkpoints and memories for an agent, within the memory budget.

use serde_json::Value as Json;

use super::LogReader;
use crate::basics::allowance::Allowance;
use crate::basics::offload::{HEAVY_BYTES, compute_if};
use crate::error::Result;
use crate::proto::JsonText;
use crate::task::Weight;

/// A turn holds the text that it was given, and one copy on its way to a worker or back to the store.
const COPIES: usize = 2;

impl LogReader {
    /// The memory that a turn takes for some private JSON. What was stored must stay readable, so this
    /// is capped.
    pub(crate) fn charge_for(&self, json: &JsonText) -> usize {
        (COPIES * json.as_str().len()).min(self.budget.largest_buffer())
    }

    /// Reads private JSON, and charges it to `allowance`. Its size is known only once it has been read, so
    /// text that finds no room is dropped, and read again when there is some.
    pub(crate) async fn private_json<F: Future<Output = Result<Option<JsonText>>>>(
        &self,
        allowance: &Allowance,
        read: impl Fn() -> F,
    ) -> Result<Option<JsonText>> {
        loop {
            let json = read().await?;
            let need = json.as_ref().map_or(0, |json| self.charge_for(json));
            if allowance.try_resize(need).is_ok() {
                return Ok(json);
            }
            drop(json);
            allowance.wait_for(need).await?;
        }
    }

    /// Parses private JSON for an agent that asks for a value, once `allowance` has room for the tree too.
    pub(crate) async fn parse(&self, json: JsonText, allowance: &Allowance) -> Result<Json> {
        let text = json.as_str().as_bytes();
        let is_heavy = text.len() > HEAVY_BYTES;
        let weight = compute_if(is_heavy, || Weight::of_json(text)).await;
        let need = self.charge_for(&json) + weight.bytes();
        allowance.wait_for(need.min(self.budget.largest_buffer())).await?;
        Ok(compute_if(is_heavy, || json.to_value()).await)
    }
}
