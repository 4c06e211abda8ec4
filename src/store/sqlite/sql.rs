//! Running statements, and putting values into them.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, Type, ValueRef};
use rusqlite::{Connection, Params, Result, ToSql};

use crate::error::BoxError;
use crate::store::Scope;
use crate::store::checksum::Mismatch;
use crate::task::{AwaitedChildren, Phase};

/// Runs a statement, and returns how many rows it changed.
pub(super) fn run(db: &Connection, sql: &str, params: impl Params) -> Result<usize> {
    db.prepare_cached(sql)?.execute(params)
}

/// Runs a query, and converts each of its rows.
pub(super) fn all<T>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    convert: impl FnMut(&rusqlite::Row<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    db.prepare_cached(sql)?.query_map(params, convert)?.collect()
}

/// Formats numbers as a comma-separated SQL list.
pub(super) fn comma_separated(numbers: &[i32]) -> String {
    numbers.iter().map(i32::to_string).collect::<Vec<_>>().join(", ")
}

/// Makes the permanent error for a row that cannot be what was written.
pub(super) fn damaged(cause: impl Into<BoxError>) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, Type::Blob, cause.into())
}

/// Fails if a row has a `stored` checksum that is not the `expected` one.
pub(super) fn check_against(stored: Option<u32>, expected: Option<u32>) -> Result<()> {
    if stored.is_none() || stored == expected { Ok(()) } else { Err(damaged(Mismatch)) }
}

/// A scope is stored as `agent/caller`, which is unambiguous since an agent's name has no slash.
/// The text is never empty: on some processors SQLite is many times slower to compare an empty
/// parameter.
impl ToSql for Scope {
    fn to_sql(&self, place: Assign<'_>) -> Result<()> {
        [&self.agent, "/", &self.caller].concat().to_sql(place)
    }
}

impl FromSql for Scope {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let (agent, caller) = value.as_str()?.split_once('/').ok_or(FromSqlError::InvalidType)?;
        Ok(Self { agent: agent.into(), caller: caller.into() })
    }
}

impl FromSql for Phase {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        Self::numbered(i32::column_result(value)?).ok_or(FromSqlError::InvalidType)
    }
}

impl FromSql for AwaitedChildren {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        Self::numbered(i32::column_result(value)?).ok_or(FromSqlError::InvalidType)
    }
}
