-- Removes some of the tasks in `states` that are older than `before`, have nothing left to do, and that
-- no parent needs. Returns how many it removed.
CREATE OR REPLACE FUNCTION a2ad_sweep_tasks(before bigint, most bigint, states integer[], count_slot integer)
RETURNS bigint LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    tasks constant uuid[] := ARRAY (
        SELECT t.id
        FROM (SELECT DISTINCT agent, caller, state FROM a2ad_counts WHERE state = ANY (states)) c, LATERAL (
            SELECT id FROM a2ad_tasks t
            WHERE (agent, caller, state) = (c.agent, c.caller, c.state) AND stamp < before
              AND (SELECT phase FROM a2ad_turns WHERE task = t.id) IS NULL
              AND (SELECT count(owner) FROM a2ad_webhooks WHERE task = t.id) = 0
              AND (SELECT is_needed FROM a2ad_links WHERE child = t.id) IS NOT true
            ORDER BY stamp LIMIT most FOR UPDATE SKIP LOCKED) t
        LIMIT most);
BEGIN
    PERFORM a2ad_remove_tasks(tasks => tasks, count_slot => count_slot);
    RETURN cardinality(tasks);
END $$;
