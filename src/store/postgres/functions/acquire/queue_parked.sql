-- Queues up to `most` parked turns (3) whose time has come, and as many whose children's news have
-- reached their mark. Returns whether either limit was reached.
CREATE OR REPLACE FUNCTION a2ad_queue_parked(moment bigint, most bigint) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    timed constant uuid[] := ARRAY (
        SELECT task FROM a2ad_turns WHERE phase = 3 AND due <= moment AND a2ad_try_lock(task => task)
        ORDER BY due LIMIT most FOR UPDATE SKIP LOCKED);
    marked constant uuid[] := ARRAY (
        SELECT task FROM a2ad_waits WHERE (news >= mark_news OR questions >= mark_questions) AND a2ad_try_lock(task => task)
        LIMIT most FOR UPDATE SKIP LOCKED);
BEGIN
    IF timed = '{}' AND marked = '{}' THEN
        RETURN false;
    END IF;
    UPDATE a2ad_turns SET phase = 1 WHERE task = ANY (timed);
    UPDATE a2ad_turns SET phase = 1, due = moment WHERE task = ANY (marked) AND phase = 3;
    UPDATE a2ad_waits SET mark_news = NULL, mark_questions = NULL WHERE task = ANY (marked);
    -- The replica that has room for them may be another, which hears of them in its poll.
    UPDATE a2ad_tasks SET xid = pg_current_xact_id() WHERE id = ANY (timed || marked);
    RETURN most IN (cardinality(timed), cardinality(marked));
END $$;
