-- Lists the store's tables and functions in the words of GRANT, each with its owner and privileges.
CREATE OR REPLACE FUNCTION a2ad_objects()
RETURNS TABLE (object text, needed text, owner oid, acl aclitem[]) LANGUAGE sql STABLE AS $$
    SELECT object, needed, owner, acl FROM pg_class store, LATERAL (
        SELECT 'TABLE ' || oid::regclass, 'SELECT, INSERT, UPDATE, DELETE', relowner, relacl
        FROM pg_class WHERE relnamespace = store.relnamespace AND starts_with(relname, 'a2ad_')
          AND relkind IN ('r', 'p', 'v', 'm', 'S')
        UNION ALL
        SELECT 'ROUTINE ' || oid::regprocedure, 'EXECUTE', proowner, coalesce(proacl, acldefault('f', proowner))
        FROM pg_proc WHERE pronamespace = store.relnamespace AND starts_with(proname, 'a2ad_')
    ) AS found (object, needed, owner, acl)
    WHERE store.oid = 'a2ad_format'::regclass AND pg_has_role(owner, 'USAGE')
$$;
