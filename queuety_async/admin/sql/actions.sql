-- What an operator does to jobs.

-- Runs again those of the jobs that have one of these statuses. Of a chain's jobs it takes only a buried one.
CREATE FUNCTION queuety.retry(ids bigint[], statuses text[], OUT retried bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    retried := queuety.restore(ARRAY(
        SELECT id FROM queuety.history h
        WHERE id = ANY (ids) AND status = ANY (statuses)
          AND (status = 'buried'
               OR (SELECT kind FROM queuety.flows WHERE id = queuety.flow_of(h.id)) IS DISTINCT FROM 'chain')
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

-- Cancels those of the jobs that still have a status.
CREATE FUNCTION queuety.cancel_if(ids bigint[], of_status text, why text) RETURNS bigint[]
LANGUAGE sql SET enable_seqscan = off SET jit = off AS $$
    SELECT queuety.cancel(ARRAY(
        SELECT id FROM queuety.live WHERE id = ANY (ids) AND status = of_status ORDER BY id FOR UPDATE), why)
$$;

-- An unfinished job is cancelled on its way out, so that whatever waits for it hears of its end.
CREATE FUNCTION queuety.purge(ids bigint[], of_status text, OUT purged bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF of_status IN ('pending', 'waiting') THEN
        ids := queuety.cancel_if(ids, of_status, 'purged');
        of_status := 'cancelled';
    END IF;
    WITH gone AS (
        DELETE FROM queuety.history WHERE id = ANY (ARRAY(
            SELECT id FROM queuety.history WHERE id = ANY (ids) AND status = of_status ORDER BY id FOR UPDATE))
        RETURNING id
    )
    SELECT coalesce(array_agg(id), '{}') INTO purged FROM gone;
END $$;
