-- Returns up to `most` callers that have a queued turn (1) of an agent, in order of name after
-- `last_caller` and coming round to it. Each costs one probe of the index, however long its line is.
CREATE OR REPLACE FUNCTION a2ad_next_callers(of_agent text, last_caller text, most bigint)
RETURNS text[] LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    callers text[] := '{}';
BEGIN
    WHILE cardinality(callers) < most LOOP
        last_caller := coalesce(
            (SELECT caller FROM a2ad_turns WHERE phase = 1 AND owner IS NULL AND agent = of_agent AND caller > last_caller
             ORDER BY caller LIMIT 1),
            (SELECT caller FROM a2ad_turns WHERE phase = 1 AND owner IS NULL AND agent = of_agent
             ORDER BY caller LIMIT 1));
        EXIT WHEN last_caller IS NULL OR last_caller = callers[1];
        callers := array_append(callers, last_caller);
    END LOOP;
    RETURN callers;
END $$;
