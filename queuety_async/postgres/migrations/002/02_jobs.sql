-- Jobs gain tenants, order and deadlines, and each says where it is kept.

DROP INDEX queuety.live_due, queuety.live_suspects, queuety.live_unique;
ALTER TABLE queuety.live RENAME gate TO line;
ALTER TABLE queuety.live RENAME cancelling TO was_cancelling;
ALTER TABLE queuety.live
    -- Where the job is kept: in its 'lane', among the 'suspects', in a 'line' at a limit, behind the jobs of its
    -- 'order' key or its 'chain', or only on its 'worker'. Indexes follow this column and not the status.
    -- A claim from a lane leaves it as it is, and so writes no index.
    ADD place text COLLATE "C" NOT NULL DEFAULT 'lane',
    ADD tenant text COLLATE "C" NOT NULL DEFAULT '',    -- Jobs with no tenant share the empty one.
    ADD order_key text COLLATE "C",
    ADD block_on_burial boolean,
    ADD retry_for float8,
    ADD retry_until timestamptz,                        -- It is set as the job first comes back from a run.
    ADD expires_at timestamptz,
    ADD deferrals int NOT NULL DEFAULT 0,
    ADD excused int,                                    -- This many of those were failures in an outage.
    ADD deferred boolean NOT NULL DEFAULT false,        -- The last run that ended by itself deferred the job.
    ADD cancelling text,                                -- It is 'now' or 'after this run', if someone has asked.
    ADD generation int NOT NULL DEFAULT 0,              -- It tells apart the debounced jobs that share a key.
    ADD stack bigint,                                   -- This is a hash of the gates that it had when it was parked.
    ADD costs int[],                                    -- There is one for each gate of its line, unless all are 1.
    ADD context text,
    -- Half of each page is left free, so that the claimed version of a row fits beside the first.
    SET (fillfactor = 45);

-- No worker runs during this migration, so a job that is marked as running has lost its worker, and goes back as a
-- rescued one does. Those that waited at a gate go back to their lanes, and find their lines when next claimed.
UPDATE queuety.live
SET place = CASE WHEN status = 'waiting' AND line IS NULL THEN 'chain'
                 WHEN losses + CAST(status = 'processing' AS int) >= 2 THEN 'suspects' ELSE 'lane' END,
    status = CASE WHEN status = 'waiting' AND line IS NULL THEN 'waiting' ELSE 'pending' END,
    reason = CASE WHEN was_cancelling THEN reason WHEN status = 'processing' THEN 'its worker was lost'
                  WHEN line IS NULL THEN reason END,
    attempts = attempts - CAST(status = 'processing' AS int),
    losses = losses + CAST(status = 'processing' AS int),
    cancelling = CASE WHEN was_cancelling THEN 'now' END,
    worker = NULL, line = NULL
WHERE status <> 'pending' OR line IS NOT NULL OR losses >= 2;
ALTER TABLE queuety.live DROP was_cancelling;

CREATE INDEX live_lanes ON queuety.live (queue, priority, tenant, run_at, id) WHERE place = 'lane';
CREATE INDEX live_suspects ON queuety.live (run_at) WHERE place = 'suspects';
CREATE INDEX live_lines ON queuety.live (line, id) WHERE place = 'line';
CREATE INDEX live_order ON queuety.live (order_key, id) WHERE order_key IS NOT NULL;
CREATE INDEX live_expiry ON queuety.live (expires_at) WHERE expires_at IS NOT NULL;
CREATE UNIQUE INDEX live_unique ON queuety.live (unique_key, generation) WHERE unique_key IS NOT NULL;

-- History keeps what a retry needs.
ALTER TABLE queuety.history
    ADD tenant text COLLATE "C" NOT NULL DEFAULT '',
    ADD order_key text COLLATE "C",
    ADD block_on_burial boolean,
    ADD retry_for float8,
    ADD expires_at timestamptz,
    ADD deferrals int NOT NULL DEFAULT 0,
    ADD unique_key uuid,
    ADD context text;

-- There is a row for each in_order key that has unfinished jobs, or that a burial blocks.
CREATE TABLE queuety.order_keys (
    key text COLLATE "C" PRIMARY KEY,
    head bigint,                -- It is this job's turn.
    first_job bigint NOT NULL   -- The search for the next job starts at this id.
) WITH (fillfactor = 50);

-- What a caller's transaction has to tell the workers. It is sent, and deleted, after that transaction commits.
CREATE TABLE queuety.outbox (
    xact xid8 NOT NULL DEFAULT pg_current_xact_id(),
    id bigint GENERATED ALWAYS AS IDENTITY,
    audience text NOT NULL,
    topic text NOT NULL,
    data text NOT NULL,
    PRIMARY KEY (xact, id)
);

ALTER TABLE queuety.tallies RENAME TO job_counts;
ALTER TABLE queuety.job_counts RENAME folded TO compacted;

-- A table that is published for logical replication refuses deletes unless its rows can be identified.
ALTER TABLE queuety.blocks REPLICA IDENTITY FULL;

DELETE FROM queuety.workers;
ALTER TABLE queuety.workers RENAME epoch TO generation;
ALTER TABLE queuety.workers ADD lost boolean NOT NULL DEFAULT false;

-- A callback keeps its options in the form that enqueue() takes.
ALTER TABLE queuety.flow_callbacks ADD settings jsonb;
UPDATE queuety.flow_callbacks SET settings = jsonb_build_object(
    'name', name, 'queue', queue, 'priority', priority, 'max_attempts', max_attempts, 'trace', trace);
ALTER TABLE queuety.flow_callbacks
    ALTER settings SET NOT NULL, DROP name, DROP queue, DROP priority, DROP max_attempts, DROP trace;
