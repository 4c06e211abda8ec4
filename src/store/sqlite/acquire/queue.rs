//! One agent's queued turns, and the order in which its callers are served.

use rusqlite::{Connection, OptionalExtension, Result, params};

use super::task_keys;
use crate::store::{AgentDemand, COUNTED_TURNS};

/// The turns that wait for a slot of the agent ?1.
const QUEUE: &str =
    "turns INDEXED BY turns_queued WHERE phase = 1 AND owner IS NULL AND agent = ?1";

pub(super) fn count(db: &Connection, demand: &AgentDemand) -> Result<i64> {
    db.prepare_cached(&format!("SELECT count(*) FROM (SELECT 1 FROM {QUEUE} LIMIT +?2)"))?
        .query_row(params![&*demand.agent, COUNTED_TURNS], |row| row.get(0))
}

/// The keys of up to `slots` tasks: each caller's first, then each caller's second, and so on.
pub(super) fn next(db: &Connection, demand: &AgentDemand, slots: i64) -> Result<Vec<i64>> {
    let Ok(slots @ 1..) = usize::try_from(slots) else { return Ok(Vec::new()) };
    // A caller of whom only children may be taken may have none, and must not use up a slot.
    let callers = next_callers(db, demand, slots + demand.only_children_of.len())?;
    let share = slots.div_ceil(callers.len().max(1));
    let mut turns = Vec::new();
    for caller in &callers {
        turns.extend(first_turns(db, demand, caller, share as i64)?.into_iter().enumerate());
    }
    // The sort is stable, so callers keep their order within each place.
    turns.sort_by_key(|(place, _)| *place);
    Ok(turns.into_iter().map(|(_, task)| task).take(slots).collect())
}

/// Up to `limit` callers that have a queued turn, beginning after the one who was served last. It seeks
/// once for each.
fn next_callers(db: &Connection, demand: &AgentDemand, limit: usize) -> Result<Vec<String>> {
    let first_where = |condition: &str, name: &str| {
        let sql = format!("SELECT caller FROM {QUEUE} AND {condition} ORDER BY caller LIMIT 1");
        let mut query = db.prepare_cached(&sql)?;
        query.query_row([&*demand.agent, name], |row| row.get::<_, String>(0)).optional()
    };
    let mut callers: Vec<String> = Vec::new();
    while callers.len() < limit {
        let last = callers.last().map_or(&*demand.last_caller, String::as_str);
        let next = match first_where("caller > ?2", last)? {
            None => first_where("caller >= ?2", "")?,
            later => later,
        };
        match next {
            Some(caller) if callers.first() != Some(&caller) => callers.push(caller),
            _ => break,
        }
    }
    Ok(callers)
}

/// Merges the caller's children and its other turns, which are two ranges of the index.
fn first_turns(
    db: &Connection,
    demand: &AgentDemand,
    caller: &str,
    limit: i64,
) -> Result<Vec<i64>> {
    let sql = format!(
        "SELECT task, due FROM {QUEUE} AND caller = ?2 AND is_child = 1
         UNION ALL SELECT task, due FROM {QUEUE} AND caller = ?2 AND is_child = 0 AND NOT ?3
         ORDER BY due, task LIMIT +?4"
    );
    let only_children = demand.only_children_of.iter().any(|it| **it == *caller);
    task_keys(db, &sql, params![&*demand.agent, caller, only_children, limit])
}
