//! Checking that a database is suitable, and bringing its format up to date.

use std::time::Duration;

use tokio::time::Instant;
use tokio_postgres::error::SqlState;

use super::pool::Pool;
use crate::basics::backoff::Backoff;
use crate::store::format::{self, Migrations};
use crate::store::{StoreError, StoreResult};

pub(in crate::store) const MIGRATIONS: Migrations = [
    concat!(
        include_str!("migrations/1/schema.sql"),
        include_str!("migrations/1/commit.sql"),
        include_str!("migrations/1/queries.sql"),
        include_str!("migrations/1/replicas.sql"),
        include_str!("migrations/1/planning.sql"),
    ),
    concat!(
        include_str!("migrations/2/schema.sql"),
        include_str!("migrations/2/waits.sql"),
        include_str!("migrations/2/queries.sql"),
        include_str!("migrations/2/commit.sql"),
        include_str!("migrations/2/operator.sql"),
    ),
];

/// Closes the store to other roles. It ends the migration to format 2, and also the making of a new
/// store, which is thus never open. No later migration may run it, or it would undo operators' grants.
const CLOSE_ACCESS: &str = include_str!("migrations/2/access.sql");

/// How long a start waits for older replicas to stop, and for a transaction such as a dump to unlock the tables.
const WAIT_LIMIT: Duration = Duration::from_secs(600);

const STOP_OLDER_REPLICAS: &str = "replicas of an older release are running; stop them all first";

pub(super) async fn check_settings(pool: &Pool) -> StoreResult<()> {
    let sql = "SELECT current_setting('server_encoding') AS encoding,
                      'off' IN (current_setting('fsync'), current_setting('synchronous_commit')) AS lossy";
    for row in pool.query_within(pool.primary.start_limit(), sql, &[]).await? {
        // One id that the encoding cannot hold would fail every write in its batch.
        let encoding: &str = row.get("encoding");
        if !matches!(encoding, "UTF8" | "SQL_ASCII") {
            return Err(format!("its encoding is {encoding}, and a2ad needs UTF8").into());
        }
        if row.get("lossy") {
            tracing::warn!(
                "the database has fsync or synchronous_commit off, so its crash can lose tasks"
            );
        }
    }
    Ok(())
}

/// Applies the migrations that the database lacks, once no replica of an older format uses it.
pub(super) async fn migrate(pool: &Pool, migrations: &[&str]) -> StoreResult<()> {
    let stored = stored_format(pool).await?;
    if stored == 0 && pool.query("SELECT WHERE current_schema IS NOT NULL", &[]).await?.is_empty() {
        return Err("its search_path names no schema that exists and that this role may use".into());
    }
    let had_access = other_roles(pool).await?;
    let missing = format::missing(migrations, stored)?;
    let deadline = Instant::now() + WAIT_LIMIT;
    if stored > 0 {
        wait_for_older_replicas(pool, migrations.len() as i32, deadline).await?;
    }
    for (format, sql) in missing {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
        while let Err(cause) = pool.run_script(&script(format, sql)).await {
            if !has_code(&cause, &SqlState::LOCK_NOT_AVAILABLE) || Instant::now() > deadline {
                return Err(format!("cannot migrate it to format {format}: {cause}").into());
            }
            tracing::warn!(
                format,
                "the migration waits for another transaction to release a table"
            );
            backoff.wait().await;
        }
        format::log_upgrade(stored, format);
    }
    let have_access = other_roles(pool).await?;
    let lost: Vec<_> = had_access.iter().filter(|role| !have_access.contains(role)).collect();
    if !lost.is_empty() {
        tracing::warn!(roles = ?lost, "the migration closed a2ad's tables to these roles");
    }
    if !have_access.is_empty() {
        tracing::info!(roles = ?have_access, "besides their owner, these roles can use a2ad's tables");
    }
    // A newer replica that started at the same moment may have gone further.
    format::missing(migrations, stored_format(pool).await?).map(drop)
}

/// Waits until every lease that has not run out belongs to a replica that writes `format`.
async fn wait_for_older_replicas(pool: &Pool, format: i32, deadline: Instant) -> StoreResult<()> {
    // A lease in a store of format 1 has no column for its format.
    let sql = "SELECT FROM a2ad_replicas lease
               WHERE expires > now() AND coalesce((to_jsonb(lease) ->> 'format')::integer, 1) < $1";
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
    while !pool.query(sql, &[&format]).await?.is_empty() {
        if Instant::now() > deadline {
            return Err(STOP_OLDER_REPLICAS.into());
        }
        tracing::warn!("waiting to start: {STOP_OLDER_REPLICAS}");
        backoff.wait().await;
    }
    Ok(())
}

pub(super) async fn stored_format(pool: &Pool) -> StoreResult<i32> {
    if pool.query("SELECT WHERE to_regclass('a2ad_format') IS NOT NULL", &[]).await?.is_empty() {
        return Ok(0);
    }
    let rows = match pool.query("SELECT version FROM a2ad_format", &[]).await {
        Err(cause) if has_code(&cause, &SqlState::INSUFFICIENT_PRIVILEGE) => {
            let advice = "to let this role serve, the tables' owner runs SELECT a2ad_grant('ROLE')";
            return Err(format!("{cause}; {advice}").into());
        }
        rows => rows?,
    };
    Ok(rows.first().ok_or("its table a2ad_format is empty")?.try_get(0)?)
}

/// The roles other than the owner that hold a privilege on the table of tasks.
async fn other_roles(pool: &Pool) -> StoreResult<Vec<String>> {
    let sql = "SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
               FROM pg_class, aclexplode(relacl)
               WHERE oid = to_regclass('a2ad_tasks') AND grantee <> relowner ORDER BY 1";
    Ok(pool.query(sql, &[]).await?.iter().map(|row| row.get(0)).collect())
}

/// Wraps a migration in one protocol message, so that it runs as one transaction that a frozen
/// client cannot leave open.
///
/// Replicas that start together take turns under an advisory lock, and each then checks whether the
/// migration is still needed. It is rolled back if an older replica has started meanwhile. Waits for
/// table locks are short, since they block every replica.
fn script(format: i32, sql: &str) -> String {
    let (is_needed, check_writers) = match format {
        1 => (
            "NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema AND tablename = 'a2ad_format')".into(),
            String::new(),
        ),
        _ => (
            format!("(SELECT version FROM a2ad_format) < {format}"),
            format!(
                "IF EXISTS (SELECT FROM a2ad_replicas WHERE expires > now() AND format < {format}) THEN
                     RAISE '{STOP_OLDER_REPLICAS}';
                 END IF;"
            ),
        ),
    };
    let close_access = if format <= 2 { CLOSE_ACCESS } else { "" };
    // New objects go beside the old ones, even if another schema comes first in the search path.
    // Only `a2ad_format` has no primary key, so it needs a replica identity to be updated in a publication.
    format!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
         SELECT pg_advisory_xact_lock(x'61326164'::bigint);
         SET LOCAL lock_timeout = '200ms';
         DO $migration$ BEGIN IF {is_needed} THEN
             PERFORM set_config('search_path', relnamespace::regnamespace::text, true)
             FROM pg_class WHERE oid = to_regclass('a2ad_format') AND {format} > 1;
             {sql}
             {close_access}
             {check_writers}
             ALTER TABLE a2ad_format REPLICA IDENTITY FULL;
             UPDATE a2ad_format SET version = {format};
         END IF; END $migration$"
    )
}

pub(super) fn has_code(error: &StoreError, code: &SqlState) -> bool {
    error.0.downcast_ref().and_then(tokio_postgres::Error::code) == Some(code)
}
