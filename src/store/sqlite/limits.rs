//! Shared limits. This process holds every place, so only a rate's last start is stored.

use super::Sqlite;
use super::sql::{all, run};
use crate::store::*;

impl Sqlite {
    /// One limit's calls come one after the other, so the read and the write need no transaction.
    pub(super) async fn grant_under_limit(&self, demand: &LimitDemand) -> StoreResult<LimitGrant> {
        let free = demand.concurrency.map_or(i64::MAX, |most| i64::from(most) - demand.held);
        let places = free.clamp(0, demand.outer.tries);
        let wanted = places + demand.nested.tries;
        let Some(spacing) = demand.spacing.filter(|_| wanted > 0) else {
            return Ok(LimitGrant { starts: wanted, places, delay: 0 });
        };
        let sql = "SELECT last_start FROM limits WHERE name = ?1";
        let stored: Option<i64> =
            self.read_inline(|db| all(db, sql, [&demand.name], |row| row.get(0)))?.pop();
        let horizon = demand.now + START_HORIZON.as_micros() as i64;
        // A start beyond the horizon shows that the clock has been set back.
        let last = stored.map(|last| last.min(horizon));
        let first = last.map_or(demand.now, |last| demand.now.max(last + spacing));
        let starts = if first > horizon { 0 } else { wanted.min((horizon - first) / spacing + 1) };
        let last = if starts > 0 { Some(first + (starts - 1) * spacing) } else { last };
        if last != stored {
            let sql = "INSERT OR REPLACE INTO limits (name, last_start) VALUES (?1, ?2)";
            let name = demand.name.clone();
            self.write(move |db| run(db, sql, (name, last))).await?;
        }
        Ok(LimitGrant { starts, places: places.min(starts), delay: first - demand.now })
    }
}
