//! The links between parents and children.

use prost::Message as _;
use rusqlite::{Connection, Result, Row, params};
use uuid::Uuid;

use super::keys::key;
use super::read;
use super::sql::{all, comma_separated, damaged, run};
use crate::proto::TaskState;
use crate::store::*;
use crate::task::Ancestry;

pub(super) fn put(db: &Connection, parent: Uuid, link: &ChildLink, child: &Head) -> Result<()> {
    let sql = "INSERT INTO links (child, child_id, parent, key, agent, fingerprint, is_detached, is_needed, ancestry)
               VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, NOT ?7, ?8)";
    let values = params![
        key(child.id),
        child.id.as_bytes(),
        key(parent),
        link.key,
        &*child.scope.agent,
        link.fingerprint,
        link.detached,
        Subject::Ancestry(child.id).with_checksum(&link.ancestry.encode_to_vec()),
    ];
    run(db, sql, values).map(drop)
}

pub(super) fn adopt(db: &Connection, parent: Uuid, child: &AdoptedChild) -> Result<()> {
    let sql = "INSERT OR REPLACE INTO links (child, child_id, parent, key, agent, fingerprint, is_detached, is_needed, ancestry)
               VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, NOT ?7, ?8)";
    let values = params![
        key(child.id),
        child.id.as_bytes(),
        key(parent),
        child.key,
        &*child.agent,
        child.fingerprint,
        child.detached,
        Subject::Ancestry(child.id).with_checksum(&child.ancestry.encode_to_vec()),
    ];
    run(db, sql, values)?;
    run(db, "UPDATE turns SET is_child = true WHERE task = ?1", [key(child.id)]).map(drop)
}

/// Lets go of the children of a parent that has ended. Those that it needed become orphans, unless they
/// have ended too.
pub(super) fn release(db: &Connection, parent: Uuid) -> Result<()> {
    let sql = format!(
        "UPDATE links SET is_needed = false,
             cancel_due = iif((SELECT state FROM tasks t WHERE t.key = child) IN ({}), NULL, 0)
         WHERE parent = ?1 AND is_needed",
        comma_separated(&states(TaskState::is_terminal))
    );
    run(db, &sql, [key(parent)]).map(drop)
}

/// Deletes the links of a task that has been removed, if their other task is gone too. Returns the
/// task's children whose links it has deleted.
pub(super) fn forget(db: &Connection, task: i64) -> Result<Vec<i64>> {
    let sql = "DELETE FROM links WHERE child = ?1 AND NOT EXISTS (SELECT 1 FROM tasks t WHERE t.key = parent)";
    run(db, sql, [task])?;
    let sql = "DELETE FROM links WHERE parent = ?1 AND NOT EXISTS (SELECT 1 FROM tasks t WHERE t.key = child)
               RETURNING child";
    all(db, sql, [task], |row| row.get(0))
}

pub(super) fn children(db: &Connection, parent: Uuid) -> Result<Vec<StoredChild>> {
    let sql = "SELECT key, child_id, agent, fingerprint, is_detached FROM links WHERE parent = ?1";
    all(db, sql, [key(parent)], |row| {
        let (key, id, agent, fingerprint, detached) = row.try_into()?;
        let id = Uuid::from_bytes(id);
        Ok(StoredChild { key, id, agent, fingerprint, detached, head: read::head(db, id)? })
    })
}

/// Reads the ancestry from a row that has the columns `child_id` and `ancestry`.
pub(super) fn to_ancestry(row: &Row<'_>) -> Result<Ancestry> {
    let child = Uuid::from_bytes(row.get("child_id")?);
    let body: Vec<u8> = row.get::<_, Option<_>>("ancestry")?.unwrap_or_default();
    let content = Subject::Ancestry(child).checked(&body).map_err(damaged)?;
    Ancestry::decode(content).map_err(damaged)
}
