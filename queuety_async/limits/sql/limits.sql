-- The one way in to the limits, for workers and for callers of acquire(). limits/wire.py has the other side.

-- The rarer parts of a request.
CREATE TYPE queuety.errands AS (
    parkings queuety.parking[],
    settlements json,
    withdrawn bigint[],     -- Callers have stopped waiting in these lines.
    shortened bigint[],     -- Jobs have left these lines by being cancelled or by expiring.
    outdated bigint[],      -- The code no longer has the gates of these lines,
    rechecks int[],         -- so this many of each one's jobs are to ask again.
    looks bigint[],         -- The answer is to describe these gates.
    sweep boolean,          -- Serve the gates whose time has come.
    collect boolean         -- Serve the lines that have been offered room, or shelved.
);

-- The gates where a caller's process has lines, each with the time at which it is next to be looked at.
CREATE FUNCTION queuety.gates_awaited_by(process bigint) RETURNS TABLE (id bigint, wake_at float8)
LANGUAGE sql STABLE AS $$
    SELECT w.gate, (g).wake_at
    FROM (SELECT DISTINCT gate FROM queuety.lines WHERE caller = process) w, queuety.find_gate(w.gate)
$$;

-- A worker, whose id is positive, sweeps any gate that is due. A caller's process sweeps only those where it waits.
CREATE FUNCTION queuety.due_gates(me queuety.process) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    IF me.id > 0 THEN
        RETURN ARRAY(SELECT id FROM queuety.gates WHERE wake_at <= me.clock + me.lead ORDER BY wake_at LIMIT 200);
    END IF;
    RETURN ARRAY(SELECT id FROM queuety.gates_awaited_by(me.id) WHERE wake_at <= me.clock);
END $$;

-- Seconds until a gate that concerns this process is next due.
CREATE FUNCTION queuety.next_wake(process bigint) RETURNS float8 LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN process > 0 THEN (SELECT min(wake_at) FROM queuety.gates)
                ELSE (SELECT min(wake_at) FROM queuety.gates_awaited_by(process)) END
           - queuety.seconds(clock_timestamp());
END $$;

-- Locks every gate that a request concerns, and returns those where its errands call for lines to be served.
-- A sweep takes all the locks, since it is the second try of whatever could not get one without waiting.
CREATE FUNCTION queuety.lock_for(
    me queuety.process, mentioned bigint[], e queuety.errands, OUT to_serve bigint[], OUT offered bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    due bigint[] := CASE WHEN e.sweep THEN queuety.due_gates(me) ELSE '{}' END;
    line_ids bigint[];
BEGIN
    IF e.collect THEN
        offered := ARRAY(SELECT id FROM queuety.offers_for(me) LIMIT least(me.slots, 200) + 1);
    END IF;
    to_serve := due;
    IF NOT e IS NULL THEN
        line_ids := offered || e.withdrawn || e.shortened || e.outdated;
        to_serve := ARRAY(
            SELECT unnest(due) UNION SELECT gate FROM unnest(e.parkings)
            UNION SELECT gate FROM json_to_recordset(e.settlements) s(gate bigint)
            UNION SELECT (l).gate FROM unnest(line_ids) id, queuety.find_line(id));
        mentioned := mentioned || to_serve || ARRAY(
            SELECT unnest(gates) FROM unnest(e.parkings)
            UNION SELECT unnest((l).gates) FROM unnest(line_ids) id, queuety.find_line(id));
    END IF;
    PERFORM queuety.lock_gates(CASE WHEN due = '{}' THEN mentioned END);
END $$;

-- Returns the gates where the errands have changed a line.
CREATE FUNCTION queuety.run_errands(me queuety.process, e queuety.errands, offered bigint[], OUT to_serve bigint[])
LANGUAGE plpgsql AS $$
BEGIN
    IF e.settlements IS NOT NULL THEN
        PERFORM queuety.settle(e.settlements);
    END IF;
    IF e.parkings IS NOT NULL THEN
        PERFORM queuety.park(me, e.parkings);
    END IF;
    PERFORM queuety.recheck(e.outdated, e.rechecks);
    -- These lines may have moved since lock_for() read them, which is why it locked all of their gates.
    to_serve := queuety.trim_lines(e.shortened || e.outdated);
    IF e.withdrawn IS NOT NULL OR offered <> '{}' THEN
        WITH withdrawn AS (
            DELETE FROM queuety.lines WHERE id = ANY (e.withdrawn) RETURNING gate
        ), collected AS (
            UPDATE queuety.lines SET state = 'waiting'
            WHERE id = ANY (offered) AND me.slots > 0 AND (state = 'offered') IS TRUE RETURNING gate
        )
        SELECT to_serve || ARRAY(TABLE withdrawn UNION TABLE collected) INTO to_serve;
    END IF;
END $$;

-- Applies what a process reports, serves the lines that this makes room for, and then admits its newcomers.
CREATE FUNCTION queuety.run_limits(
    me queuety.process, reported queuety.report_columns, asked queuety.ask_columns, errand_list text,
    OUT clock float8, OUT refusals int[], OUT advances text, OUT gates text, OUT grants text, OUT jobs bigint[],
    OUT suspects int
) LANGUAGE plpgsql AS $$
DECLARE
    e queuety.errands := json_populate_record(NULL::queuety.errands, errand_list::json);
    locked record := queuety.lock_for(me, coalesce(reported.ids::bigint[], '{}') || asked.ids::bigint[], e);
    to_serve bigint[] := locked.to_serve;
    ids bigint[];
    choices int[];
BEGIN
    clock := queuety.seconds(clock_timestamp());
    me.clock := clock;
    suspects := me.suspects;
    IF reported.lessons IS NOT NULL THEN
        PERFORM queuety.learn(me, reported.lessons::json);
    END IF;
    IF reported.ids IS NOT NULL THEN
        to_serve := to_serve || queuety.apply_reports(me.id, queuety.read_reports(reported), clock);
    END IF;
    IF errand_list IS NOT NULL THEN
        to_serve := to_serve || queuety.run_errands(me, e, locked.offered);
    END IF;
    IF to_serve <> '{}' THEN
        SELECT s.grants, s.jobs, s.suspects INTO grants, jobs, suspects
        FROM queuety.serve(me, ARRAY(SELECT DISTINCT unnest(to_serve))) s;
    END IF;
    IF asked.ids IS NOT NULL THEN
        SELECT a.refusals, a.advances INTO refusals, advances FROM queuety.admit(me, queuety.read_asks(asked), asked) a;
    END IF;
    IF e.looks IS NOT NULL OR refusals IS NOT NULL THEN
        ids := asked.ids::bigint[];
        choices := asked.choices::int[];
        gates := queuety.describe_gates(
            e.looks || ARRAY(SELECT ids[choices[refusal]] FROM unnest(refusals) refusal WHERE refusal > 0), clock);
    END IF;
END $$;
