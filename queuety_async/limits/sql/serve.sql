-- Serving lines. It goes in rounds: pick the lines at the front of the gates that have room, judge their first jobs,
-- grant what this process can start, and move each line to where it now waits.

-- One job of a line, or a caller. Its verdict is 'granted'; 'refused' by a gate; 'offered' to another process;
-- 'declined' by this one, which has no slot for it; or 'isolated', as a suspect that must wait to run alone.
CREATE TYPE queuety.candidate AS (
    line bigint, job bigint, costs int[], is_mine boolean, is_suspect boolean, verdict text, refused_at bigint
);

-- A distant process may count its own charges as gone a little early, since it can wait out the rest by its own clock.
CREATE FUNCTION queuety.early_charges(me queuety.process, g queuety.gates, OUT amount bigint, OUT gone_at float8)
LANGUAGE sql STABLE AS $$
    SELECT coalesce(sum(amount), 0)::bigint, max(holder_time) + g.span FROM queuety.charges
    WHERE gate = g.id AND expires_at BETWEEN me.clock AND me.clock + me.lead
      AND holder = me.id AND holder_time IS NOT NULL
$$;

-- This is PL/pgSQL, since an SQL function that cannot be inlined is parsed and planned for each statement.
CREATE FUNCTION queuety.room_for_line(me queuety.process, g queuety.gates, capacity int, cost int) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF me.lead > 0 AND g.frees_at <= me.clock + me.lead THEN
        capacity := capacity + (queuety.early_charges(me, g)).amount;
    END IF;
    RETURN queuety.room(g, capacity, cost, me.clock);
END $$;

-- The lines at the front of a gate that has this much room, and how many jobs of each to judge. The room is shared
-- among their tenants, and a tenant's share is spread over its lines. A line whose turn is further back gets less.
-- It takes `spare` lines more than fit, in case some are refused elsewhere.
CREATE FUNCTION queuety.share_room(front queuety.lines, room bigint, slots int, spare int)
RETURNS TABLE (id bigint, priority smallint, rank bigint, jobs int) LANGUAGE sql STABLE AS $$
    SELECT id, priority, rank, greatest(1, least(
               (front.turn + (room / tenants)::bigint - turn) / cost / siblings + 1,
               ceil((slots + 1) / tenants / siblings)))::int
    FROM (
        SELECT *, sum(1.0 / siblings) OVER () AS tenants FROM (
            SELECT *, count(*) OVER (PARTITION BY tenant) AS siblings, row_number() OVER (ORDER BY turn, id) AS rank
            FROM (SELECT id, priority, tenant, turn, greatest(queuety.cost_of(l), 1) AS cost FROM queuety.lines l
                  WHERE gate = front.gate AND state <> 'shelved' AND priority = front.priority
                  ORDER BY priority DESC, turn, id
                  LIMIT greatest(least(room / greatest(queuety.cost_of(front), 1), slots), 0) + spare) first
        ) ranked
    ) counted
$$;

-- The lines to judge, in order, and how many jobs of each. The first `reserving` of them have a reservation, and the
-- rest are at the front of the gates that have room.
CREATE FUNCTION queuety.pick_lines(
    me queuety.process, at_gates bigint[], spare int, OUT ids bigint[], OUT counts int[], OUT reserving int
) LANGUAGE plpgsql AS $$
BEGIN
    ids := ARRAY(SELECT id FROM queuety.lines WHERE reserved_until > me.clock AND gates && at_gates
                 AND (state <> 'shelved') IS TRUE ORDER BY bounces DESC, id);
    reserving := cardinality(ids);
    SELECT ids || array_agg(id ORDER BY priority DESC, rank),
           array_fill(1, ARRAY[reserving]) || array_agg(jobs ORDER BY priority DESC, rank)
    INTO ids, counts
    FROM (SELECT front, queuety.room_for_line(me, g, queuety.capacity_of(front), queuety.cost_of(front)) AS room
          FROM (SELECT DISTINCT unnest(at_gates) AS id) w, queuety.find_gate(w.id), queuety.front_line(w.id)
          OFFSET 0) open,
         queuety.share_room(front, room, me.slots, spare)
    WHERE room >= least(queuety.cost_of(front), 1) AND id <> ALL (ids);
