-- A worker's session holds an advisory lock on its id, which vanishes the moment the connection does.
CREATE FUNCTION queuety.is_connected(worker int) RETURNS boolean LANGUAGE sql AS $$
    SELECT NOT pg_try_advisory_xact_lock_shared(queuety.lock_space('queuety.workers'), worker)
$$;

-- Ends any claim or sync that a worker left open, and its session, which holds the advisory locks of its jobs.
CREATE FUNCTION queuety.evict(worker int, with_session boolean DEFAULT true) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_terminate_backend(pid, 1000) FROM pg_locks
    WHERE locktype = 'advisory' AND objid = worker AND objsubid = 2 AND granted AND pid <> pg_backend_pid()
      AND (classid = 'queuety.live'::regclass
           OR with_session AND classid = 'queuety.workers'::regclass AND mode = 'ExclusiveLock')
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'may not end the session of silent worker %, which runs as another role', worker;
END $$;

-- Resumes the worker's identity on a new connection. If it was given up for dead, it gets a new one.
CREATE FUNCTION queuety.join_workers(
    INOUT me int, host text, pid int, queues text[], names text[], concurrency int
) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.workers SET seen_at = clock_timestamp() WHERE id = me;
    IF FOUND THEN
        PERFORM queuety.evict(me);
    ELSE
        PERFORM queuety.probe_gates();
        INSERT INTO queuety.workers (host, pid, queues, names, concurrency)
        VALUES (host, pid, queues, names, concurrency) RETURNING id INTO me;
    END IF;
    PERFORM pg_advisory_lock(queuety.lock_space('queuety.workers'), me);
END $$;

-- Gives back the jobs that are marked as running on a worker that is gone, or on this one without its knowing:
-- a claim can commit although its answer is lost.
CREATE FUNCTION queuety.return_strays(me int, mine bigint[], OUT returned int) LANGUAGE plpgsql AS $$
DECLARE
    strays record;
BEGIN
    returned := 0;
    FOR strays IN
        SELECT array_agg(id) AS ids, array_agg(claims) AS claims, worker IS DISTINCT FROM me AS lost
        FROM (SELECT id, claims, worker FROM queuety.live
              WHERE worker NOT IN (SELECT id FROM queuety.workers) AND worker IS NOT NULL
                 OR (worker = me AND id NOT IN (SELECT unnest(mine)))
              FOR UPDATE SKIP LOCKED) j
        GROUP BY 3
    LOOP
        returned := returned + cardinality(queuety.requeue(
            strays.ids, strays.claims, NULL, NULL,
            CASE WHEN strays.lost THEN array_fill('its worker was lost'::text, ARRAY[cardinality(strays.ids)]) END,
            NULL, strays.lost));
    END LOOP;
    IF returned > 0 THEN
        PERFORM pg_notify(queuety.channel('work'), '["survey"]');
    END IF;
END $$;

-- Gives a worker up for dead, unless it has been heard from since. Returns how many jobs came back.
CREATE FUNCTION queuety.rescue(dead int, last_seen timestamptz, OUT returned int) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM queuety.workers WHERE id = (
        SELECT id FROM queuety.workers WHERE id = dead AND seen_at = last_seen FOR UPDATE SKIP LOCKED);
    IF FOUND THEN
        PERFORM queuety.evict(dead);
        returned := queuety.return_strays(NULL, NULL);
        PERFORM queuety.probe_gates();
    END IF;
END $$;

CREATE FUNCTION queuety.leave_workers(me int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.evict(me, with_session => false);
    PERFORM queuety.return_strays(me, '{}');
    PERFORM queuety.probe_gates();
    DELETE FROM queuety.workers WHERE id = me;
END $$;

CREATE FUNCTION queuety.swap_locks(unlock bigint[], lock bigint[], OUT granted boolean[])
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM pg_advisory_unlock(key) FROM unnest(unlock) key;
    granted := ARRAY(SELECT pg_try_advisory_lock(key) FROM unnest(lock) key);
END $$;

-- The runs that should stop: with a reason if someone cancelled the job, else it is no longer theirs.
CREATE FUNCTION queuety.audit(ids bigint[], claim_numbers int[]) RETURNS TABLE (place bigint, why text)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT run.n, CASE WHEN j.cancelling THEN coalesce(j.reason, 'cancelled') END
    FROM unnest(ids, claim_numbers) WITH ORDINALITY run(id, claim, n)
    LEFT JOIN LATERAL (
        SELECT * FROM queuety.live WHERE id = run.id AND claims = run.claim AND worker IS NOT NULL LIMIT 1) j ON true
    WHERE j.cancelling IS NOT false;
END $$;
