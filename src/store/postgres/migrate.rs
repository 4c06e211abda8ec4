//! Checking that a database is suitable, and bringing its format up to date.

use std::time::Duration;

use tokio::time::Instant;
use tokio_postgres::error::SqlState;

use super::functions;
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
    concat!(
        include_str!("migrations/3/tables.sql"),
        include_str!("migrations/3/memory.sql"),
        include_str!("migrations/3/conversations.sql"),
        include_str!("migrations/3/approvers.sql"),
        include_str!("migrations/3/arguments.sql"),
        include_str!("migrations/3/schedules.sql"),
        include_str!("migrations/3/reserved.sql"),
    ),
];

/// Closes the store to other roles. It ends the migration to format 2, which a new store goes through
/// too. No later migration may run it, or it would undo operators' grants.
const CLOSE_ACCESS: &str = include_str!("migrations/2/access.sql");

/// Surrounds the later migrations and the installation of the functions, which replace its marker.
const KEEP_GRANTS: &str = include_str!("keep_grants.sql");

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

/// Brings the tables and the functions up to date, once no replica of an older format uses them.
pub(super) async fn migrate(pool: &Pool, migrations: &[&str]) -> StoreResult<()> {
    let stored = stored_format(pool).await?;
    if stored == 0 && pool.query("SELECT WHERE current_schema IS NOT NULL", &[]).await?.is_empty() {
        return Err("its search_path names no schema that exists and that this role may use".into());
    }
    let had_access = other_roles(pool).await?;
    let newest = migrations.len() as i32;
    let missing = format::missing(migrations, stored)?;
    if !missing.is_empty() {
        let applied = apply(pool, stored, newest, &script(&missing, newest)).await;
        applied.map_err(|cause| refusal(&format!("migrate it to format {newest}"), &cause))?;
        format::log_upgrade(stored, newest);
    } else if are_functions_due(pool).await? {
        let applied = apply(pool, stored, newest, &script(&[], newest)).await;
        applied.map_err(|cause| refusal("install this release's functions", &cause))?;
        tracing::info!("installed this release's functions in the database");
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

async fn are_functions_due(pool: &Pool) -> StoreResult<bool> {
    let sql = format!("SELECT FROM a2ad_format WHERE {}", functions::are_due());
    Ok(!pool.query(&sql, &[]).await?.is_empty())
}

/// Runs a script once older replicas have left, and again for as long as something holds its tables.
async fn apply(pool: &Pool, stored: i32, newest: i32, script: &str) -> StoreResult<()> {
    let deadline = Instant::now() + WAIT_LIMIT;
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
    loop {
        if stored > 0 {
            wait_for_older_replicas(pool, newest, deadline).await?;
        }
        match pool.run_script(script).await {
            Err(cause) if Instant::now() > deadline => return Err(cause),
            // An older replica has started since the wait.
            Err(cause) if has_code(&cause, &SqlState::OBJECT_IN_USE) => {}
            Err(cause) if has_code(&cause, &SqlState::LOCK_NOT_AVAILABLE) => {
                tracing::warn!(
                    format = newest,
                    "the migration waits for another transaction to release a table"
                );
            }
            outcome => return outcome,
        }
        backoff.wait().await;
    }
}

fn refusal(action: &str, cause: &StoreError) -> StoreError {
    if has_code(cause, &SqlState::INSUFFICIENT_PRIVILEGE) {
        let advice = "start one replica of this release as the role that owns a2ad's tables";
        return format!("cannot {action}: {cause}; {advice}").into();
    }
    format!("cannot {action}: {cause}").into()
}

/// Finds the leases that have not run out, and whose holders write an older format than `format`.
fn older_leases(format: i32) -> String {
    // A lease in a store of format 1 has no column for its format.
    format!(
        "SELECT FROM a2ad_replicas lease
         WHERE expires > now() AND coalesce((to_jsonb(lease) ->> 'format')::integer, 1) < {format}"
    )
}

async fn wait_for_older_replicas(pool: &Pool, format: i32, deadline: Instant) -> StoreResult<()> {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
    while !pool.query(&older_leases(format), &[]).await?.is_empty() {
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

/// Puts the missing migrations and the functions in one protocol message, so that they run as one
/// transaction that a frozen client cannot leave open.
///
/// Replicas that start together take turns under an advisory lock, and each then checks what is still
/// needed. Waits for table locks are short, since they block every replica.
fn script(missing: &[(i32, &str)], newest: i32) -> String {
    let steps = |wanted: fn(i32) -> bool| -> String {
        let chosen = missing.iter().filter(|(format, _)| wanted(*format));
        chosen.map(|(format, sql)| step(*format, sql, newest)).collect()
    };
    let before_closing = steps(|format| format <= 2);
    let change = format!(
        "{} IF EXISTS (SELECT FROM a2ad_format WHERE version = {newest} AND {}) THEN {} END IF;",
        steps(|format| format > 2),
        functions::are_due(),
        functions::installation(),
    );
    let after_closing = KEEP_GRANTS.replace("-- THE CHANGE", &change);
    // New objects go beside the old ones, even if another schema comes first in the search path.
    format!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
         SELECT pg_advisory_xact_lock(x'61326164'::bigint);
         SET LOCAL lock_timeout = '200ms';
         DO $migration$ BEGIN
             PERFORM set_config('search_path', relnamespace::regnamespace::text, true)
             FROM pg_class WHERE oid = to_regclass('a2ad_format');
             {before_closing}
             {after_closing}
         END $migration$"
    )
}

/// Runs one migration, unless another replica has done that meanwhile.
fn step(format: i32, sql: &str, newest: i32) -> String {
    if format == 1 {
        return format!(
            "IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema AND tablename = 'a2ad_format') THEN
                 {sql}
             END IF;"
        );
    }
    let afterwards = match format {
        2 => CLOSE_ACCESS,
        // A migration may drop functions, so they are all installed again.
        _ => "UPDATE a2ad_format SET function_hashes = '{}', functions_release = '{}';",
    };
    // The lock keeps an older replica from getting a lease after the check. Only `a2ad_format` has no
    // primary key, so it needs a replica identity to be updated in a publication.
    format!(
        "IF (SELECT version FROM a2ad_format) < {format} THEN
             LOCK a2ad_replicas;
             IF EXISTS ({}) THEN
                 RAISE object_in_use USING MESSAGE = '{STOP_OLDER_REPLICAS}';
             END IF;
             ALTER TABLE a2ad_format REPLICA IDENTITY FULL;
             {sql}
             {afterwards}
             UPDATE a2ad_format SET version = {format};
         END IF;",
        older_leases(newest)
    )
}

pub(super) fn has_code(error: &StoreError, code: &SqlState) -> bool {
    error.0.downcast_ref().and_then(tokio_postgres::Error::code) == Some(code)
}
