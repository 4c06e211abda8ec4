//! Sending a schedule's message.

use std::sync::Arc;

use prost::Message as _;
use uuid::Uuid;

use super::caller::Target;
use super::{Caller, Tasks, WebhookStyle};
use crate::basics::budget::MemoryWait;
use crate::error::{Error, Result};
use crate::proto::SendMessageRequest;
use crate::runtime::{COPIES_IN_A_TURN, Delivery, Intake};
use crate::task::Tick;

impl Tasks {
    /// Makes a tick's task under its caller's checks and limits, and returns its id once it is stored.
    /// The error is transient if the schedule has changed since the tick's version.
    pub(crate) async fn send_tick(
        &self,
        caller: Arc<str>,
        request: SendMessageRequest,
        tick: Tick,
    ) -> Result<Uuid> {
        let size = request.encoded_len();
        if size > self.size_limit {
            return Err(Error::too_large("request", self.size_limit));
        }
        let caller = Caller::new(caller);
        let target = self.target(&caller, &request.tenant).await?;
        let (mut request, _) =
            self.check_send(&caller, &target, request, &WebhookStyle::DEFAULT).await?;
        request.tick = Some(tick.into());
        // The tick rules repeats out. The key only finds this write if the store's answer is lost.
        request.dedupe_key = Some(Uuid::now_v7().into());
        let mut reserved = self.replica.reader.budget.open(&caller.name);
        reserved.resize(COPIES_IN_A_TURN * size, MemoryWait::Brief).await?;
        let Target { agent, scope } = target;
        let intake = Intake { replica: &self.replica, agent: &agent };
        let sent =
            intake.send(scope, request, Delivery::Immediate, self.dedupe.window, reserved, true);
        Ok(sent.await?.task)
    }
}
