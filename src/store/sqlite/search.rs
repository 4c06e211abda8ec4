//! Lists tasks across scopes, by merging ranges of the indexes that each hold one scope's.

use std::collections::BinaryHeap;

use rusqlite::{Connection, OptionalExtension, Result, params};

use super::keys::{founder, key};
use super::read;
use super::sql::{all, comma_separated};
use crate::store::*;

/// The condition that `scope` has the agent ?1 and the caller ?2, where those are set.
const IS_WANTED: &str = "(?1 IS NULL OR substr(scope, 1, instr(scope, '/') - 1) = ?1)
                     AND (?2 IS NULL OR substr(scope, instr(scope, '/') + 1) = ?2)";

/// Seeks once in each range, and once more for each task of the page.
pub(super) fn search(
    db: &Connection,
    search: &Search,
    after: ListPosition,
    limit: i64,
) -> Result<Vec<Head>> {
    if search.states.is_empty() {
        return Ok(Vec::new());
    }
    let states = comma_separated(&states(|state| search.states.contains(&state)));
    let context = search.context_id.as_deref();
    let founder = context.and_then(founder);
    let since = search.since.unwrap_or(i64::MIN);
    let mut seek = db.prepare_cached(&next_in_range(search, &states))?;
    let ranges = ranges(db, search, &states)?;
    let mut next = |range: usize, stamp: i64, key: i64| {
        let (scope, state) = &ranges[range];
        let values = params![scope, state, context, founder, since, stamp, key];
        seek.query_row(values, |row| Ok((row.get(0)?, row.get(1)?, range))).optional()
    };
    let mut newest = BinaryHeap::<(i64, i64, usize)>::new();
    for range in 0..ranges.len() {
        newest.extend(next(range, after.stamp, key(after.id))?);
    }
    let mut page = Vec::new();
    while (page.len() as i64) < limit
        && let Some((stamp, key, range)) = newest.pop()
    {
        page.extend(read::whole_head(db, key)?);
        newest.extend(next(range, stamp, key)?);
    }
    Ok(page)
}

/// The scope and state of each range. In a context, one range holds all of a scope's states.
fn ranges(db: &Connection, search: &Search, states: &str) -> Result<Vec<(String, Option<i32>)>> {
    let Search { agent, caller, context_id, .. } = search;
    let Some(context) = context_id else {
        let sql = format!(
            "SELECT scope, state FROM counts WHERE n > 0 AND state IN ({states}) AND {IS_WANTED}"
        );
        return all(db, &sql, [agent, caller], |row| row.try_into());
    };
    let sql = format!(
        "WITH RECURSIVE scopes (scope) AS (
             SELECT '' UNION ALL
             SELECT (SELECT scope FROM tasks INDEXED BY tasks_by_context
                     WHERE founder = 0 AND context = ?3 AND scope > scopes.scope ORDER BY scope LIMIT 1)
             FROM scopes WHERE scope IS NOT NULL)
         SELECT scope, NULL FROM (SELECT scope FROM scopes UNION SELECT scope FROM tasks WHERE key = ?4)
         WHERE scope <> '' AND {IS_WANTED}"
    );
    all(db, &sql, params![agent, caller, context, founder(context)], |row| row.try_into())
}

/// The query for the stamp and key that follow the stamp ?6 and the key ?7 in a range. The parameters
/// ?1 to ?5 are the scope, the state, the context, its [`founder`] and the earliest stamp.
fn next_in_range(search: &Search, states: &str) -> String {
    let from = |index: &str, condition: &str| {
        format!(
            "SELECT stamp, key FROM tasks {index}
             WHERE scope = ?1 AND {condition} AND stamp >= ?5 AND (stamp, key) < (?6, ?7)"
        )
    };
    let in_context = format!("context = ?3 AND state IN ({states})");
    let tasks = match search.context_id {
        None => from("INDEXED BY tasks_by_state", "state = ?2"),
        Some(_) => format!(
            "{} UNION ALL {}",
            from("NOT INDEXED", &format!("key = ?4 AND {in_context}")),
            from("INDEXED BY tasks_by_context", &format!("founder = 0 AND {in_context}")),
        ),
    };
    format!("{tasks} ORDER BY stamp DESC, key DESC LIMIT 1")
}
