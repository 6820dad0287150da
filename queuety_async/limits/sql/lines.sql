-- Lines: joining one, taking turns at a gate, and when a gate next looks at its lines.
--
-- In this folder, `a BETWEEN b AND b` is an equality that the planner can only join by probing an index, and
-- `OFFSET 0` keeps a subquery from being merged into its parent.

CREATE FUNCTION queuety.can_run(me queuety.process, l queuety.lines) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(l.caller = me.id, l.name = ANY (me.names) AND l.queue <> ALL (me.paused)
                                      AND (me.served IS NULL OR l.queue = ANY (me.served)))
$$;

-- Whether some process that has been heard from lately could run a line.
CREATE FUNCTION queuety.is_attended(me queuety.process, l queuety.lines) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN l.caller IS NOT NULL THEN queuety.is_heard(l.caller) ELSE l.queue <> ALL (me.paused) AND EXISTS (
        SELECT FROM queuety.workers w
        WHERE l.name = ANY (w.names) AND (w.queues IS NULL OR l.queue = ANY (w.queues)) AND queuety.is_heard(w.id)) END
$$;

-- The cost of a line's first job, and the line's capacity, at the gate where it waits.
CREATE FUNCTION queuety.cost_of(l queuety.lines) RETURNS int
LANGUAGE sql IMMUTABLE AS $$ SELECT coalesce(l.costs[array_position(l.gates, l.gate)], 1) $$;

CREATE FUNCTION queuety.capacity_of(l queuety.lines) RETURNS int
LANGUAGE sql IMMUTABLE AS $$ SELECT l.capacities[array_position(l.gates, l.gate)] $$;

CREATE FUNCTION queuety.find_line(line bigint) RETURNS TABLE (line_address tid, l queuety.lines)
LANGUAGE sql STABLE AS $$
    SELECT ctid, lines FROM queuety.lines WHERE id = line LIMIT 1
$$;

CREATE FUNCTION queuety.front_line(at_gate bigint) RETURNS TABLE (front_id bigint, front queuety.lines)
LANGUAGE sql STABLE AS $$
    SELECT id, lines FROM queuety.lines WHERE gate = at_gate AND state <> 'shelved'
    ORDER BY priority DESC, turn, id LIMIT 1
$$;

-- The row comparison makes the planner use the index of lines, and start past the dead rows of jobs that have left.
CREATE FUNCTION queuety.first_job_of(l queuety.lines) RETURNS TABLE (id bigint, costs int[]) LANGUAGE sql STABLE AS $$
    SELECT id, costs FROM queuety.live WHERE place = 'line' AND (line, id) >= (l.id, l.first_job) AND line <= l.id
    ORDER BY line, id LIMIT 1
$$;

-- A need for this amount at one of a line's gates, by the definition that the line has.
CREATE FUNCTION queuety.need_at(l queuety.lines, at_gate bigint, amount bigint) RETURNS queuety.need
LANGUAGE sql STABLE AS $$
    SELECT jsonb_populate_record((NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, amount)::queuety.need,
                                 l.needs -> (array_position(l.gates, at_gate) - 1))
$$;

