-- Returns every row of each log that stays under both limits.
CREATE OR REPLACE FUNCTION a2ad_read_small(
    tasks uuid[], untils bigint[], with_chunks boolean, row_limit bigint, byte_limit bigint
) RETURNS SETOF a2ad_events LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    RETURN QUERY SELECT task, only_chunks, seq, body FROM unnest(tasks, untils) AS h (id, until), LATERAL (
        SELECT *, count(*) OVER () AS n, sum(octet_length(body)) OVER () AS bytes
        FROM (SELECT * FROM a2ad_events WHERE task = h.id AND only_chunks <= with_chunks AND seq <= h.until
              ORDER BY only_chunks, seq LIMIT row_limit) few) sized
    WHERE n < row_limit AND bytes < byte_limit ORDER BY seq;
END $$;
