-- Looks at the line that a task is in or would enter. `waits` is null if the task is not in it.
CREATE OR REPLACE FUNCTION a2ad_line(
    of_task uuid, of_context text, of_agent text, of_caller text, least_depth integer,
    OUT line_depth integer, OUT first_task uuid, OUT waits boolean
) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    ancestor uuid := of_task;
BEGIN
    SELECT depth, is_waiting INTO line_depth, waits FROM a2ad_conversation_turns WHERE task = of_task;
    IF NOT FOUND THEN
        -- The limit is beyond any tree's depth. It stops a cycle of damaged links.
        FOR ancestors IN 0..63 LOOP
            line_depth := greatest(least_depth, ancestors);
            ancestor := (SELECT parent FROM a2ad_links WHERE child = ancestor);
            EXIT WHEN ancestor IS NULL;
        END LOOP;
    END IF;
    first_task := (
        SELECT task FROM a2ad_conversation_turns
        WHERE context = of_context COLLATE "C" AND agent = of_agent COLLATE "C" AND caller = of_caller COLLATE "C"
          AND depth = line_depth
        ORDER BY position LIMIT 1);
END $$;
