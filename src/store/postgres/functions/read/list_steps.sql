-- Lists the steps that follow a number, without their bodies. With a position, only the steps at it.
CREATE OR REPLACE FUNCTION a2ad_list_steps(of_task uuid, at_position bigint, after bigint, most bigint)
RETURNS TABLE (number bigint, "position" bigint, header bytea) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
AS $$
BEGIN
    IF at_position IS NULL THEN
        RETURN QUERY SELECT s.number, s.position, s.header FROM a2ad_steps s
        WHERE s.task = of_task AND s.number > after ORDER BY s.number LIMIT most;
    ELSE
        RETURN QUERY SELECT s.number, s.position, s.header FROM a2ad_steps s
        WHERE s.task = of_task AND s.position = at_position AND s.number > after ORDER BY s.number LIMIT most;
    END IF;
END $$;
