-- Each step deletes a small batch, and returns true if it may have more to do.

CREATE FUNCTION queuety.prune_history(retention float8) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    deleted int;
BEGIN
    DELETE FROM queuety.history WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.history WHERE status <> 'buried' AND finished_at < queuety.after(-retention)
        ORDER BY finished_at LIMIT 2000 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted = 2000;
END $$;

-- A gate is idle once it has no waiter, no living holder and nothing left to remember.
-- Such a row says the same as no row, so it can go without the gate's lock.
CREATE FUNCTION queuety.prune_gates() RETURNS boolean LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    cutoff float8 := queuety.epoch(now()) - 5;
    gates int;
    counts int;
BEGIN
    DELETE FROM queuety.gates WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.gates
        WHERE head IS NULL AND greatest(visited_at + coalesce(span, 0), resets_at, closed_until) < cutoff
          AND NOT holders ?| ARRAY(SELECT id::text FROM queuety.workers)
        LIMIT 10000 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS gates = ROW_COUNT;
    DELETE FROM queuety.counts WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM queuety.counts WHERE ceil(expires_at) < cutoff
        ORDER BY ceil(expires_at) LIMIT 10000 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS counts = ROW_COUNT;
    RETURN greatest(gates, counts) = 10000;
END $$;

-- Keeps the last quarter of an hour in steps of five seconds, and all before it as one total.
CREATE FUNCTION queuety.fold_tallies() RETURNS boolean LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    WITH loose AS (
        DELETE FROM queuety.tallies WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM queuety.tallies WHERE NOT folded OR at < queuety.after(-900) FOR UPDATE SKIP LOCKED))
        RETURNING *
    )
    INSERT INTO queuety.tallies (at, queue, status, n, folded)
    SELECT CASE WHEN at < queuety.after(-900) THEN '-infinity' ELSE date_bin('5 seconds', at, 'epoch') END,
           queue, status, sum(n), true
    FROM loose GROUP BY 1, 2, 3 HAVING sum(n) <> 0;
    RETURN false;
END $$;
