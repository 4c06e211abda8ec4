-- Moves cursors, and then adds or replaces webhooks. The caller has locked the tasks of the latter.
CREATE OR REPLACE FUNCTION a2ad_store_webhooks(webhooks a2ad_webhooks[], cursors a2ad_cursor[])
RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off SET enable_nestloop = off
AS $$
DECLARE
    tasks constant uuid[] := ARRAY (SELECT task FROM unnest(webhooks) UNION SELECT task FROM unnest(cursors));
BEGIN
    PERFORM FROM a2ad_webhooks WHERE task = ANY (tasks) ORDER BY task, id FOR UPDATE;
    IF cursors <> '{}' THEN
        UPDATE a2ad_webhooks h
        SET cursor = greatest(h.cursor, c.seq), owner = CASE WHEN NOT c.is_finished THEN h.owner END
        FROM (SELECT task, id, version, max(seq) AS seq, bool_or(is_finished) AS is_finished
              FROM unnest(cursors) GROUP BY 1, 2, 3) c
        WHERE (h.task, h.id, h.version) = (c.task, c.id, c.version) AND h.task = ANY (tasks);
    END IF;
    IF webhooks <> '{}' THEN
        -- A replacement keeps the old cursor. If deliveries are due and it has no sender, the owner 0
        -- lets any replica take it over.
        INSERT INTO a2ad_webhooks AS h SELECT * FROM unnest(webhooks)
        ON CONFLICT (task, id) DO UPDATE SET version = excluded.version, body = excluded.body,
            owner = CASE WHEN h.owner IS NULL AND h.cursor >= excluded.cursor THEN excluded.owner
                         ELSE coalesce(excluded.owner, 0) END;
        DELETE FROM a2ad_webhook_failures WHERE task = ANY (tasks) AND (task, id) IN (SELECT task, id FROM unnest(webhooks));
    END IF;
END $$;
