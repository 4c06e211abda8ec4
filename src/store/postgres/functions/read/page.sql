-- Returns the tasks in `states` that follow a list position, newest first.
CREATE OR REPLACE FUNCTION a2ad_page(
    of_agent text, of_caller text, of_context text, states integer[], since bigint,
    place_stamp bigint, place_id uuid, most bigint
) RETURNS TABLE (head a2ad_tasks, turn a2ad_turns) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    earliest constant bigint := coalesce(since, -9223372036854775807);
BEGIN
    IF of_context IS NOT NULL THEN
        RETURN QUERY SELECT t, (SELECT u FROM a2ad_turns u WHERE task = t.id) FROM a2ad_tasks t
        WHERE (context, agent, caller) = (of_context, of_agent, of_caller) AND stamp >= earliest
          AND array_position(states, state) > 0 AND (stamp, id) < (place_stamp, place_id)
        ORDER BY stamp DESC, id DESC LIMIT most;
    ELSE
        RETURN QUERY SELECT page.t, (SELECT u FROM a2ad_turns u WHERE task = page.id)
        FROM (
            SELECT firsts.* FROM unnest(states) AS s (state), LATERAL (
                SELECT t, stamp, id FROM a2ad_tasks t
                WHERE (agent, caller, state) = (of_agent, of_caller, s.state) AND stamp >= earliest
                  AND (stamp, id) < (place_stamp, place_id)
                ORDER BY stamp DESC, id DESC LIMIT most) firsts
            ORDER BY stamp DESC, id DESC LIMIT most) page
        ORDER BY stamp DESC, id DESC;
    END IF;
END $$;
