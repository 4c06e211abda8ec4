-- Removes some of the memories that are older than `before`, and whose context has no task left.
CREATE OR REPLACE FUNCTION a2ad_sweep_memories(before bigint, most bigint) RETURNS SETOF bigint LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    RETURN QUERY WITH gone AS (
        DELETE FROM a2ad_memories WHERE ctid = ANY (ARRAY (
            SELECT ctid FROM a2ad_memories m
            WHERE stamp < before
              AND (SELECT 1 FROM a2ad_tasks WHERE (context, agent, caller) = (m.context, m.agent, m.caller) LIMIT 1) IS NULL
            ORDER BY stamp LIMIT most FOR UPDATE SKIP LOCKED))
        RETURNING 1)
    SELECT count(*) FROM gone;
END $$;
