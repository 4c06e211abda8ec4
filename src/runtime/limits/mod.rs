//! The limits that steps share across replicas.
//!
//! A try waits in memory, at its limit's gate. For each limit, the broker tells the store how many places
//! this replica holds and how long its callers have waited, and hands out what the store grants.

mod broker;
mod gate;
mod line;
mod settings;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) use broker::LimitBroker;
use gate::Gate;
pub(super) use gate::LimitPermit;
pub use settings::Limit;

use crate::error::{Error, Result};

#[derive(Default)]
pub(crate) struct Limits {
    table: Mutex<Table>,
    /// Tells the broker of new gates.
    added: Notify,
}

#[derive(Default)]
struct Table {
    defined: BTreeMap<String, Limit>,
    /// A gate outlasts its limit's removal, for the calls that were opened before.
    gates: Vec<Arc<Gate>>,
}

impl Table {
    fn gate(&self, name: &str) -> Option<&Arc<Gate>> {
        self.gates.iter().find(|gate| gate.name == name)
    }
}

impl Limits {
    /// Replaces the limits, and keeps their holders and waiters. Returns whether that is a change.
    pub(crate) fn configure(&self, limits: BTreeMap<String, Limit>) -> bool {
        let mut table = self.table.lock();
        for (name, limit) in &limits {
            match table.gate(name) {
                Some(gate) => gate.configure(*limit),
                None => table.gates.push(Gate::new(name.clone(), *limit)),
            }
        }
        self.added.notify_one();
        let has_changed = table.defined != limits;
        table.defined = limits;
        has_changed
    }

    /// Refuses a name that no limit has. The empty name stands for no limit.
    pub(super) fn check(&self, name: &str) -> Result<()> {
        if name.is_empty() || self.table.lock().defined.contains_key(name) {
            return Ok(());
        }
        let problem = format!(
            "the server has no limit named {name:?}; define it under [limits.{name}] in the config \
             file, or with Builder::limit"
        );
        Err(Error::invalid("limit", problem))
    }

    /// Waits until a try may start under a limit that has passed [`check`](Self::check). `around` is
    /// the permit of the nearest step around it under the same limit.
    pub(super) async fn acquire(
        &self,
        name: &str,
        caller: Arc<str>,
        around: Option<Arc<LimitPermit>>,
    ) -> Option<LimitPermit> {
        let gate = self.table.lock().gate(name)?.clone();
        gate.enter(caller, around).await
    }

    /// The gates in the order in which they were made, without the first `known`.
    fn gates_after(&self, known: usize) -> Vec<Arc<Gate>> {
        self.table.lock().gates.iter().skip(known).cloned().collect()
    }
}
