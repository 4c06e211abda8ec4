-- Lists the webhooks of one task, or else those that have a failure, and perhaps those that have an owner.
CREATE OR REPLACE FUNCTION a2ad_search_webhooks(of_task uuid, with_owned boolean, place_task uuid, place_id text, most bigint)
RETURNS TABLE (head a2ad_tasks, turn a2ad_turns, webhook a2ad_webhooks, failure a2ad_webhook_failures)
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    RETURN QUERY WITH owned AS MATERIALIZED (SELECT task, id FROM a2ad_webhooks WHERE with_owned AND owner IS NOT NULL)
    SELECT (SELECT t FROM a2ad_tasks t WHERE id = page.task), (SELECT u FROM a2ad_turns u WHERE task = page.task), h,
           (SELECT f FROM a2ad_webhook_failures f WHERE (task, id) = (page.task, page.id) AND seq > (h).cursor)
    FROM (
        SELECT task, id, (SELECT h FROM a2ad_webhooks h WHERE (task, id) = (wanted.task, wanted.id)) AS h FROM (
            SELECT * FROM (
                SELECT task, id FROM a2ad_webhooks WHERE task = of_task
                UNION SELECT task, id FROM owned
                UNION (SELECT task, id FROM a2ad_webhook_failures f
                       WHERE of_task IS NULL AND (task, id) > (place_task, place_id)
                         AND seq > (SELECT cursor FROM a2ad_webhooks WHERE (task, id) = (f.task, f.id))
                       ORDER BY task, id LIMIT most)) candidates
            WHERE (task, id) > (place_task, place_id) ORDER BY task, id LIMIT most) wanted
        OFFSET 0) page
    ORDER BY page.task, page.id;
END $$;
