-- Storing steps. Only the run that owns a job can store one, and every write can be sent again.

-- What a worker's runs have to store; see worker/checkpoints.py. Each field is an array, or the text of one, with
-- an entry for each step.
CREATE TYPE queuety.checkpoints AS (
    jobs text, claims text, names text[], kinds text[], results text[], seconds text
);

-- A job that has begun its steps no longer expires, and a debounced dispatch no longer merges with it.
CREATE FUNCTION queuety.note_first_steps(jobs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE queuety.live j SET has_steps = true, expires_at = NULL
    FROM unnest(jobs) job WHERE j.id BETWEEN job AND job AND NOT j.has_steps;
END $$;

CREATE FUNCTION queuety.has_spent_attempts(j queuety.live) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT j.attempts > (j.status = 'processing')::int OR j.losses + j.deferrals > 0 OR j.retry_for IS NOT NULL
$$;

-- A step that finishes gives its job fresh attempts, and starts its retry_for again.
CREATE FUNCTION queuety.refresh_attempts(jobs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE queuety.live j
    SET attempts = (j.status = 'processing')::int, losses = 0, deferrals = 0, excused = NULL, deferred = false,
        retry_until = queuety.after(j.retry_for)
    FROM unnest(jobs) job WHERE j.id BETWEEN job AND job AND queuety.has_spent_attempts(j);
END $$;

-- Returns the positions of the steps whose runs no longer own their jobs, and of the steps that wait for something.
-- The job's row needs no lock, since nobody takes a job from a worker while that worker's statement runs.
CREATE FUNCTION queuety.insert_steps(c queuety.checkpoints, jobs bigint[], OUT refused int[], OUT waits int[])
LANGUAGE plpgsql AS $$
DECLARE
    first bigint[];
    spent bigint[];
BEGIN
    WITH given AS MATERIALIZED (
        SELECT s.*, j.has_steps, j.has_spent
        FROM (SELECT unnest(jobs), unnest(c.claims::int[]), unnest(c.names), unnest(c.kinds), unnest(c.results),
                     unnest(c.seconds::float8[]), generate_series(1, cardinality(jobs)))
             s(job, claim, name, kind, result, seconds, n)
        LEFT JOIN LATERAL (
            SELECT has_steps, queuety.has_spent_attempts(live) AS has_spent FROM queuety.live
            WHERE id = s.job AND claims = s.claim AND status = 'processing' LIMIT 1) j ON true
    ), stored AS (
        INSERT INTO queuety.steps (job, name, kind, status, result, started_at, finished_at, due_at)
        SELECT job, name, kind, CASE kind WHEN 'run' THEN 'done' ELSE 'waiting' END, result,
               queuety.after(CASE kind WHEN 'run' THEN -seconds ELSE 0 END),
               CASE kind WHEN 'run' THEN statement_timestamp() END,
               CASE WHEN kind <> 'run' THEN queuety.after(seconds) END
        FROM given WHERE has_steps IS NOT NULL ON CONFLICT DO NOTHING
    )
    SELECT array_agg(n) FILTER (WHERE has_steps IS NULL),
           array_agg(n) FILTER (WHERE kind <> 'run' AND has_steps IS NOT NULL),
           array_agg(job) FILTER (WHERE NOT has_steps), array_agg(job) FILTER (WHERE has_spent AND kind = 'run')
    INTO refused, waits, first, spent FROM given;
    PERFORM queuety.note_first_steps(first), queuety.refresh_attempts(spent);
END $$;

-- The part of work() that stores steps. An error here is only reported, so that the outcomes are still recorded.
CREATE FUNCTION queuety.store_steps(c queuety.checkpoints) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    jobs bigint[] := c.jobs;
    names text[] := c.names;
    stored record;
BEGIN
    stored := queuety.insert_steps(c, jobs);
    IF stored.waits IS NULL THEN
        RETURN json_build_object('refused', stored.refused);
    END IF;
    PERFORM queuety.end_waits(array_agg(jobs[n]), array_agg(names[n])) FROM unnest(stored.waits) n;
    RETURN json_build_object('refused', stored.refused, 'waits', (
        SELECT json_object_agg(
            n, json_build_array(status, result, queuety.seconds(due_at) - queuety.seconds(clock_timestamp())))
        FROM unnest(stored.waits) n,
             LATERAL (SELECT * FROM queuety.steps WHERE job = jobs[n] AND name = names[n] LIMIT 1) s));
EXCEPTION WHEN OTHERS THEN
    RETURN json_build_object('error', SQLERRM, 'sqlstate', SQLSTATE);
END $$;

-- Sets up a statement that a run sends by itself, and returns whether the run still owns its job.
CREATE FUNCTION queuety.lock_own_job(job bigint, claim int) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.prefer_indexes(), queuety.commit_durably();
    PERFORM FROM queuety.live WHERE id = job AND claims = claim AND status = 'processing' FOR UPDATE;
    IF NOT FOUND THEN RETURN false; END IF;
    PERFORM queuety.note_first_steps(ARRAY[job]);
    RETURN true;
END $$;

-- Has a running job hold these locks, which its worker holds now, until it ends. Returns whether the run owns the job.
CREATE FUNCTION queuety.keep_locks(of_job bigint, claim int, locks json) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    needs queuety.need[] := ARRAY(SELECT json_populate_recordset(NULL::queuety.need, locks));
    holder queuety.process;
BEGIN
    IF NOT queuety.lock_own_job(of_job, claim) THEN RETURN false; END IF;
    PERFORM queuety.lock_gates(ARRAY(SELECT id FROM unnest(needs)));
    holder.id := -of_job;
    holder.clock := queuety.seconds(clock_timestamp());
    PERFORM queuety.hold(holder, array_agg(n)) FROM unnest(needs) n
    WHERE NOT EXISTS (SELECT FROM queuety.kept_locks WHERE job = of_job AND gate = n.id);
    INSERT INTO queuety.kept_locks (job, gate, kind, key) SELECT of_job, id, kind, key FROM unnest(needs)
    ON CONFLICT (job, gate) DO UPDATE SET is_over = false;
    RETURN true;
END $$;

CREATE FUNCTION queuety.locks_kept_by(of_job bigint) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_agg(json_build_array(gate, kind, key)) FROM queuety.kept_locks WHERE job = of_job AND NOT is_over
$$;

-- Gives back the locks that these jobs kept, if they have ended.
CREATE FUNCTION queuety.free_kept_locks(jobs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    gates bigint[] := ARRAY(SELECT gate FROM queuety.kept_locks WHERE job = ANY (jobs) AND is_over);
    freed record;
BEGIN
    IF gates = '{}' THEN RETURN; END IF;
    PERFORM queuety.lock_gates(gates);
    FOR freed IN
        DELETE FROM queuety.kept_locks WHERE job = ANY (jobs) AND gate = ANY (gates) AND is_over RETURNING *
    LOOP
        PERFORM queuety.apply_reports(
            -freed.job, ARRAY[queuety.release_report(freed.gate, 0)], queuety.seconds(clock_timestamp()));
    END LOOP;
    PERFORM queuety.wake_gates(gates);
END $$;

-- Deletes the steps of these jobs, with their signals and their record of their children.
CREATE FUNCTION queuety.forget_steps(jobs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    DELETE FROM queuety.steps s USING unnest(jobs) id WHERE s.job BETWEEN id AND id;
    DELETE FROM queuety.signals s USING unnest(jobs) id WHERE s.job BETWEEN id AND id;
    DELETE FROM queuety.children c USING unnest(jobs) id WHERE c.parent BETWEEN id AND id;
END $$;

-- Has jobs that were just retried begin again from nothing, and returns them.
CREATE FUNCTION queuety.start_afresh(jobs bigint[]) RETURNS bigint[]
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM queuety.cancel(array_agg(child), 'its parent was started afresh')
    FROM queuety.children WHERE parent = ANY (jobs) AND status IS NULL HAVING count(*) > 0;
    PERFORM queuety.forget_steps(jobs);
    RETURN jobs;
END $$;

-- A job that leaves history is either gone for good, with all that it stored, or has been retried and goes on.
CREATE FUNCTION queuety.prune_steps() RETURNS trigger
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    low bigint;
    high bigint;
    retried bigint[];
    deleted bigint[];
BEGIN
    SELECT min(id), max(id) INTO low, high FROM forgotten;
    IF EXISTS (SELECT FROM queuety.steps WHERE job BETWEEN low AND high)
       OR EXISTS (SELECT FROM queuety.signals WHERE job BETWEEN low AND high)
       OR EXISTS (SELECT FROM queuety.children WHERE child BETWEEN low AND high) THEN
        SELECT array_agg(id) FILTER (WHERE is_live), array_agg(id) FILTER (WHERE is_live IS NULL) INTO retried, deleted
        FROM (SELECT id, (SELECT true FROM queuety.live WHERE id = f.id) AS is_live FROM forgotten f) jobs;
        PERFORM queuety.forget_steps(deleted), queuety.reopen_children(retried), queuety.note_first_steps(ARRAY(
            SELECT id FROM unnest(retried) id WHERE (SELECT true FROM queuety.steps WHERE job = id LIMIT 1)));
    END IF;
    RETURN NULL;
END $$;

-- The steps of a job in the order in which they began, as core/info.py reads them.
CREATE FUNCTION queuety.describe_steps(of_job bigint) RETURNS text LANGUAGE sql STABLE SET timezone = 'UTC' AS $$
    SELECT coalesce(json_agg(json_build_object(
        'name', s.name, 'kind', kind, 'status', s.status, 'started_at', started_at, 'finished_at', finished_at,
        'due_at', due_at, 'children', coalesce(c.ids, '{}'), 'children_ended', c.ended
    ) ORDER BY started_at, s.name), '[]')::text
    FROM queuety.steps s, LATERAL (
        SELECT array_agg(child ORDER BY child) AS ids, count(status) AS ended FROM queuety.children
        WHERE s.kind = 'children' AND parent = s.job AND step = s.name) c
    WHERE job = of_job
$$;
