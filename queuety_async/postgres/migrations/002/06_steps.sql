-- Jobs gain steps, and a job that waits in the middle of its handler is kept in the place 'steps'.

ALTER TABLE queuety.live
    ADD has_steps boolean NOT NULL DEFAULT false,
    ADD wake_at timestamptz;    -- While it is suspended, the first of its sleeps and timeouts ends then.
CREATE INDEX live_sleepers ON queuety.live (wake_at) WHERE place = 'steps' AND wake_at IS NOT NULL;

-- A step of the kind 'run' is stored once it has finished. A 'sleep', a 'signal' or 'children' is stored as it begins,
-- and is 'waiting' until it is 'done' or has 'timed out'.
CREATE TABLE queuety.steps (
    job bigint,
    started_at timestamptz,
    finished_at timestamptz,
    due_at timestamptz,
    name text COLLATE "C",
    kind text COLLATE "C" NOT NULL,
    status text COLLATE "C" NOT NULL,
    result text,
    PRIMARY KEY (job, name)
);
CREATE INDEX steps_waiting ON queuety.steps (job) WHERE status = 'waiting';

CREATE TABLE queuety.signals (
    job bigint,
    sent_at timestamptz NOT NULL DEFAULT statement_timestamp(),
    name text COLLATE "C",
    value text NOT NULL,
    PRIMARY KEY (job, name)
);

-- A child's ending is copied here, since the child may be pruned long before its parent is done with it.
CREATE TABLE queuety.children (
    child bigint PRIMARY KEY,
    parent bigint NOT NULL,
    step text COLLATE "C" NOT NULL,
    name text COLLATE "C",
    status text COLLATE "C",    -- It is null until the child has ended.
    result text,
    reason text,
    last_error text
);
CREATE INDEX children_of_step ON queuety.children (parent, step, child);
CREATE INDEX children_unfinished ON queuety.children (parent, step) WHERE status IS NULL;

-- A job keeps the locks that it held as it was suspended, until it ends. At the gate, the holder is minus its id.
CREATE TABLE queuety.kept_locks (
    job bigint,
    gate bigint,
    is_over boolean NOT NULL DEFAULT false,     -- The job has ended, and the gate has yet to be told.
    kind text NOT NULL,
    key text NOT NULL,
    PRIMARY KEY (job, gate)
);
