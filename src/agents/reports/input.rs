//! What every outside agent is told of its turn.

use serde::{Serialize, Serializer};

use crate::proto::{Message, Struct, Task};
use crate::{Incoming, JsonText, Stopped, WokenBy};

/// A turn's input. It prints as the keys of a program's input line, apart from the checkpoint and the
/// memory, which are text already.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::agents) struct TurnInput<'a> {
    pub(in crate::agents) message: &'a Message,
    pub(in crate::agents) task_id: &'a str,
    pub(in crate::agents) context_id: &'a str,
    pub(in crate::agents) caller: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(in crate::agents) answered_by: Option<&'a str>,
    pub(in crate::agents) attempt: u32,
    pub(in crate::agents) wakes: u32,
    pub(in crate::agents) message_position: u64,
    #[serde(serialize_with = "print_metadata")]
    pub(in crate::agents) metadata: Option<&'a Struct>,
    pub(in crate::agents) accepted_output_modes: &'a [String],
    pub(in crate::agents) extensions: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(in crate::agents) task: Option<&'a Task>,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "print_woken_by")]
    pub(in crate::agents) woken_by: Option<WokenBy>,
    #[serde(skip)]
    pub(in crate::agents) checkpoint: Option<&'a JsonText>,
    #[serde(skip)]
    pub(in crate::agents) memory: Option<JsonText>,
}

impl<'a> TurnInput<'a> {
    pub(in crate::agents) async fn read(turn: &'a Incoming) -> Result<Self, Stopped> {
        let memory = turn.memory_for_input().await?;
        Ok(Self {
            message: turn.message(),
            task_id: turn.task_id(),
            context_id: turn.context_id(),
            caller: turn.caller(),
            answered_by: turn.answered_by(),
            attempt: turn.attempt(),
            wakes: turn.wakes(),
            message_position: turn.message_position(),
            metadata: turn.metadata(),
            accepted_output_modes: turn.accepted_output_modes(),
            extensions: turn.extensions(),
            task: turn.task(),
            woken_by: turn.woken_by(),
            checkpoint: turn.checkpoint_text(),
            memory,
        })
    }
}

fn print_metadata<S: Serializer>(metadata: &Option<&Struct>, out: S) -> Result<S::Ok, S::Error> {
    metadata.unwrap_or(&Struct::default()).serialize(out)
}

fn print_woken_by<S: Serializer>(woken_by: &Option<WokenBy>, out: S) -> Result<S::Ok, S::Error> {
    let name = woken_by.map(|it| match it {
        WokenBy::Children => "children",
        WokenBy::Timer => "timer",
        WokenBy::Timeout => "timeout",
    });
    name.serialize(out)
}
