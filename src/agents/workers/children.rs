//! A worker's reports about children and waiting.

use prost::Message as _;
use tokio::task::JoinSet;

use super::pool::Assignment;
use crate::agents::forwarder::{Command, check_weight};
use crate::proto::Message;
use crate::proto::worker::{self, FromServer, SettledChild, wait};
use crate::task::{AwaitedChildren, Shape, Weight};
use crate::{BoxError, Call, TaskHandle, Wait};

/// How many `await_child` reports of one turn may be open at once.
const MAX_AWAITS: usize = 10_000;

pub(super) fn call(
    worker::Call { key, agent, message, detached }: worker::Call,
) -> Result<Command, String> {
    Ok(Command::Call(Call { key, agent, message: decode(&message)?, detached }.into()))
}

pub(super) fn answer(
    worker::ChildAnswer { key, message }: worker::ChildAnswer,
) -> Result<Command, String> {
    Ok(Command::Answer(key, decode(&message)?.into()))
}

fn decode(message: &[u8]) -> Result<Message, String> {
    check_weight(message.len(), || Weight::of_protobuf(Shape::Message, message))?;
    Message::decode(message).map_err(|cause| cause.to_string())
}

pub(super) fn wait(wait: worker::Wait) -> Result<Command, String> {
    let children = match wait::Children::try_from(wait.children).map_err(|it| it.to_string())? {
        wait::Children::Unspecified => AwaitedChildren::None,
        wait::Children::Any => AwaitedChildren::Any,
        wait::Children::All => AwaitedChildren::All,
    };
    Wait::parse(children, wait.seconds).map(Command::Wait)
}

/// Sends the worker a child once it has settled. The turn's later reports are handled meanwhile.
pub(super) fn await_child(
    assignment: &mut Assignment<'_>,
    task: &TaskHandle,
    key: String,
    awaits: &mut JoinSet<()>,
) -> Result<(), BoxError> {
    while awaits.try_join_next().is_some() {}
    if awaits.len() >= MAX_AWAITS {
        return Err(format!("the worker awaits more than {MAX_AWAITS} children at once").into());
    }
    assignment.lend();
    let worker = assignment.worker.clone();
    let turn = assignment.id;
    let settled = task.await_child(&key);
    awaits.spawn(async move {
        // If the turn is stopped instead, the worker is told that.
        if let Ok(task) = settled.await {
            let settled_children = vec![SettledChild { turn, key, task: Some(task) }];
            worker.answer(FromServer { settled_children, ..Default::default() }).await;
        }
    });
    Ok(())
}
