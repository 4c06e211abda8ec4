-- Locks a batch's tasks, and stores the dedupe keys of the writes that win. The other writes are
-- `skipped`. Those among them that an earlier try has stored are `repeated`, and have lost no race.
--
-- Locking a row is a write, so a retry that stores nothing still waits for a synchronous standby.
CREATE OR REPLACE FUNCTION a2ad_settle_races(
    ticks a2ad_tick[],
    writes a2ad_write[], dedupe_keys a2ad_dedupe_keys[], links a2ad_new_link[],
    webhooks a2ad_webhooks[], webhook_limit bigint,
    lines a2ad_line_change[] DEFAULT '{}',
    OUT skipped uuid[], OUT repeated uuid[]
) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off SET enable_nestloop = off
AS $$ BEGIN
    WITH stored AS MATERIALIZED (
        SELECT id, version FROM a2ad_tasks WHERE id = ANY (ARRAY (SELECT id FROM unnest(writes))) ORDER BY id FOR UPDATE)
    SELECT coalesce(array_agg(id), '{}'), array_agg(id) FILTER (WHERE stored.version = w.version)
    INTO skipped, repeated
    FROM unnest(writes) w LEFT JOIN stored USING (id) WHERE stored.version IS DISTINCT FROM w.base_version;

    IF webhooks <> '{}' THEN
        skipped := skipped || ARRAY (
            SELECT task FROM unnest(webhooks) WHERE NOT a2ad_webhook_fits(of_task => task, webhook => id, most => webhook_limit));
    END IF;
    IF ticks <> '{}' THEN
        -- Of a batch's ticks that have their schedule's version, one wins for each schedule.
        WITH stored AS MATERIALIZED (
            SELECT name, version FROM a2ad_schedules
            WHERE name = ANY (ARRAY (SELECT schedule FROM unnest(ticks))) ORDER BY name FOR UPDATE
        ), granted AS (
            SELECT DISTINCT ON (t.schedule) t.task
            FROM unnest(ticks) t JOIN stored ON (stored.name, stored.version) = (t.schedule, t.version)
        )
        SELECT skipped || ARRAY (SELECT task FROM unnest(ticks) EXCEPT SELECT task FROM granted) INTO skipped;
    END IF;
    IF lines <> '{}' THEN
        skipped := skipped || a2ad_lock_lines(
            lines => ARRAY (SELECT l FROM unnest(lines) l WHERE task NOT IN (SELECT unnest(skipped))));
    END IF;
    IF dedupe_keys <> '{}' THEN
        WITH wanted AS (
            SELECT * FROM unnest(dedupe_keys)
            WHERE task NOT IN (SELECT unnest(skipped))
              AND task NOT IN (SELECT child FROM unnest(links) WHERE parent IN (SELECT unnest(skipped)))
        ), granted AS (
            INSERT INTO a2ad_dedupe_keys SELECT * FROM wanted ORDER BY key ON CONFLICT DO NOTHING RETURNING task
        )
        SELECT skipped || ARRAY (SELECT task FROM wanted EXCEPT SELECT task FROM granted) INTO skipped;
    END IF;
    IF links <> '{}' THEN
        skipped := skipped || ARRAY (SELECT child FROM unnest(links) WHERE parent IN (SELECT unnest(skipped)));
    END IF;
END $$;
