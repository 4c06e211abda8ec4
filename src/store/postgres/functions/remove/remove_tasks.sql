-- Removes tasks with all their rows apart from dedupe keys. The caller has locked them. Each statement
-- takes a new snapshot, which shows what was added just before that.
CREATE OR REPLACE FUNCTION a2ad_remove_tasks(tasks uuid[], count_slot integer) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    linked uuid[];
BEGIN
    IF tasks = '{}' THEN
        RETURN;
    END IF;
    WITH gone AS (DELETE FROM a2ad_tasks WHERE id = ANY (tasks) RETURNING agent, caller, state)
    INSERT INTO a2ad_counts AS c (agent, caller, state, slot, n)
    SELECT agent, caller, state, count_slot, -count(*) FROM gone GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
    ON CONFLICT (agent, caller, state, slot) DO UPDATE SET n = c.n + excluded.n;
    DELETE FROM a2ad_events WHERE task = ANY (tasks);
    DELETE FROM a2ad_notes WHERE task = ANY (tasks);
    DELETE FROM a2ad_approvers WHERE task = ANY (tasks);
    DELETE FROM a2ad_steps WHERE task = ANY (tasks);
    DELETE FROM a2ad_waits WHERE task = ANY (ARRAY (
        SELECT task FROM a2ad_waits WHERE task = ANY (tasks) ORDER BY task FOR UPDATE));

    -- A link goes with the second of its tasks. Of two replicas that remove one each, this lock makes
    -- the later one see what the other has done.
    linked := ARRAY (
        SELECT child FROM a2ad_links
        WHERE child = ANY (tasks || ARRAY (SELECT child FROM a2ad_links WHERE parent = ANY (tasks)))
        ORDER BY child FOR UPDATE);
    DELETE FROM a2ad_links l WHERE child = ANY (linked)
      AND (SELECT id FROM a2ad_tasks WHERE id = l.child) IS NULL AND (SELECT id FROM a2ad_tasks WHERE id = l.parent) IS NULL;

    PERFORM FROM a2ad_webhooks WHERE task = ANY (tasks) ORDER BY task, id FOR UPDATE;
    IF FOUND THEN
        DELETE FROM a2ad_webhooks WHERE task = ANY (tasks);
        DELETE FROM a2ad_webhook_failures WHERE task = ANY (tasks);
    END IF;

    -- A child's usage stays for as long as its link does. No commit locks a total, and removals lock them last.
    WITH folded AS (
        DELETE FROM a2ad_usage WHERE task = ANY (ARRAY (
            SELECT gone FROM unnest(tasks || linked) gone
            WHERE (SELECT id FROM a2ad_tasks WHERE id = gone) IS NULL
              AND (SELECT child FROM a2ad_links WHERE child = gone) IS NULL))
        RETURNING *)
    INSERT INTO a2ad_usage_totals AS t (stamp, agent, caller, model, calls, input_tokens, output_tokens)
    SELECT stamp - stamp % 3600000000, agent, caller, model, count(*), sum(input_tokens), sum(output_tokens)
    FROM folded GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4
    ON CONFLICT (stamp, agent, caller, model) DO UPDATE
    SET calls = t.calls + excluded.calls, input_tokens = t.input_tokens + excluded.input_tokens,
        output_tokens = t.output_tokens + excluded.output_tokens;
END $$;
