//! Lets `a2ad verify` read a store of format 1 or 2, which it must not migrate.

use super::read::Reads;

/// An old head has no checksum, and is read without its turn.
pub(super) const READS: Reads = Reads {
    head: "SELECT id, tenant, caller, context, state, stamp, seq, size, attempt, version,
                  NULL::integer AS checksum, NULL::integer AS phase
           FROM a2ad_tasks WHERE id = $1",
    first_rows: "SELECT a2ad_read($1, $2, $3, $4, $5, $6)",
    small_logs: "SELECT task, body FROM a2ad_read_small($1, $2, $3, $4, $5)",
};

/// A `WITH` clause that shows the old tables under today's names. What an old format lacks reads as empty.
pub(super) fn tables_as_current(format: i32) -> String {
    let memories = match format {
        1 => "SELECT '' AS context, '' AS agent, '' AS caller, ''::bytea AS body WHERE false",
        _ => "SELECT context, tenant AS agent, caller, body FROM a2ad_memories",
    };
    format!(
        "WITH a2ad_tasks AS (
             SELECT id, tenant AS agent, caller, context, state, stamp, seq, size, attempt, version,
                    NULL::integer AS checksum FROM a2ad_tasks),
         a2ad_turns AS (
             SELECT NULL::uuid AS task, 0 AS phase, 0::bigint AS due, 0::bigint AS owner,
                    0 AS losses, false AS is_suspect, false AS is_resumable WHERE false),
         a2ad_counts AS (SELECT tenant AS agent, caller, state, n FROM a2ad_counts),
         a2ad_webhooks AS (SELECT task, body FROM a2ad_hooks),
         a2ad_memories AS (SELECT *, 0::bigint AS version, 0::bigint AS change_count FROM ({memories}) old),
         a2ad_memory_changes AS (
             SELECT '' AS context, '' AS agent, '' AS caller, 0 AS number, ''::bytea AS body WHERE false)"
    )
}
