-- Returns those of `tasks` that exist, in the same order, each with its turn.
CREATE OR REPLACE FUNCTION a2ad_heads(tasks uuid[])
RETURNS TABLE (head a2ad_tasks, turn a2ad_turns) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    RETURN QUERY SELECT t, (SELECT u FROM a2ad_turns u WHERE task = wanted.id)
    FROM unnest(tasks) WITH ORDINALITY AS wanted (id, place),
         LATERAL (SELECT t FROM a2ad_tasks t WHERE id = wanted.id LIMIT 1) stored
    ORDER BY place;
END $$;
