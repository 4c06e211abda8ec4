//! What decides how an agent's turns overlap: its setting, its workers' word, and its use of memory.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::ServedAgent;
use crate::error::SetupError;
use crate::proto::worker::Hello;
use crate::runtime::Replica;
use crate::store::{Store, StoreResult};

/// How often a replica reads what the others have learned.
const SHARING_INTERVAL: Duration = Duration::from_secs(1);

/// What happens to a message for a conversation that has a running turn.
///
/// It parses from the variant's name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overlap {
    /// It waits as a submitted task. Turns run in the order in which their messages were accepted.
    Queue,
    /// It cancels the running task, and then runs.
    Interrupt,
    /// It is refused, with the running task's id.
    Reject,
    /// It runs at once.
    Parallel,
}

impl Overlap {
    /// The numbers are those of the worker protocol, and are stored.
    fn numbered(number: i32) -> Option<Self> {
        match number {
            1 => Some(Self::Queue),
            2 => Some(Self::Interrupt),
            3 => Some(Self::Reject),
            4 => Some(Self::Parallel),
            _ => None,
        }
    }
}

impl FromStr for Overlap {
    type Err = SetupError;

    fn from_str(text: &str) -> Result<Self, SetupError> {
        match text.trim() {
            "queue" => Ok(Self::Queue),
            "interrupt" => Ok(Self::Interrupt),
            "reject" => Ok(Self::Reject),
            "parallel" => Ok(Self::Parallel),
            _ => Err(SetupError::new("expected queue, interrupt, reject or parallel")),
        }
    }
}

/// What is known only ever moves down this list. These numbers are stored.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum MemoryUse {
    #[default]
    Unknown = 0,
    Unused = 1,
    Used = 2,
}

impl MemoryUse {
    fn numbered(number: i32) -> Self {
        [Self::Unused, Self::Used].into_iter().find(|it| *it as i32 == number).unwrap_or_default()
    }
}

/// What this replica knows of an agent from its turns, its workers and the other replicas.
pub(crate) struct Habits {
    known: Mutex<Known>,
    /// Held during an exchange with the store, so that an older answer cannot replace a newer one.
    sharing: tokio::sync::Mutex<()>,
    changed: Arc<Notify>,
}

#[derive(Clone, Copy, Default)]
struct Known {
    memory_use: MemoryUse,
    stored_memory_use: MemoryUse,
    stored_overlap: i32,
    /// The overlap of the worker that connected last, until it is stored.
    new_overlap: Option<i32>,
}

impl Habits {
    pub(crate) fn new(replica: &Replica) -> Arc<Self> {
        let changed = replica.habits_changed.clone();
        Arc::new(Self { known: Mutex::default(), sharing: Default::default(), changed })
    }

    /// Takes note of what a worker declares.
    pub(crate) fn hear(&self, hello: &Hello) {
        self.known.lock().new_overlap = Some(hello.overlap);
        if let Some(uses_memory) = hello.uses_memory {
            self.note_memory_use(uses_memory);
        }
        self.changed.notify_one();
    }

    pub(crate) fn note_memory_use(&self, is_used: bool) {
        let seen = if is_used { MemoryUse::Used } else { MemoryUse::Unused };
        let mut known = self.known.lock();
        if seen > known.memory_use {
            known.memory_use = seen;
            self.changed.notify_one();
        }
    }
}

impl ServedAgent {
    /// This is `None` while nothing says, and it is unknown whether the agent uses memory.
    pub(in crate::runtime) fn overlap(&self) -> Option<Overlap> {
        if self.rules.overlap.is_some() {
            return self.rules.overlap;
        }
        let known = *self.habits.known.lock();
        let declared = Overlap::numbered(known.new_overlap.unwrap_or(known.stored_overlap));
        if declared.is_some() && self.workers.is_some() {
            return declared;
        }
        let uses_memory = match (self.code.uses_memory(), known.memory_use) {
            (Some(uses_memory), _) => uses_memory,
            (None, MemoryUse::Unknown) => return None,
            (None, seen) => seen == MemoryUse::Used,
        };
        Some(if uses_memory { Overlap::Queue } else { Overlap::Parallel })
    }

    /// Stores what this replica has learned of the agent, and reads what the others have.
    pub(in crate::runtime) async fn share_habits(&self, store: &dyn Store) -> StoreResult<()> {
        if self.code.uses_memory().is_some() {
            return Ok(());
        }
        let store = store.conversations();
        let _sharing = self.habits.sharing.lock().await;
        let told = *self.habits.known.lock();
        if told.memory_use > told.stored_memory_use || told.new_overlap.is_some() {
            store.put_habits(&self.name, told.memory_use as i32, told.new_overlap).await?;
        }
        let stored = store.habits(&self.name).await?;
        let mut known = self.habits.known.lock();
        known.stored_memory_use = MemoryUse::numbered(stored.memory_use);
        known.memory_use = known.memory_use.max(known.stored_memory_use);
        known.stored_overlap = stored.overlap;
        if known.new_overlap == told.new_overlap {
            known.new_overlap = None;
        }
        Ok(())
    }
}

pub(in crate::runtime) async fn keep_sharing_habits(replica: &Replica) {
    loop {
        // Either a change here or the end of the interval is a reason to go on.
        let _ = timeout(SHARING_INTERVAL, replica.habits_changed.notified()).await;
        for agent in replica.agents.all() {
            if let Err(cause) = agent.share_habits(&*replica.store).await {
                tracing::debug!(%cause, "cannot store or read what is known of an agent");
            }
        }
    }
}
