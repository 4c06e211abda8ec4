-- Stores the memories of the writes that are not `skipped`. Returns the tasks whose memory was not the one
-- that they expected, and whose writes have thus lost. Of two in one batch, the second finds the first's version.
CREATE OR REPLACE FUNCTION a2ad_store_memories(memories a2ad_memory_write[], skipped uuid[])
RETURNS uuid[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off
AS $$
DECLARE
    m a2ad_memory_write;
    lost uuid[] := '{}';
BEGIN
    FOR m IN SELECT * FROM unnest(memories) WHERE task NOT IN (SELECT unnest(skipped)) ORDER BY context, agent, caller
    LOOP
        IF m.base_version IS NULL THEN
            INSERT INTO a2ad_memories (context, agent, caller, stamp, body, version)
            VALUES (m.context, m.agent, m.caller, m.stamp, m.body, m.version) ON CONFLICT DO NOTHING;
        ELSE
            UPDATE a2ad_memories
            SET stamp = m.stamp, version = m.version, change_count = m.number,
                body = CASE WHEN m.number = 0 THEN m.body ELSE body END
            WHERE (context, agent, caller) = (m.context, m.agent, m.caller) AND version = m.base_version;
        END IF;
        IF NOT FOUND THEN
            lost := lost || m.task;
        ELSIF m.number = 0 THEN
            DELETE FROM a2ad_memory_changes WHERE (context, agent, caller) = (m.context, m.agent, m.caller);
        ELSE
            INSERT INTO a2ad_memory_changes VALUES (m.context, m.agent, m.caller, m.number, m.body)
            ON CONFLICT (context, agent, caller, number) DO UPDATE SET body = excluded.body;
        END IF;
    END LOOP;
    RETURN lost;
END $$;
