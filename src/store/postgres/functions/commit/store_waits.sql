-- Stores what writes that have won do to their own waits, to their parents' counts, and to the links
-- of the tasks that have `ended`. It also locks the waits and links that the adoptions will change.
CREATE OR REPLACE FUNCTION a2ad_store_waits(
    links a2ad_new_link[], waits a2ad_wait_change[], for_parents a2ad_change_for_parent[], adoptions a2ad_adoption[],
    ended uuid[], terminal integer[]
) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off SET enable_nestloop = off
AS $$
DECLARE
    -- The tasks whose counts change.
    counting constant uuid[] := ARRAY (
        SELECT parent FROM a2ad_links WHERE child = ANY (ARRAY (SELECT task FROM unnest(for_parents)))
        UNION ALL SELECT unnest(ARRAY[parent, root]) FROM unnest(links)
        UNION ALL SELECT unnest(ARRAY[parent, root]) FROM unnest(adoptions));
BEGIN
    PERFORM FROM a2ad_waits WHERE task = ANY (counting || ended || ARRAY (SELECT task FROM unnest(waits)))
    ORDER BY task FOR UPDATE;
    -- Most tasks never wait, and are neither parents nor children.
    IF NOT FOUND AND links = '{}' AND waits = '{}' AND adoptions = '{}' THEN
        RETURN;
    END IF;

    INSERT INTO a2ad_waits (task) SELECT parent FROM unnest(links) UNION SELECT task FROM unnest(waits)
    ON CONFLICT DO NOTHING;

    -- In these two updates, the last condition limits the rows that the join reads.
    UPDATE a2ad_waits w
    SET awaited = c.awaited, until = c.until, checksum = c.checksum,
        mark_news = c.mark_news, mark_questions = c.mark_questions, woken_by = c.woken_by,
        seen_news = coalesce(c.seen_news, w.seen_news), seen_questions = coalesce(c.seen_questions, w.seen_questions)
    FROM unnest(waits) c WHERE w.task = c.task AND w.task = ANY (ARRAY (SELECT task FROM unnest(waits)));

    UPDATE a2ad_waits w
    SET working = w.working + c.working, asking = w.asking + c.asking, news = w.news + c.news,
        questions = w.questions + c.questions, descendants = w.descendants + c.descendants
    FROM (
        SELECT task, sum(working), sum(asking), sum(news), sum(questions), sum(descendants) FROM (
            SELECT (SELECT parent FROM a2ad_links WHERE child = task), working, asking, news, questions, 0 FROM unnest(for_parents)
            UNION ALL SELECT parent, 1, 0, 0, 0, 0 FROM unnest(links)
            UNION ALL SELECT root, 0, 0, 0, 0, 1 FROM unnest(links)
        ) AS each (task, working, asking, news, questions, descendants) GROUP BY task
    ) AS c (task, working, asking, news, questions, descendants)
    WHERE w.task = c.task AND w.task = ANY (counting);

    IF adoptions <> '{}' THEN
        PERFORM FROM a2ad_links
        WHERE child = ANY (ARRAY (SELECT child FROM unnest(adoptions))
                           || ARRAY (SELECT child FROM a2ad_links WHERE parent = ANY (ended) AND is_needed))
        ORDER BY child FOR UPDATE;
    END IF;
    IF ended <> '{}' THEN
        -- A root's row stays, since detached descendants still count against it. So does one that says
        -- what ended the last wait, which a retry needs.
        DELETE FROM a2ad_waits WHERE task = ANY (ended) AND descendants = 0 AND woken_by IS NULL;
        UPDATE a2ad_waits SET awaited = NULL, until = NULL, checksum = NULL, mark_news = NULL, mark_questions = NULL
        WHERE task = ANY (ended);
        UPDATE a2ad_links SET is_needed = false,
            cancel_due = (SELECT 0 FROM a2ad_tasks WHERE id = child AND state <> ALL (terminal))
        WHERE child = ANY (ARRAY (
            SELECT child FROM a2ad_links
            WHERE child = ANY (ARRAY (SELECT child FROM a2ad_links WHERE parent = ANY (ended) AND is_needed))
            ORDER BY child FOR UPDATE));
    END IF;
END $$;
