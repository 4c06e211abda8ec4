-- Queues the parked turns that are due, and takes what a replica asks for. It waits for no lock, and
-- writes nothing if it finds nothing to do.
--
-- Each row has the columns that its `kind` needs. `place` is that of an agent in `demands`, counted from 1.
--   queued        a turn that was taken, in the order of starting: place, head, turn
--   waiting       how many turns are left: place, n
--   lost, orphan  head, turn
--   webhook       webhook
--   more          A limit was reached.
CREATE OR REPLACE FUNCTION a2ad_acquire(
    me bigint, new_version bigint, moment bigint, most bigint, most_counted bigint,
    takes_over boolean, lists_own boolean, orphans_retry_at bigint, terminal integer[],
    demands a2ad_demand[] DEFAULT '{}', only_children_of a2ad_scope[] DEFAULT '{}'
) RETURNS TABLE (kind text, place bigint, n bigint, head a2ad_tasks, turn a2ad_turns, webhook a2ad_webhooks)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET jit = off
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_mergejoin = off
AS $$
DECLARE
    agents constant text[] := ARRAY (SELECT agent FROM unnest(demands));
    has_more boolean := a2ad_queue_parked(moment => moment, most => most);
    demand record;
    taken uuid[];
    webhook_count bigint;
BEGIN
    IF lists_own THEN
        RETURN QUERY SELECT 'lost', place, n, h.head, h.turn, webhook
        FROM a2ad_heads(tasks => ARRAY (SELECT task FROM a2ad_turns WHERE owner = me)) h;
        RETURN QUERY SELECT 'webhook', place, n, head, turn, h FROM a2ad_webhooks h WHERE owner = me;
    END IF;

    FOR demand IN SELECT * FROM unnest(demands) WITH ORDINALITY LOOP
        IF demand.slots > 0 THEN
            taken := a2ad_next_in_queue(
                of_agent => demand.agent, slots => least(demand.slots, most), last_caller => demand.last_caller,
                only_children_of => ARRAY (SELECT caller FROM unnest(only_children_of) WHERE agent = demand.agent));
            RETURN QUERY SELECT 'queued', demand.ordinality, n, h.head, h.turn, webhook
            FROM a2ad_take_turns(tasks => taken, me => me, new_version => new_version) h;
        END IF;
        RETURN QUERY SELECT 'waiting', demand.ordinality, count(*), head, turn, webhook
        FROM (SELECT FROM a2ad_turns WHERE phase = 1 AND owner IS NULL AND agent = demand.agent LIMIT most_counted) few;
    END LOOP;

    IF takes_over THEN
        taken := a2ad_lost_turns(me => me, agents => agents, most => most);
        RETURN QUERY SELECT 'lost', place, n, h.head, h.turn, webhook
        FROM a2ad_take_turns(tasks => taken, me => me, new_version => new_version) h;
        RETURN QUERY SELECT 'webhook', place, n, head, turn, h
        FROM a2ad_take_lost_webhooks(me => me, new_version => new_version, most => most) h;
        GET DIAGNOSTICS webhook_count = ROW_COUNT;
        has_more := has_more OR most IN (cardinality(taken), webhook_count);
    END IF;

    IF orphans_retry_at IS NOT NULL THEN
        taken := a2ad_take_orphans(
            agents => agents, moment => moment, retry_at => orphans_retry_at, terminal => terminal, most => most);
        taken := taken || a2ad_take_interrupted(agents => agents, moment => moment, retry_at => orphans_retry_at, most => most);
        RETURN QUERY SELECT 'orphan', place, n, h.head, h.turn, webhook
        FROM a2ad_heads(tasks => taken) h WHERE (h.head).state <> ALL (terminal);
        has_more := has_more OR cardinality(taken) >= most;
    END IF;

    IF has_more THEN
        kind := 'more';
        RETURN NEXT;
    END IF;
END $$;
