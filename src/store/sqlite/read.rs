//! The queries that only read.

use rusqlite::{Connection, OptionalExtension, Result, params};
use uuid::Uuid;

use super::keys::{founder, key};
use super::packing::Unpacked;
use super::sql::{all, check_against, comma_separated, damaged};
use super::turns;
use crate::proto::TaskState;
use crate::store::*;
use crate::task::Position;

/// The columns that [`to_head`] reads, and then the two that hold the log's first row. It is a macro so
/// that a query which uses it can be a constant.
macro_rules! task_columns {
    () => {
        "key, id, scope, context, state, stamp, seq, size, attempts, version, checksum, opening_seq, opening"
    };
}
pub(super) use task_columns;

/// The places of the last two among [`task_columns`].
const OPENING_SEQ: usize = 11;
const OPENING: usize = 12;

const TASK_BY_KEY: &str = concat!("SELECT ", task_columns!(), " FROM tasks WHERE key = ?1");

/// Reads a row of [`task_columns`], checks it against its checksum, and adds the task's turn.
pub(super) fn to_head(db: &Connection, row: &rusqlite::Row<'_>) -> Result<Head> {
    let mut head = Head {
        id: Uuid::from_bytes(row.get(1)?),
        scope: row.get(2)?,
        context_id: row.get(3)?,
        at: Position {
            state: state_from(row.get(4)?),
            stamp: row.get(5)?,
            seq: row.get(6)?,
            size: row.get(7)?,
        },
        attempts: row.get(8)?,
        turn: None,
        version: Version(row.get(9)?),
    };
    check_against(row.get(10)?, Some(checksum::of_head(&head)))?;
    if key(head.id) != row.get::<_, i64>(0)? {
        return Err(damaged(checksum::Mismatch));
    }
    if !head.at.state.is_terminal() {
        head.turn = turns::of_task(db, key(head.id))?;
    }
    Ok(head)
}

/// As [`to_head`], but a damaged head is logged and left out, so that it fails no other.
fn to_whole_head(db: &Connection, row: &rusqlite::Row<'_>) -> Result<Option<Head>> {
    match to_head(db, row) {
        Err(cause) if super::is_permanent(&cause) => {
            let key: i64 = row.get(0)?;
            tracing::error!(%cause, key, "a task's head is damaged");
            Ok(None)
        }
        head => head.map(Some),
    }
}

/// Reads the head with this key, unless it is missing or damaged.
pub(super) fn whole_head(db: &Connection, key: i64) -> Result<Option<Head>> {
    let found = db.prepare_cached(TASK_BY_KEY)?.query_row([key], |row| to_whole_head(db, row));
    Ok(found.optional()?.flatten())
}

/// Reads a row of `webhooks` that has the columns `task`, `id` and `version`.
pub(super) fn to_webhook_key(row: &rusqlite::Row<'_>) -> Result<WebhookKey> {
    Ok(WebhookKey {
        task: Uuid::from_bytes(row.get("task")?),
        id: row.get("id")?,
        version: Version(row.get("version")?),
    })
}

/// Reads a whole row of `webhooks`.
pub(super) fn to_webhook(row: &rusqlite::Row<'_>) -> Result<Webhook> {
    Ok(Webhook {
        key: to_webhook_key(row)?,
        cursor: row.get("cursor")?,
        owner: row.get::<_, Option<i64>>("owner")?.map(ReplicaId),
        body: row.get("body")?,
    })
}

/// Reads a whole row of `dedupe_keys`, and checks it against its checksum.
pub(super) fn to_dedupe_key(row: &rusqlite::Row<'_>) -> Result<DedupeKey> {
    let found = DedupeKey {
        key: row.get("key")?,
        task: Uuid::from_bytes(row.get("task")?),
        after: row.get("after")?,
        stamp: row.get("stamp")?,
    };
    check_against(row.get("checksum")?, Some(checksum::of_dedupe_key(&found)))?;
    Ok(found)
}

