-- Gates admit by cost, and what waits at them is a line of jobs. Their times are seconds since 1970.

-- A window's log has a row for each batch of starts, until that leaves the window.
CREATE TABLE queuety.charges (
    gate bigint NOT NULL,
    expires_at float8 NOT NULL,
    amount bigint NOT NULL,
    holder bigint,          -- This process made the starts,
    holder_time float8,     -- and its own clock read this after the last of them.
    PRIMARY KEY (gate, expires_at)
);
INSERT INTO queuety.charges (gate, expires_at, amount)
SELECT c.gate, c.expires_at,
       coalesce(lead(c.total_before) OVER (PARTITION BY c.gate ORDER BY c.expires_at), g.total) - c.total_before
FROM queuety.counts c JOIN queuety.gates g ON g.id = c.gate
WHERE c.expires_at > date_part('epoch', now());

-- A worker that died may have used the slots that it never reported on.
INSERT INTO queuety.charges (gate, expires_at, amount)
SELECT id, date_part('epoch', clock_timestamp()) + span, sum(CAST(h.value ->> 0 AS int))
FROM queuety.gates, jsonb_each(holders) h WHERE span IS NOT NULL GROUP BY id, span;
DROP TABLE queuety.counts;

ALTER TABLE queuety.gates RENAME TO old_gates;
ALTER INDEX queuety.gates_pkey RENAME TO old_gates_pkey;
DROP INDEX queuety.gates_due;

-- There is one row for each limit, throttle or lock in use.
CREATE TABLE queuety.gates (
    id bigint NOT NULL,
    -- This is the second in which the row last changed. Readers take the latest entry of the index first, so that
    -- they never walk past the dead versions of a busy gate that an old snapshot keeps.
    version bigint NOT NULL,
    used bigint NOT NULL DEFAULT 0,     -- It is the sum of a window's charges, or a throttle's streak of exceptions.
    held bigint NOT NULL DEFAULT 0,     -- It is the sum of the holders' amounts.
    turn bigint NOT NULL DEFAULT 0,     -- The latest line to be served had this turn.
    kind text NOT NULL,
    key text NOT NULL,
    holders jsonb NOT NULL,             -- Each holder has [its amount, the millisecond at which that expires].

    -- The definition, as the latest request to pass gave it, and an operator's override of the capacity.
    capacity int,
    span float8,
    decay float8,
    expires float8,
    policy jsonb,
    override int,

    frees_at float8,                    -- The first charge leaves the window then, or the streak is forgotten.
    closed_until float8,
    waiting smallint,                   -- This is the highest priority that waits here, if any does.
    has_shelved boolean NOT NULL DEFAULT false,
    wake_at float8,                     -- The gate's lines are next looked at then.

    -- What policies.sql has learned.
    probation boolean NOT NULL DEFAULT false,
    pause float8,
    ceiling int,
    rate float8,
    paced_until float8,
    memory jsonb,
    PRIMARY KEY (id, version)
) WITH (
    fillfactor = 50, autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000,
    autovacuum_vacuum_cost_delay = 1
);
CREATE INDEX gates_due ON queuety.gates (wake_at) WHERE wake_at IS NOT NULL;

INSERT INTO queuety.gates (
    id, version, kind, key, holders, capacity, span, decay, closed_until, probation, used, frees_at)
SELECT id, floor(visited_at), kind, key, '{}', capacity, span, decay, closed_until,
       probation OR (decay IS NOT NULL AND total >= capacity),
       CASE WHEN decay IS NULL THEN coalesce(c.used, 0) ELSE total END, coalesce(c.frees_at, resets_at)
FROM queuety.old_gates
LEFT JOIN (SELECT gate, sum(amount) AS used, min(expires_at) AS frees_at FROM queuety.charges GROUP BY gate) c
       ON c.gate = id;
DROP TABLE queuety.old_gates;

-- A line is the jobs of one class, lane and stack that need the same gates, or else one caller of acquire().
CREATE TABLE queuety.lines (
    id bigint PRIMARY KEY,
    gate bigint NOT NULL,               -- It waits at this one of its gates,
    turn bigint NOT NULL DEFAULT 0,     -- where lines are served from the lowest turn.
    first_job bigint,                   -- None of its jobs has a lower id.
    caller bigint,
    checked_at float8 NOT NULL,         -- A job last confirmed then that the code still has these gates.
    priority smallint NOT NULL,
    -- It is 'waiting' for room; or 'offered' room, which is set aside for it until lapses_at; or 'shelved',
    -- which means that it had room and no worker, and is out of the way until one has a free slot.
    state text COLLATE "C" NOT NULL DEFAULT 'waiting',
    lapses_at float8,
    bounces int NOT NULL DEFAULT 0,     -- It has had its turn this many times since it was served,
    passed bigint[] NOT NULL DEFAULT '{}',  -- at these gates.
    reserved_until float8,              -- Until then, its room is set aside at every one of its gates.
    tenant text COLLATE "C" NOT NULL,
    queue text COLLATE "C",
    name text COLLATE "C",
    gates bigint[] NOT NULL,
    capacities int[] NOT NULL,
    costs int[],                        -- These are its first job's.
    needs jsonb NOT NULL                -- These are the gates' definitions.
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_delay = 1);
CREATE INDEX lines_in_turn ON queuety.lines (gate, priority DESC, turn, id) WHERE state <> 'shelved';
CREATE INDEX lines_of_tenant ON queuety.lines (gate, priority, tenant, turn);
CREATE INDEX lines_shelved ON queuety.lines (gate, priority DESC, turn) WHERE state = 'shelved';
CREATE INDEX lines_with_room ON queuety.lines (priority DESC, lapses_at) WHERE state <> 'waiting';
CREATE INDEX lines_reserving ON queuety.lines (reserved_until) WHERE reserved_until IS NOT NULL;
CREATE INDEX lines_of_caller ON queuety.lines (caller) WHERE caller IS NOT NULL;

-- A process that calls acquire() holds its slots on a lease. Its id is negative, since holders include workers.
CREATE TABLE queuety.callers (
    id bigint PRIMARY KEY,
    seen_at timestamptz NOT NULL,
    generation int NOT NULL DEFAULT 0   -- A statement of an earlier one has been given up, and is refused.
) WITH (fillfactor = 50);

-- These locks are still held by a run whose job has completed in its handler's own transaction.
CREATE TABLE queuety.lingering_locks (
    gate bigint,
    job bigint,
    worker int NOT NULL,
    PRIMARY KEY (gate, job)
);
