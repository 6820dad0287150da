-- Schedules live in the code, and a worker ticks only those that its app declares. These rows say how far each
-- has got. A changed rule is a new row, so old and new workers never overwrite each other in a rolling deploy.

CREATE FUNCTION queuety.schedule_clock() RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT statement_timestamp() $$;

-- Dispatches the job if the schedule was due at `seen`, and moves it on to `following`, its first tick after that.
-- Returns its next run, whoever dispatched this one. The job's arguments are those of enqueue().
CREATE FUNCTION queuety.tick(
    of_name text, of_rule text, seen timestamptz, following timestamptz,
    settings text, ends int[], payloads text[], is_unique boolean, OUT due timestamptz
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
        ids := (queuety.enqueue(settings, ends, payloads, is_unique)).ids;
    END IF;
    UPDATE queuety.schedules
    SET next_run = following, last_run = CASE WHEN ids IS NULL THEN last_run ELSE seen END,
        last_job = coalesce(ids[1], last_job)
    WHERE name = of_name AND rule = of_rule RETURNING next_run INTO due;
END $$;