END $$;

-- Locks this many of each line's first jobs, and returns them as candidates.
CREATE FUNCTION queuety.first_jobs(me queuety.process, ids bigint[], counts int[]) RETURNS queuety.candidate[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT (w.id, j.id, j.costs, queuety.can_run(me, l), j.is_suspect, NULL, NULL)::queuety.candidate
        FROM unnest(ids, counts) w(id, count), queuety.find_line(w.id), LATERAL (
            SELECT * FROM (
                SELECT id, costs, queuety.is_suspect(losses) AS is_suspect FROM queuety.live
                WHERE place = 'line' AND (line, id) >= (w.id, (l).first_job) AND line <= w.id
                ORDER BY line, id LIMIT w.count FOR UPDATE SKIP LOCKED) jobs
            UNION ALL SELECT NULL, (l).costs, false WHERE (l).caller IS NOT NULL) j);
END $$;

-- For each candidate, the gate that refuses it, or null. A line gets no room ahead of those that wait at another of
-- its gates, unless it has had its turn there or has a reservation. Of several gates that refuse it, the one that
-- counts is the one that opens last, to the second, or else the one where it already waits.
CREATE FUNCTION queuety.find_refusals(me queuety.process, candidates queuety.candidate[], reserving bigint[])
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    ids bigint[];
    refusals int[];
BEGIN
    SELECT array_agg(gate), queuety.allot(array_agg(request), array_agg(number), array_agg(cost), array_agg(room),
                                          coalesce(max(request) FILTER (WHERE has_reserved), 0))
    INTO ids, refusals FROM (
        SELECT c.ordinality::int AS request, n.gate, dense_rank() OVER (ORDER BY n.gate)::int AS number,
               coalesce(n.cost, 1) AS cost, c.line = ANY (reserving) AS has_reserved,
               CASE WHEN (g).waiting >= (l).priority AND n.gate <> ALL ((l).passed || (l).gate)
                         AND c.line <> ALL (reserving)
                    THEN -1 ELSE queuety.room_for_line(me, g, n.capacity, coalesce(n.cost, 1)) END AS room
        FROM unnest(candidates) WITH ORDINALITY c, queuety.find_line(c.line),
             unnest((l).gates, (l).capacities, c.costs) n(gate, capacity, cost)
             LEFT JOIN LATERAL queuety.find_gate(n.gate) ON true
        ORDER BY request, floor(coalesce(queuety.opens_at(g, me.clock) - me.clock, 0)) DESC, n.gate <> (l).gate) needs;
    RETURN ARRAY(SELECT ids[unnest(refusals)]);
END $$;

-- Gives each candidate its verdict.
CREATE FUNCTION queuety.judge(me queuety.process, candidates queuety.candidate[], reserving bigint[])
RETURNS queuety.candidate[] LANGUAGE plpgsql AS $$
DECLARE
    refusals bigint[];
    c queuety.candidate;
BEGIN
    IF candidates = '{}' THEN RETURN candidates; END IF;
    refusals := queuety.find_refusals(me, candidates, reserving);
    FOR n IN 1..cardinality(candidates) LOOP
        c := candidates[n];
        c.refused_at := refusals[n];
        c.verdict := CASE WHEN c.refused_at IS NOT NULL THEN 'refused' WHEN NOT c.is_mine THEN 'offered'
                          WHEN me.slots = 0 THEN 'declined' WHEN c.is_suspect AND me.suspects = 0 THEN 'isolated'
                          ELSE 'granted' END;
        IF c.verdict = 'granted' THEN
            me.slots := me.slots - 1;
            me.suspects := me.suspects - c.is_suspect::int;
        END IF;
        candidates[n] := c;
    END LOOP;
    RETURN candidates;
END $$;

-- Takes the granted candidates out of their lines, and gives their room to this process. Returns the grants.
CREATE FUNCTION queuety.grant_room(me queuety.process, candidates queuety.candidate[], OUT grants jsonb)
LANGUAGE plpgsql AS $$
DECLARE
    granted queuety.candidate[] := ARRAY(SELECT c FROM unnest(candidates) c WHERE verdict = 'granted');
    room record;
