-- Moves finished jobs, whose rows the caller has locked, back from history. Returns those that it moved.
--
-- A job keeps its claims counter, so that a run from before it ended still cannot record an outcome. It takes its
-- unique key back, so it stays where it is while it has an unfinished twin. With keep_times it starts and expires
-- as it was dispatched to. Without, it is due now and no longer expires.
CREATE FUNCTION queuety.restore(ids bigint[], keep_times boolean, OUT restored bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    WITH back AS (
        INSERT INTO queuety.live (
            id, created_at, run_at, expires_at, max_attempts, claims, priority, name, queue, payload, errors, trace,
            context, tenant, order_key, block_on_burial, retry_for, unique_key, place, status)
        SELECT id, created_at, greatest(statement_timestamp(), CASE WHEN keep_times THEN run_at END),
               CASE WHEN keep_times THEN expires_at END, max_attempts, claims, priority, name, queue, payload, errors,
               trace, context, tenant, order_key, block_on_burial, retry_for, unique_key,
               queuety.first_place(order_key),
               queuety.status_in(queuety.first_place(order_key))
        FROM queuety.history h
        WHERE id = ANY (ids)
          AND (SELECT true FROM queuety.live WHERE unique_key = queuety.debounce_key(h.unique_key) LIMIT 1) IS NULL
        ORDER BY id
        ON CONFLICT DO NOTHING RETURNING id
    )
    SELECT coalesce(array_agg(id), '{}') INTO restored FROM back;
    DELETE FROM queuety.history WHERE id = ANY (restored);
    PERFORM queuety.announce(restored);
END $$;
