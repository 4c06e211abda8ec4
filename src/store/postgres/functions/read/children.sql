-- Returns a task's links to its children, each with the child unless that has been removed.
CREATE OR REPLACE FUNCTION a2ad_children(of_parent uuid)
RETURNS TABLE (link a2ad_links, head a2ad_tasks, turn a2ad_turns) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    RETURN QUERY SELECT l, (SELECT t FROM a2ad_tasks t WHERE id = l.child), (SELECT u FROM a2ad_turns u WHERE task = l.child)
    FROM a2ad_links l WHERE parent = of_parent;
END $$;
