//! The limits that steps share across replicas.

use super::Postgres;
use super::pool::Value;
use crate::store::*;

impl Postgres {
    /// There can be any number of limits, so they stay out of the pool that renews the lease.
    pub(super) async fn grant_under_limit(&self, demand: &LimitDemand) -> StoreResult<LimitGrant> {
        let sql = "SELECT starts, places, delay FROM a2ad_share_limit(
            me => $1, of_limit => $2, concurrency => $3, spacing => $4, horizon => $5,
            my_sequence => $6, has_changed => $7, frees_lost => $8, holding => $9,
            outer_tries => $10, outer_unserved => $11, nested_tries => $12, nested_unserved => $13)";
        let values: [&dyn Value; _] = [
            &self.replica.0,
            &&*demand.name,
            &demand.concurrency.map(i64::from),
            &demand.spacing,
            &(START_HORIZON.as_micros() as i64),
            &demand.sequence,
            &demand.has_changed,
            &demand.frees_lost,
            &demand.held,
            &demand.outer.tries,
            &demand.outer.unserved,
            &demand.nested.tries,
            &demand.nested.unserved,
        ];
        let rows = self.calls.query(sql, &values).await?;
        let row = rows.first().ok_or("the database gave no answer for a limit")?;
        Ok(LimitGrant { starts: row.get(0), places: row.get(1), delay: row.get(2) })
    }
}
