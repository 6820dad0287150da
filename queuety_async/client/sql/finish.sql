-- Ending jobs: moving them to history, cancelling them, and reading how they ended.

-- A job keeps its latest 25 errors.
CREATE FUNCTION queuety.add_error(errors jsonb, error text) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN error IS NULL THEN errors ELSE
        coalesce(CASE WHEN jsonb_array_length(errors) < 25 THEN errors ELSE errors - 0 END, '[]')
        || (error::jsonb || jsonb_build_object('at', statement_timestamp())) END
$$;

-- Moves jobs to history, and returns those that it moved. With a claim number, only that run may end the job.
-- Without one, the job must not be running. A job that is given no status has completed.
CREATE FUNCTION queuety.finish(
    ids bigint[], claim_numbers int[], statuses text[], results text[], reasons text[], new_errors text[],
    OUT moved bigint[]
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    keys text[];
    ordered bigint[];
    done bigint[];
    lines text[];
BEGIN
    WITH gone AS (
        DELETE FROM queuety.live j
        USING (SELECT unnest(ids), unnest(claim_numbers), unnest(statuses), unnest(results), unnest(reasons),
                      unnest(new_errors)) o(id, claim, status, result, reason, error)
        WHERE j.id BETWEEN o.id AND o.id
          AND CASE WHEN o.claim IS NULL THEN j.status <> 'processing'
                   ELSE j.claims = o.claim AND j.status = 'processing' END
        RETURNING j.id, j.created_at, j.run_at, j.started_at, j.attempts, j.max_attempts, j.claims, j.priority,
                  coalesce(o.status, 'completed') AS status, j.name, j.queue, j.payload, o.result, o.reason,
                  queuety.add_error(j.errors, o.error) AS errors, j.progress, j.trace, j.context, j.tenant,
                  j.order_key, j.block_on_burial, j.retry_for, j.expires_at, j.deferrals,
                  CASE WHEN j.debounce_until IS NULL THEN j.unique_key END AS unique_key,
                  CASE WHEN j.place = 'line' THEN j.line END AS line
    ), kept AS (
        INSERT INTO queuety.history (
            id, created_at, run_at, started_at, attempts, max_attempts, claims, priority, status, name, queue, payload,
            result, reason, errors, progress, trace, context, tenant, order_key, block_on_burial, retry_for, expires_at,
            deferrals, unique_key)
        SELECT id, created_at, run_at, started_at, attempts, max_attempts, claims, priority, status, name, queue,
               payload, result, reason, errors, progress, trace, context, tenant, order_key, block_on_burial,
               retry_for, expires_at, deferrals, unique_key
        FROM gone
    )
    SELECT coalesce(array_agg(id), '{}'), array_agg(order_key) FILTER (WHERE order_key IS NOT NULL),
           array_agg(id) FILTER (WHERE order_key IS NOT NULL),
           array_agg(id) FILTER (WHERE order_key IS NOT NULL AND status <> 'buried'),
           array_agg(DISTINCT line::text) FILTER (WHERE line IS NOT NULL)
    INTO moved, keys, ordered, done, lines FROM gone;
    IF keys IS NOT NULL OR lines IS NOT NULL THEN
        PERFORM queuety.advance_order(keys, ordered, coalesce(done, '{}')), queuety.notify_all('lines', lines);
    END IF;
END $$;

-- Ends those of these jobs that are not running, all for one reason.
CREATE FUNCTION queuety.finish_all(ids bigint[], status text, reason text) RETURNS bigint[] LANGUAGE sql STRICT AS $$
    SELECT queuety.finish(ids, NULL, array_fill(status, ARRAY[cardinality(ids)]), NULL,
                          array_fill(reason, ARRAY[cardinality(ids)]), NULL)
$$;

-- Cancels the jobs that are not running. The others are cancelled if they come back from their run, and with
-- `urgency` 'now' their workers are asked to stop them.
CREATE FUNCTION queuety.cancel(ids bigint[], why text, urgency text DEFAULT 'now', OUT reached bigint[])
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    running bigint[];
    resting bigint[];
BEGIN
    SELECT array_agg(id) FILTER (WHERE status = 'processing'), array_agg(id) FILTER (WHERE status <> 'processing')
    INTO running, resting
    FROM (SELECT id, status FROM queuety.live WHERE id = ANY (ids) ORDER BY id FOR UPDATE) j;
    IF running IS NOT NULL THEN
        UPDATE queuety.live SET cancelling = urgency, reason = why, unique_key = NULL
        WHERE id = ANY (running) AND cancelling IS DISTINCT FROM 'now';
        PERFORM queuety.notify('workers', 'cancelled');
    END IF;
    PERFORM queuety.finish_all(resting, 'cancelled', why);
    reached := coalesce(running, '{}') || resting;
END $$;

-- Completes a job in its handler's own transaction. The run goes on holding these locks for a while, and no job may
-- be skipped on their account.
CREATE FUNCTION queuety.complete(
    job bigint, claim int, result text, worker int, locks bigint[], OUT completed boolean, OUT xact text
) LANGUAGE plpgsql AS $$
BEGIN
    -- If the worker is lost, this lock shows its rescuer which transaction keeps the job's row locked.
    PERFORM queuety.use_outbox(), pg_advisory_xact_lock_shared(queuety.lock_space('queuety.lingering_locks'), worker);
    completed := queuety.finish(ARRAY[job], ARRAY[claim], NULL, ARRAY[result], NULL, NULL) <> '{}';
    INSERT INTO queuety.lingering_locks SELECT DISTINCT unnest(locks), job, worker WHERE completed;
    xact := pg_current_xact_id_if_assigned();
END $$;

-- Tells client/results.py that jobs or flows in this range of ids have ended.
CREATE FUNCTION queuety.notify_waiters(topic text, low bigint, high bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Whoever awaits results holds this lock, shared. NOTIFY serialises commits, so it is spared otherwise.
    IF queuety.is_using_outbox() OR NOT pg_try_advisory_xact_lock(queuety.lock_space('queuety.history'), 0) THEN
        PERFORM queuety.notify('results', topic, json_build_array(low, high)::text);
    END IF;
END $$;

CREATE FUNCTION queuety.on_finished() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO queuety.job_counts (queue, status, n) SELECT queue, status, count(*) FROM finished GROUP BY 1, 2;
    IF FOUND THEN
        PERFORM queuety.notify_waiters('finished', min(id), max(id)) FROM finished;
    END IF;
    RETURN NULL;
END $$;

-- A buried job that is deleted no longer blocks its order key.
CREATE FUNCTION queuety.on_forgotten() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO queuety.job_counts (at, queue, status, n)
    SELECT '-infinity', queue, status, -count(*) FROM forgotten GROUP BY queue, status;
    PERFORM queuety.forget_payloads(array_agg(id)) FROM forgotten WHERE payload IS NULL;
    PERFORM queuety.advance_order(array_agg(order_key), array_agg(id))
    FROM forgotten WHERE status = 'buried' AND order_key IS NOT NULL;
    RETURN NULL;
END $$;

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
