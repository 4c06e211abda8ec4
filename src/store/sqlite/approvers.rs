//! Who may answer each open question, so that an approver's list can find its task.

use std::cmp::Reverse;

use rusqlite::{Connection, Result, params};

use super::keys::key;
use super::read;
use super::sql::{all, run};
use crate::store::{Filter, ListPosition, Listing, Write};

pub(super) fn put(db: &Connection, write: &Write) -> Result<()> {
    let task = key(write.head.id);
    if write.closes_question() {
        run(db, "DELETE FROM approvers WHERE task = ?1", [task])?;
    }
    for approver in &write.approvers {
        let sql = "INSERT OR IGNORE INTO approvers (approver, agent, task) VALUES (?1, ?2, ?3)";
        run(db, sql, params![approver, &*write.head.scope.agent, task])?;
    }
    Ok(())
}

/// Adds the tasks that the filter's caller may approve to a page of that caller's own.
pub(super) fn add_to(
    db: &Connection,
    listing: &mut Listing,
    filter: &Filter,
    after: ListPosition,
    limit: i64,
) -> Result<()> {
    let sql = "SELECT t.stamp, t.key FROM approvers a CROSS JOIN tasks t ON t.key = a.task
               WHERE a.approver = ?1 AND a.agent = ?2 AND t.scope <> ?3
                 AND t.context = coalesce(?4, t.context) AND t.stamp >= coalesce(?5, t.stamp)";
    let Filter { scope, context_id, since, .. } = filter;
    let mut places: Vec<(i64, i64)> = Vec::new();
    for approver in filter.approvers() {
        let values = params![approver, &*scope.agent, scope, context_id, since];
        places.extend(all(db, sql, values, |row| Ok((row.get(0)?, row.get(1)?)))?);
    }
    if places.is_empty() {
        return Ok(());
    }
    places.sort_unstable_by_key(|place| Reverse(*place));
    places.dedup();
    listing.total += places.len() as i64;
    let later = places.into_iter().filter(|place| *place < (after.stamp, key(after.id)));
    for (_, task) in later.take(limit as usize) {
        listing.heads.extend(read::whole_head(db, task)?);
    }
    listing.heads.sort_by_key(|head| Reverse((head.at.stamp, key(head.id))));
    listing.heads.truncate(limit as usize);
    Ok(())
}
