-- Stores the heads and turns of writes that have won, and counts them. Returns the tasks that have ended.
CREATE OR REPLACE FUNCTION a2ad_store_heads(writes a2ad_write[], count_slot integer)
RETURNS uuid[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off SET enable_nestloop = off
AS $$
DECLARE
    batch record;
BEGIN
    SELECT bool_or(base_version IS NULL) AS adds_task,
           bool_or(changes_turn AND phase IS NOT NULL) AS stores_turn,
           bool_or(state IS DISTINCT FROM base_state) AS changes_count,
           array_agg(id) FILTER (WHERE base_version IS NOT NULL) AS replaced,
           array_agg(id) FILTER (WHERE base_version IS NOT NULL AND phase IS NULL) AS without_turn,
           -- These states are failed, canceled and rejected.
           array_agg(id) FILTER (WHERE base_version IS NOT NULL AND phase IS NULL AND state NOT IN (4, 5, 7)) AS without_request,
           array_agg(id) FILTER (WHERE has_ended) AS ended
    INTO batch FROM unnest(writes);

    IF batch.adds_task THEN
        -- Nobody follows a new task yet, so it shows in the poll only if another replica could take its turn.
        INSERT INTO a2ad_tasks (id, agent, caller, context, state, stamp, seq, size, attempts, version, checksum, last_step, xid)
        SELECT id, agent, caller, context, state, stamp, seq, size, attempts, version, checksum, last_step,
               CASE WHEN phase IS NOT NULL AND owner IS NULL THEN pg_current_xact_id() END
        FROM unnest(writes) WHERE base_version IS NULL;
    END IF;
    IF batch.replaced IS NOT NULL THEN
        UPDATE a2ad_tasks t
        SET state = w.state, stamp = w.stamp, seq = w.seq, size = w.size, attempts = w.attempts,
            version = w.version, checksum = w.checksum, last_step = greatest(t.last_step, w.last_step),
            xid = pg_current_xact_id()
        FROM unnest(writes) w WHERE t.id = w.id AND t.id = ANY (batch.replaced);
    END IF;

    IF batch.without_turn IS NOT NULL THEN
        DELETE FROM a2ad_turns WHERE task = ANY (batch.without_turn);
        -- The note of kind 0 is the turn's request. It stays if a retry may need it.
        DELETE FROM a2ad_notes n WHERE task = ANY (batch.without_request) AND kind = 0
          AND (SELECT number FROM a2ad_steps s WHERE s.task = n.task AND number = 1) IS NULL;
    END IF;
    IF batch.stores_turn THEN
        INSERT INTO a2ad_turns (task, agent, caller, phase, due, owner, losses, is_suspect, is_resumable, is_child)
        SELECT id, agent, caller, phase, due, owner, losses, is_suspect, is_resumable,
               owner IS NULL AND (SELECT parent FROM a2ad_links WHERE child = w.id) IS NOT NULL
        FROM unnest(writes) w WHERE changes_turn AND phase IS NOT NULL
        ON CONFLICT (task) DO UPDATE
        SET phase = excluded.phase, due = excluded.due, owner = excluded.owner, is_child = excluded.is_child,
            losses = excluded.losses, is_suspect = excluded.is_suspect, is_resumable = excluded.is_resumable;
    END IF;

    IF batch.changes_count THEN
        INSERT INTO a2ad_counts AS c (agent, caller, state, slot, n)
        SELECT agent, caller, state, count_slot, sum(n) FROM (
            SELECT agent, caller, state, 1 AS n FROM unnest(writes)
            UNION ALL SELECT agent, caller, base_state, -1 FROM unnest(writes) WHERE base_state IS NOT NULL) moves
        GROUP BY 1, 2, 3 HAVING sum(n) <> 0 ORDER BY 1, 2, 3
        ON CONFLICT (agent, caller, state, slot) DO UPDATE SET n = c.n + excluded.n;
    END IF;
    RETURN coalesce(batch.ended, '{}');
END $$;
