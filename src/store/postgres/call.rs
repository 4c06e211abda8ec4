//! Calls a function with named arguments, some of which are arrays of rows.
//!
//! Such an array is one binary parameter. A statement that put the rows together from plain arrays
//! would take a third longer for a small commit, since it is planned each time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{IsNull, Oid, ToSql, Type, to_sql_checked};

use super::Postgres;
use super::migrate::has_code;
use super::pool::Value;
use crate::error::BoxError;
use crate::store::StoreResult;

/// The ids that a database has given the store's row types, by their names.
pub(super) type RowTypes = Arc<HashMap<String, Oid>>;

pub(super) struct Arguments {
    row_types: RowTypes,
    texts: Vec<String>,
    values: Vec<Box<dyn Value + Send>>,
}

impl Postgres {
    pub(super) async fn arguments(&self) -> StoreResult<Arguments> {
        Ok(Arguments { row_types: self.row_types().await?, texts: Vec::new(), values: Vec::new() })
    }

    pub(super) async fn row_types(&self) -> StoreResult<RowTypes> {
        if let Some(known) = &*self.row_types.lock() {
            return Ok(known.clone());
        }
        let sql = "SELECT typname::text, oid FROM pg_type
                   WHERE starts_with(typname, 'a2ad_') AND pg_type_is_visible(oid)";
        let rows = self.background.query(sql, &[]).await?;
        let found = RowTypes::new(rows.iter().map(|row| (row.get(0), row.get(1))).collect());
        *self.row_types.lock() = Some(found.clone());
        Ok(found)
    }

    /// Runs a statement that holds the text of `arguments`.
    pub(super) async fn call_within(
        &self,
        limit: Duration,
        sql: &str,
        arguments: &Arguments,
    ) -> StoreResult<Vec<Row>> {
        let values = Vec::from_iter(arguments.values.iter().map(|value| &**value as &dyn Value));
        let rows = self.background.query_within(limit, sql, &values).await;
        // The types have other ids in a database that was restored from a dump, or is a logical copy.
        if rows.as_ref().is_err_and(|cause| has_code(cause, &SqlState::DATATYPE_MISMATCH)) {
            *self.row_types.lock() = None;
        }
        rows
    }
}

impl Arguments {
    pub(super) fn value(&mut self, name: &str, value: impl Value + Send + 'static) {
        self.values.push(Box::new(value));
        self.texts.push(format!("{name} => ${}", self.values.len()));
    }

    /// Adds the rows that `fill` pushes. If there are none, the function's default applies.
    pub(super) fn rows(
        &mut self,
        name: &str,
        row_type: &str,
        fill: impl FnOnce(&mut RowArray) -> StoreResult<()>,
    ) -> StoreResult<()> {
        let row_type =
            self.row_types.get(row_type).ok_or("the database lacks one of a2ad's types")?;
        let mut rows = RowArray { row_type: *row_type, count: 0, bytes: BytesMut::new() };
        fill(&mut rows)?;
        if rows.count > 0 {
            self.value(name, rows);
        }
        Ok(())
    }

    /// The text that goes between the call's parentheses.
    pub(super) fn text(&self) -> String {
        self.texts.join(", ")
    }
}

/// An array of rows in PostgreSQL's binary form.
#[derive(Debug)]
pub(super) struct RowArray {
    row_type: Oid,
    count: i32,
    bytes: BytesMut,
}

impl RowArray {
    /// The fields must have the order and the types of the row type's own.
    pub(super) fn push(&mut self, fields: &[&dyn Value]) -> StoreResult<()> {
        self.count += 1;
        put_with_length(&mut self.bytes, |row| {
            row.put_i32(fields.len().try_into()?);
            for field in fields {
                let (value, field_type) = field.typed();
                row.put_u32(field_type.oid());
                put_with_length(row, |bytes| value.to_sql_checked(&field_type, bytes))?;
            }
            Ok(IsNull::No)
        })?;
        Ok(())
    }
}

/// Writes a value after its length, which is -1 for a null.
fn put_with_length(
    bytes: &mut BytesMut,
    write: impl FnOnce(&mut BytesMut) -> Result<IsNull, BoxError>,
) -> Result<(), BoxError> {
    bytes.put_i32(-1);
    let start = bytes.len();
    if let IsNull::No = write(bytes)? {
        let length = i32::try_from(bytes.len() - start)?;
        bytes[start - size_of::<i32>()..start].copy_from_slice(&length.to_be_bytes());
    }
    Ok(())
}

impl ToSql for RowArray {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        // The array has one dimension and no null row, and is counted from 1.
        for number in [1, 0, self.row_type.cast_signed(), self.count, 1] {
            out.put_i32(number);
        }
        out.put_slice(&self.bytes);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// The server takes the parameter's type from the function.
impl Value for RowArray {
    fn typed(&self) -> (&(dyn ToSql + Sync), Type) {
        (self, Type::UNKNOWN)
    }
}
