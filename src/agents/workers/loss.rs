//! Why a worker was lost, and which of its turns that counts against.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::task::Interruption;

/// How long the end of a local process is awaited once its stream has broken. It may still be alive.
const EXIT_WAIT: Duration = Duration::from_secs(1);

/// What a local worker's connection and the supervisor of its process tell each other.
#[derive(Clone)]
pub(super) struct LocalProcess {
    /// This is canceled if the worker is taken for dead while it is still connected.
    pub(super) silent: CancellationToken,
    /// This is canceled once the process is to get no more turns, by its own wish or by a reload.
    pub(super) leaving: CancellationToken,
    /// How the process has ended, as the rest of a sentence about it.
    pub(super) ending: watch::Receiver<Option<String>>,
}

pub(super) struct Loss {
    /// What became of the connection.
    pub(super) cause: String,
    /// The turns that had been lost with a worker before, and were at work on this one.
    pub(super) suspects: Vec<u64>,
}

impl Loss {
    pub(super) fn interruption_of(&self, turn: u64) -> Interruption {
        let is_excused = !self.suspects.is_empty() && !self.suspects.contains(&turn);
        Interruption::WorkerLost { is_excused }
    }

    /// Tells an operator what has happened to the worker of this name.
    pub(super) async fn explain(&self, name: &str, process: Option<LocalProcess>) -> String {
        let mut text = match name {
            "" => format!("The worker was lost: {}.", self.cause),
            _ => format!("The worker {name:?} was lost: {}.", self.cause),
        };
        if let Some(mut process) = process
            && let Ok(Ok(ending)) =
                timeout(EXIT_WAIT, process.ending.wait_for(Option::is_some)).await
            && let Some(ending) = &*ending
        {
            text += &format!(" Its process {ending}.");
        }
        text
    }
}
