//! Listing and removing tasks by their indexes.

use std::collections::HashMap;

use super::Postgres;
use super::pool::Value;
use super::rows::{HEAD, to_whole_heads};
use crate::store::*;

/// The arguments that `a2ad_list`, `a2ad_page` and `a2ad_search` share.
pub(super) const PAGE_ARGUMENTS: &str =
    "of_agent => $1, of_caller => $2, of_context => $3, states => $4,
    since => $5, place_stamp => $6, place_id => $7, most => $8";

impl Postgres {
    pub(super) async fn listing(
        &self,
        filter: &Filter,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Listing> {
        let sql =
            format!("SELECT {HEAD}, total FROM a2ad_list({PAGE_ARGUMENTS}, approves_as => $9)");
        let rows = self.query_page(&sql, filter, after, limit).await?;
        let total = rows.first().map_or(0, |row| row.get("total"));
        Ok(Listing { heads: to_whole_heads(&rows), total, logs: HashMap::new() })
    }

    pub(super) async fn page_of_heads(
        &self,
        filter: &Filter,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Vec<Head>> {
        let sql = format!("SELECT {HEAD} FROM a2ad_page({PAGE_ARGUMENTS})");
        Ok(to_whole_heads(&self.query_page(&sql, filter, after, limit).await?))
    }

    async fn query_page(
        &self,
        sql: &str,
        filter: &Filter,
        after: ListPosition,
        limit: i64,
    ) -> StoreResult<Vec<tokio_postgres::Row>> {
        let values: [&dyn Value; _] = [
            &&*filter.scope.agent,
            &&*filter.scope.caller,
            &filter.context_id.as_deref(),
            &filter.states(),
            &filter.since,
            &after.stamp,
            &after.id,
            &limit,
            &Vec::from_iter(filter.approvers().iter().map(String::as_str)),
        ];
        self.calls.query(sql, &values).await
    }

    pub(super) async fn remove(&self, what: Sweep, stamp: i64, limit: i64) -> StoreResult<i64> {
        let sql = match what {
            Sweep::DedupeKeys => {
                "WITH gone AS (
                     DELETE FROM a2ad_dedupe_keys WHERE key = ANY (ARRAY (
                         SELECT key FROM a2ad_dedupe_keys WHERE stamp < $1 ORDER BY stamp LIMIT $2 FOR UPDATE SKIP LOCKED))
                     RETURNING 1)
                 SELECT count(*) FROM gone"
            }
            Sweep::EmptyCounts => "SELECT a2ad_sweep_counts(most => $2)",
            Sweep::Memories => "SELECT a2ad_sweep_memories(before => $1, most => $2)",
            Sweep::FinishedTasks | Sweep::DirectReplies => "SELECT a2ad_sweep_tasks(before => $1, most => $2, states => $3, count_slot => $4)",
        };
        let rows = self.calls.query(sql, &[&stamp, &limit, &what.states(), &self.slot()]).await?;
        Ok(rows.first().map_or(0, |row| row.get(0)))
    }
}
