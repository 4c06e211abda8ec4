//! The tasks of a schedule that ticks each second on every replica.

use std::collections::{BTreeSet, HashSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use a2ad::proto::{Task, TaskStatus};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::cluster::Cluster;
use crate::trees::{PATIENCE, list, millis, now};

/// The agent that has only the schedule's tasks.
const CLOCK: &str = "clock";

/// All times are those of [`now`].
#[derive(Clone, Debug, Default)]
pub struct Ticks {
    /// For each stored task, the time of the tick that made it.
    pub times: Vec<u64>,
    /// The times after faults for which the test waited for a tick.
    pub waits: Vec<RangeInclusive<u64>>,
}

/// Waits for the task of a tick that is yet to come. [`check`] reports it if there was none.
pub async fn await_next(cluster: &Cluster) -> RangeInclusive<u64> {
    let from = now();
    let ticked = async {
        loop {
            let latest = list(cluster, CLOCK, &json!({"pageSize": 5})).await;
            if latest.tasks.iter().any(|task| time(task) >= from) {
                return;
            }
            sleep(Duration::from_millis(100)).await;
        }
    };
    let _ = timeout(PATIENCE, ticked).await;
    from..=now()
}

pub async fn read(cluster: &Cluster) -> Vec<u64> {
    let mut times = Vec::new();
    let mut token = Some(String::new());
    while let Some(from) = token {
        let page = list(cluster, CLOCK, &json!({"pageSize": 100, "pageToken": from})).await;
        times.extend(page.tasks.iter().map(time));
        token = Some(page.next_page_token).filter(|next| !next.is_empty());
    }
    times
}

fn time(task: &Task) -> u64 {
    let metadata = task.history[0].metadata.as_ref().unwrap().to_json();
    // A status is only the nearest type that parses a timestamp.
    let status = json!({"timestamp": metadata["a2ad/schedule"]["tick"]});
    let status: TaskStatus = serde_json::from_value(status).unwrap();
    millis(status.timestamp.unwrap().to_system_time().unwrap())
}

/// Returns each promise that the schedule broke, and how.
pub fn check(Ticks { times, waits }: &Ticks) -> BTreeSet<(u8, &'static str)> {
    let mut found = BTreeSet::new();
    if HashSet::<_>::from_iter(times).len() < times.len() {
        found.insert((12, "a tick made two tasks"));
    }
    if !waits.iter().all(|wait| times.iter().any(|time| wait.contains(time))) {
        found.insert((4, "the ticks did not go on after the faults"));
    }
    found
}
