-- Returns up to `most` interrupted turns of each agent, which are handed out again at `retry_at`.
CREATE OR REPLACE FUNCTION a2ad_take_interrupted(agents text[], moment bigint, retry_at bigint, most bigint)
RETURNS uuid[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    taken constant uuid[] := ARRAY (
        SELECT task FROM unnest(agents) AS served (name), LATERAL (
            SELECT task FROM a2ad_conversation_turns WHERE agent = served.name AND cancel_due <= moment
            ORDER BY cancel_due LIMIT most FOR UPDATE SKIP LOCKED) found);
BEGIN
    IF taken <> '{}' THEN
        UPDATE a2ad_conversation_turns SET cancel_due = retry_at WHERE task = ANY (taken);
    END IF;
    RETURN taken;
END $$;
