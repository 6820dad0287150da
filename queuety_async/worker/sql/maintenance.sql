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

-- Keeps a quarter of an hour in steps of 5 s, an hour in minutes, a day in quarters of an hour, a week in steps of two
-- hours, and all before it as one total. Each border moves a whole step at a time. admin/queues.py reads these steps.
CREATE FUNCTION queuety.compact_job_counts() RETURNS boolean
LANGUAGE plpgsql SET enable_nestloop = off SET jit = off AS $$
DECLARE
    quarter timestamptz := date_bin('1 minute', queuety.after(-900), 'epoch');
    hour timestamptz := date_bin('15 minutes', queuety.after(-3600), 'epoch');
    day timestamptz := date_bin('2 hours', queuety.after(-86400), 'epoch');
    week timestamptz := date_bin('2 hours', queuety.after(-7 * 86400), 'epoch');
BEGIN
    WITH due AS MATERIALIZED (
        SELECT c.ctid AS address, step FROM queuety.job_counts c, LATERAL (
            SELECT CASE WHEN at >= quarter THEN date_bin('5 seconds', at, 'epoch')
                        WHEN at >= hour THEN date_bin('1 minute', at, 'epoch')
                        WHEN at >= day THEN date_bin('15 minutes', at, 'epoch')
                        WHEN at >= week THEN date_bin('2 hours', at, 'epoch') ELSE '-infinity' END) s(step)
        WHERE NOT compacted OR at <> step OR at < week FOR UPDATE OF c SKIP LOCKED
    ), loose AS (
        DELETE FROM queuety.job_counts c USING due WHERE c.ctid = address RETURNING step, queue, status, n
    )
    INSERT INTO queuety.job_counts (at, queue, status, n, compacted)
    SELECT step, queue, status, sum(n), true FROM loose GROUP BY 1, 2, 3 HAVING sum(n) <> 0;
    RETURN false;
END $$;
