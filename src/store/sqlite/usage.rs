//! Summing usage.

use rusqlite::{Connection, Result, Row, params};
use uuid::Uuid;

use super::keys::key;
use super::sql::all;
use crate::store::{UsageQuery, UsageSum};

pub(super) fn sum(db: &Connection, query: &UsageQuery) -> Result<Vec<UsageSum>> {
    let sql = "SELECT stamp - stamp % ?5, iif(?6, caller, NULL), iif(?7, agent, NULL), iif(?8, model, NULL),
                      sum(calls), sum(input_tokens), sum(output_tokens)
               FROM (SELECT stamp, agent, caller, model, 1 AS calls, input_tokens, output_tokens FROM usage
                     UNION ALL
                     SELECT stamp, agent, caller, model, calls, input_tokens, output_tokens FROM usage_totals)
               WHERE stamp >= ?1 AND stamp < ?2 AND (?3 IS NULL OR agent = ?3) AND (?4 IS NULL OR caller = ?4)
               GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4 LIMIT +?9";
    let values = params![
        query.period.start,
        query.period.end,
        query.agent,
        query.caller,
        query.interval,
        query.by_caller,
        query.by_agent,
        query.by_model,
        query.limit,
    ];
    all(db, sql, values, to_sum)
}

pub(super) fn of_task(
    db: &Connection,
    task: Uuid,
    with_descendants: bool,
) -> Result<Vec<UsageSum>> {
    let sql = "WITH RECURSIVE tree (task) AS (
                   SELECT ?1 UNION SELECT child FROM tree CROSS JOIN links ON parent = tree.task WHERE ?2)
               SELECT NULL, NULL, NULL, model, count(*), sum(input_tokens), sum(output_tokens)
               FROM tree CROSS JOIN usage USING (task) GROUP BY model ORDER BY model";
    all(db, sql, params![key(task), with_descendants], to_sum)
}

fn to_sum(row: &Row<'_>) -> Result<UsageSum> {
    let (stamp, caller, agent, model, calls, input_tokens, output_tokens) = row.try_into()?;
    Ok(UsageSum { stamp, caller, agent, model, calls, input_tokens, output_tokens })
}
