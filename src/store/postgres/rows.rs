//! Turns rows into records, and checks those that have a checksum.

use prost::Message as _;
use tokio_postgres::Row;
use uuid::Uuid;

use crate::store::checksum::{self, Mismatch};
use crate::store::{
    DedupeKey, Head, ReplicaId, Scope, StoreResult, StoredTurn, Subject, Version, WebhookKey,
    state_from,
};
use crate::task::{
    Ancestry, Awaited, AwaitedChildren, ChildCounts, Losses, News, Phase, Position, WaitState,
    WokenBy,
};

/// What [`to_head`] reads, from a function that returns a `head` and a `turn`.
pub(super) const HEAD: &str = "(head).*, (turn).phase, (turn).due, (turn).owner, (turn).losses, (turn).is_suspect, (turn).is_resumable";

/// PostgreSQL has no unsigned integers.
pub(super) fn stored_checksum(checksum: u32) -> i32 {
    checksum.cast_signed()
}

/// A row that an older format wrote has no checksum, and is taken as it is.
fn check(row: &Row, expected: u32) -> Result<(), Mismatch> {
    let stored: Option<i32> = row.get("checksum");
    if stored.is_none_or(|it| it == stored_checksum(expected)) { Ok(()) } else { Err(Mismatch) }
}

/// Whether a row that starts with [`HEAD`] has a task.
pub(super) fn has_head(row: &Row) -> bool {
    row.get::<_, Option<Uuid>>(0).is_some()
}

/// Reads a row that starts with [`HEAD`].
pub(super) fn to_head(row: &Row) -> StoreResult<Head> {
    let text = |place| row.try_get::<_, &str>(place).map_err(|_| Mismatch);
    let head = Head {
        id: row.get(0),
        scope: Scope { agent: text(1)?.into(), caller: text(2)?.into() },
        context_id: text(3)?.into(),
        at: Position {
            state: state_from(row.get(4)),
            stamp: row.get(5),
            seq: row.get(6),
            size: row.get(7),
        },
        attempts: row.get::<_, i32>(8).cast_unsigned(),
        version: Version(row.get(9)),
        turn: to_turn(row)?,
    };
    check(row, checksum::of_head(&head))?;
    Ok(head)
}

/// Reads one head among many. A damaged one is logged and left out, so that it hides no other.
pub(super) fn to_whole_head(row: &Row) -> Option<Head> {
    let head = to_head(row);
    if let Err(cause) = &head {
        tracing::error!(task = %row.get::<_, Uuid>(0), %cause, "left out a task whose head is damaged");
    }
    head.ok()
}

pub(super) fn to_whole_heads(rows: &[Row]) -> Vec<Head> {
    rows.iter().filter(|row| has_head(row)).filter_map(to_whole_head).collect()
}

/// Reads the columns `phase`, `due`, `owner`, `losses`, `is_suspect` and `is_resumable`.
pub(super) fn to_turn(row: &Row) -> Result<Option<StoredTurn>, Mismatch> {
    let Some(phase) = row.get("phase") else { return Ok(None) };
    Ok(Some(StoredTurn {
        phase: Phase::numbered(phase).ok_or(Mismatch)?,
        due: row.get("due"),
        owner: row.get::<_, Option<i64>>("owner").map(ReplicaId),
        losses: Losses {
            counted: row.get::<_, i32>("losses").cast_unsigned(),
            is_suspect: row.get("is_suspect"),
            is_resumable: row.get("is_resumable"),
        },
    }))
}

/// Reads the first three columns of `a2ad_webhooks`.
pub(super) fn to_webhook_key(row: &Row) -> WebhookKey {
    WebhookKey { task: row.get(0), id: row.get(1), version: Version(row.get(2)) }
}

/// Reads a whole row of `a2ad_dedupe_keys`.
pub(super) fn to_dedupe_key(row: &Row) -> StoreResult<DedupeKey> {
    let key = DedupeKey { key: row.get(0), task: row.get(1), after: row.get(2), stamp: row.get(3) };
    check(row, checksum::of_dedupe_key(&key))?;
    Ok(key)
}

/// Reads the columns `child` and `ancestry` of `a2ad_links`.
pub(super) fn to_ancestry(row: &Row) -> StoreResult<Ancestry> {
    let body = row.get::<_, Option<&[u8]>>("ancestry").unwrap_or_default();
    let content = Subject::Ancestry(row.get("child")).checked(body)?;
    Ok(Ancestry::decode(content).map_err(|_| Mismatch)?)
}

/// Reads a whole row of `a2ad_waits`.
pub(super) fn to_wait_state(row: &Row) -> StoreResult<WaitState> {
    let count = |name| i64::from(row.get::<_, i32>(name));
    let woken_by: Option<i32> = row.get("woken_by");
    Ok(WaitState {
        awaited: to_awaited(row)?,
        woken_by: woken_by.and_then(WokenBy::numbered),
        children: ChildCounts {
            working: count("working"),
            asking: count("asking"),
            news: News { all: row.get("news"), questions: row.get("questions") },
        },
        seen: News { all: row.get("seen_news"), questions: row.get("seen_questions") },
        descendants: count("descendants"),
    })
}

fn to_awaited(row: &Row) -> Result<Option<Awaited>, Mismatch> {
    let Some(number) = row.get("awaited") else {
        // Only an open wait has a checksum.
        return row.get::<_, Option<i32>>("checksum").map_or(Ok(None), |_| Err(Mismatch));
    };
    let children = AwaitedChildren::numbered(number).ok_or(Mismatch)?;
    let awaited = Awaited { children, until: row.get("until") };
    check(row, checksum::of_wait(row.get("task"), awaited))?;
    Ok(Some(awaited))
}

/// The columns of a memory `m`.
pub(super) const MEMORY: &str = "m.version, m.change_count, m.body, ARRAY (
    SELECT c.body FROM a2ad_memory_changes c
    WHERE (c.context, c.agent, c.caller) = (m.context, m.agent, m.caller) ORDER BY c.number) AS changes";

pub(super) fn to_memory(row: &tokio_postgres::Row) -> crate::store::StoredMemory {
    crate::store::StoredMemory {
        version: Version(row.get("version")),
        snapshot: row.get("body"),
        change_count: row.get("change_count"),
        changes: row.get("changes"),
    }
}
