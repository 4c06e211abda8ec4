-- Makes stored tasks the children of new parents, and counts each as it is now. The caller has locked
-- them, so each of their changes is counted either here or by their own commit.
CREATE OR REPLACE FUNCTION a2ad_adopt_children(adoptions a2ad_adoption[], terminal integer[], interrupted integer[])
RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    it a2ad_adoption;
    child_state integer;
    is_asking boolean;
    has_ended boolean;
    has_parent_ended boolean;
BEGIN
    FOREACH it IN ARRAY adoptions LOOP
        child_state := (SELECT state FROM a2ad_tasks WHERE id = it.child);
        is_asking := coalesce(child_state = ANY (interrupted), false);
        has_ended := coalesce(child_state = ANY (terminal), true);
        has_parent_ended := (SELECT state FROM a2ad_tasks WHERE id = it.parent) = ANY (terminal);

        INSERT INTO a2ad_waits (task) VALUES (it.parent) ON CONFLICT DO NOTHING;
        UPDATE a2ad_waits
        SET working = working + (NOT (has_ended OR is_asking))::integer,
            asking = asking + is_asking::integer,
            news = news + (it.is_news AND (has_ended OR is_asking))::integer,
            questions = questions + (it.is_news AND is_asking)::integer
        WHERE task = it.parent;
        UPDATE a2ad_waits SET descendants = descendants + 1 WHERE task = it.root;

        INSERT INTO a2ad_links (child, parent, key, agent, fingerprint, is_detached, is_needed, ancestry, cancel_due)
        VALUES (it.child, it.parent, it.key, it.agent, it.fingerprint, it.is_detached,
                NOT (it.is_detached OR has_parent_ended), it.ancestry,
                CASE WHEN has_parent_ended AND NOT (it.is_detached OR has_ended) THEN 0 END)
        ON CONFLICT (child) DO UPDATE
        SET parent = excluded.parent, key = excluded.key, is_detached = excluded.is_detached,
            is_needed = excluded.is_needed, ancestry = excluded.ancestry, cancel_due = excluded.cancel_due;
        UPDATE a2ad_turns SET is_child = true WHERE task = it.child;
    END LOOP;
END $$;
