-- The children that a job dispatches and awaits in one step.

-- Stores a step together with its children, once. The last three arguments are those of enqueue().
-- Returns whether the run owns the job.
CREATE FUNCTION queuety.start_children(
    of_job bigint, claim int, step_name text, settings json, ends int[], payloads text[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT queuety.lock_own_job(of_job, claim) THEN RETURN false; END IF;
    IF (SELECT order_key FROM queuety.live WHERE id = of_job)
       IN (SELECT s ->> 'order_key' FROM json_array_elements(settings) s) THEN
        RAISE 'a child has the in_order key of its parent, so each would wait for the other' USING ERRCODE = '22023';
    END IF;
    INSERT INTO queuety.steps (job, name, kind, status, started_at)
    VALUES (of_job, step_name, 'children', 'waiting', statement_timestamp()) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        INSERT INTO queuety.children (child, parent, step)
        SELECT unnest(queuety.insert_jobs(settings, ends, payloads)), of_job, step_name;
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION queuety.orphan_reason(parent bigint) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT format('its parent, job %s, was cancelled', parent) $$;

-- Cancels the children of those of these jobs that were cancelled. It waits for no row.
CREATE FUNCTION queuety.cancel_children(jobs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    family record;
BEGIN
    FOR family IN
        SELECT parent, array_agg(child) FILTER (WHERE is_locked) AS children, bool_or(is_locked IS NULL) AS is_busy
        FROM unnest(jobs) w(job), LATERAL (
            SELECT parent, child, (SELECT true FROM queuety.live WHERE id = child FOR UPDATE SKIP LOCKED) AS is_locked
            FROM queuety.children
            WHERE (SELECT status = 'cancelled' FROM queuety.history WHERE id = w.job)
              AND parent = w.job AND status IS NULL
              AND (SELECT cancelling IS DISTINCT FROM 'now' FROM queuety.live WHERE id = child) OFFSET 0) c
        GROUP BY parent
    LOOP
        PERFORM queuety.cancel(family.children, queuety.orphan_reason(family.parent))
        WHERE family.children IS NOT NULL;
        PERFORM queuety.follow_up_later(ARRAY[family.parent]) WHERE family.is_busy;
    END LOOP;
END $$;

-- These jobs have been retried. A child is awaited again, and a parent brings back what was cancelled with it.
CREATE FUNCTION queuety.reopen_children(jobs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    WITH reopened AS (
        UPDATE queuety.children c SET status = NULL, result = NULL, reason = NULL, last_error = NULL
        FROM unnest(jobs) job WHERE c.child BETWEEN job AND job RETURNING parent, step
    )
    UPDATE queuety.steps s SET status = 'waiting', finished_at = NULL
    FROM (SELECT DISTINCT * FROM reopened) r WHERE s.job BETWEEN r.parent AND r.parent AND s.name = r.step;
    PERFORM queuety.restore(array_agg(child), true) FROM unnest(jobs) job, LATERAL (
        SELECT child FROM queuety.children
        WHERE parent = job AND status = 'cancelled' AND reason = queuety.orphan_reason(job) OFFSET 0) c
    HAVING count(*) > 0;
END $$;

-- Jobs have ended: their parents may go on, their children may be cancelled, and the locks that they kept come free.
CREATE FUNCTION queuety.note_endings() RETURNS trigger
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
DECLARE
    concerns record;
    jobs bigint[];
BEGIN
    -- These three probes for each batch are all that plain jobs pay.
    SELECT EXISTS (SELECT FROM queuety.children WHERE child BETWEEN low AND high) AS children,
           EXISTS (SELECT FROM queuety.children WHERE parent BETWEEN low AND high AND status IS NULL) AS parents,
           EXISTS (SELECT FROM queuety.kept_locks WHERE job BETWEEN low AND high) AS locks
    INTO concerns FROM (SELECT min(id), max(id) FROM finished) ids(low, high);

    IF concerns.children THEN
        WITH copied AS (
            UPDATE queuety.children c
            SET name = f.name, status = f.status, result = f.result, reason = f.reason, last_error = f.errors -> -1
            FROM finished f WHERE c.child BETWEEN f.id AND f.id RETURNING parent
        )
        SELECT array_agg(DISTINCT parent) INTO jobs FROM copied;
        PERFORM queuety.resume(jobs);
    END IF;
    IF concerns.parents THEN
        PERFORM queuety.cancel_children(array_agg(id)) FROM finished WHERE status = 'cancelled';
    END IF;
    -- A transaction may wait for the gates only once, and this one may yet need to.
    IF concerns.locks THEN
        WITH ended AS (
            UPDATE queuety.kept_locks k SET is_over = true FROM finished f
            WHERE k.job BETWEEN f.id AND f.id RETURNING job
        )
        SELECT array_agg(DISTINCT job) INTO jobs FROM ended;
        PERFORM queuety.follow_up_later(jobs);
    END IF;
    RETURN NULL;
END $$;