BEGIN
    PERFORM queuety.release(array_agg(job), 'line') FROM unnest(candidates)
    WHERE verdict = 'isolated' HAVING count(*) > 0;
    IF granted = '{}' THEN RETURN; END IF;
    UPDATE queuety.live j SET place = 'worker' FROM unnest(granted) c WHERE j.id BETWEEN c.job AND c.job;

    WITH totals AS (
        SELECT n.gate, sum(coalesce(n.cost, 1)) AS amount, min(c.line) AS line
        FROM unnest(granted) c, queuety.find_line(c.line), unnest((l).gates, c.costs) n(gate, cost) GROUP BY n.gate
    ), needs AS MATERIALIZED (
        -- Room that is only there thanks to early_charges() may not be used before those are gone.
        SELECT queuety.need_at(l, t.gate, amount) AS need,
               CASE WHEN me.lead > 0
                     AND amount > queuety.room(g, (l).capacities[array_position((l).gates, t.gate)], 1, me.clock)
                    THEN (queuety.early_charges(me, g)).gone_at END AS gone_at
        FROM totals t CROSS JOIN queuety.find_line(t.line) LEFT JOIN LATERAL queuety.find_gate(t.gate) ON true
    )
    SELECT max(gone_at) AS not_before, array_agg(need) AS needs INTO room FROM needs;
    PERFORM queuety.hold(me, room.needs);

    SELECT jsonb_agg(jsonb_build_object(
        'line', line, 'needs', (l).needs, 'jobs', jobs, 'costs', costs, 'not_before', room.not_before))
    INTO grants
    FROM (SELECT line, jsonb_agg(job) AS jobs, jsonb_agg(costs) AS costs FROM unnest(granted) GROUP BY line) c,
         queuety.find_line(c.line);
END $$;

-- Serves the lines at these gates, whose locks the caller holds, for up to five rounds. Returns the grants, and the
-- jobs among them, which the caller must claim. Each round looks four times as far past lines that cannot go.
-- If a line's other gates are locked, it is left for the sweep that schedule_gates() sets up.
CREATE FUNCTION queuety.serve(
    me queuety.process, at_gates bigint[], OUT grants jsonb, OUT jobs bigint[], OUT suspects int
) LANGUAGE plpgsql AS $$
DECLARE
    spare int := 2;
    picked record;
    needed bigint[];
    candidates queuety.candidate[];
    first_gates bigint[] := at_gates;
    to_schedule bigint[] := at_gates;
BEGIN
    grants := '[]';
    jobs := '{}';
    PERFORM queuety.evict_oversized(at_gates), queuety.lapse_offers(me, at_gates),
            queuety.unshelve(me, at_gates), queuety.refresh_gates(at_gates, me.clock);
    WHILE at_gates <> '{}' AND spare <= 512 LOOP
        picked := queuety.pick_lines(me, at_gates, spare);
        needed := ARRAY(SELECT DISTINCT unnest((l).gates) FROM unnest(picked.ids) id, queuety.find_line(id));
        EXIT WHEN needed = '{}' OR NOT queuety.try_lock_gates(needed);
        PERFORM queuety.refresh_gates(array_agg(id), me.clock)
        FROM (SELECT unnest(needed) EXCEPT SELECT unnest(first_gates)) others(id) HAVING count(*) > 0;

        candidates := queuety.first_jobs(me, picked.ids, picked.counts);
        candidates := queuety.judge(me, candidates, picked.ids[:picked.reserving]);
        grants := grants || coalesce(queuety.grant_room(me, candidates), '[]');
        at_gates := queuety.move_lines(me, picked.ids, candidates, is_cut_short => cardinality(picked.ids) >= spare);
        PERFORM queuety.schedule_gates(needed, me.clock);
        to_schedule := ARRAY(SELECT unnest(to_schedule) EXCEPT SELECT unnest(needed));

        SELECT me.slots - count(*), me.suspects - count(*) FILTER (WHERE is_suspect),
               jobs || array_agg(job) FILTER (WHERE job IS NOT NULL)
        INTO me.slots, me.suspects, jobs FROM unnest(candidates) WHERE verdict = 'granted';
        spare := spare * 4;
    END LOOP;
    IF to_schedule <> '{}' THEN
        PERFORM queuety.schedule_gates(to_schedule, me.clock);
    END IF;
    suspects := me.suspects;
END $$;
