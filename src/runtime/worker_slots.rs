//! What the host of an agent's workers asks of the runtime, since its slots come and go with them and
//! its turns share their connections. No other agent needs that, so this is no part of the agent API.

use super::api::Ending;
use super::driver::TurnDriver;
use super::{Incoming, Outcome, Staged, Suspect, Turn};
use crate::basics::backoff::Backoff;
use crate::task::{Input, Phase};

/// Gives a turn back without using up its attempt, since the worker that had its slot is gone.
pub(crate) fn requeue(turn: Turn) -> Outcome {
    let awaits_worker = turn.attempt.turn.announce_rerun(true).awaits_worker;
    // A turn that was stopped already has its ending.
    let _ = turn.attempt.write(Input::Requeue { awaits_worker }, Staged::default());
    Outcome(Ending::Written)
}

/// Says whether the turn has been lost with a worker before.
pub(crate) fn suspect(incoming: &Incoming) -> Option<Suspect> {
    as_suspect(&incoming.attempt.turn)
}

fn as_suspect(turn: &TurnDriver) -> Option<Suspect> {
    let losses = turn.writer.read(|it| it.losses);
    let attempts_left = losses.limit(turn.agent.rules.max_attempts).saturating_sub(losses.counted);
    losses.is_suspect.then_some(Suspect { attempts_left })
}

/// Whether a worker could take a turn that has a slot. Only a suspect may find none.
pub(super) fn has_place_for(turn: &TurnDriver) -> bool {
    match (&turn.agent.workers, as_suspect(turn)) {
        (Some(host), Some(suspect)) => host.has_place_for(suspect),
        _ => true,
    }
}

/// Whether a child of the turn's task waits for a slot of the same agent. It is false while the store
/// is down.
pub(crate) async fn has_queued_child(incoming: &Incoming) -> bool {
    let turn = &incoming.attempt.turn;
    let children = turn.replica().store.children(turn.writer.id).await.unwrap_or_default();
    let mut heads = children.iter().flat_map(|child| &child.head);
    heads.any(|head| {
        head.scope == turn.writer.scope && head.turn.is_some_and(|it| it.phase == Phase::Queued)
    })
}

/// Waits while too much is queued for the store, from all tasks together.
pub(crate) async fn until_store_has_room(incoming: &Incoming) {
    let mut backoff = Backoff::short();
    while incoming.attempt.turn.replica().writer.is_crowded() {
        backoff.wait().await;
    }
}
