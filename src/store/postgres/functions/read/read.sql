-- Returns the first rows of a log range, up to and including the one that reaches `most_bytes`.
CREATE OR REPLACE FUNCTION a2ad_read(
    of_task uuid, after bigint, until bigint, with_chunks boolean, most_rows bigint, most_bytes bigint
) RETURNS SETOF bytea LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$ BEGIN
    RETURN QUERY SELECT body FROM (
        SELECT seq, body, sum(octet_length(body)) OVER (ORDER BY seq) - octet_length(body) AS before
        FROM ((SELECT seq, body FROM a2ad_events
               WHERE task = of_task AND NOT only_chunks AND seq > after AND seq <= until ORDER BY seq LIMIT most_rows)
              UNION ALL
              (SELECT seq, body FROM a2ad_events
               WHERE with_chunks AND task = of_task AND only_chunks AND seq > after AND seq <= until ORDER BY seq LIMIT most_rows)
              ORDER BY seq LIMIT most_rows) merged) sized
    WHERE before < most_bytes ORDER BY seq;
END $$;
