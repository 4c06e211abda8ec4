//! Reading all of a PostgreSQL store in order to check it.

use std::time::Duration;

use tokio_postgres::types::FromSqlOwned;
use tonic::async_trait;
use uuid::Uuid;

use super::pool::{Value, column};
use super::rows::{MEMORY, to_ancestry, to_dedupe_key, to_head, to_memory};
use super::{Address, MIGRATIONS, Postgres, migrate, old_formats};
use crate::store::*;

/// The time limit of a statement that reads much.
const LONG_STATEMENT: Duration = Duration::from_secs(3600);

/// How many small rows one statement reads.
const RECORDS_AT_ONCE: i64 = 5000;

struct PostgresInspector {
    store: Postgres,
    format: i32,
    last_task: Uuid,
    last_memory: [String; 3],
}

pub(in crate::store) async fn inspect(address: &Address) -> StoreResult<Box<dyn Inspector>> {
    let mut store = Postgres::unopened(address).await?;
    let format = migrate::stored_format(&store.calls).await?;
    if format == 0 {
        return Err("no schema in its search_path that this role may use has a2ad's tables".into());
    }
    format::missing(&MIGRATIONS, format)?;
    if format < format::FORMAT {
        store.reads = &old_formats::READS;
    }
    let last_memory = Default::default();
    Ok(Box::new(PostgresInspector { store, format, last_task: Uuid::nil(), last_memory }))
}

impl PostgresInspector {
    async fn query(
        &self,
        sql: &str,
        values: &[&dyn Value],
    ) -> StoreResult<Vec<tokio_postgres::Row>> {
        let mut sql = sql.to_owned();
        if !self.has_current_format() {
            sql = format!("{} {sql}", old_formats::tables_as_current(self.format));
        }
        self.store.calls.query_within(LONG_STATEMENT, &sql, values).await
    }

    /// Reads a whole table in order of its first column, and collects what `describe` says of its rows.
    /// The statement takes a value of that column to follow, and a limit.
    async fn describe_rows<K>(
        &self,
        sql: &str,
        describe: fn(&tokio_postgres::Row) -> Option<String>,
    ) -> StoreResult<Vec<String>>
    where
        K: Default + Value + Send + FromSqlOwned,
    {
        let mut lines = Vec::new();
        let mut last = K::default();
        loop {
            let rows = self.query(sql, &[&last, &RECORDS_AT_ONCE]).await?;
            lines.extend(rows.iter().filter_map(describe));
            let Some(row) = rows.last() else { return Ok(lines) };
            last = row.get(0);
        }
    }

    /// Names the dedupe keys, links and cards that do not match their checksums.
    async fn damaged_records(&self) -> StoreResult<Vec<String>> {
        let sql = "SELECT * FROM a2ad_dedupe_keys WHERE key > $1 ORDER BY key LIMIT $2";
        let keys = self.describe_rows::<Vec<u8>>(sql, |row| {
            to_dedupe_key(row).err()?;
            Some(format!("a deduplication record of task {}", row.get::<_, Uuid>("task")))
        });
        let mut records = keys.await?;

        let sql = "SELECT child, ancestry FROM a2ad_links WHERE child > $1 ORDER BY child LIMIT $2";
        let links = self.describe_rows::<Uuid>(sql, |row| {
            to_ancestry(row).err()?;
            Some(format!("the list of ancestors of task {}", row.get::<_, Uuid>("child")))
        });
        records.extend(links.await?);

        for row in self.query("SELECT agent, body FROM a2ad_cards ORDER BY agent", &[]).await? {
            let agent: &str = row.get(0);
            if Subject::Card(agent).checked(row.get(1)).is_err() {
                records.push(format!("the card of the agent {agent:?}"));
            }
        }
        Ok(records)
    }
}

#[async_trait]
impl Inspector for PostgresInspector {
    fn store(&self) -> &dyn Store {
        &self.store
    }

    fn has_current_format(&self) -> bool {
        self.format == format::FORMAT
    }

    async fn structure(&self) -> StoreResult<Vec<String>> {
        let sql = "SELECT format('the count of the tasks of %L is wrong', agent || '/' || caller)
                   FROM (SELECT agent, caller, state, n FROM a2ad_counts
                         UNION ALL SELECT agent, caller, state, -count(*) FROM a2ad_tasks GROUP BY 1, 2, 3) counted
                   GROUP BY agent, caller, state HAVING sum(n) <> 0";
        let mut lines = column(&self.query(sql, &[]).await?, |row| row.get(0));
        if self.has_current_format() {
            let records = self.damaged_records().await?;
            lines.extend(records.iter().map(|it| format!("{it} does not match its checksum")));
        }
        Ok(lines)
    }

    async fn next_heads(&mut self) -> StoreResult<Vec<Result<Head, (Uuid, String)>>> {
        let sql = "SELECT * FROM a2ad_tasks
                   LEFT JOIN LATERAL (SELECT phase, due, owner, losses, is_suspect, is_resumable
                                      FROM a2ad_turns WHERE task = id LIMIT 1) turn ON true
                   WHERE id > $1 ORDER BY id LIMIT $2";
        let rows = self.query(sql, &[&self.last_task, &INSPECTED_AT_ONCE]).await?;
        self.last_task = rows.last().map_or(self.last_task, |row| row.get(0));
        let reason = "its head cannot be read, or does not match its checksum";
        Ok(column(&rows, |row| to_head(row).map_err(|_| (row.get(0), reason.into()))))
    }

    async fn bodies(&self, first: Uuid, last: Uuid) -> StoreResult<Vec<(Uuid, BodyKind, Vec<u8>)>> {
        let sql = "SELECT task, kind, body FROM a2ad_notes WHERE task BETWEEN $1 AND $2
                   UNION ALL SELECT task, NULL::integer, body FROM a2ad_webhooks WHERE task BETWEEN $1 AND $2";
        let rows = self.query(sql, &[&first, &last]).await?;
        Ok(column(&rows, |row| (row.get(0), BodyKind::numbered(row.get(1)), row.get(2))))
    }

    async fn next_memories(&mut self) -> StoreResult<Vec<(Scope, String, StoredMemory)>> {
        let sql = &format!(
            "SELECT context, agent, caller, {MEMORY} FROM a2ad_memories m
             WHERE (context, agent, caller) > ($1, $2, $3) ORDER BY 1, 2, 3 LIMIT $4"
        );
        let [context, agent, caller] = self.last_memory.each_ref().map(String::as_str);
        let rows = self.query(sql, &[&context, &agent, &caller, &INSPECTED_AT_ONCE]).await?;
        if let Some(row) = rows.last() {
            self.last_memory = std::array::from_fn(|place| row.get(place));
        }
        Ok(column(&rows, |row| {
            let name = |place| row.get::<_, &str>(place).into();
            (Scope { agent: name(1), caller: name(2) }, row.get(0), to_memory(row))
        }))
    }
}
