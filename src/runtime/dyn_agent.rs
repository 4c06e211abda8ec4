//! How the runtime holds and calls an agent of any type.

use std::time::Duration;

use futures_util::future::BoxFuture;

use super::{Abandoned, Agent, AgentResult, Turn};
use crate::error::BoxError;
use crate::proto::AgentCard;
use crate::task::TurnRequest;

/// [`Agent`] as a trait object.
pub(crate) trait DynAgent: Send + Sync {
    fn run(&self, turn: Turn) -> BoxFuture<'_, AgentResult>;
    fn card(&self) -> BoxFuture<'_, Result<AgentCard, BoxError>>;
    fn card_max_age(&self) -> Option<Duration>;
    fn judges_input_modes(&self) -> bool;
    fn is_resumable(&self) -> bool;
    fn hides_memory_reads(&self) -> bool;
    fn rejoins(&self) -> bool;
    fn reads_past(&self) -> bool;
    fn uses_memory(&self) -> Option<bool>;
    fn abandon(&self, task: Abandoned) -> BoxFuture<'_, Result<(), BoxError>>;
}

/// Each call happens inside its future, where a panic can be caught.
impl<A: Agent> DynAgent for A {
    fn run(&self, mut turn: Turn) -> BoxFuture<'_, AgentResult> {
        Box::pin(async {
            if !turn.attempt.request.other_extensions.is_empty()
                && let Ok(card) = DynAgent::card(self).await
            {
                turn.0.extensions = Some(extensions_under(&card, &turn.attempt.request));
            }
            Agent::run(self, turn).await
        })
    }

    fn card(&self) -> BoxFuture<'_, Result<AgentCard, BoxError>> {
        Box::pin(async { Agent::card(self).await })
    }

    fn card_max_age(&self) -> Option<Duration> {
        Agent::card_max_age(self)
    }

    fn judges_input_modes(&self) -> bool {
        Agent::judges_input_modes(self)
    }

    fn is_resumable(&self) -> bool {
        Agent::is_resumable(self)
    }

    fn hides_memory_reads(&self) -> bool {
        Agent::hides_memory_reads(self)
    }

    fn rejoins(&self) -> bool {
        Agent::rejoins(self)
    }

    fn reads_past(&self) -> bool {
        Agent::reads_past(self)
    }

    fn uses_memory(&self) -> Option<bool> {
        Agent::uses_memory(self)
    }

    fn abandon(&self, task: Abandoned) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(async { Agent::abandon(self, task).await })
    }
}

/// The extensions that a request turns on under this card. The replica that took the message may not
/// have known the card, as when no worker had connected yet.
fn extensions_under(card: &AgentCard, request: &TurnRequest) -> Box<[String]> {
    let declared = card.capabilities.iter().flat_map(|it| &it.extensions);
    let is_declared = |uri: &&String| declared.clone().any(|it| it.uri == **uri);
    let gained = request.other_extensions.iter().filter(is_declared);
    request.extensions.iter().chain(gained).cloned().collect()
}
