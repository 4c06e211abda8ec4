-- Locks and returns up to `slots` of an agent's queued turns (1): each caller's first, then each
-- caller's second, and so on.
CREATE OR REPLACE FUNCTION a2ad_next_in_queue(of_agent text, slots bigint, last_caller text, only_children_of text[])
RETURNS uuid[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    callers constant text[] := a2ad_next_callers(
        of_agent => of_agent, last_caller => last_caller, most => slots + cardinality(only_children_of));
    share bigint;
BEGIN
    IF callers = '{}' THEN
        RETURN '{}';
    END IF;
    share := ceil(slots::numeric / cardinality(callers));
    -- A caller's line is two ranges of the index: its children's turns, and its others.
    RETURN ARRAY (
        SELECT task FROM (
            SELECT task, round.rank, row_number() OVER (PARTITION BY round.rank ORDER BY due, task) AS place_in_line
            FROM unnest(callers) WITH ORDINALITY AS round (name, rank),
                 unnest('{true, false}'::boolean[]) AS of_children,
                 LATERAL (
                     SELECT task, due FROM a2ad_turns
                     WHERE (of_children OR round.name NOT IN (SELECT unnest(only_children_of)))
                       AND phase = 1 AND owner IS NULL AND (agent, caller, is_child) = (of_agent, round.name, of_children)
                       AND a2ad_try_lock(task => task)
                     ORDER BY due, task LIMIT share FOR UPDATE SKIP LOCKED) firsts
        ) lines
        WHERE place_in_line <= share ORDER BY place_in_line, rank LIMIT slots);
END $$;
