-- Each of these does a small batch of work, and returns true if it may have more to do.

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

-- Keeps the last quarter of an hour in steps of five seconds, and all before it as one total.
CREATE FUNCTION queuety.compact_job_counts() RETURNS boolean LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    WITH loose AS (
        DELETE FROM queuety.job_counts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM queuety.job_counts WHERE NOT compacted OR at < queuety.after(-900) FOR UPDATE SKIP LOCKED))
        RETURNING *
    )
    INSERT INTO queuety.job_counts (at, queue, status, n, compacted)
    SELECT CASE WHEN at < queuety.after(-900) THEN '-infinity' ELSE date_bin('5 seconds', at, 'epoch') END,
           queue, status, sum(n), true
    FROM loose GROUP BY 1, 2, 3 HAVING sum(n) <> 0;
    RETURN false;
END $$;
