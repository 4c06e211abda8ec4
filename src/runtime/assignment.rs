//! What is stored so that any replica can run a turn or call a webhook.
//! The protobuf encoding of these types is the stored format.

use prost::Message as _;

use super::log::Draft;
use crate::error::Result;
use crate::proto::{Message, Struct, TaskPushNotificationConfig, TaskState};
use crate::task::Change;
use crate::trace::Trace;

/// The request that a turn works on.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Assignment {
    #[prost(message, required, tag = "1")]
    pub(crate) message: Message,
    #[prost(message, optional, tag = "2")]
    pub(crate) metadata: Option<Struct>,
    #[prost(string, repeated, tag = "3")]
    pub(crate) accepted_output_modes: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    pub(crate) extensions: Vec<String>,
    #[prost(message, required, tag = "5")]
    pub(crate) trace: Trace,
    #[prost(message, optional, boxed, tag = "6")]
    pub(crate) webhook: Option<Box<TaskPushNotificationConfig>>,
    /// The interrupted state that the message answers; unspecified for a task's first message.
    #[prost(enumeration = "TaskState", tag = "7")]
    pub(crate) answers: i32,
    /// The message's key, when repeats are recognised.
    #[prost(bytes = "vec", optional, tag = "8")]
    pub(crate) receipt: Option<Vec<u8>>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Webhook {
    #[prost(message, required, tag = "1")]
    pub(crate) config: TaskPushNotificationConfig,
    /// The trace of the call that registered it.
    #[prost(message, required, tag = "2")]
    pub(crate) trace: Trace,
}

impl Assignment {
    /// Makes the message a submitted task, unless the draft already is one.
    pub(super) fn ensure_task(&self, draft: &mut Draft) -> Result<()> {
        if draft.progress.at.seq == 0 {
            draft.push(Change::Create(self.message.clone().into()))?;
            self.add_webhook(draft, 0);
        }
        Ok(())
    }

    pub(super) fn add_webhook(&self, draft: &mut Draft, cursor: i64) {
        if let Some(config) = self.webhook.as_deref() {
            let config = TaskPushNotificationConfig {
                task_id: draft.progress.task_id.clone(),
                ..config.clone()
            };
            let id = config.id.clone();
            draft.add_hook(
                id,
                Webhook { config, trace: self.trace.clone() }.encode_to_vec(),
                cursor,
            );
        }
    }
}
