-- One row per rate limit, throttle or lock in use. Times are seconds since the epoch.
-- Each visit replaces the row under a later visited_at, and readers take the latest first. An old snapshot
-- keeps every version of a busy counter alive, and this way nobody has to walk past them.
CREATE TABLE queuety.gates (
    id bigint NOT NULL,
    visited_at float8 NOT NULL,
    total bigint NOT NULL DEFAULT 0,  -- with a span, all that was ever counted; with a decay, the current streak
    capacity int,                   -- null for no limit
    called int NOT NULL DEFAULT 0,  -- jobs that were woken and have not yet asked; room is set aside for them
    kept int NOT NULL DEFAULT 0,    -- room set aside for woken jobs that now wait at another gate
    probation boolean NOT NULL DEFAULT false,  -- a streak shut the gate, and nothing has succeeded since
    probe boolean NOT NULL DEFAULT false,      -- wake a job even without room, since the code may have changed
    kind text NOT NULL,
    key text NOT NULL,
    holders jsonb NOT NULL,         -- {worker: [slots, when they expire, the latest job to take one]}
    span float8,
    decay float8,
    resets_at float8,
    closed_until float8,
    head bigint,                    -- no waiter has an earlier place; null when nobody waits
    common bigint[],                -- the gates that every waiter is known to need
    called_until float8,
    kept_since float8,
    kept_at bigint,                 -- that other gate
    kept_for bigint,                -- the latest of those jobs
    wake_at float8,
    PRIMARY KEY (id, visited_at)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000, autovacuum_vacuum_cost_delay = 1);
CREATE INDEX gates_due ON queuety.gates (wake_at) WHERE wake_at IS NOT NULL;

-- The sliding windows. A row holds the gate's total before it, so the use of a window of any size
-- is the total now, less that of its first row.
CREATE TABLE queuety.counts (
    gate bigint NOT NULL,
    expires_at float8 NOT NULL,
    total_before bigint NOT NULL,
    PRIMARY KEY (gate, expires_at)
);
-- On an expression, or with stale statistics a gate's first row would be sought here, among all gates' rows.
CREATE INDEX counts_expired ON queuety.counts (ceil(expires_at));

-- All that one worker has to say to one gate. The fields are described in worker/desk.py.
CREATE TYPE queuety.visit AS (
    id bigint, kind text, key text, capacity int, span float8, decay float8, expires float8, job bigint,
    held int, counted int, succeeded boolean, close_for float8, called int, rerouted int, fresh int,
    forgone int, obsolete int, diverted int, diverted_to bigint, diverted_job bigint, bounced boolean,
    first_priority int, first_job bigint, needs bigint[]
);

