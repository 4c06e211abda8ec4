-- Returns some children of `agents` that are due to be canceled. Each is due again at `retry_at`,
-- unless it has ended or gone.
CREATE OR REPLACE FUNCTION a2ad_take_orphans(agents text[], moment bigint, retry_at bigint, terminal integer[], most bigint)
RETURNS uuid[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    orphans constant uuid[] := ARRAY (
        SELECT child FROM unnest(agents) AS served (name), LATERAL (
            SELECT child FROM a2ad_links WHERE agent = served.name AND cancel_due <= moment
            ORDER BY cancel_due LIMIT most FOR UPDATE SKIP LOCKED) firsts
        LIMIT most);
BEGIN
    IF orphans <> '{}' THEN
        UPDATE a2ad_links
        SET cancel_due = (SELECT retry_at FROM a2ad_tasks WHERE id = child AND array_position(terminal, state) IS NULL)
        WHERE child = ANY (orphans);
    END IF;
    RETURN orphans;
END $$;
