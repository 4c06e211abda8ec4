-- Lets a role that is not the owner run a server. The owner calls this.
CREATE OR REPLACE FUNCTION a2ad_grant(server regrole) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    item record;
BEGIN
    FOR item IN SELECT * FROM a2ad_objects() LOOP
        EXECUTE format('GRANT %s ON %s TO %s', item.needed, item.object, server);
    END LOOP;
END $$;
