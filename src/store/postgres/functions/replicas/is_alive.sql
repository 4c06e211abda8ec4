-- Whether a replica holds a lease.
CREATE OR REPLACE FUNCTION a2ad_is_alive(replica bigint) RETURNS boolean LANGUAGE plpgsql STABLE SET jit = off AS $$ BEGIN
    RETURN EXISTS (SELECT FROM a2ad_replicas WHERE id = replica AND expires > now());
END $$;
