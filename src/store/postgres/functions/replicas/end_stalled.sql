-- A replica that freezes partway through a statement or its answer leaves its rows locked, and no
-- PostgreSQL timeout covers that case. This closes such connections.
CREATE OR REPLACE FUNCTION a2ad_end_stalled(after interval) RETURNS void LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    stalled integer;
BEGIN
    FOR stalled IN
        SELECT pid FROM pg_stat_activity
        WHERE (datname, usename, application_name) = (current_database(), current_user, current_setting('application_name'))
          AND state = 'active' AND wait_event_type = 'Client' AND backend_xid IS NOT NULL
          AND strpos(query, 'a2ad_') > 0 AND query_start < now() - after
    LOOP
        BEGIN
            PERFORM pg_terminate_backend(stalled);
        EXCEPTION WHEN insufficient_privilege THEN
            RAISE WARNING 'a2ad may not end the stalled process %', stalled;
        END;
    END LOOP;
END $$;