-- Makes sure that the gates where these lines wait have rows.
CREATE FUNCTION queuety.open_gates_of(me queuety.process, ids bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM queuety.hold(me, array_agg(need)) FROM (
        SELECT DISTINCT ON ((l).gate) queuety.need_at(l, (l).gate, 0) AS need
        FROM unnest(ids) id, queuety.find_line(id)
        WHERE (SELECT address FROM queuety.find_gate((l).gate)) IS NULL) missing;
END $$;

-- Gives lines their next turns. A line goes behind its tenant's other lines at its gate, by the cost of its first job
-- and by what it has been served beyond the job that earned its last turn. So tenants share a gate equally, by cost,
-- however many lines each has, and a tenant's lines share what it gets. A line that joins, which has no surcharge,
-- starts at the gate's turn. One that has fallen behind that may catch up by as much as the gate's capacity.
-- Of a tenant's lines that were served together, those that got the least go first next time.
CREATE FUNCTION queuety.send_to_back(ids bigint[], surcharges bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.lines SET turn = next.turn
    FROM (SELECT w.id,
                 greatest((g).turn - CASE WHEN surcharge IS NULL THEN 0 ELSE coalesce(queuety.capacity_of(l), 1000) END,
                          (SELECT max(turn) FROM queuety.lines
                           WHERE gate = (l).gate AND priority = (l).priority AND tenant = (l).tenant))
                 + sum(coalesce(surcharge, 0) + greatest(queuety.cost_of(l), 1))
                   OVER (PARTITION BY (l).gate, (l).priority, (l).tenant ORDER BY coalesce(surcharge, 0), n) AS turn
          FROM unnest(ids, surcharges) WITH ORDINALITY w(id, surcharge, n), queuety.find_line(w.id),
               queuety.find_gate((l).gate)) next
    WHERE lines.id BETWEEN next.id AND next.id;
END $$;

-- A line as a process describes it, when jobs or a caller join it.
CREATE TYPE queuety.parking AS (
    id bigint, gate bigint, priority int, tenant text, queue text, name text, first_job bigint,
    gates bigint[], capacities int[], costs int[], needs jsonb
);

-- Creates the lines that are new. The jobs themselves have been put in them by requeue().
CREATE FUNCTION queuety.park(me queuety.process, parkings queuety.parking[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    new_lines bigint[];
BEGIN
    UPDATE queuety.lines l SET first_job = p.first_job, costs = p.costs
    FROM unnest(parkings) p WHERE l.id BETWEEN p.id AND p.id AND p.first_job < l.first_job;

    WITH added AS (
        INSERT INTO queuety.lines (
            id, gate, priority, tenant, queue, name, first_job, gates, capacities, costs, needs, caller, checked_at)
        SELECT p.*, CASE WHEN p.first_job IS NULL THEN me.id END, me.clock FROM unnest(parkings) p
        ON CONFLICT DO NOTHING RETURNING id
    )
    SELECT array_agg(id) INTO new_lines FROM added;
    IF new_lines IS NOT NULL THEN
        PERFORM queuety.open_gates_of(me, new_lines);
        PERFORM queuety.send_to_back(new_lines, NULL);
    END IF;
END $$;

-- When a gate with this front line is next to be looked at, unless a release comes first.
CREATE FUNCTION queuety.wake_time(g queuety.gates, front queuety.lines, clock float8) RETURNS float8
LANGUAGE sql IMMUTABLE AS $$
    SELECT least(
        clock + 600,
        -- A busy window is looked at no more than 200 times in its span, or 50 times a second.
        CASE WHEN queuety.opens_at(g, clock) IS NOT NULL
             THEN greatest(queuety.opens_at(g, clock), clock + least(g.span / 200, 0.02)) END,
        -- A line may have room and not have been served, if its gates or its first job were locked, or if the room
        -- is reserved for another.
        CASE WHEN front.state = 'offered' AND front.lapses_at > clock THEN front.lapses_at
             WHEN g.span IS NOT NULL AND g.frees_at <= clock THEN clock
             WHEN queuety.cost_of(front) > g.override THEN clock + 0.02
             WHEN queuety.room(g, queuety.capacity_of(front), queuety.cost_of(front), clock) >= queuety.cost_of(front)
                 THEN clock + 0.02 END)
$$;

-- Notes on each of these gates who waits there, and when to look at it again: at its wake_time(), as a reservation
-- ends, or as a hold expires.
CREATE FUNCTION queuety.schedule_gates(ids bigint[], clock float8) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH reserved AS MATERIALIZED (
        SELECT unnest(gates) AS gate, priority, reserved_until FROM queuety.lines WHERE reserved_until > clock
    ), scheduled AS MATERIALIZED (
        SELECT address, greatest((front).priority, r.priority) AS waiting,
               (SELECT true FROM queuety.lines WHERE gate = w.id AND state = 'shelved' LIMIT 1) IS NOT NULL
                   AS has_shelved,
               least(r.until, CASE WHEN (front).id IS NOT NULL THEN least(
                   queuety.wake_time(g, front, clock),
                   (SELECT min(greatest((h.value ->> 1)::float8 / 1000, clock + 0.25)) FROM jsonb_each((g).holders) h
                    WHERE h.value ->> 1 IS NOT NULL)) END) AS wake_at
        FROM (SELECT DISTINCT unnest(ids) AS id) w CROSS JOIN queuety.find_gate(w.id)
        LEFT JOIN LATERAL queuety.front_line(w.id) ON true,
        LATERAL (SELECT max(priority) AS priority, min(reserved_until) AS until FROM reserved WHERE gate = w.id) r
    )
    UPDATE queuety.gates g SET waiting = s.waiting, has_shelved = s.has_shelved, wake_at = s.wake_at
    FROM scheduled s WHERE g.ctid = address
      AND (g.waiting, g.has_shelved, g.wake_at) IS DISTINCT FROM (s.waiting, s.has_shelved, s.wake_at);
END $$;

-- Has the workers look at these gates soon. The caller holds their locks.
CREATE FUNCTION queuety.wake_gates(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.gates SET wake_at = 0 WHERE id = ANY (ids) AND waiting IS NOT NULL;
    IF FOUND THEN
        PERFORM queuety.notify('workers', 'gates');
    END IF;
END $$;

-- Sends the first jobs of these lines back to their lanes, to ask again with the gates that the code has now.
CREATE FUNCTION queuety.recheck(ids bigint[], counts int[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM queuety.release(ARRAY(
        SELECT j.id FROM unnest(ids, counts) w(id, count), queuety.find_line(w.id), LATERAL (
            SELECT id FROM queuety.live WHERE place = 'line' AND (line, id) >= (w.id, (l).first_job) AND line <= w.id
            ORDER BY line, id LIMIT w.count FOR UPDATE SKIP LOCKED) j), 'line');
END $$;

-- Brings lines that jobs have left up to date, and deletes the empty ones. Returns the gates where they waited.
CREATE FUNCTION queuety.trim_lines(ids bigint[], OUT at_gates bigint[]) LANGUAGE plpgsql STRICT AS $$
BEGIN
    WITH found AS MATERIALIZED (
        SELECT line_address, (l).gate, head.* FROM (SELECT DISTINCT unnest(ids) AS line) w
        CROSS JOIN queuety.find_line(w.line) LEFT JOIN LATERAL queuety.first_job_of(l) head ON true
        WHERE (l).caller IS NULL
    ), emptied AS (
        DELETE FROM queuety.lines l USING found WHERE l.ctid = line_address AND found.id IS NULL
    ), shortened AS (
        UPDATE queuety.lines l SET first_job = found.id, costs = found.costs
        FROM found WHERE l.ctid = line_address AND found.id > l.first_job
    )
    SELECT ARRAY(SELECT gate FROM found) INTO at_gates;
END $$;
