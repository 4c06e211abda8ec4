//! Lets `a2ad verify` read a store of format 1 or 2, which it must not migrate.

use rusqlite::{Connection, Result};

/// Gives this connection views of the old tables under today's names. They hide the tables, and
/// change nothing in the file. What an old format lacks reads as empty.
pub(super) fn show_as_current(db: &Connection, format: i32) -> Result<()> {
    let checksum = if format == 1 { "NULL" } else { "checksum" };
    db.execute_batch(&format!(
        "CREATE TEMP VIEW tasks AS SELECT key, id, scope, context, state, stamp, seq, size, attempt AS attempts,
             version, opening_seq, opening, {checksum} AS checksum FROM main.tasks;
         CREATE TEMP VIEW events AS SELECT task, bulk AS only_chunks, seq, body FROM main.events;
         CREATE TEMP VIEW webhooks AS SELECT task, body FROM main.hooks;
         CREATE TEMP VIEW turns (task, phase, due, owner, losses, is_suspect, is_resumable)
             AS SELECT 0, 0, 0, 0, 0, 0, 0 WHERE false;
         CREATE TEMP VIEW links (child) AS SELECT 0 WHERE false;"
    ))?;
    let memories = match format {
        1 => "SELECT 0, '', '', x'', 0, 0 WHERE false",
        _ => "SELECT rowid, scope, context, body, 0, 0 FROM main.memories",
    };
    db.execute_batch(&format!(
        "CREATE TEMP VIEW memories (rowid, scope, context, body, version, change_count) AS {memories};
         CREATE TEMP VIEW memory_changes (context, scope, number, body) AS SELECT '', '', 0, x'' WHERE false;"
    ))
}
