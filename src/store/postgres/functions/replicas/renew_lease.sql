-- Renews a lease, records the format that its holder writes, and forgets dead replicas.
CREATE OR REPLACE FUNCTION a2ad_renew_lease(me bigint, lease interval, my_format integer, ends_stalled boolean)
RETURNS void LANGUAGE plpgsql SET jit = off AS $$ BEGIN
    IF ends_stalled THEN
        PERFORM a2ad_end_stalled(after => lease / 2);
    END IF;
    INSERT INTO a2ad_replicas (id, expires, format) VALUES (me, now() + lease, my_format)
    ON CONFLICT (id) DO UPDATE SET expires = excluded.expires;
    -- After an outage every lease has expired. This comes last and skips locked rows, so that two
    -- replicas cannot each delete the other's row and then deadlock on their own.
    DELETE FROM a2ad_replicas WHERE id IN (
        SELECT id FROM a2ad_replicas WHERE expires < now() AND id <> me FOR UPDATE SKIP LOCKED);
END $$;
