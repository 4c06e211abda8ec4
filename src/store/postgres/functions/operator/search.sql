-- Returns the tasks that a2ad_page does, but of every agent or caller where that is null.
CREATE OR REPLACE FUNCTION a2ad_search(
    of_agent text, of_caller text, of_context text, states integer[], since bigint,
    place_stamp bigint, place_id uuid, most bigint
) RETURNS TABLE (head a2ad_tasks, turn a2ad_turns) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    earliest constant bigint := coalesce(since, -9223372036854775807);
    page uuid[];
BEGIN
    IF of_context IS NOT NULL THEN
        -- The context's agents and callers are found by a skip scan of its index.
        page := ARRAY (
            WITH RECURSIVE scopes AS (
                (SELECT agent, caller FROM a2ad_tasks WHERE context = of_context ORDER BY agent, caller LIMIT 1)
                UNION ALL SELECT later.* FROM scopes s, LATERAL (
                    SELECT * FROM (
                        (SELECT agent, caller FROM a2ad_tasks
                         WHERE context = of_context AND agent = s.agent AND caller > s.caller ORDER BY caller LIMIT 1)
                        UNION ALL
                        (SELECT agent, caller FROM a2ad_tasks
                         WHERE context = of_context AND agent > s.agent ORDER BY agent, caller LIMIT 1)
                    ) either ORDER BY agent, caller LIMIT 1) later)
            SELECT id FROM scopes s, LATERAL (
                SELECT stamp, id FROM a2ad_tasks
                WHERE (context, agent, caller) = (of_context, s.agent, s.caller) AND stamp >= earliest
                  AND array_position(states, state) > 0 AND (stamp, id) < (place_stamp, place_id)
                ORDER BY stamp DESC, id DESC LIMIT most) t
            WHERE s.agent = coalesce(of_agent, s.agent) AND s.caller = coalesce(of_caller, s.caller)
            ORDER BY stamp DESC, id DESC LIMIT most);
    ELSE
        -- The page comes from the `most` ranges whose first tasks are newest. If there are that many,
        -- it holds nothing older than the last of those tasks.
        page := ARRAY (
            WITH firsts AS MATERIALIZED (
                SELECT c.*, t.stamp FROM (
                    SELECT agent, caller, state FROM a2ad_counts
                    WHERE agent = coalesce(of_agent, agent) AND caller = coalesce(of_caller, caller)
                      AND array_position(states, state) > 0
                    GROUP BY 1, 2, 3 HAVING sum(n) > 0
                ) c, LATERAL (
                    SELECT stamp, id FROM a2ad_tasks
                    WHERE (agent, caller, state) = (c.agent, c.caller, c.state) AND stamp >= earliest
                      AND (stamp, id) < (place_stamp, place_id)
                    ORDER BY stamp DESC, id DESC LIMIT 1) t
                ORDER BY t.stamp DESC, t.id DESC LIMIT most)
            SELECT t.id FROM firsts f, LATERAL (
                SELECT stamp, id FROM a2ad_tasks
                WHERE (agent, caller, state) = (f.agent, f.caller, f.state) AND (stamp, id) < (place_stamp, place_id)
                  AND stamp >= (SELECT CASE WHEN count(*) = most THEN min(stamp) ELSE earliest END FROM firsts)
                ORDER BY stamp DESC, id DESC LIMIT most) t
            ORDER BY t.stamp DESC, t.id DESC LIMIT most);
    END IF;
    RETURN QUERY SELECT * FROM a2ad_heads(tasks => page);
END $$;
