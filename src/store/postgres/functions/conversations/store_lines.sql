-- Stores what writes that have won do to their lines. The caller has locked those, and stored the turns.
-- Turns leave first, and those that will not wait enter before those that may.
CREATE OR REPLACE FUNCTION a2ad_store_lines(lines a2ad_line_change[]) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    it record;
    seen record;
    left_depth integer;
    next_due bigint;
    must_wait boolean;
    own_position bigint;
BEGIN
    FOR it IN SELECT * FROM unnest(lines) WITH ORDINALITY ORDER BY least(kind, 3), ordinality LOOP
        IF it.kind = 0 THEN
            DELETE FROM a2ad_conversation_turns WHERE task = it.task RETURNING depth INTO left_depth;
            CONTINUE WHEN NOT FOUND;
            SELECT * INTO seen FROM a2ad_line(NULL, it.context, it.agent, it.caller, left_depth);
            UPDATE a2ad_conversation_turns SET is_waiting = false
            WHERE task = seen.first_task AND is_waiting AND cancel_due IS NULL RETURNING due INTO next_due;
            CONTINUE WHEN NOT FOUND;
            UPDATE a2ad_turns SET phase = 1, due = next_due WHERE task = seen.first_task AND phase = 3;
            CONTINUE;
        END IF;

        SELECT * INTO seen FROM a2ad_line(it.task, it.context, it.agent, it.caller, it.depth);
        must_wait := it.kind >= 3 AND coalesce(seen.waits, seen.first_task IS NOT NULL);
        INSERT INTO a2ad_conversation_turns (task, context, agent, caller, depth, due, is_waiting, position)
        VALUES (it.task, it.context, it.agent, it.caller, seen.line_depth, it.due, must_wait, 1 + coalesce((
            SELECT position FROM a2ad_conversation_turns
            WHERE (context, agent, caller, depth) = (it.context, it.agent, it.caller, seen.line_depth)
            ORDER BY position DESC LIMIT 1), 0))
        ON CONFLICT (task) DO UPDATE SET is_waiting = excluded.is_waiting
        RETURNING position INTO own_position;
        CONTINUE WHEN NOT must_wait;
        UPDATE a2ad_turns SET phase = 3, due = it.until WHERE task = it.task;
        IF it.kind = 4 THEN
            UPDATE a2ad_conversation_turns SET cancel_due = 0
            WHERE (context, agent, caller, depth) = (it.context, it.agent, it.caller, seen.line_depth)
              AND position < own_position AND cancel_due IS NULL;
        END IF;
    END LOOP;
END $$;
