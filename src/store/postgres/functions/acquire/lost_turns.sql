-- Locks and returns some turns of `agents` whose owner has no lease. The owners are found by a skip
-- scan of their index, so that the cost grows only with the number of replicas.
CREATE OR REPLACE FUNCTION a2ad_lost_turns(me bigint, agents text[], most bigint)
RETURNS uuid[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    RETURN ARRAY (
        WITH RECURSIVE owners (id) AS (
            SELECT -1::bigint
            UNION ALL SELECT (SELECT owner FROM a2ad_turns WHERE owner > owners.id ORDER BY owner LIMIT 1)
            FROM owners WHERE id IS NOT NULL
        )
        SELECT task FROM a2ad_turns
        WHERE owner = ANY (ARRAY (SELECT id FROM owners WHERE id <> me AND NOT a2ad_is_alive(replica => id)))
          AND array_position(agents, agent) > 0 AND a2ad_try_lock(task => task)
        LIMIT most FOR UPDATE SKIP LOCKED);
END $$;
