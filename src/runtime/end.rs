//! Ending a task from outside its turn, on whichever replica that runs: by a cancel, for damage or
//! for a purge.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use uuid::Uuid;

use super::intake::{RACE_RETRIES, contended};
use super::{Abandoned, DAMAGED, Replica, ServedAgent, Staged, TaskWriter};
use crate::basics::allowance::Allowance;
use crate::basics::supervise::catch_panic;
use crate::error::{BoxError, Error, Kind, Result, chain};
use crate::proto::TaskState;
use crate::store::{Head, Scope};
use crate::task::{Input, StopReason, TurnRequest};

/// How long an agent has to call off work that goes on elsewhere.
const ABANDON_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq)]
enum Cause {
    Cancel,
    /// A later message interrupts this one, which may not have become a task.
    Interrupt(Arc<TurnRequest>),
    Damage,
    /// A purge cancels tasks. This is for a message that its agent has not yet decided on.
    #[cfg(feature = "admin")]
    Purge,
}

impl Cause {
    fn input(&self) -> Input {
        match self {
            Self::Cancel => Input::Cancel,
            Self::Interrupt(request) => Input::Interrupt(request.clone()),
            Self::Damage => Input::Fail(StopReason::Failed, DAMAGED.into()),
            #[cfg(feature = "admin")]
            Self::Purge => {
                Input::Fail(StopReason::Canceled, "An operator erased the message.".into())
            }
        }
    }
}

/// Returns the head of the canceled task.
pub(crate) async fn cancel(replica: &Arc<Replica>, scope: Scope, task: Uuid) -> Result<Head> {
    replica.health().check_writable()?;
    // It runs in a task of its own, so that a client who leaves cannot stop it half way.
    let shared = replica.clone();
    let ending = async move { end(&shared, &scope, task, Cause::Cancel).await };
    let ended = replica.health().unless_down(replica.shutdown.tracker.spawn(ending)).await?;
    let head = ended.map_err(Error::internal)??;
    if head.at.state != TaskState::Canceled {
        let state = head.at.state.as_str_name();
        return Err(
            Kind::TaskNotCancelable.because(format!("the task has already ended in {state}"))
        );
    }
    // The head may be that of an earlier try through another replica, which was never acknowledged.
    if let Some(shared) = replica.store.shared() {
        shared.confirm(task).await?;
    }
    Ok(head)
}

/// Makes a canceled task of a message that its agent has not yet decided on.
pub(super) async fn cancel_undecided(replica: &Arc<Replica>, head: &Head) -> Result<Head> {
    let _tracked = replica.shutdown.tracker.token();
    let (request, _reserved) = match replica.reader.request(&head.scope, head.id).await {
        Ok(read) => read,
        // The request goes with the turn, which may have ended by itself.
        Err(error) => {
            return replica.store.head(head.id).await?.filter(Head::has_ended).ok_or(error);
        }
    };
    let ending = end(replica, &head.scope, head.id, Cause::Interrupt(request));
    replica.health().unless_down(ending).await?
}

pub(super) async fn fail_damaged(replica: &Arc<Replica>, head: &Head) -> Result<Head> {
    end(replica, &head.scope, head.id, Cause::Damage).await
}

/// Stops the turn of a message that has not become a task, so that it can save nothing.
#[cfg(feature = "admin")]
pub(crate) async fn stop_for_purge(replica: &Arc<Replica>, head: &Head) -> Result<()> {
    replica.health().check_writable()?;
    replica.health().unless_down(end(replica, &head.scope, head.id, Cause::Purge)).await?.map(drop)
}

/// Applies the cause's input until the stored task or message has ended, whoever ended it, and
/// returns its head.
async fn end(replica: &Arc<Replica>, scope: &Scope, task: Uuid, cause: Cause) -> Result<Head> {
    for tries in 0..=RACE_RETRIES {
        let mut head = match cause {
            #[cfg(feature = "admin")]
            Cause::Purge => replica.store.head(task).await?.ok_or_else(Error::task_not_found)?,
            Cause::Interrupt(_) => {
                replica.store.head(task).await?.ok_or_else(Error::task_not_found)?
            }
            _ => replica.reader.head(scope, task).await?,
        };
        if head.has_ended() {
            return Ok(head);
        }
        // A replica that writes without pause would win every race, so its task is seized first.
        let store = &replica.store;
        let elsewhere = head.owner().is_some_and(|owner| owner != store.replica());
        if let Some(shared) = store.shared().filter(|_| tries > 0 && elsewhere) {
            let seized = shared.seize(task, cause != Cause::Damage).await;
            let Some(seized) = seized.inspect_err(|_| replica.request_rescan())? else {
                continue;
            };
            head = seized;
        }
        // If the input is refused, another ending is on its way to the store. Either is awaited.
        let writer = TaskWriter::for_task(replica, head);
        if let Ok((_, true)) = writer.apply(None, cause.input(), Staged::default()) {
            match replica.agents.get(&scope.agent) {
                Some(agent) => abandon(agent, writer.clone()),
                None => {
                    tracing::warn!(%task, "the task's agent is not here, so work that it began elsewhere is not called off")
                }
            }
        }
        replica.writer.active(task).unwrap_or(writer).flushed().await;
    }
    Err(contended())
}

/// Tells the agent that the server has ended a task, if and when that ending is committed.
pub(super) fn abandon(agent: Arc<ServedAgent>, writer: Arc<TaskWriter>) {
    let replica = writer.replica.clone();
    let told = async move {
        let halt = &writer.replica.shutdown.halt;
        if let Some(Err(error)) = halt.run_until_cancelled(tell_agent(&agent, &writer)).await {
            let task = writer.id;
            let cause = chain(&*error);
            tracing::warn!(%task, cause, "the agent could not call its work off");
        }
    };
    // The runtime is named, since an agent can fail its task from a thread of its own.
    replica.shutdown.tracker.spawn_on(told, &replica.runtime);
}

async fn tell_agent(agent: &ServedAgent, writer: &Arc<TaskWriter>) -> Result<(), BoxError> {
    if !writer.flushed().await {
        return Ok(());
    }
    let allowance = Allowance::new(writer.replica.reader.budget.open(&writer.scope.caller));
    let stored = || writer.replica.reader.checkpoint(writer.id);
    let checkpoint = match writer.replica.reader.private_json(&allowance, stored).await? {
        Some(text) => Some(writer.replica.reader.parse(text, &allowance).await?),
        None => None,
    };
    let task_id = writer.id.to_string();
    let task =
        Abandoned { task_id, checkpoint, writer: writer.clone(), allowance: allowance.another() };
    timeout(ABANDON_TIMEOUT, catch_panic(agent.code.abandon(task))).await??
}
