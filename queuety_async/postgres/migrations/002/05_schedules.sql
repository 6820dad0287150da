-- A schedule keeps its job and its last run. When it ticks is in its rules: a stored schedule has one, and a declared
-- one has a rule for each version of the code, so that old and new workers never overwrite each other.

ALTER TABLE queuety.schedules RENAME TO old_schedules;
ALTER INDEX queuety.schedules_pkey RENAME TO old_schedules_pkey;

-- Whoever changes a schedule's rules locks its row here first.
CREATE TABLE queuety.schedules (
    name text COLLATE "C" PRIMARY KEY,
    stored boolean NOT NULL,                    -- It was put here, and is not declared in code.
    paused boolean NOT NULL DEFAULT false,
    settings jsonb NOT NULL,                    -- These are the job's options, in the form that enqueue() takes.
    payload text,                               -- The first release kept none, so it may be yet to be declared.
    last_tick timestamptz,                      -- Every tick up to this time has been dealt with.
    last_run timestamptz,
    last_job bigint,
    left_out boolean NOT NULL DEFAULT false,    -- The last tick found a unique twin, and stored no job.
    error text                                  -- This is why the tick that is due could not be dispatched.
) WITH (fillfactor = 70);

CREATE TABLE queuety.schedule_rules (
    name text COLLATE "C" REFERENCES queuety.schedules ON DELETE CASCADE,
    rule text COLLATE "C",
    stored boolean NOT NULL,
    next_run timestamptz NOT NULL,
    check_at timestamptz NOT NULL,              -- It is next_run, or later after an error, or infinity while paused.
    seen_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (name, rule)
);
CREATE INDEX schedule_rules_due ON queuety.schedule_rules (check_at) WHERE stored;
CREATE INDEX schedule_rules_declared ON queuety.schedule_rules (name) WHERE NOT stored;

INSERT INTO queuety.schedules (name, stored, settings, last_tick, last_run, last_job)
SELECT DISTINCT ON (name) name, false, jsonb_build_object('name', job, 'queue', queue), last_run, last_run, last_job
FROM queuety.old_schedules ORDER BY name, last_run DESC NULLS LAST, seen_at DESC;
INSERT INTO queuety.schedule_rules (name, rule, stored, next_run, check_at, seen_at)
SELECT name, rule, false, next_run, next_run, seen_at FROM queuety.old_schedules;
DROP TABLE queuety.old_schedules;
