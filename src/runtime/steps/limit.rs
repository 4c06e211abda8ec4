//! A try's wait for its step's shared limit.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::State;
use crate::runtime::Stopped;
use crate::runtime::attempt::Attempt;
use crate::runtime::limits::LimitPermit;
use crate::task::StepCall;

/// A turn lends its slot once a try has waited this long, so that it keeps no other caller's turn from running.
const LONG_WAIT: Duration = Duration::from_millis(250);

impl Attempt {
    /// Waits until a try of the step may start. A step without a limit needs no permit.
    pub(super) async fn pass_limit(
        &self,
        call: &StepCall,
        step: u32,
    ) -> Result<Option<Arc<LimitPermit>>, Stopped> {
        if call.limit.is_empty() {
            return Ok(None);
        }
        let writer = &self.turn.writer;
        let caller = writer.scope.caller.clone();
        let around = self.step_state().permit_around(call);
        let mut acquired = pin!(writer.replica.limits.acquire(&call.limit, caller, around));
        let permit = match timeout(LONG_WAIT, &mut acquired).await {
            Ok(permit) => permit,
            Err(_) => {
                let _loan = self.lend_slot().await;
                acquired.await
            }
        };
        let permit = Arc::new(permit.ok_or_else(|| self.stopped())?);
        self.step_state().permits.insert(step, Arc::downgrade(&permit));
        Ok(Some(permit))
    }
}

impl State {
    /// The permit of the nearest step around the call that runs under the same limit.
    fn permit_around(&self, call: &StepCall) -> Option<Arc<LimitPermit>> {
        let mut number = call.parent;
        loop {
            let step = self.ledger.get(number)?;
            let permit = self.permits.get(&number).filter(|_| step.limit == call.limit);
            if let Some(permit) = permit.and_then(|permit| permit.upgrade()) {
                return Some(permit);
            }
            number = step.parent;
        }
    }
}
