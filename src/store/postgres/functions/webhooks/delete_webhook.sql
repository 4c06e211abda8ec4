-- Removes a webhook and its last failure.
CREATE OR REPLACE FUNCTION a2ad_delete_webhook(of_task uuid, webhook text)
RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    -- The replica that delivers it notices this in its next poll.
    UPDATE a2ad_tasks SET xid = pg_current_xact_id() WHERE id = of_task;
    DELETE FROM a2ad_webhooks WHERE (task, id) = (of_task, webhook);
    DELETE FROM a2ad_webhook_failures WHERE (task, id) = (of_task, webhook);
END $$;
