-- Takes a turn that has an owner, alive or not. It gets `new_phase`, unless that is null.
CREATE OR REPLACE FUNCTION a2ad_seize(of_task uuid, me bigint, new_version bigint, new_phase integer)
RETURNS TABLE (head a2ad_tasks, turn a2ad_turns) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    PERFORM FROM a2ad_tasks WHERE id = of_task FOR NO KEY UPDATE;
    -- `owner IS NOT NULL` would let the planner scan the index of owners.
    UPDATE a2ad_turns SET phase = coalesce(new_phase, phase) WHERE task = of_task AND num_nonnulls(owner) = 1;
    IF FOUND THEN
        RETURN QUERY SELECT * FROM a2ad_take_turns(tasks => ARRAY[of_task], me => me, new_version => new_version);
    END IF;
END $$;
