-- Takes some webhooks whose owner has no lease. It finds the owners as a2ad_lost_turns does.
CREATE OR REPLACE FUNCTION a2ad_take_lost_webhooks(me bigint, new_version bigint, most bigint)
RETURNS SETOF a2ad_webhooks LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    RETURN QUERY WITH RECURSIVE owners (id) AS (
        SELECT -1::bigint
        UNION ALL SELECT (SELECT owner FROM a2ad_webhooks WHERE owner > owners.id ORDER BY owner LIMIT 1)
        FROM owners WHERE id IS NOT NULL
    )
    UPDATE a2ad_webhooks SET owner = me, version = new_version
    WHERE ctid = ANY (ARRAY (
        SELECT ctid FROM a2ad_webhooks
        WHERE owner = ANY (ARRAY (SELECT id FROM owners WHERE id <> me AND NOT a2ad_is_alive(replica => id)))
        LIMIT most FOR UPDATE SKIP LOCKED))
    RETURNING *;
END $$;
