-- Locks the lines that a batch changes, and returns the tasks whose claims lose. The caller has locked
-- the tasks. Lines share 1,024 locks, so that no batch can fill the server's table of locks.
CREATE OR REPLACE FUNCTION a2ad_lock_lines(lines a2ad_line_change[]) RETURNS uuid[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    line_lock integer;
BEGIN
    FOR line_lock IN
        SELECT DISTINCT hashtext(l.context) & 1023 FROM unnest(lines) l
        WHERE l.kind <> 0 OR (SELECT c.depth FROM a2ad_conversation_turns c WHERE c.task = l.task) IS NOT NULL
        ORDER BY 1
    LOOP
        PERFORM pg_advisory_xact_lock(hashtext('a2ad_conversation_turns'), line_lock);
    END LOOP;
    -- Of a batch's claims to one free line, the first wins.
    RETURN ARRAY (
        SELECT task FROM (
            SELECT l.task, seen.waits, seen.first_task,
                   row_number() OVER (PARTITION BY l.context, l.agent, l.caller, seen.line_depth ORDER BY l.ordinality) AS rank
            FROM unnest(lines) WITH ORDINALITY l, a2ad_line(l.task, l.context, l.agent, l.caller, l.depth) seen
            WHERE l.kind = 1) claims
        WHERE coalesce(waits, first_task IS NOT NULL OR rank > 1));
END $$;
