-- Whether a webhook replaces one of its task's, or the task has fewer than `most`. The caller has
-- locked the task, so concurrent registrations are counted one after another.
CREATE OR REPLACE FUNCTION a2ad_webhook_fits(of_task uuid, webhook text, most bigint)
RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    RETURN (SELECT count(*) < most OR bool_or(id = webhook) FROM a2ad_webhooks WHERE task = of_task);
END $$;
