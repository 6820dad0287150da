-- Batches are joined to tables with BETWEEN. Given "=", a planner that saw the table empty would read all of
-- its index for each batch; this way, the only plan left is one probe for each item.

-- A job keeps its latest 25 errors.
CREATE FUNCTION queuety.add_error(errors jsonb, error text) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN error IS NULL THEN errors ELSE
        coalesce(CASE WHEN jsonb_array_length(errors) < 25 THEN errors ELSE errors - 0 END, '[]')
        || (error::jsonb || jsonb_build_object('at', statement_timestamp())) END
$$;

-- Moves jobs to history, and returns those that it moved. With a claim number, only that run may;
-- without one, the job must not be running.
CREATE FUNCTION queuety.finish(
    ids bigint[], claim_numbers int[], statuses text[], results text[], reasons text[], new_errors text[],
    OUT moved bigint[]
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    WITH gone AS (
        DELETE FROM queuety.live j
        USING unnest(ids, claim_numbers, statuses, results, reasons, new_errors)
              o(id, claim, status, result, reason, error)
        WHERE j.id BETWEEN o.id AND o.id AND CASE WHEN o.claim IS NULL THEN j.worker IS NULL
                                                      ELSE j.claims = o.claim AND j.worker IS NOT NULL END
        RETURNING j.id, j.created_at, j.run_at, j.started_at, j.attempts, j.max_attempts, j.claims, j.priority,
                  o.status, j.name, j.queue, j.payload, o.result, o.reason, queuety.add_error(j.errors, o.error),
                  j.progress, j.trace
    ), kept AS (
        INSERT INTO queuety.history (
            id, created_at, run_at, started_at, attempts, max_attempts, claims, priority,
            status, name, queue, payload, result, reason, errors, progress, trace)
        SELECT * FROM gone RETURNING id
    )
    SELECT coalesce(array_agg(id), '{}') INTO moved FROM kept;
END $$;

-- Cancels the jobs that are not running, and asks the workers of the others to stop them.
CREATE FUNCTION queuety.cancel(ids bigint[], why text, OUT reached bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    running bigint[];
    resting bigint[];
BEGIN
    SELECT array_agg(id) FILTER (WHERE worker IS NOT NULL), array_agg(id) FILTER (WHERE worker IS NULL)
    INTO running, resting
    FROM (SELECT id, worker FROM queuety.live WHERE id = ANY (ids) ORDER BY id FOR UPDATE) j;
    IF running IS NOT NULL THEN
        UPDATE queuety.live SET cancelling = true, reason = why, unique_key = NULL WHERE id = ANY (running);
        PERFORM pg_notify(queuety.channel('work'), '["audit"]');
    END IF;
    IF resting IS NOT NULL THEN
        PERFORM queuety.finish(resting, NULL, array_fill('cancelled'::text, ARRAY[cardinality(resting)]), NULL,
                               array_fill(why, ARRAY[cardinality(resting)]), NULL);
    END IF;
    reached := coalesce(running, '{}') || resting;
END $$;

-- Puts running jobs back: to wait at a gate, to run after a delay, or, with neither, in their old place.
-- Only a run that ended in an error spends its attempt.
CREATE FUNCTION queuety.requeue(
    ids bigint[], claim_numbers int[], delays float8[], gates bigint[], reasons text[], new_errors text[],
    lost boolean, OUT moved bigint[]
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    unwanted bigint[];
    why text;
BEGIN
    WITH back AS (
        UPDATE queuety.live j
        SET status = CASE WHEN o.gate IS NULL THEN 'pending' ELSE 'waiting' END, gate = o.gate, worker = NULL,
            run_at = coalesce(queuety.after(o.delay), j.run_at),
            reason = CASE WHEN j.cancelling THEN j.reason ELSE o.reason END,
            attempts = j.attempts - (o.error IS NULL)::int, errors = queuety.add_error(j.errors, o.error),
            losses = CASE WHEN lost THEN j.losses + 1 WHEN o.error IS NULL AND o.delay IS NULL THEN j.losses ELSE 0 END
        FROM unnest(ids, claim_numbers, delays, gates, reasons, new_errors) o(id, claim, delay, gate, reason, error)
        WHERE j.id BETWEEN o.id AND o.id AND j.claims = o.claim AND j.worker IS NOT NULL
        RETURNING j.id, j.queue, j.priority, j.run_at, j.status, j.cancelling, j.reason, o.error IS NOT NULL AS failed
    ), counted AS (
        INSERT INTO queuety.tallies (queue, status, n) SELECT queue, 'failed', count(*) FROM back WHERE failed GROUP BY 1
    )
    SELECT coalesce(array_agg(id), '{}'), array_agg(id) FILTER (WHERE cancelling), min(reason) FILTER (WHERE cancelling)
    INTO moved, unwanted, why FROM back
    WHERE (SELECT count(*) FROM (SELECT queuety.announce(queue, priority, min(run_at), min(id))
                                 FROM back WHERE status = 'pending' GROUP BY queue, priority) lanes) >= 0;
    IF unwanted IS NOT NULL THEN
        PERFORM queuety.cancel(unwanted, why);
    END IF;
END $$;

CREATE FUNCTION queuety.on_finished() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO queuety.tallies (queue, status, n) SELECT queue, status, count(*) FROM finished GROUP BY 1, 2;
    -- Whoever awaits results holds this lock, shared. NOTIFY serialises commits, so it is spared otherwise.
    IF FOUND AND NOT pg_try_advisory_xact_lock(queuety.lock_space('queuety.history'), 0) THEN
        PERFORM pg_notify(queuety.channel('done'), json_build_array(min(id), max(id))::text) FROM finished;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER count_finished AFTER INSERT ON queuety.history REFERENCING NEW TABLE AS finished
FOR EACH STATEMENT EXECUTE FUNCTION queuety.on_finished();

CREATE FUNCTION queuety.on_forgotten() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO queuety.tallies (at, queue, status, n)
    SELECT '-infinity', queue, status, -count(*) FROM forgotten GROUP BY queue, status;
    RETURN NULL;
END $$;
CREATE TRIGGER count_forgotten AFTER DELETE ON queuety.history REFERENCING OLD TABLE AS forgotten
FOR EACH STATEMENT EXECUTE FUNCTION queuety.on_forgotten();

-- Leaves out the jobs that are still live. A job that is nowhere comes back with no status.
CREATE FUNCTION queuety.endings(ids bigint[])
RETURNS TABLE (job bigint, name text, status text, result text, reason text, last_error text)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT wanted, h.name, h.status, h.result, h.reason, (h.errors -> -1)::text
    FROM unnest(ids) wanted
    LEFT JOIN LATERAL (SELECT * FROM queuety.history WHERE id = wanted LIMIT 1) h ON true
    WHERE h.id IS NOT NULL OR (SELECT id FROM queuety.live WHERE id = wanted) IS NULL;
END $$;
