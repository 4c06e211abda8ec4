-- Adds or replaces a webhook, if its task exists. Returns false if the task has `most` others.
CREATE OR REPLACE FUNCTION a2ad_put_webhook(webhook a2ad_webhooks, most bigint)
RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    -- The replica that delivers the old webhook notices this in its next poll.
    UPDATE a2ad_tasks SET xid = pg_current_xact_id() WHERE id = webhook.task;
    IF NOT FOUND THEN
        RETURN true;
    END IF;
    IF NOT a2ad_webhook_fits(of_task => webhook.task, webhook => webhook.id, most => most) THEN
        RETURN false;
    END IF;
    PERFORM a2ad_store_webhooks(webhooks => ARRAY[webhook], cursors => '{}');
    RETURN true;
END $$;
