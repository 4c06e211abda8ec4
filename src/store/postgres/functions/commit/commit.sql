-- Commits a whole batch, and returns the tasks whose writes lost a race.
--
-- Every statement that waits for locks takes them in one order: tasks, schedules, lines, dedupe keys, memories, counts,
-- waits, links and webhooks, each sorted by its key. A task's lock covers its turn, events, notes, steps, usage and approvers.
-- The turn that is next in a line is the exception: it is queued last of all, under its line's lock alone.
CREATE OR REPLACE FUNCTION a2ad_commit(
    me bigint,
    count_slot integer,
    webhook_limit bigint,
    terminal integer[],
    writes a2ad_write[] DEFAULT '{}',
    lines a2ad_line_change[] DEFAULT '{}',
    events a2ad_events[] DEFAULT '{}',
    notes a2ad_notes[] DEFAULT '{}',
    approvers a2ad_approvers[] DEFAULT '{}',
    steps a2ad_steps[] DEFAULT '{}',
    usage a2ad_usage[] DEFAULT '{}',
    dedupe_keys a2ad_dedupe_keys[] DEFAULT '{}',
    freed_keys a2ad_task_bytes[] DEFAULT '{}',
    ticks a2ad_tick[] DEFAULT '{}',
    memories a2ad_memory_write[] DEFAULT '{}',
    links a2ad_new_link[] DEFAULT '{}',
    adoptions a2ad_adoption[] DEFAULT '{}',
    interrupted integer[] DEFAULT '{}',
    waits a2ad_wait_change[] DEFAULT '{}',
    for_parents a2ad_change_for_parent[] DEFAULT '{}',
    webhooks a2ad_webhooks[] DEFAULT '{}',
    cursors a2ad_cursor[] DEFAULT '{}'
) RETURNS uuid[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off SET enable_nestloop = off
AS $$
DECLARE
    skipped uuid[];
    repeated uuid[];
    ended uuid[];
BEGIN
    -- A retry may overlap the try that it repeats. It waits here, and then finds that one's new tasks.
    PERFORM pg_advisory_xact_lock(me);
    -- a2ad_end_stalled ends only a transaction that has an id, and this one now holds a lock.
    PERFORM pg_current_xact_id();
    IF adoptions <> '{}' THEN
        PERFORM FROM a2ad_tasks
        WHERE id = ANY (ARRAY (SELECT id FROM unnest(writes) UNION ALL SELECT child FROM unnest(adoptions)))
        ORDER BY id FOR UPDATE;
    END IF;
    SELECT * INTO skipped, repeated FROM a2ad_settle_races(
        ticks => ticks,
        lines => lines,
        writes => writes, dedupe_keys => dedupe_keys, links => links, webhooks => webhooks, webhook_limit => webhook_limit);
    -- This race is settled last, since its winners are stored at once.
    IF memories <> '{}' THEN
        skipped := skipped || a2ad_store_memories(memories => memories, skipped => skipped);
    END IF;
    IF skipped <> '{}' THEN
        writes := ARRAY (SELECT w FROM unnest(writes) w WHERE id NOT IN (SELECT unnest(skipped)));
        lines := ARRAY (SELECT l FROM unnest(lines) l WHERE task NOT IN (SELECT unnest(skipped)));
        events := ARRAY (SELECT e FROM unnest(events) e WHERE task NOT IN (SELECT unnest(skipped)));
        notes := ARRAY (SELECT n FROM unnest(notes) n WHERE task NOT IN (SELECT unnest(skipped)));
        approvers := ARRAY (SELECT a FROM unnest(approvers) a WHERE task NOT IN (SELECT unnest(skipped)));
        steps := ARRAY (SELECT s FROM unnest(steps) s WHERE task NOT IN (SELECT unnest(skipped)));
        usage := ARRAY (SELECT u FROM unnest(usage) u WHERE task NOT IN (SELECT unnest(skipped)));
        freed_keys := ARRAY (SELECT k FROM unnest(freed_keys) k WHERE task NOT IN (SELECT unnest(skipped)));
        links := ARRAY (SELECT l FROM unnest(links) l WHERE child NOT IN (SELECT unnest(skipped)));
        adoptions := ARRAY (SELECT a FROM unnest(adoptions) a WHERE parent NOT IN (SELECT unnest(skipped)));
        waits := ARRAY (SELECT w FROM unnest(waits) w WHERE task NOT IN (SELECT unnest(skipped)));
        for_parents := ARRAY (SELECT c FROM unnest(for_parents) c WHERE task NOT IN (SELECT unnest(skipped)));
        webhooks := ARRAY (SELECT h FROM unnest(webhooks) h WHERE task NOT IN (SELECT unnest(skipped)));
    END IF;

    IF ticks <> '{}' THEN
        UPDATE a2ad_schedules s SET version = s.version + 1, position = t.new_position, last_tick = t.tick, last_task = t.task
        FROM unnest(ticks) t
        WHERE s.name = t.schedule AND s.name = ANY (ARRAY (SELECT schedule FROM unnest(ticks)))
          AND t.task NOT IN (SELECT unnest(skipped));
    END IF;
    IF freed_keys <> '{}' THEN
        DELETE FROM a2ad_dedupe_keys WHERE key = ANY (ARRAY (
            SELECT key FROM a2ad_dedupe_keys
            WHERE key = ANY (ARRAY (SELECT bytes FROM unnest(freed_keys)))
              AND (task, key) IN (SELECT * FROM unnest(freed_keys))
            ORDER BY key FOR UPDATE));
    END IF;
    -- The links come before the turns, which record whether their task is a child.
    IF links <> '{}' THEN
        INSERT INTO a2ad_links (child, parent, key, agent, fingerprint, is_detached, is_needed, ancestry)
        SELECT child, parent, key, agent, fingerprint, is_detached, NOT is_detached, ancestry FROM unnest(links);
    END IF;
    ended := a2ad_store_heads(writes => writes, count_slot => count_slot);
    IF events <> '{}' THEN
        INSERT INTO a2ad_events SELECT * FROM unnest(events);
    END IF;
    IF notes <> '{}' THEN
        INSERT INTO a2ad_notes SELECT * FROM unnest(notes) ON CONFLICT (task, kind) DO UPDATE SET body = excluded.body;
    END IF;
    IF approvers <> '{}' THEN
        -- A row with an empty name only removes those of a question that has closed.
        DELETE FROM a2ad_approvers WHERE task = ANY (ARRAY (SELECT task FROM unnest(approvers)));
        INSERT INTO a2ad_approvers SELECT * FROM unnest(approvers) WHERE approver <> '' ON CONFLICT DO NOTHING;
    END IF;
    IF steps <> '{}' THEN
        -- A step that comes with no body keeps the one that it has.
        INSERT INTO a2ad_steps AS s SELECT task, number, position, header, coalesce(body, '') FROM unnest(steps)
        ON CONFLICT (task, number) DO UPDATE
        SET position = excluded.position, header = excluded.header, body = coalesce(nullif(excluded.body, ''), s.body);
    END IF;
    IF usage <> '{}' THEN
        INSERT INTO a2ad_usage SELECT * FROM unnest(usage) ON CONFLICT DO NOTHING;
    END IF;
    IF links <> '{}' OR waits <> '{}' OR for_parents <> '{}' OR ended <> '{}' OR adoptions <> '{}' THEN
        PERFORM a2ad_store_waits(
            links => links, waits => waits, for_parents => for_parents, adoptions => adoptions,
            ended => ended, terminal => terminal);
    END IF;
    IF adoptions <> '{}' THEN
        PERFORM a2ad_adopt_children(adoptions => adoptions, terminal => terminal, interrupted => interrupted);
    END IF;
    IF webhooks <> '{}' OR cursors <> '{}' THEN
        PERFORM a2ad_store_webhooks(webhooks => webhooks, cursors => cursors);
    END IF;
    IF lines <> '{}' THEN
        PERFORM a2ad_store_lines(lines => lines);
    END IF;

    IF skipped = '{}' THEN
        RETURN skipped;
    END IF;
    RETURN ARRAY (SELECT unnest(skipped) EXCEPT SELECT unnest(repeated));
END $$;
