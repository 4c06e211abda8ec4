-- Locks a task, unless that would mean waiting. Its cost makes it the last condition that a scan tests.
CREATE OR REPLACE FUNCTION a2ad_try_lock(task uuid) RETURNS boolean LANGUAGE plpgsql COST 1000
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    PERFORM FROM a2ad_tasks WHERE id = task FOR NO KEY UPDATE SKIP LOCKED;
    RETURN FOUND;
END $$;
