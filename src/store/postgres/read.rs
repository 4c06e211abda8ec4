//! Reads a range of one task's log, or all the small logs of a list page at once.

use std::collections::HashMap;

use uuid::Uuid;

use super::Postgres;
use super::pool::{Value, column};
use crate::store::*;

/// The most rows that one read looks at.
pub(super) const READ_ROWS: i64 = 1000;

/// A small log has fewer rows than this.
const SMALL_ROWS: i64 = 100;

/// The statements that read tasks. A check of a store that has an older format uses others.
pub(super) struct Reads {
    pub(super) head: &'static str,
    pub(super) first_rows: &'static str,
    pub(super) small_logs: &'static str,
}

pub(super) const READS: Reads = Reads {
    head: "SELECT (head).*, (turn).phase, (turn).due, (turn).owner, (turn).losses, (turn).is_suspect, (turn).is_resumable
           FROM a2ad_heads(tasks => ARRAY[$1])",
    first_rows: "SELECT a2ad_read(
        of_task => $1, after => $2, until => $3, with_chunks => $4, most_rows => $5, most_bytes => $6)",
    small_logs: "SELECT task, body FROM a2ad_read_small(
        tasks => $1, untils => $2, with_chunks => $3, row_limit => $4, byte_limit => $5)",
};

impl Postgres {
    pub(super) async fn first_rows(&self, range: LogRange) -> StoreResult<Rows> {
        let sql = self.reads.first_rows;
        let LogRange { task, after, until, with_artifacts, .. } = range;
        let rows = self
            .calls
            .query(sql, &[&task, &after, &until, &with_artifacts, &READ_ROWS, &(READ_BYTES as i64)])
            .await?;
        let bodies: Vec<Vec<u8>> = column(&rows, |row| row.get(0));
        let cut = bodies.len() as i64 == READ_ROWS
            || bodies.iter().map(Vec::len).sum::<usize>() >= READ_BYTES;
        Ok(Rows { bodies, cut })
    }

    pub(super) async fn small_logs(
        &self,
        heads: &[Head],
        with_artifacts: bool,
    ) -> StoreResult<HashMap<Uuid, Rows>> {
        let sql = self.reads.small_logs;
        let values: [&dyn Value; _] = [
            &column(heads, |head| head.id),
            &column(heads, |head| head.at.seq),
            &with_artifacts,
            &SMALL_ROWS,
            &READ_AHEAD_BYTES,
        ];
        let mut logs = HashMap::<_, Rows>::new();
        for row in self.calls.query(sql, &values).await? {
            logs.entry(row.get(0)).or_default().bodies.push(row.get(1));
        }
        Ok(logs)
    }
}
