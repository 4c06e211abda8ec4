-- Returns a row for each agent that has queued (1) or parked (3) turns without an owner, and one with no
-- agent for the webhooks. That one counts their events in `queued`, and `since` is their earliest failure.
CREATE OR REPLACE FUNCTION a2ad_backlog()
RETURNS TABLE (of_agent text, queued bigint, since bigint, parked bigint, reruns bigint) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    RETURN QUERY SELECT agent, count(*) FILTER (WHERE phase = 1), min(due) FILTER (WHERE phase = 1),
        count(*) FILTER (WHERE phase = 3), count(*) FILTER (WHERE losses > 0 OR is_suspect)
    FROM a2ad_turns WHERE owner IS NULL GROUP BY 1 ORDER BY 1;
    RETURN QUERY SELECT NULL::text,
        coalesce(sum(greatest((SELECT seq FROM a2ad_tasks WHERE id = h.task) - h.cursor, 0)), 0)::bigint,
        min((SELECT f.since FROM a2ad_webhook_failures f WHERE (task, id) = (h.task, h.id) AND seq > h.cursor)),
        0::bigint, 0::bigint
    FROM a2ad_webhooks h WHERE owner IS NOT NULL;
END $$;
