-- Each of these does a small batch of work, and returns true if it may have more to do.

-- Delivers what callers' transactions left in the outbox, in case their processes died before they could.
CREATE FUNCTION queuety.deliver_left_messages() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.prefer_indexes();
    PERFORM queuety.deliver_outbox();
    RETURN EXISTS (SELECT FROM queuety.outbox ORDER BY xact OFFSET 5000);
END $$;

CREATE FUNCTION queuety.expire_jobs() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.prefer_indexes();
    RETURN 2000 = cardinality(queuety.finish_all((
        SELECT array_agg(id) FROM (
            SELECT id FROM queuety.live WHERE expires_at <= statement_timestamp() AND status <> 'processing'
            ORDER BY expires_at LIMIT 2000 FOR UPDATE SKIP LOCKED) expired),
        'skipped', 'it expired before it could start'));
END $$;

CREATE FUNCTION queuety.prune_history(retention float8) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    old tid[] := ARRAY(
        SELECT ctid FROM queuety.history WHERE status <> 'buried' AND finished_at < queuety.after(-retention)
        ORDER BY finished_at LIMIT 2000 FOR UPDATE SKIP LOCKED);
BEGIN
    PERFORM queuety.renew_restorable_jobs(old);
    DELETE FROM queuety.history WHERE ctid = ANY (old);
    -- Under a very short retention, the renewed jobs are old again at once, and must not keep this busy.
    RETURN cardinality(old) = 2000 AND (FOUND OR retention >= 3600);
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
