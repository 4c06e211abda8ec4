-- Surrounds a change of the store's tables or functions, and gives the objects that it makes the
-- store's owner and the grants that the old ones had. Default privileges and PUBLIC get nothing.
DECLARE
    store_owner constant regrole := (SELECT relowner FROM pg_class WHERE oid = 'a2ad_format'::regclass);
    store_schema constant oid := (SELECT relnamespace FROM pg_class WHERE oid = 'a2ad_format'::regclass);
    objects CURSOR FOR
        SELECT oid, 'TABLE' AS kind, relname AS name, oid::regclass::text AS object, relowner AS owner, relacl AS acl
        FROM pg_class WHERE relnamespace = store_schema AND starts_with(relname, 'a2ad_') AND relkind = 'r'
        UNION ALL
        SELECT oid, 'ROUTINE', proname, oid::regprocedure::text, proowner, coalesce(proacl, acldefault('f', proowner))
        FROM pg_proc WHERE pronamespace = store_schema AND starts_with(proname, 'a2ad_')
        UNION ALL
        SELECT oid, 'TYPE', relname, oid::regclass::text, relowner, NULL
        FROM pg_class WHERE relnamespace = store_schema AND starts_with(relname, 'a2ad_') AND relkind = 'c';
    old_objects jsonb := '[]';
    old_oids oid[] := '{}';
    privilege record;
BEGIN
    FOR old_object IN objects LOOP
        old_objects := old_objects || to_jsonb(old_object);
        old_oids := old_oids || old_object.oid;
    END LOOP;

    -- THE CHANGE

    FOR new_object IN objects LOOP
        CONTINUE WHEN new_object.oid = ANY (old_oids);
        FOR privilege IN
            SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
            FROM aclexplode(new_object.acl) WHERE grantee <> new_object.owner
        LOOP
            EXECUTE format('REVOKE ALL ON %s %s FROM %s', new_object.kind, new_object.object, privilege.role);
        END LOOP;
        IF new_object.owner <> store_owner THEN
            EXECUTE format('ALTER %s %s OWNER TO %s', new_object.kind, new_object.object, store_owner);
        END IF;
        FOR privilege IN
            WITH old AS (
                SELECT * FROM jsonb_to_recordset(old_objects) AS (oid oid, kind text, name name, acl aclitem[])
            ), granted AS (
                SELECT * FROM old, aclexplode(acl) WHERE grantee NOT IN (0, store_owner)
            )
            -- A role keeps what it had on every object of this kind, or on the one of this name.
            SELECT grantee::regrole AS role, privilege_type AS name, bool_and(is_grantable) AS is_grantable
            FROM granted WHERE kind = new_object.kind GROUP BY 1, 2
            HAVING bool_or(name = new_object.name)
                OR count(DISTINCT oid) = (SELECT count(*) FROM old WHERE kind = new_object.kind)
            -- A role that could serve still can, however it came by the functions.
            UNION ALL
            SELECT grantee::regrole, CASE new_object.kind WHEN 'TABLE' THEN 'SELECT, INSERT, UPDATE, DELETE' ELSE 'EXECUTE' END, false
            FROM granted WHERE name = 'a2ad_tasks' AND new_object.kind <> 'TYPE' GROUP BY 1
            HAVING array_agg(privilege_type) @> '{SELECT, INSERT, UPDATE, DELETE}'
        LOOP
            EXECUTE format('GRANT %s ON %s %s TO %s %s', privilege.name, new_object.kind, new_object.object,
                privilege.role, CASE WHEN privilege.is_grantable THEN 'WITH GRANT OPTION' END);
        END LOOP;
    END LOOP;
END;
