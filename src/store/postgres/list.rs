//! Listing and removing tasks by their indexes.

use super::Postgres;
use super::pool::Value;
use crate::store::*;

impl Postgres {
    /// Runs a statement that takes the parameters of `a2ad_list`.
    pub(super) async fn query_page(
        &self,
        sql: &str,
        filter: &Filter,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Vec<tokio_postgres::Row>> {
        let values: [&dyn Value; _] = [
            &&*filter.scope.tenant,
            &&*filter.scope.caller,
            &filter.context_id.as_deref(),
            &filter.states(),
            &filter.since,
            &after.stamp,
            &after.id,
            &limit,
        ];
        self.calls.query(sql, &values).await
    }

    /// Unties up to `limit` detached children that ended before `stamp`, so that a sweep can remove them.
    async fn release_detached(&self, stamp: i64, limit: i64) -> StoreResult<()> {
        let sql = "DELETE FROM a2ad_children WHERE child = ANY (ARRAY (
                       SELECT child FROM a2ad_children c
                       WHERE detached AND (SELECT state = ANY ($3) AND stamp < $1 FROM a2ad_tasks WHERE id = c.child)
                       LIMIT $2 FOR UPDATE SKIP LOCKED))";
        self.calls.query(sql, &[&stamp, &limit, &Sweep::FinishedTasks.states()]).await.map(drop)
    }

    pub(super) async fn remove(&self, what: Sweep, stamp: i64, limit: i64) -> StoreResult<i64> {
        if let Sweep::FinishedTasks = what {
            self.release_detached(stamp, limit).await?;
        }
        let sql = match what {
            Sweep::DedupeKeys => {
                "WITH gone AS (
                     DELETE FROM a2ad_receipts WHERE key = ANY (ARRAY (
                         SELECT key FROM a2ad_receipts WHERE stamp < $1 ORDER BY stamp LIMIT $2 FOR UPDATE SKIP LOCKED))
                     RETURNING 1)
                 SELECT count(*) FROM gone"
            }
            Sweep::Memories => "SELECT a2ad_sweep_memories($1, $2)",
            Sweep::FinishedTasks | Sweep::DirectReplies => "SELECT a2ad_sweep_2($1, $2, $3, $4)",
        };
        let rows = self.calls.query(sql, &[&stamp, &limit, &what.states(), &self.slot()]).await?;
        Ok(rows.first().map_or(0, |row| row.get(0)))
    }
}
