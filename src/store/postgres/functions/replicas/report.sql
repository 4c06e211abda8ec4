-- Stores a report if it has changed, removes those of dead replicas, and returns the paused agents.
CREATE OR REPLACE FUNCTION a2ad_report(me bigint, my_status bytea) RETURNS SETOF text LANGUAGE plpgsql SET jit = off AS $$ BEGIN
    INSERT INTO a2ad_reports SELECT me, my_status
    WHERE NOT EXISTS (SELECT FROM a2ad_reports WHERE replica = me AND status = my_status)
    ON CONFLICT (replica) DO UPDATE SET status = excluded.status;
    DELETE FROM a2ad_reports WHERE replica IN (
        SELECT replica FROM a2ad_reports WHERE replica <> me AND NOT a2ad_is_alive(replica => replica) FOR UPDATE SKIP LOCKED);
    RETURN QUERY SELECT agent FROM a2ad_paused_agents ORDER BY agent;
END $$;
