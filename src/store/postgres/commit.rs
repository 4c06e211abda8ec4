//! Passes a batch as arguments to the function in `migrations/2/commit.sql`.

use std::time::Duration;

use uuid::Uuid;

use super::Postgres;
use super::pool::{STATEMENT_TIMEOUT, Value, column};
use crate::proto::TaskState;
use crate::store::*;

/// The slowest transfer rate that the timeout of a large commit allows for.
const BYTES_PER_SECOND: usize = 2 << 20;

const COMMIT: &str = "SELECT unnest(a2ad_commit_2(
    $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21,
    $22, $23, $24, $25, $26, $27, $28, $29, $30, $31, $32, $33, $34, $35, $36, $37, $38, $39, $40, $41))";

impl Postgres {
    pub(super) async fn commit_writes(&self, writes: &[Write]) -> StoreResult<Vec<Uuid>> {
        if writes.is_empty() {
            return Ok(Vec::new());
        }
        let links: Vec<_> = writes.iter().flat_map(links).collect();
        let ancestries: Vec<_> = writes.iter().flat_map(Write::ancestry_notes).collect();
        let writes = &Vec::from_iter(writes.iter().flat_map(Write::with_children));
        let rows: Vec<_> =
            writes.iter().flat_map(|w| w.rows.iter().map(|row| (w.head.id, row))).collect();
        let notes: Vec<_> = writes
            .iter()
            .flat_map(|w| {
                [(w, Note::TurnRequest, &w.request), (w, Note::Checkpoint, &w.checkpoint)]
            })
            .filter_map(|(w, note, body)| Some((w.head.id, note as i32, body.as_deref()?)))
            .chain(ancestries.iter().map(|(child, body)| (*child, Note::Ancestry as i32, &**body)))
            .collect();
        let dedupe_keys: Vec<_> = writes.iter().filter_map(|w| w.dedupe_key.as_ref()).collect();
        let webhooks: Vec<_> = writes.iter().filter_map(|w| w.webhook.as_ref()).collect();
        let cursors = self.first_cursors(&webhooks).await?;
        let values: [&dyn Value; _] = [
            &column(writes, |w| w.head.id),
            &column(writes, |w| &*w.head.scope.tenant),
            &column(writes, |w| &*w.head.scope.caller),
            &column(writes, |w| &*w.head.context_id),
            &column(writes, |w| w.head.at.state as i32),
            &column(writes, |w| w.head.at.stamp),
            &column(writes, |w| w.head.at.seq),
            &column(writes, |w| w.head.at.size),
            &column(writes, |w| w.head.attempt),
            &column(writes, |w| w.head.owner.map(|owner| owner.0)),
            &column(writes, |w| w.head.version.0),
            &column(writes, |w| w.base.map(|base| base.version.0)),
            &column(writes, |w| w.base.map(|base| base.state as i32)),
            &column(&dedupe_keys, |dedupe_key| &*dedupe_key.key),
            &column(&dedupe_keys, |dedupe_key| dedupe_key.task),
            &column(&dedupe_keys, |dedupe_key| dedupe_key.after),
            &column(&dedupe_keys, |dedupe_key| dedupe_key.stamp),
            &column(&rows, |(task, _)| *task),
            &column(&rows, |(_, row)| row.only_artifacts),
            &column(&rows, |(_, row)| row.seq),
            &column(&rows, |(_, row)| &*row.body),
            &column(&notes, |note| note.0),
            &column(&notes, |note| note.1),
            &column(&notes, |note| note.2),
            &column(&webhooks, |webhook| webhook.key.task),
            &column(&webhooks, |webhook| &*webhook.key.id),
            &column(&webhooks, |webhook| webhook.key.version.0),
            &cursors,
            &column(&webhooks, |webhook| webhook.owner.map(|owner| owner.0)),
            &column(&webhooks, |webhook| &*webhook.body),
            &self.slot(),
            &column(writes, |w| w.memory.as_deref()),
            &column(writes, |w| w.wait.map(|wait| wait.children as i32)),
            &column(writes, |w| w.wait?.until),
            &column(&links, |link| link.map(|(parent, _)| parent)),
            &column(&links, |link| link.map(|(_, link)| &*link.key)),
            &column(&links, |link| link.map(|(_, link)| link.detached)),
            &column(&links, |link| link.map(|(_, link)| link.root)),
            &WEBHOOKS_PER_TASK,
            &states(TaskState::is_terminal),
            &states(TaskState::is_interrupted),
        ];
        let bytes: usize = rows
            .iter()
            .map(|(_, row)| row.body.len())
            .chain(notes.iter().map(|n| n.2.len()))
            .chain(writes.iter().flat_map(|w| &w.memory).map(Vec::len))
            .sum();
        let limit = STATEMENT_TIMEOUT + Duration::from_secs((bytes / BYTES_PER_SECOND) as u64);
        let (freed_tasks, freed_keys): (Vec<_>, Vec<_>) =
            writes.iter().filter_map(|w| Some((w.head.id, w.freed_key.as_deref()?))).unzip();
        let lost = if freed_keys.is_empty() {
            self.background.query_within(limit, COMMIT, &values).await?
        } else {
            let sql = format!(
                "WITH lost (task) AS MATERIALIZED ({COMMIT}), freed AS (
                     DELETE FROM a2ad_receipts WHERE key = ANY ($42)
                         AND (key, task) IN (SELECT * FROM unnest($42, $43))
                         AND task NOT IN (SELECT task FROM lost))
                 SELECT task FROM lost"
            );
            let values = [&values[..], &[&freed_keys, &freed_tasks]].concat();
            self.background.query_within(limit, &sql, &values).await?
        };
        Ok(column(&lost, |row| row.get(0)))
    }

    pub(super) async fn commit_cursors(&self, cursors: &[Cursor]) -> StoreResult<()> {
        if cursors.is_empty() {
            return Ok(());
        }
        let sql = "UPDATE a2ad_hooks h
                   SET cursor = greatest(h.cursor, c.seq), owner = CASE WHEN NOT c.finished THEN h.owner END
                   FROM unnest($1, $2, $3, $4, $5) AS c (task, id, version, seq, finished)
                   WHERE (h.task, h.id, h.version) = (c.task, c.id, c.version)";
        let values: [&dyn Value; _] = [
            &column(cursors, |cursor| cursor.key.task),
            &column(cursors, |cursor| &*cursor.key.id),
            &column(cursors, |cursor| cursor.key.version.0),
            &column(cursors, |cursor| cursor.seq),
            &column(cursors, |cursor| cursor.finished),
        ];
        self.background.query(sql, &values).await.map(drop)
    }
}

/// The parent and the link of each of [`Write::with_children`].
fn links(write: &Write) -> impl Iterator<Item = Option<(Uuid, &ChildLink)>> {
    std::iter::once(None).chain(write.children.iter().map(|(link, _)| Some((write.head.id, link))))
}
