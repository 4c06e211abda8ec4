-- Gives turns to a replica, and returns them in the same order. The caller has locked their tasks.
-- The new version makes a former owner's later writes lose.
CREATE OR REPLACE FUNCTION a2ad_take_turns(tasks uuid[], me bigint, new_version bigint)
RETURNS TABLE (head a2ad_tasks, turn a2ad_turns) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    IF tasks <> '{}' THEN
        UPDATE a2ad_turns SET owner = me WHERE task = ANY (tasks);
        UPDATE a2ad_tasks SET version = new_version, xid = pg_current_xact_id() WHERE id = ANY (tasks);
        RETURN QUERY SELECT * FROM a2ad_heads(tasks => tasks);
    END IF;
END $$;
