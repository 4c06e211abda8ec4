-- Removes those of `tasks` that are in `states`, have no turn, and that no parent needs. Returns them.
CREATE OR REPLACE FUNCTION a2ad_delete_tasks(tasks uuid[], states integer[], count_slot integer)
RETURNS SETOF uuid LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    removed constant uuid[] := ARRAY (
        SELECT id FROM a2ad_tasks t
        WHERE id = ANY (tasks) AND array_position(states, state) > 0
          AND (SELECT phase FROM a2ad_turns WHERE task = t.id) IS NULL
          AND (SELECT is_needed FROM a2ad_links WHERE child = t.id) IS NOT true
        ORDER BY id FOR UPDATE);
BEGIN
    PERFORM a2ad_remove_tasks(tasks => removed, count_slot => count_slot);
    RETURN QUERY SELECT unnest(removed);
END $$;
