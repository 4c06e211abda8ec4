-- Removes the slots of up to `most` counts that are zero, and returns how many counts those were.
CREATE OR REPLACE FUNCTION a2ad_sweep_counts(most bigint) RETURNS bigint LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    removed bigint;
BEGIN
    -- A count is summed again once its slots are locked, since a commit may have changed one.
    WITH locked AS MATERIALIZED (
        SELECT * FROM a2ad_counts WHERE (agent, caller, state) IN (
            SELECT agent, caller, state FROM a2ad_counts GROUP BY 1, 2, 3 HAVING sum(n) = 0 LIMIT most)
        ORDER BY agent, caller, state, slot FOR UPDATE
    ), gone AS (
        DELETE FROM a2ad_counts WHERE (agent, caller, state, slot) IN (
            SELECT agent, caller, state, slot
            FROM (SELECT *, sum(n) OVER (PARTITION BY agent, caller, state) AS total FROM locked) summed WHERE total = 0)
        RETURNING agent, caller, state)
    SELECT count(DISTINCT (agent, caller, state)) INTO removed FROM gone;
    RETURN removed;
END $$;
