-- The tasks changed by transactions that the snapshot `seen` could not see, and those in `also`.
-- The cost follows the number of changes, however long other transactions run.
CREATE OR REPLACE FUNCTION a2ad_changes(seen pg_snapshot, also uuid[])
RETURNS TABLE (changed uuid, last_seq bigint, turn a2ad_turns) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    RETURN QUERY SELECT id, seq, (SELECT u FROM a2ad_turns u WHERE task = t.id) FROM (
        SELECT id, seq FROM a2ad_tasks WHERE xid >= pg_snapshot_xmax(seen) AND xid < pg_snapshot_xmax(pg_current_snapshot())
        UNION ALL SELECT id, seq FROM a2ad_tasks WHERE xid = ANY (ARRAY (SELECT pg_snapshot_xip(seen)))
        UNION ALL SELECT id, seq FROM a2ad_tasks WHERE id = ANY (also)) t;
END $$;
