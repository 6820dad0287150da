-- Finding schedules, and telling what is wrong with one. ScheduleInfo, in info.py, describes the problems.

CREATE FUNCTION queuety.is_active(s queuety.schedules, declared_at timestamptz) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT NOT s.paused AND (s.stored OR declared_at > now() - queuety.declaration_lifetime())
$$;

-- A tick that was due before this time should have been dispatched. By then a replaced rule is no longer active.
CREATE FUNCTION queuety.late_before() RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT queuety.schedule_clock() - queuety.declaration_lifetime()
$$;

-- A schedule's last job. Its `reason` is its error if it has failed, and else why it waits or did not complete.
CREATE FUNCTION queuety.last_job_of(s queuety.schedules) RETURNS TABLE (status text, reason text)
LANGUAGE sql STABLE AS $$
    SELECT status, left(CASE
        WHEN errors <> '[]' AND status IN ('pending', 'buried')
            THEN concat_ws(': ', errors -> -1 ->> 'type', nullif(errors -> -1 ->> 'message', ''))
        ELSE reason END, 200)
    FROM queuety.stored_jobs WHERE id = s.last_job LIMIT 1
$$;

CREATE FUNCTION queuety.problem_of(
    s queuety.schedules, declared_at timestamptz, next_run timestamptz, last_status text
) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN NOT queuety.is_active(s, declared_at) THEN CASE WHEN NOT s.paused THEN 'stopped' END
                WHEN s.error IS NOT NULL THEN 'failing'
                WHEN next_run < queuety.late_before() THEN 'late'
                WHEN s.left_out AND last_status IN ('pending', 'waiting', 'processing') THEN 'held up'
                WHEN last_status = 'buried' THEN 'buried' END
$$;

-- The names of the schedules that have a problem. One pass finds those that could have, and no job is visited but the
-- twins that have held ticks up, since the ids of the buried ones are in an index.
CREATE FUNCTION queuety.troubled_schedules() RETURNS SETOF text
LANGUAGE sql STABLE SET work_mem = '64MB' SET enable_nestloop = off SET jit = off AS $$
    WITH declared AS MATERIALIZED (
        SELECT name, max(seen_at) AS seen_at FROM queuety.schedule_rules WHERE NOT stored GROUP BY name
    ), late AS MATERIALIZED (
        SELECT name, min(next_run) AS next_run FROM queuety.schedule_rules
        WHERE next_run < (SELECT queuety.late_before()) AND (stored OR seen_at > now() - queuety.declaration_lifetime())
        GROUP BY name
    ), known AS MATERIALIZED (
        SELECT s, seen_at, next_run, CASE
            WHEN buried.id IS NOT NULL THEN 'buried'
            WHEN s.left_out THEN (SELECT status FROM queuety.live WHERE id = s.last_job) END AS last_status
        FROM queuety.schedules s LEFT JOIN declared USING (name) LEFT JOIN late USING (name)
        LEFT JOIN (SELECT id FROM queuety.history WHERE status = 'buried') buried ON buried.id = s.last_job
        WHERE s.left_out OR num_nonnulls(s.error, seen_at, next_run, buried.id) > 0
    )
    SELECT (s).name FROM known WHERE queuety.problem_of(s, seen_at, next_run, last_status) IS NOT NULL
$$;

-- The first `most` names from `first` on, of the schedules whose own name or job's name contains `search`.
CREATE FUNCTION queuety.find_schedules(first text, search text, only_troubled boolean, most int) RETURNS text[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET jit = off AS $$
DECLARE
    troubled text[] := CASE WHEN only_troubled THEN ARRAY(SELECT queuety.troubled_schedules()) END;
BEGIN
    RETURN ARRAY(
        SELECT name FROM queuety.schedules
        WHERE name >= first AND (NOT only_troubled OR name = ANY (troubled))
          AND (search = ''
               OR strpos(lower(concat(name, ' ', settings ->> 'name') COLLATE "default"), lower(search)) > 0)
        ORDER BY name LIMIT most);
END $$;
