-- Records what a replica holds and wants of a shared limit, and gives it what is its due. Free places and
-- starts go to the callers that have gone unserved for longest, and are kept for those of other replicas.
-- A call that changes nothing writes nothing. Times are in microseconds.
CREATE OR REPLACE FUNCTION a2ad_share_limit(
    me bigint, of_limit text, concurrency bigint, spacing bigint, horizon bigint,
    my_sequence bigint, has_changed boolean, frees_lost boolean, holding bigint,
    outer_tries bigint, outer_unserved bigint[], nested_tries bigint, nested_unserved bigint[],
    OUT starts bigint, OUT places bigint, OUT delay bigint)
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    -- A replica that waits says so this often, and is passed over once it has been silent for long.
    restate_after CONSTANT bigint := 500000;
    ignore_after CONSTANT bigint := 2000000;
    arrived CONSTANT bigint := extract(epoch FROM statement_timestamp()) * 1000000;
    moment bigint;
    mine a2ad_limit_holders;
    latest bigint;
    -- Null stands for any number.
    free_places bigint;
    free_starts bigint;
BEGIN
    starts := 0;
    places := 0;
    delay := 0;
    PERFORM pg_advisory_xact_lock('a2ad_limits'::regclass::oid::integer, hashtext(of_limit));
    moment := extract(epoch FROM clock_timestamp()) * 1000000;

    SELECT * INTO mine FROM a2ad_limit_holders WHERE name = of_limit AND replica = me;
    IF mine.sequence >= my_sequence THEN
        RETURN;
    END IF;
    IF has_changed OR mine.stated IS NULL OR abs(moment - mine.stated) > restate_after THEN
        INSERT INTO a2ad_limit_holders (name, replica, sequence, stated, held, outer_since, nested_since)
        VALUES (of_limit, me, my_sequence, moment, holding,
                ARRAY(SELECT arrived - age FROM unnest(outer_unserved) AS age),
                ARRAY(SELECT arrived - age FROM unnest(nested_unserved) AS age))
        ON CONFLICT (name, replica) DO UPDATE SET sequence = excluded.sequence, stated = excluded.stated,
            held = excluded.held, outer_since = excluded.outer_since, nested_since = excluded.nested_since;
    END IF;
    -- The others would not count the places of a replica without a lease.
    IF outer_tries + nested_tries = 0 OR NOT a2ad_is_alive(replica => me) THEN
        RETURN;
    END IF;
    IF frees_lost THEN
        DELETE FROM a2ad_limit_holders WHERE name = of_limit AND NOT a2ad_is_alive(replica => replica);
    END IF;

    IF concurrency IS NOT NULL THEN
        SELECT greatest(concurrency - sum(held), 0) INTO free_places FROM a2ad_limit_holders WHERE name = of_limit;
    END IF;
    IF spacing IS NOT NULL THEN
        -- A start beyond the horizon shows that the clock has been set back.
        UPDATE a2ad_limits SET last_start = moment + horizon WHERE name = of_limit AND last_start > moment + horizon;
        SELECT last_start INTO latest FROM a2ad_limits WHERE name = of_limit;
        delay := greatest(latest + spacing - moment, 0);
        free_starts := CASE WHEN delay > horizon THEN 0 ELSE (horizon - delay) / spacing + 1 END;
    END IF;

    -- A caller's further tries have no time, so they get what is left when every caller has had one.
    WITH heard AS (
        SELECT * FROM a2ad_limit_holders WHERE name = of_limit AND stated > moment - ignore_after
    ), with_place AS (
        SELECT replica, unnest(outer_since) AS since FROM heard
        UNION ALL SELECT me, NULL FROM generate_series(cardinality(outer_unserved) + 1, outer_tries)
        ORDER BY since, replica LIMIT free_places
    ), served AS (
        SELECT replica, since, true AS takes_place FROM with_place
        UNION ALL SELECT replica, unnest(nested_since), false FROM heard
        UNION ALL SELECT me, NULL, false FROM generate_series(cardinality(nested_unserved) + 1, nested_tries)
        ORDER BY since, replica LIMIT free_starts
    )
    SELECT count(*), count(*) FILTER (WHERE takes_place) INTO starts, places FROM served WHERE replica = me;
    IF starts = 0 THEN
        RETURN;
    END IF;

    UPDATE a2ad_limit_holders SET sequence = my_sequence, held = holding + places,
        outer_since = outer_since[places + 1:], nested_since = nested_since[starts - places + 1:]
    WHERE name = of_limit AND replica = me;
    INSERT INTO a2ad_limits (name, last_start) VALUES (of_limit, moment + delay + (starts - 1) * coalesce(spacing, 0))
    ON CONFLICT (name) DO UPDATE SET last_start = excluded.last_start;
END $$;
