-- Returns what a2ad_page does, each task with the total number of matches. An empty page is one row with no task.
-- It adds the tasks of other callers whose question has one of `approves_as` among its approvers.
CREATE OR REPLACE FUNCTION a2ad_list(
    of_agent text, of_caller text, of_context text, states integer[], since bigint,
    place_stamp bigint, place_id uuid, most bigint, approves_as text[] DEFAULT '{}'
) RETURNS TABLE (head a2ad_tasks, turn a2ad_turns, total bigint) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    approvable uuid[] := ARRAY (SELECT task FROM a2ad_approvers WHERE approver = ANY (approves_as) AND agent = of_agent);
BEGIN
    IF of_context IS NOT NULL THEN
        SELECT count(*) INTO total FROM a2ad_tasks
        WHERE (context, agent, caller) = (of_context, of_agent, of_caller)
          AND stamp >= coalesce(since, -9223372036854775807) AND array_position(states, state) > 0;
    ELSIF since IS NULL THEN
        SELECT coalesce(sum(n), 0) INTO total FROM a2ad_counts
        WHERE (agent, caller) = (of_agent, of_caller) AND state = ANY (states);
    ELSE
        SELECT sum(n) INTO total FROM unnest(states) AS s (state), LATERAL (
            SELECT count(*) AS n FROM a2ad_tasks
            WHERE (agent, caller, state) = (of_agent, of_caller, s.state) AND stamp >= since) counted;
    END IF;
    IF approvable = '{}' THEN
        RETURN QUERY SELECT page.head, page.turn, total FROM a2ad_page(
            of_agent => of_agent, of_caller => of_caller, of_context => of_context, states => states, since => since,
            place_stamp => place_stamp, place_id => place_id, most => most) page;
    ELSE
        approvable := ARRAY (
            SELECT DISTINCT (it.head).id FROM a2ad_heads(tasks => approvable) it
            WHERE (it.head).caller <> of_caller AND (of_context IS NULL OR (it.head).context = of_context)
              AND (since IS NULL OR (it.head).stamp >= since));
        total := total + cardinality(approvable);
        RETURN QUERY SELECT page.head, page.turn, total FROM (
            SELECT * FROM a2ad_page(
                of_agent => of_agent, of_caller => of_caller, of_context => of_context, states => states, since => since,
                place_stamp => place_stamp, place_id => place_id, most => most)
            UNION ALL SELECT * FROM a2ad_heads(tasks => approvable) it
            WHERE ((it.head).stamp, (it.head).id) < (place_stamp, place_id)) page
        ORDER BY (page.head).stamp DESC, (page.head).id DESC LIMIT most;
    END IF;
    IF NOT FOUND THEN
        RETURN NEXT;
    END IF;
END $$;
