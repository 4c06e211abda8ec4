//! The queries that only read.

use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Params, Result, params};
use uuid::Uuid;

use super::keys::{founder, key};
use super::packing::Unpacked;
use super::sql::{all, comma_separated};
use crate::proto::TaskState;
use crate::store::*;
use crate::task::Position;

/// The positions of the last columns of `tasks`. The first two hold the log's first row.
const OPENING_SEQ: usize = 12;
const OPENING: usize = 13;
const CHECKSUM: usize = 14;

/// Reads a whole row of `tasks`, and checks it against its checksum.
pub(super) fn to_head(row: &rusqlite::Row<'_>) -> Result<Head> {
    let head = Head {
        id: Uuid::from_bytes(row.get(1)?),
        scope: row.get(2)?,
        context_id: row.get(3)?,
        at: Position {
            state: state_from(row.get(4)?),
            stamp: row.get(5)?,
            seq: row.get(6)?,
            size: row.get(7)?,
        },
        attempt: row.get(8)?,
        owner: row.get::<_, Option<i64>>(9)?.map(Replica),
        version: Version(row.get(10)?),
    };
    // `a2ad verify` also reads stores of format 1, which lack the column.
    let stored = row.get_ref(CHECKSUM).map_or(Ok(None), |it| it.as_i64_or_null())?;
    let is_whole = stored.is_none_or(|it| it == i64::from(checksum::of_head(&head)));
    if is_whole && key(head.id) == row.get::<_, i64>(0)? {
        return Ok(head);
    }
    Err(rusqlite::Error::FromSqlConversionFailure(
        CHECKSUM,
        Type::Integer,
        checksum::Mismatch.into(),
    ))
}

/// Reads up to `limit` heads. One that is damaged is logged and left out, so that it fails no other.
pub(super) fn heads(
    db: &Connection,
    sql: &str,
    params: impl Params,
    limit: i64,
) -> Result<Vec<Head>> {
    heads_and_rows(db, sql, params, limit, |_, _| ())
}

/// As [`heads`], and shows `each` every head with its row.
fn heads_and_rows(
    db: &Connection,
    sql: &str,
    params: impl Params,
    limit: i64,
    mut each: impl FnMut(&Head, &rusqlite::Row<'_>),
) -> Result<Vec<Head>> {
    let read = |row: &rusqlite::Row<'_>| {
        let key: i64 = row.get(0)?;
        Ok(to_head(row)
            .inspect(|head| each(head, row))
            .inspect_err(|cause| tracing::error!(%cause, key, "a task's head is damaged"))
            .ok())
    };
    let mut statement = db.prepare_cached(sql)?;
    let readable = statement.query_map(params, read)?.filter_map(Result::transpose);
    readable.take(limit as usize).collect()
}

/// Reads the first three columns of `hooks`.
pub(super) fn to_webhook_key(row: &rusqlite::Row<'_>) -> Result<WebhookKey> {
    Ok(WebhookKey {
        task: Uuid::from_bytes(row.get(0)?),
        id: row.get(1)?,
        version: Version(row.get(2)?),
    })
}

/// Reads a whole row of `hooks`.
pub(super) fn to_webhook(row: &rusqlite::Row<'_>) -> Result<Webhook> {
    let owner = row.get::<_, Option<i64>>(4)?.map(Replica);
    Ok(Webhook { key: to_webhook_key(row)?, cursor: row.get(3)?, owner, body: row.get(5)? })
}

/// Calls `read` with the task's head and row. The statement stays open meanwhile, so any query that `read`
/// makes sees the same snapshot under the same file lock.
fn with_task<T>(
    db: &Connection,
    task: Uuid,
    read: impl FnOnce(Head, &rusqlite::Row<'_>) -> Result<T>,
) -> Result<Option<T>> {
    // The id is compared after the checksum, so that a damaged one is not taken for another task's.
    let found =
        db.prepare_cached("SELECT * FROM tasks WHERE key = ?1")?.query_row([key(task)], |row| {
            Some(to_head(row)?)
                .filter(|head| head.id == task)
                .map(|head| read(head, row))
                .transpose()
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
        "SELECT seq, body FROM events WHERE task = ?1 AND bulk = 0 AND seq > ?2 AND seq <= ?3
         UNION ALL
         SELECT seq, body FROM events WHERE ?4 AND task = ?1 AND bulk = 1 AND seq > ?2 AND seq <= ?3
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

pub(super) fn last_key(db: &Connection) -> Result<i64> {
    db.query_row("SELECT coalesce(max(key), 0) FROM tasks", [], |row| row.get(0))
}

pub(super) fn memory(db: &Connection, scope: &Scope, context_id: &str) -> Result<Option<Vec<u8>>> {
    db.prepare_cached("SELECT body FROM memories WHERE context = ?1 AND scope = ?2")?
        .query_row(params![context_id, scope], |row| row.get(0))
        .optional()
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

pub(super) fn list(
    db: &Connection,
    filter: &Filter,
    place: ListPosition,
    limit: i64,
    each: impl FnMut(&Head, &rusqlite::Row<'_>),
) -> Result<Vec<Head>> {
    let page = |range| format!("SELECT * {range} AND (stamp, key) < (?5, ?6)");
    let pages: Vec<_> = ranges(filter).into_iter().map(page).collect();
    // A bare parameter as the limit would make SQLite plan the statement again on every call.
    let sql = format!("{} ORDER BY stamp DESC, key DESC LIMIT +?7", pages.join(" UNION ALL "));
    let Filter { scope, context_id, since, .. } = filter;
    let founder = context_id.as_deref().and_then(founder);
    let since = since.unwrap_or(i64::MIN);
    let values = params![scope, context_id, founder, since, place.stamp, key(place.id), limit * 2];
    // The statement's limit leaves room for damaged heads, and rows that are not taken cost nothing.
    heads_and_rows(db, &sql, values, limit, each)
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
    db.prepare_cached("SELECT task, after, stamp FROM receipts WHERE key = ?1")?
        .query_row([key], |row| {
            let (task, after, stamp) = row.try_into()?;
            Ok(DedupeKey { key: key.into(), task: Uuid::from_bytes(task), after, stamp })
        })
        .optional()
}

pub(super) fn webhooks(db: &Connection, task: Uuid) -> Result<Vec<Webhook>> {
    all(db, "SELECT * FROM hooks WHERE task = ?1 ORDER BY id", [task.as_bytes()], to_webhook)
}

/// Whether the webhook replaces one that its task already has, or the task has room for another.
pub(super) fn webhook_fits(db: &Connection, key: &WebhookKey) -> Result<bool> {
    db.prepare_cached("SELECT count(*) < ?3 OR max(id = ?2) FROM hooks WHERE task = ?1")?
        .query_row(params![key.task.as_bytes(), key.id, WEBHOOKS_PER_TASK], |row| row.get(0))
}

pub(super) fn owned(db: &Connection, me: Replica) -> Result<OwnedWork> {
    Ok(OwnedWork {
        tasks: heads(db, "SELECT * FROM tasks WHERE owner = ?1", [me.0], i64::MAX)?,
        webhooks: all(
            db,
            "SELECT task, id, version FROM hooks WHERE owner = ?1",
            [me.0],
            to_webhook_key,
        )?,
    })
}
