-- Returns what a2ad_read does for one range after another, until `most_bytes` have been reached in
-- all. Each row comes with the place of its range, counted from 1.
CREATE OR REPLACE FUNCTION a2ad_read_many(tasks uuid[], afters bigint[], untils bigint[], most_rows bigint, most_bytes bigint)
RETURNS TABLE (place integer, body bytea) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    bytes bigint := 0;
BEGIN
    FOR i IN 1 .. cardinality(tasks) LOOP
        place := i;
        FOR body IN SELECT a2ad_read(
            of_task => tasks[i], after => afters[i], until => untils[i], with_chunks => true,
            most_rows => most_rows, most_bytes => most_bytes)
        LOOP
            bytes := bytes + octet_length(body);
            RETURN NEXT;
        END LOOP;
        EXIT WHEN bytes >= most_bytes;
    END LOOP;
END $$;
