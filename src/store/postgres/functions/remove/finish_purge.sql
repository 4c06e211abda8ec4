-- Removes what deleted tasks have left behind. It reads whole tables, so the planner is left free.
CREATE OR REPLACE FUNCTION a2ad_finish_purge() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- These scans run before anything is locked, so that no commit waits for them.
    keys constant bytea[] := ARRAY (
        SELECT key FROM a2ad_dedupe_keys r WHERE NOT EXISTS (SELECT FROM a2ad_tasks WHERE id = r.task));
    waits constant uuid[] := ARRAY (
        SELECT task FROM a2ad_waits w WHERE NOT EXISTS (SELECT FROM a2ad_tasks WHERE id = w.task));
    links constant uuid[] := ARRAY (
        SELECT child FROM a2ad_links l
        WHERE NOT EXISTS (SELECT FROM a2ad_tasks WHERE id = l.child) AND NOT EXISTS (SELECT FROM a2ad_tasks WHERE id = l.parent));
BEGIN
    DELETE FROM a2ad_dedupe_keys WHERE key IN (
        SELECT key FROM a2ad_dedupe_keys r
        WHERE key IN (SELECT unnest(keys)) AND NOT EXISTS (SELECT FROM a2ad_tasks WHERE id = r.task)
        ORDER BY key FOR UPDATE);
    PERFORM a2ad_sweep_counts(most => NULL);
    DELETE FROM a2ad_waits WHERE task IN (
        SELECT task FROM a2ad_waits WHERE task = ANY (waits) ORDER BY task FOR UPDATE);
    DELETE FROM a2ad_links WHERE child IN (
        SELECT child FROM a2ad_links WHERE child = ANY (links) ORDER BY child FOR UPDATE);
END $$;
