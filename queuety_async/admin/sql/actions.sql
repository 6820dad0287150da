-- What an operator does to jobs.

-- Runs again those of the jobs that have one of these statuses.
CREATE FUNCTION queuety.retry(ids bigint[], statuses text[], OUT retried bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    retried := queuety.restore(ARRAY(
        SELECT id FROM queuety.history
        WHERE id = ANY (ids) AND (status = ANY (statuses)) IS TRUE AND queuety.is_retryable(id, status)
        ORDER BY id FOR UPDATE), false);
END $$;

-- Lets the jobs of an order key go on past the buried one that blocks them. Returns whether one did.
CREATE FUNCTION queuety.unblock_order(of_key text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    blocker bigint;
BEGIN
    PERFORM queuety.prefer_indexes();
    UPDATE queuety.history SET block_on_burial = false
    WHERE id = (SELECT head FROM queuety.order_keys WHERE key = of_key) AND status = 'buried' RETURNING id INTO blocker;
    PERFORM queuety.advance_order(ARRAY[of_key], ARRAY[blocker]) WHERE blocker IS NOT NULL;
    RETURN blocker IS NOT NULL;
END $$;

-- Cancels those of the jobs that still have one of these statuses.
CREATE FUNCTION queuety.cancel_if(ids bigint[], statuses text[], why text) RETURNS bigint[]
LANGUAGE sql SET enable_seqscan = off SET jit = off AS $$
    SELECT queuety.cancel(ARRAY(
        SELECT id FROM queuety.live WHERE id = ANY (ids) AND status = ANY (statuses) ORDER BY id FOR UPDATE), why)
$$;

-- An unfinished job is cancelled on its way out, so that whatever waits for it hears of its end.
CREATE FUNCTION queuety.purge(ids bigint[], statuses text[], OUT purged bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    cancelled bigint[] := queuety.cancel_if(ids, statuses, 'purged');
BEGIN
    WITH gone AS (
        DELETE FROM queuety.history WHERE id = ANY (ARRAY(
            SELECT id FROM queuety.history
            WHERE id = ANY (ids) AND (status = ANY (statuses) OR id = ANY (cancelled)) IS TRUE ORDER BY id FOR UPDATE))
        RETURNING id
    )
    SELECT coalesce(array_agg(id), '{}') INTO purged FROM gone;
END $$;