/// Calls `read` with the task's head and row. The statement stays open meanwhile, so any query that `read`
/// makes sees the same snapshot under the same file lock.
fn with_task<T>(
    db: &Connection,
    task: Uuid,
    read: impl FnOnce(Head, &rusqlite::Row<'_>) -> Result<T>,
) -> Result<Option<T>> {
    let found = db.prepare_cached(TASK_BY_KEY)?.query_row([key(task)], |row| {
        let head = to_head(db, row)?;
        // The id is compared after the checksum, so that a damaged one is not taken for another task's.
        if head.id == task { read(head, row).map(Some) } else { Ok(None) }
    });
    Ok(found.optional()?.flatten())
}

pub(super) fn head(db: &Connection, task: Uuid) -> Result<Option<Head>> {
    with_task(db, task, |head, _| Ok(head))
}

pub(super) fn head_and_short_log(
    db: &Connection,
    task: Uuid,
) -> Result<Option<(Head, Option<Rows>)>> {
    with_task(db, task, |head, row| {
        let range = LogRange::whole(&head, true);
        // A damaged log is left out, so that the caller's scope is checked before it is reported.
        Ok((head, range.short.then(|| log(db, row, range).ok()).flatten()))
    })
}

pub(super) fn rows(db: &Connection, range: LogRange) -> Result<Rows> {
    Ok(with_task(db, range.task, |_, row| log(db, row, range))?.unwrap_or_default())
}

/// The task's log, if it is tiny, undamaged and all in the task's own row.
pub(super) fn log_in_row(head: &Head, task: &rusqlite::Row<'_>) -> Option<Rows> {
    let is_whole = task.get(OPENING_SEQ) == Ok(Some(head.at.seq));
    let Unpacked(body) =
        (is_whole && head.at.size <= LISTED_LOG_BYTES).then(|| task.get(OPENING))?.ok()?;
    Some(Rows { bodies: vec![body], cut: false })
}

fn log(db: &Connection, task: &rusqlite::Row<'_>, range: LogRange) -> Result<Rows> {
    let mut rows = Rows::default();
    if let Some(seq) = task.get::<_, Option<i64>>(OPENING_SEQ)? {
        if range.after < seq && seq <= range.until {
            rows.bodies.push(task.get::<_, Unpacked>(OPENING)?.0);
        }
        if seq >= range.until {
            return Ok(rows);
        }
    }
    let mut statement = db.prepare_cached(
        "SELECT seq, body FROM events WHERE task = ?1 AND only_chunks = 0 AND seq > ?2 AND seq <= ?3
         UNION ALL
         SELECT seq, body FROM events WHERE ?4 AND task = ?1 AND only_chunks = 1 AND seq > ?2 AND seq <= ?3
         ORDER BY seq",
    )?;
    let mut found = statement.query(params![
        range.task.as_bytes(),
        range.after,
        range.until,
        range.with_artifacts
    ])?;
    let mut bytes: usize = rows.bodies.iter().map(Vec::len).sum();
    while !rows.cut
        && let Some(row) = found.next()?
    {
        let Unpacked(body) = row.get(1)?;
        bytes += body.len();
        rows.bodies.push(body);
        rows.cut = bytes >= READ_BYTES;
    }
    Ok(rows)
}

/// The highest key in use. A link may outlast its child, whose key must not be given out again.
pub(super) fn last_key(db: &Connection) -> Result<i64> {
    let sql = "SELECT max(coalesce((SELECT max(key) FROM tasks), 0), coalesce((SELECT max(child) FROM links), 0))";
    db.query_row(sql, [], |row| row.get(0))
}

pub(super) fn note(db: &Connection, task: Uuid, note: Note) -> Result<Option<Vec<u8>>> {
    db.prepare_cached("SELECT body FROM notes WHERE task = ?1 AND kind = ?2")?
        .query_row(params![task.as_bytes(), note as i32], |row| row.get(0))
        .optional()
}

/// Returns a `FROM` clause for each index range that holds the filter's tasks in list order. The
/// parameters ?1 to ?4 are the scope, the context, its [`founder`] and the earliest stamp.
fn ranges(filter: &Filter) -> Vec<String> {
    let range = |index: &str, condition: String| {
        format!("FROM tasks {index} WHERE scope = ?1 AND {condition} AND stamp >= ?4")
    };
    let states = filter.states();
    if filter.context_id.is_none() {
        let of_state = |state| range("INDEXED BY tasks_by_state", format!("state = {state}"));
        return states.iter().map(of_state).collect();
    }
    let in_context = format!("context = ?2 AND state IN ({})", comma_separated(&states));
    vec![
        range("NOT INDEXED", format!("key = ?3 AND {in_context}")),
        range("INDEXED BY tasks_by_context", format!("founder = 0 AND {in_context}")),
    ]
}

/// Shows `each` every head of the page with its row.
pub(super) fn list(
    db: &Connection,
    filter: &Filter,
    place: ListPosition,
    limit: i64,
    mut each: impl FnMut(&Head, &rusqlite::Row<'_>),
) -> Result<Vec<Head>> {
    let page = |range| format!("SELECT {} {range} AND (stamp, key) < (?5, ?6)", task_columns!());
    let pages: Vec<_> = ranges(filter).into_iter().map(page).collect();
    // A bare parameter as the limit would make SQLite plan the statement again on every call.
    let sql = format!("{} ORDER BY stamp DESC, key DESC LIMIT +?7", pages.join(" UNION ALL "));
    let Filter { scope, context_id, since, .. } = filter;
    let founder = context_id.as_deref().and_then(founder);
    let since = since.unwrap_or(i64::MIN);
    let values = params![scope, context_id, founder, since, place.stamp, key(place.id), limit * 2];
    // The statement's limit leaves room for damaged heads, and rows that are not taken cost nothing.
    let mut statement = db.prepare_cached(&sql)?;
    let mut rows = statement.query(values)?;
    let mut heads = Vec::new();
    while (heads.len() as i64) < limit
        && let Some(row) = rows.next()?
    {
        if let Some(head) = to_whole_head(db, row)? {
            each(&head, row);
            heads.push(head);
        }
    }
    Ok(heads)
}

pub(super) fn count(db: &Connection, filter: &Filter) -> Result<i64> {
    let Filter { scope, context_id, since, .. } = filter;
    if context_id.is_none() && since.is_none() {
        let states = comma_separated(&filter.states());
        let sql = format!(
            "SELECT coalesce(sum(n), 0) FROM counts WHERE scope = ?1 AND state IN ({states})"
        );
        return db.prepare_cached(&sql)?.query_row([scope], |row| row.get(0));
    }
    let counts: Vec<_> =
        ranges(filter).iter().map(|range| format!("(SELECT count(*) {range})")).collect();
    let founder = context_id.as_deref().and_then(founder);
    let values = params![scope, context_id, founder, since.unwrap_or(i64::MIN)];
    db.prepare_cached(&format!("SELECT {}", counts.join(" + ")))?
        .query_row(values, |row| row.get(0))
}

pub(super) fn count_by_state(db: &Connection) -> Result<Vec<(TaskState, i64)>> {
    let sql = "SELECT state, sum(n) FROM counts GROUP BY state";
    all(db, sql, [], |row| Ok((state_from(row.get(0)?), row.get(1)?)))
}

pub(super) fn dedupe_key(db: &Connection, key: &[u8]) -> Result<Option<DedupeKey>> {
    db.prepare_cached("SELECT * FROM dedupe_keys WHERE key = ?1")?
        .query_row([key], to_dedupe_key)
        .optional()
}

pub(super) fn webhooks(db: &Connection, task: Uuid) -> Result<Vec<Webhook>> {
    all(db, "SELECT * FROM webhooks WHERE task = ?1 ORDER BY id", [task.as_bytes()], to_webhook)
}

/// Whether the webhook replaces one that its task already has, or the task has room for another.
pub(super) fn webhook_fits(db: &Connection, key: &WebhookKey) -> Result<bool> {
    db.prepare_cached("SELECT count(*) < ?3 OR max(id = ?2) FROM webhooks WHERE task = ?1")?
        .query_row(params![key.task.as_bytes(), key.id, WEBHOOKS_PER_TASK], |row| row.get(0))
}
