//! How a retry's first message names the task that it retries.

use super::check;
use crate::proto::Message;

/// The key in the message's metadata.
pub(crate) const RETRY_KEY: &str = "a2ad/retryOf";

/// A retry of a retry refers to the last try alone, so that its references do not grow.
pub(crate) fn mark_retry(message: &mut Message, old_task: &str) {
    unmark_retry(message);
    if message.reference_task_ids.len() < check::MAX_REFERENCES {
        message.reference_task_ids.push(old_task.into());
    }
    message.metadata.get_or_insert_default().insert(RETRY_KEY, old_task);
}

pub(crate) fn unmark_retry(message: &mut Message) {
    let Some(metadata) = &mut message.metadata else { return };
    let Some(old_task) = metadata.get_str(RETRY_KEY) else { return };
    message.reference_task_ids.retain(|id| id != old_task);
    metadata.0.fields.remove(RETRY_KEY);
    message.metadata.take_if(|it| it.0.fields.is_empty());
}
