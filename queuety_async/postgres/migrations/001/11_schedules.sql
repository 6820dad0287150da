-- Schedules live in the code, and a worker ticks only those that its app declares. These rows say how far each
-- has got. A changed rule is a new row, so old and new workers never overwrite each other in a rolling deploy.
CREATE TABLE queuety.schedules (
    name text COLLATE "C",
    rule text COLLATE "C",
    job text NOT NULL,
    queue text NOT NULL,
    next_run timestamptz NOT NULL,
    last_run timestamptz,
    last_job bigint,
    seen_at timestamptz NOT NULL DEFAULT now(),     -- when a worker last declared it
    PRIMARY KEY (name, rule)
);

CREATE FUNCTION queuety.schedule_clock() RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT statement_timestamp() $$;

-- Dispatches the job if the schedule was due at `seen`, and moves it on to `following`, its first tick after that.
-- Returns its next run, whoever dispatched this one. The job's arguments are those of enqueue_unique().
CREATE FUNCTION queuety.tick(
    of_name text, of_rule text, seen timestamptz, following timestamptz,
    job_name text, job_queue text, priority int, max_attempts int, payload text, key text, OUT due timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    ids bigint[];
BEGIN
    PERFORM FROM queuety.schedules WHERE name = of_name ORDER BY rule FOR UPDATE;
    SELECT next_run INTO due FROM queuety.schedules WHERE name = of_name AND rule = of_rule;
    -- A worker that was frozen after reading the clock must read it again, or it would catch up twice.
    IF NOT FOUND OR due > seen OR seen < queuety.schedule_clock() - interval '10 seconds' THEN RETURN; END IF;
    -- A tick that two rules of one name share is dispatched by whichever comes first.
    IF NOT EXISTS (SELECT FROM queuety.schedules WHERE name = of_name AND last_run >= due) THEN
        IF key IS NULL THEN
            ids := queuety.enqueue(ARRAY[job_name], ARRAY[job_queue], ARRAY[priority], ARRAY[max_attempts],
                                   '{0}', NULL, ARRAY[payload], NULL);
        ELSE
            ids := (queuety.enqueue_unique(ARRAY[job_name], ARRAY[job_queue], ARRAY[priority], ARRAY[max_attempts],
                                           '{0}', NULL, ARRAY[payload], NULL, ARRAY[key], NULL)).ids;
        END IF;
    END IF;
    UPDATE queuety.schedules
    SET next_run = following, last_run = CASE WHEN ids IS NULL THEN last_run ELSE seen END,
        last_job = coalesce(ids[1], last_job)
    WHERE name = of_name AND rule = of_rule RETURNING next_run INTO due;
END $$;
