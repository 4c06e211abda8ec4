-- Sums a task's usage for each model. It costs two lookups for each descendant, whatever the tables hold.
CREATE OR REPLACE FUNCTION a2ad_usage_of_task(of_task uuid, with_descendants boolean)
RETURNS TABLE (model text, calls bigint, input_tokens bigint, output_tokens bigint) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off SET enable_hashjoin = off
AS $$
DECLARE
    tasks constant uuid[] := ARRAY (
        WITH RECURSIVE tree (task) AS (
            SELECT of_task
            UNION
            SELECT unnest(ARRAY (SELECT child FROM a2ad_links WHERE parent = tree.task)) FROM tree WHERE with_descendants)
        SELECT task FROM tree);
BEGIN
    RETURN QUERY SELECT u.model::text COLLATE "default", count(*), sum(u.input_tokens)::bigint, sum(u.output_tokens)::bigint
    FROM a2ad_usage u WHERE u.task = ANY (tasks) GROUP BY u.model ORDER BY u.model;
END $$;
