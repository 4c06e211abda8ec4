//! The current text of each function, and when a start installs them.
//!
//! Statements go into functions because each is planned once for a connection and has planner settings
//! of its own, which a plain statement cannot have through a transaction pooler. The settings allow only
//! plain index scans, which suit tables of any size whatever their statistics say. Without them, the
//! planner sorts a whole log to read its start, and spends half a second compiling a small statement at
//! a million tasks.
//!
//! The commit's functions turn nested loops off too. The planner takes every array to be short, so
//! its loops would make a commit's cost grow with the square of its size.
//!
//! While replicas are replaced one by one, the old ones call the new texts. So within a format, a function
//! may gain arguments that have defaults, but must keep its other arguments and its result.

use sha2::{Digest, Sha256};

/// A function is looked up when it is first called, so their order does not matter.
const TEXTS: &str = concat!(
    include_str!("acquire/acquire.sql"),
    include_str!("acquire/lost_turns.sql"),
    include_str!("acquire/next_callers.sql"),
    include_str!("acquire/next_in_queue.sql"),
    include_str!("acquire/queue_parked.sql"),
    include_str!("acquire/take_lost_webhooks.sql"),
    include_str!("acquire/take_orphans.sql"),
    include_str!("acquire/take_turns.sql"),
    include_str!("acquire/try_lock.sql"),
    include_str!("commit/commit.sql"),
    include_str!("commit/settle_races.sql"),
    include_str!("commit/store_heads.sql"),
    include_str!("commit/store_memories.sql"),
    include_str!("commit/store_waits.sql"),
    include_str!("commit/adopt_children.sql"),
    include_str!("conversations/line.sql"),
    include_str!("conversations/lock_lines.sql"),
    include_str!("conversations/store_lines.sql"),
    include_str!("conversations/take_interrupted.sql"),
    include_str!("operator/backlog.sql"),
    include_str!("operator/grant.sql"),
    include_str!("operator/objects.sql"),
    include_str!("operator/search.sql"),
    include_str!("operator/usage_of_task.sql"),
    include_str!("read/children.sql"),
    include_str!("read/heads.sql"),
    include_str!("read/list.sql"),
    include_str!("read/page.sql"),
    include_str!("read/read.sql"),
    include_str!("read/read_many.sql"),
    include_str!("read/read_small.sql"),
    include_str!("read/list_steps.sql"),
    include_str!("remove/delete_tasks.sql"),
    include_str!("remove/finish_purge.sql"),
    include_str!("remove/remove_tasks.sql"),
    include_str!("remove/sweep_counts.sql"),
    include_str!("remove/sweep_memories.sql"),
    include_str!("remove/sweep_tasks.sql"),
    include_str!("replicas/changes.sql"),
    include_str!("replicas/end_stalled.sql"),
    include_str!("replicas/is_alive.sql"),
    include_str!("replicas/renew_lease.sql"),
    include_str!("replicas/report.sql"),
    include_str!("replicas/seize.sql"),
    include_str!("replicas/share_limit.sql"),
    include_str!("webhooks/delete_webhook.sql"),
    include_str!("webhooks/put_webhook.sql"),
    include_str!("webhooks/search_webhooks.sql"),
    include_str!("webhooks/store_webhooks.sql"),
    include_str!("webhooks/webhook_fits.sql"),
);

/// Drops the old form of a function that has gained an argument, since calls would match both.
const DROP_OVERLOADS: &str = "
    DECLARE
        overload regprocedure;
    BEGIN
        FOR overload IN
            SELECT old.oid FROM pg_proc old JOIN pg_proc new USING (pronamespace, proname)
            WHERE new.xmin = pg_current_xact_id()::xid AND old.xmin <> new.xmin
        LOOP
            EXECUTE format('DROP FUNCTION %s', overload);
        END LOOP;
    END;";

/// A condition on the row of `a2ad_format`, which says that this build must install its texts.
///
/// Texts of an earlier release, or ones that have been replaced, come back only once no replica holds
/// a lease. So an old replica that restarts during a rollout leaves the new ones' functions alone. A role
/// that could not bring its own back serves with the newer ones.
pub(super) fn are_due() -> String {
    let hash = hash();
    format!(
        "function_hashes[cardinality(function_hashes)] IS DISTINCT FROM '{hash}' AND (
             '{hash}' <> ALL (function_hashes) AND {} >= functions_release
             OR NOT EXISTS (SELECT FROM a2ad_replicas WHERE expires > now())
                AND (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'a2ad_format'::regclass))",
        release()
    )
}

/// The statements that install the texts and record that. Going back forgets the texts that came later.
pub(super) fn installation() -> String {
    let hash = hash();
    format!(
        "{TEXTS} {DROP_OVERLOADS}
         UPDATE a2ad_format SET functions_release = {}, function_hashes = coalesce(
             function_hashes[:array_position(function_hashes, '{hash}')], array_append(function_hashes, '{hash}'));",
        release()
    )
}

fn hash() -> String {
    Sha256::digest(TEXTS).iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

/// This build's version, as an array that sorts in the order of releases.
fn release() -> String {
    let major = env!("CARGO_PKG_VERSION_MAJOR");
    let minor = env!("CARGO_PKG_VERSION_MINOR");
    let patch = env!("CARGO_PKG_VERSION_PATCH");
    format!("ARRAY[{major}, {minor}, {patch}]")
}