-- Gates change only under these locks. There are 64, however many keys, and they are taken in order.
CREATE FUNCTION queuety.lock_gates(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'limits and locks need default_transaction_isolation to be "read committed" for this role';
    END IF;
    PERFORM pg_advisory_xact_lock(queuety.lock_space('queuety.gates'), stripe)
    FROM (SELECT DISTINCT (id & 63)::int FROM unnest(ids) id ORDER BY 1) s(stripe);
END $$;

-- Makes the first waiters pending. Those that no worker would run are not counted, lest they block the rest.
CREATE FUNCTION queuety.wake(at_gate bigint, INOUT head bigint, wanted int, OUT called int)
LANGUAGE plpgsql AS $$
DECLARE
    rounds int := 0;
    lanes_woken int := 1;
BEGIN
    called := 0;
    WHILE called < wanted AND head IS NOT NULL AND rounds < 100 AND lanes_woken > 0 LOOP
        WITH woken AS (
            UPDATE queuety.live SET status = 'pending', reason = NULL
            WHERE id = ANY (ARRAY(
                SELECT id FROM queuety.live
                WHERE status = 'waiting' AND gate = at_gate AND queuety.place(priority, id) >= head
                ORDER BY queuety.place(priority, id) LIMIT wanted - called FOR UPDATE SKIP LOCKED))
            RETURNING id, name, queue, priority, run_at
        )
        SELECT called + coalesce(sum(n) FILTER (
                   WHERE EXISTS (SELECT FROM queuety.workers w WHERE lanes.name = ANY (w.names)
                                 AND (w.queues IS NULL OR lanes.queue = ANY (w.queues)))
                     AND NOT EXISTS (SELECT FROM queuety.paused p WHERE p.queue = lanes.queue)), 0), count(*)
        INTO called, lanes_woken
        FROM (SELECT name, queue, count(*) AS n, queuety.announce(queue, priority, min(run_at), min(id))
              FROM woken GROUP BY name, queue, priority) lanes;
        SELECT queuety.place(priority, id) INTO head FROM queuety.live
        WHERE status = 'waiting' AND gate = at_gate AND queuety.place(priority, id) >= head ORDER BY 1 LIMIT 1;
        rounds := rounds + 1;
    END LOOP;
END $$;

-- Counts the slots of other workers, and drops those of the dead. A slot past its expiry is taken over
-- once its worker is silent too; a worker that still answers is cancelling the holder, and will release it.
CREATE FUNCTION queuety.check_holders(
    INOUT holders jsonb, clock float8, OUT held int, OUT dropped int, OUT doubt boolean, OUT expires float8
) LANGUAGE plpgsql AS $$
DECLARE
    h record;
BEGIN
    held := 0; dropped := 0; doubt := false;
    FOR h IN
        SELECT e.key AS worker, (e.value ->> 0)::int AS slots, (e.value ->> 1)::float8 AS expires,
               (SELECT queuety.epoch(seen_at) < clock - 3 FROM queuety.workers WHERE id = e.key::int) AS silent
        FROM jsonb_each(holders) e
    LOOP
        IF h.silent IS NULL OR (h.silent AND h.expires < clock) THEN
            holders := holders - h.worker;
            dropped := dropped + h.slots;
        ELSE
            held := held + h.slots;
            expires := least(expires, h.expires);
            doubt := doubt OR h.silent OR NOT queuety.is_connected(h.worker::int);
        END IF;
    END LOOP;
END $$;

-- With stacked limits, a woken job may be refused by another gate. If every waiter here needs that gate too,
-- waking more would only move the whole line over, and later back. So the job keeps its room here instead.
-- So does a job that has been bounced many times, which might else never find both gates open.
-- Two gates never keep room for each other, and room is not kept for a job that has gone.
CREATE FUNCTION queuety.keep_room(INOUT g queuety.gates, v queuety.visit) LANGUAGE plpgsql AS $$
BEGIN
    IF v.diverted > 0 AND (v.diverted_to = ANY (g.common) OR (v.bounced AND 2 * g.kept < g.capacity)) AND coalesce(
        (SELECT kept = 0 FROM queuety.gates WHERE id = v.diverted_to ORDER BY visited_at DESC LIMIT 1), true)
    THEN
        g.kept := g.kept + CASE WHEN v.diverted_to = ANY (g.common) THEN v.diverted ELSE 1 END;
        g.kept_at := v.diverted_to;
        g.kept_for := v.diverted_job;
        g.kept_since := g.visited_at;
    ELSIF g.kept > 0 AND NOT EXISTS (SELECT FROM queuety.live WHERE id = g.kept_for AND gate = g.kept_at) THEN
        g.kept := 0;
    END IF;
END $$;

-- Applies what the worker reports, then hands out the room: to jobs that were woken for it, to waiters,
-- and last to newcomers. The answer is {slots granted, 1 if live jobs use all the room}.
CREATE FUNCTION queuety.visit_gate(me text, v queuety.visit, OUT answer int[], OUT wake_at float8)
LANGUAGE plpgsql AS $$
DECLARE
    g queuety.gates;
    clock float8;
    mine jsonb;
    others record;
    line record;
    held int := 0;
    used bigint;
    room int;
    wanted int := 0;
    doubt boolean := false;
    expires float8;
    opens_at float8;
    counted int := coalesce(v.counted, 0);
    called int := coalesce(v.called, 0);
    rerouted int := coalesce(v.rerouted, 0);
    fresh int := coalesce(v.fresh, 0);
BEGIN
    answer := '{0,0}';
    DELETE FROM queuety.gates
    WHERE ctid = (SELECT ctid FROM queuety.gates WHERE id = v.id ORDER BY visited_at DESC LIMIT 1)
    RETURNING * INTO g;
    IF NOT FOUND THEN
        IF v.kind IS NULL THEN RETURN; END IF;
        g := ROW(v.id, 0, 0, v.capacity, 0, 0, false, false, v.kind, v.key, '{}', v.span, v.decay);
    ELSIF called + rerouted + fresh > 0 THEN
        g.capacity := v.capacity;
        g.decay := v.decay;
    END IF;
    clock := greatest(queuety.epoch(clock_timestamp()), g.visited_at + 1e-6);
    g.visited_at := clock;

    -- What is in use.
    mine := g.holders -> me;
    g.holders := g.holders - me;
    v.held := coalesce(v.held, (mine ->> 0)::int, 0);
    IF g.holders <> '{}' THEN
        others := queuety.check_holders(g.holders, clock);
        g.holders := others.holders;
        held := others.held;
        doubt := others.doubt;
        expires := others.expires;
        -- A dead worker may have used the slots that it never reported on.
        counted := counted + CASE WHEN g.span IS NULL THEN 0 ELSE others.dropped END;
    END IF;
    IF v.held > 0 THEN
        held := held + v.held;
        doubt := doubt OR coalesce((mine ->> 1)::float8 < clock, false);
    END IF;
    IF g.span IS NOT NULL THEN
        IF counted > 0 THEN
            INSERT INTO queuety.counts VALUES (g.id, clock + g.span, g.total);
            g.total := g.total + counted;
        END IF;
        SELECT g.total - total_before, greatest(expires_at, clock + least(g.span / 200, 0.02)) INTO used, opens_at
        FROM queuety.counts WHERE gate = g.id AND expires_at > clock ORDER BY expires_at LIMIT 1;
    ELSIF g.decay IS NOT NULL THEN
        IF g.resets_at <= clock THEN
            g.probation := g.probation OR g.total >= g.capacity;
            g.total := 0;
            g.resets_at := NULL;
        END IF;
        g.probation := g.probation AND NOT (v.succeeded IS TRUE AND g.total < g.capacity);
        IF counted > 0 THEN
            g.total := g.total + counted;
            g.resets_at := clock + g.decay;
        END IF;
        used := g.total;
        opens_at := g.resets_at;
    END IF;
    g.closed_until := greatest(g.closed_until, clock + v.close_for);
    room := CASE
        WHEN g.closed_until > clock THEN 0
        WHEN g.capacity IS NULL OR (g.decay IS NOT NULL AND NOT g.probation AND used < g.capacity) THEN 1000000000
        ELSE greatest(g.capacity - held - coalesce(used, 0), 0) END;

    -- Who waits. A woken job has two seconds to come for its room.
    IF v.first_job IS NOT NULL THEN
        IF g.kept_at = ANY (g.common) AND g.kept_at <> ALL (v.needs) THEN g.kept := 0; END IF;
        g.common := CASE WHEN g.head IS NULL OR v.needs <@ g.common THEN v.needs
                         ELSE ARRAY(SELECT unnest(g.common) INTERSECT SELECT unnest(v.needs)) END;
        g.head := least(g.head, queuety.place(v.first_priority, v.first_job));
    END IF;
    IF g.called > 0 THEN
        g.called := CASE WHEN g.called_until > clock
                         THEN greatest(g.called - called - coalesce(v.forgone, 0), 0) ELSE 0 END;
    END IF;
    IF g.kept > 0 OR (v.diverted > 0 AND g.head IS NOT NULL) THEN
        g := queuety.keep_room(g, v);
    END IF;

    -- Who gets in.
    called := least(called, room);
    room := room - called;
    IF rerouted > 0 THEN
        fresh := fresh + rerouted - least(rerouted, g.kept, room);
        SELECT least(rerouted, g.kept, room), greatest(g.kept - rerouted, 0) INTO rerouted, g.kept;
        room := room - rerouted;
    END IF;
    IF g.head IS NOT NULL THEN
        wanted := least(1000 - g.called, greatest(
            room - g.called - g.kept, 2 * v.obsolete, (g.probe AND g.called = 0)::int));
        g.probe := false;
        IF wanted > 0 THEN
            line := queuety.wake(g.id, g.head, wanted);
            IF g.called = 0 THEN g.called_until := clock + 2; END IF;
            g.head := line.head;
            g.called := g.called + line.called;
            wanted := wanted - line.called;
        END IF;
    END IF;
    fresh := CASE WHEN g.head IS NULL THEN greatest(least(fresh, room - g.called - g.kept), 0) ELSE 0 END;
    held := called + rerouted + fresh;
    answer := ARRAY[held, (room = fresh AND NOT doubt)::int];

    IF held > 0 THEN
        g.holders := g.holders || jsonb_build_object(me, jsonb_build_array(v.held + held, clock + v.expires, v.job));
    ELSIF v.held > 0 THEN
        g.holders := g.holders || jsonb_build_object(me, jsonb_build_array(v.held, mine -> 1, mine -> 2));
    ELSIF g.holders = '{}' AND g.called + g.kept = 0 AND coalesce(g.span, g.decay, g.closed_until, g.head) IS NULL THEN
        RETURN;  -- A free lock needs no row.
    END IF;
    g.wake_at := CASE WHEN g.head IS NOT NULL THEN least(
        clock + CASE WHEN wanted > 0 THEN 0.02 ELSE 300 END,
        opens_at,
        CASE WHEN g.closed_until > clock THEN g.closed_until END,
        CASE WHEN g.called > 0 THEN g.called_until END,
        CASE WHEN g.kept > 0 THEN clock + least(greatest(clock - g.kept_since, 1), 30) END,
        CASE WHEN expires IS NOT NULL THEN greatest(expires, clock + 0.25) END) END;
    INSERT INTO queuety.gates VALUES (g.*);
    wake_at := g.wake_at;
END $$;

-- When a worker comes or goes, slots may have come free and limits may have been deployed.
CREATE FUNCTION queuety.probe_gates() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM queuety.lock_gates(ARRAY(SELECT generate_series(0, 63)));
    UPDATE queuety.gates SET probe = true, wake_at = 0 WHERE wake_at IS NOT NULL;
    IF FOUND THEN
        PERFORM pg_notify(queuety.channel('work'), '["survey"]');
    END IF;
END $$;

CREATE FUNCTION queuety.next_wake() RETURNS float8 LANGUAGE sql AS $$
    SELECT min(wake_at) - queuety.epoch(clock_timestamp()) FROM queuety.gates
$$;
