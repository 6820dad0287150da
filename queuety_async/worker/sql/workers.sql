-- Workers joining, leaving and being rescued.

-- A worker's session holds an advisory lock on its id, which vanishes the moment the connection does.
CREATE FUNCTION queuety.is_connected(worker int) RETURNS boolean LANGUAGE sql AS $$
    SELECT NOT pg_try_advisory_xact_lock_shared(queuety.lock_space('queuety.workers'), worker)
$$;

-- Ends the backends that hold a worker's lock in this space: 'live' for its statements, 'workers' for its session,
-- and 'lingering_locks' for the transactions in which its handlers have called complete().
CREATE FUNCTION queuety.evict(worker int, space regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_terminate_backend(pid, 1000) FROM pg_locks
    WHERE locktype = 'advisory' AND classid = space AND objid = worker AND objsubid = 2
      AND (mode = 'ExclusiveLock' OR space <> 'queuety.workers'::regclass)
      AND granted AND pid <> pg_backend_pid()
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'may not end the session of silent worker %, which runs as another role', worker;
END $$;

-- Resumes the worker's identity on a new connection. If it was given up for dead, it gets a new one.
CREATE FUNCTION queuety.join_workers(
    INOUT me int, host text, pid int, queues text[], names text[], concurrency int
) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.workers SET seen_at = clock_timestamp() WHERE id = me AND NOT lost;
    IF FOUND THEN
        PERFORM queuety.evict(me, 'queuety.workers');
    ELSE
        INSERT INTO queuety.workers (host, pid, queues, names, concurrency)
        VALUES (host, pid, queues, names, concurrency) RETURNING id INTO me;
    END IF;
    PERFORM pg_advisory_lock(queuety.lock_space('queuety.workers'), me);
END $$;

-- Puts back the jobs that are marked as running on a worker, except those that it knows of, and returns how many.
-- The caller has made sure that the worker's earlier statements can no longer start, and this ends any that has.
-- No index leads to a worker's jobs, since that would cost every claim, so this reads the whole backlog.
CREATE FUNCTION queuety.return_jobs(
    of_worker int, kind text, reason text, known_ids bigint[] DEFAULT NULL, known_claims int[] DEFAULT NULL
) RETURNS int LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    ids bigint[];
    claim_numbers int[];
BEGIN
    PERFORM queuety.evict(of_worker, 'queuety.live'),
            pg_advisory_xact_lock(queuety.lock_space('queuety.live'), of_worker);
    SELECT array_agg(id), array_agg(claims) INTO ids, claim_numbers FROM (
        SELECT id, claims FROM queuety.live
        WHERE worker = of_worker AND (id, claims) NOT IN (SELECT * FROM unnest(known_ids, known_claims))
        FOR UPDATE SKIP LOCKED) jobs;
    IF ids IS NULL THEN RETURN 0; END IF;
    PERFORM queuety.prefer_indexes(), queuety.notify('workers', 'poll');
    RETURN cardinality(queuety.requeue(
        ids, claim_numbers, array_fill(kind, ARRAY[cardinality(ids)]), NULL,
        array_fill(reason, ARRAY[cardinality(ids)]),
        NULL, NULL, NULL, NULL));
END $$;

-- Follows a statement whose answer was lost. Returns the gates at which the worker must report its levels again,
-- and whether someone's lock on a row kept a job from going back, so that the worker must ask again.
CREATE FUNCTION queuety.resync(
    me int, new_generation int, known_ids bigint[], known_claims int[],
    OUT returned int, OUT has_locked boolean, OUT gates bigint[]
) LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    UPDATE queuety.workers SET generation = new_generation WHERE id = me AND generation < new_generation AND NOT lost;
    returned := CASE WHEN FOUND THEN queuety.return_jobs(me, 'returned', NULL, known_ids, known_claims) ELSE 0 END;
    has_locked := EXISTS (
        SELECT FROM queuety.live
        WHERE worker = me AND (id, claims) NOT IN (SELECT * FROM unnest(known_ids, known_claims)));
    gates := queuety.gates_held_by(me);
END $$;

-- Those of these jobs whose rows another transaction has locked.
CREATE FUNCTION queuety.locked_jobs(ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.prefer_indexes();
    RETURN ARRAY(SELECT id FROM queuety.live WHERE id = ANY (ids)
                 EXCEPT SELECT id FROM (SELECT id FROM queuety.live WHERE id = ANY (ids) FOR UPDATE SKIP LOCKED) free);
END $$;

-- Frees what a worker held. Its row stays for as long as somebody's transaction keeps one of its jobs locked,
-- so that others go on trying to rescue it.
CREATE FUNCTION queuety.remove_worker(gone int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.prefer_indexes(), queuety.forget_holder(gone), queuety.notify('workers', 'left');
    DELETE FROM queuety.lingering_locks WHERE worker = gone;
    DELETE FROM queuety.workers WHERE id = gone AND NOT queuety.has_jobs(gone);
END $$;

CREATE FUNCTION queuety.has_jobs(of_worker int) RETURNS boolean LANGUAGE sql SET enable_seqscan = on AS $$
    SELECT EXISTS (SELECT FROM queuety.live WHERE worker = of_worker)
$$;

-- Gives a worker up for dead, unless it has been heard from since. Returns how many jobs came back.
CREATE FUNCTION queuety.rescue(dead int, last_seen timestamptz, OUT returned int) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.workers SET lost = true WHERE id = (
        SELECT id FROM queuety.workers WHERE id = dead AND seen_at = last_seen FOR UPDATE SKIP LOCKED);
    IF FOUND THEN
        PERFORM queuety.evict(dead, 'queuety.workers'), queuety.evict(dead, 'queuety.lingering_locks');
        returned := queuety.return_jobs(dead, 'lost', 'its worker was lost');
        PERFORM queuety.remove_worker(dead);
    END IF;
END $$;

CREATE FUNCTION queuety.leave_workers(me int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.workers SET lost = true WHERE id = me;
    PERFORM queuety.return_jobs(me, 'returned', NULL);
    PERFORM queuety.remove_worker(me);
END $$;

-- The server's lock table is shared with every other client, so the workers keep to half of it between them.
CREATE FUNCTION queuety.lock_allowance() RETURNS int LANGUAGE sql AS $$
    SELECT (current_setting('max_locks_per_transaction')::bigint * current_setting('max_connections')::int / 2
            / greatest(count(*), 1))::int FROM queuety.workers
$$;

-- Frees and takes advisory locks on a worker's session. Each answer is 'granted', 'taken' by a running job or caller,
-- or 'lingering' with a run whose job has completed. A caller of acquire() cannot keep an advisory lock, so it holds
-- the gate and then probes the lock. A job takes the lock and then looks at the gate, so one of them sees the other.
CREATE FUNCTION queuety.swap_locks(unlock bigint[], gates bigint[], salt bigint, OUT answers text[])
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM pg_advisory_unlock(gate # salt) FROM unnest(unlock) gate;
    answers := ARRAY(
        SELECT CASE WHEN pg_try_advisory_lock(id # salt) THEN 'granted'
                    WHEN (SELECT true FROM queuety.lingering_locks WHERE gate = id LIMIT 1) THEN 'lingering'
                    ELSE 'taken' END
        FROM unnest(gates) id);
    -- A job that has kept a lock through a suspension holds its gate as a caller does.
    IF EXISTS (SELECT FROM queuety.callers) OR EXISTS (SELECT FROM queuety.kept_locks) THEN
        answers := ARRAY(
            SELECT CASE WHEN answer <> 'granted' OR NOT by_caller THEN answer
                        WHEN pg_advisory_unlock(id # salt) AND queuety.holders_are_running(g, 0) THEN 'taken'
                        ELSE 'lingering' END
            FROM unnest(gates, answers) a(id, answer) LEFT JOIN LATERAL queuety.find_gate(id) ON true,
                 LATERAL (
                     SELECT EXISTS (SELECT FROM jsonb_object_keys((g).holders) h WHERE h::bigint < 0)) c(by_caller));
    END IF;
END $$;

-- The runs that should stop, by their positions: with a reason if someone cancelled the job, and else because it is
-- no longer theirs. A run that has not started its handler also stops if its job is only to be cancelled after it.
CREATE FUNCTION queuety.runs_to_stop(ids bigint[], claim_numbers int[], started boolean[])
RETURNS TABLE (run bigint, why text)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT r.n, CASE WHEN j.id IS NOT NULL THEN coalesce(j.reason, 'cancelled') END
    FROM unnest(ids, claim_numbers, started) WITH ORDINALITY r(id, claim, has_started, n)
    LEFT JOIN LATERAL (
        SELECT * FROM queuety.live WHERE id = r.id AND claims = r.claim AND status = 'processing' LIMIT 1) j ON true
    WHERE j.id IS NULL OR j.cancelling = 'now' OR (j.cancelling IS NOT NULL AND NOT r.has_started);
END $$;
