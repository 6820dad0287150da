-- What becomes of lines after a round of serve(): they move between gates, are offered room, or are shelved.

-- A line that has had its turn three times without being served gets its room set aside, for a time that doubles
-- with each further miss. This is the one case in which room is left idle, and it is why nobody starves.
CREATE FUNCTION queuety.pause_after(bounces int) RETURNS float8
LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN bounces >= 3 THEN 0.05 * 2 ^ least(bounces - 3, 20) ELSE 0 END $$;

-- What a round did for one line, and what becomes of it.
CREATE TYPE queuety.move AS (
    line bigint, gate bigint, turn bigint,
    was_served boolean,
    surcharge bigint,       -- This is the cost that it was served beyond its first job.
    state text,
    to_gate bigint,         -- It moves to this gate, which refused it.
    is_blocked boolean,     -- Its own gate refused it, and so serves nobody else.
    keeps_turn boolean,
    first_job bigint, costs int[], is_empty boolean
);

-- The state of a line that has room for a job which this process did not take. If this process is merely full, the
-- line steps aside, until it has missed so many turns that it is waited for.
CREATE FUNCTION queuety.state_with_room(me queuety.process, l queuety.lines, was_served boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF queuety.can_run(me, l) THEN
        RETURN CASE WHEN was_served OR queuety.pause_after(l.bounces) = 0 THEN 'shelved' ELSE 'offered' END;
    END IF;
    RETURN CASE WHEN queuety.is_attended(me, l) THEN 'offered' ELSE 'shelved' END;
END $$;

-- Sums up the verdicts on each of these lines' jobs. A line has no verdict if its jobs are gone, or locked.
CREATE FUNCTION queuety.plan_moves(me queuety.process, ids bigint[], candidates queuety.candidate[])
RETURNS queuety.move[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT (line, (l).gate, (l).turn, served IS NOT NULL, served - queuety.cost_of(l),
                CASE WHEN has_room THEN queuety.state_with_room(me, l, served IS NOT NULL) ELSE 'waiting' END,
                CASE WHEN NOT has_room THEN nullif(refused_at, (l).gate) END,
                refused_at = (l).gate,
                served IS NULL AND (has_room OR coalesce(refused_at, (l).gate) = ANY ((l).passed || (l).gate)),
                head.id, CASE WHEN (l).caller IS NULL THEN head.costs ELSE (l).costs END,
                CASE WHEN (l).caller IS NULL THEN head.id IS NULL ELSE served IS NOT NULL END)::queuety.move
        FROM (SELECT c.line, min(n) AS n,
                     sum(coalesce(c.costs[array_position((l).gates, (l).gate)], 1))
                         FILTER (WHERE verdict = 'granted') AS served,
                     coalesce(bool_or(verdict IN ('offered', 'declined')), false) AS has_room,
                     (array_agg(refused_at) FILTER (WHERE verdict = 'refused'))[1] AS refused_at
              FROM (SELECT line, costs, verdict, refused_at, NULL AS n FROM unnest(candidates)
                    UNION ALL SELECT id, NULL, NULL, NULL, n FROM unnest(ids) WITH ORDINALITY w(id, n)) c,
                   queuety.find_line(c.line)
              GROUP BY c.line) judged
        CROSS JOIN queuety.find_line(line) LEFT JOIN LATERAL queuety.first_job_of(l) head ON true
        ORDER BY n);
END $$;

-- A line that moves goes to the front of its new gate here. move_lines() sends it to the back, unless it has already
-- had its turn there.
CREATE FUNCTION queuety.apply_moves(me queuety.process, moves queuety.move[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    offers text[];
BEGIN
    WITH emptied AS (
        DELETE FROM queuety.lines l USING unnest(moves) m WHERE l.id BETWEEN m.line AND m.line AND m.is_empty
    ), changed AS (
        UPDATE queuety.lines l
        SET first_job = m.first_job, costs = m.costs, state = m.state, gate = coalesce(m.to_gate, l.gate),
            turn = CASE WHEN m.to_gate IS NULL THEN l.turn
                        ELSE coalesce((SELECT (g).turn FROM queuety.find_gate(m.to_gate)), 0) END,
            lapses_at = CASE WHEN m.state = 'shelved' THEN me.clock WHEN m.state = 'offered'
                             THEN me.clock + least(greatest(queuety.pause_after(l.bounces), 0.5), 60) END,
            bounces = CASE WHEN m.was_served THEN 0
                           ELSE l.bounces + (m.to_gate IS NOT NULL OR m.state = 'shelved')::int END,
            passed = CASE WHEN m.was_served THEN '{}' WHEN m.to_gate IS NULL OR l.gate = ANY (l.passed) THEN l.passed
                          ELSE l.passed || l.gate END,
            reserved_until = CASE WHEN NOT m.was_served AND m.to_gate IS NULL AND m.state <> 'shelved'
                                  THEN l.reserved_until END
        FROM unnest(moves) m
        WHERE l.id BETWEEN m.line AND m.line AND NOT m.is_empty AND (m.was_served OR m.to_gate IS NOT NULL
              OR (m.state, m.first_job) IS DISTINCT FROM (l.state, l.first_job))
        RETURNING l.queue, l.priority, l.state
    )
    SELECT array_agg(DISTINCT json_build_array(queue, priority, state)::text) INTO offers
    FROM changed WHERE state <> 'waiting' AND queue IS NOT NULL;
    PERFORM queuety.notify_all('offers', offers);
END $$;

-- Of these lines, which have just moved, the one that has missed the most turns may reserve its room. It does not
-- if another line has reserved one of its gates, or if the gate that it waits for opens later than its pause ends.
CREATE FUNCTION queuety.reserve(me queuety.process, ids bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    chosen queuety.lines;
BEGIN
    SELECT (l).* INTO chosen FROM unnest(ids) id, queuety.find_line(id), queuety.find_gate((l).gate)
    WHERE queuety.pause_after((l).bounces) > coalesce(queuety.opens_at(g, me.clock) - me.clock, 0)
      AND NOT EXISTS (SELECT FROM queuety.lines WHERE reserved_until > me.clock AND gates && (l).gates)
    ORDER BY (l).bounces DESC LIMIT 1;
    IF FOUND THEN
        UPDATE queuety.lines SET reserved_until = me.clock + queuety.pause_after(bounces) WHERE id = chosen.id;
        PERFORM queuety.hold(me, ARRAY(SELECT jsonb_populate_recordset(NULL::queuety.need, chosen.needs)));
    END IF;
END $$;

-- Where one of these lines was shelved because no worker can run its class and queue, the others of that class and
-- queue go with it. One by one, the thousands of lines of a paused queue would keep a shared lock idle.
CREATE FUNCTION queuety.shelve_alike(me queuety.process, ids bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    UPDATE queuety.lines alike SET state = 'shelved', lapses_at = me.clock, reserved_until = NULL
    FROM (SELECT DISTINCT (l).gate, (l).queue, (l).name FROM unnest(ids) id, queuety.find_line(id)
          WHERE (l).caller IS NULL AND NOT queuety.can_run(me, l) AND NOT queuety.is_attended(me, l)) s
    WHERE alike.gate BETWEEN s.gate AND s.gate AND alike.state <> 'shelved'
      AND (alike.queue, alike.name) = (s.queue, s.name);
END $$;

-- Carries out a round's verdicts on these lines, and returns the gates that another round could do more for.
CREATE FUNCTION queuety.move_lines(
    me queuety.process, ids bigint[], candidates queuety.candidate[], is_cut_short boolean
) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    moves queuety.move[] := queuety.plan_moves(me, ids, candidates);
    moved bigint[];
    shelved bigint[];
BEGIN
    SELECT array_agg(line) FILTER (WHERE to_gate IS NOT NULL), array_agg(line) FILTER (WHERE state = 'shelved')
    INTO moved, shelved FROM unnest(moves) WHERE NOT is_empty;
    PERFORM queuety.apply_moves(me, moves);
    PERFORM queuety.open_gates_of(me, moved);
    PERFORM queuety.send_to_back(array_agg(line), array_agg(CASE WHEN to_gate IS NULL THEN greatest(surcharge, 0) END))
    FROM unnest(moves) WHERE NOT (is_empty OR keeps_turn) HAVING count(*) > 0;
    PERFORM queuety.reserve(me, moved), queuety.shelve_alike(me, shelved);

    UPDATE queuety.gates g SET turn = served.turn
    FROM (SELECT gate, min(turn) AS turn FROM unnest(moves) WHERE was_served GROUP BY gate) served,
         queuety.find_gate(served.gate) found
    WHERE g.ctid = found.address AND g.turn < served.turn;

    RETURN ARRAY(
        SELECT unnest(ARRAY[gate, coalesce(to_gate, gate)]) FROM unnest(moves)
        WHERE (is_cut_short OR was_served OR is_empty OR to_gate IS NOT NULL OR state = 'shelved')
          AND NOT EXISTS (SELECT FROM unnest(candidates) WHERE verdict = 'declined')
        EXCEPT SELECT gate FROM unnest(moves) WHERE is_blocked AND to_gate IS NULL);
END $$;

-- Shelves the lines at these gates that nobody came for.
CREATE FUNCTION queuety.lapse_offers(me queuety.process, at_gates bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.lines SET state = 'shelved', bounces = bounces + 1, reserved_until = NULL
    WHERE id = ANY (ARRAY(
        SELECT first.id FROM unnest(at_gates) w(id), LATERAL (
            SELECT id, state, lapses_at FROM queuety.lines WHERE gate = w.id AND state <> 'shelved'
            ORDER BY priority DESC, turn, id LIMIT 8) first
        WHERE state = 'offered' AND lapses_at <= me.clock));
END $$;

-- Puts the first shelved lines that this process has slots for back in their turns, so that none is overtaken.
CREATE FUNCTION queuety.unshelve(me queuety.process, at_gates bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE queuety.lines SET state = 'waiting' WHERE me.slots > 0 AND id = ANY (ARRAY(
        SELECT first.id FROM unnest(at_gates) w(id), LATERAL (
            SELECT id FROM queuety.lines l WHERE gate = w.id AND state = 'shelved' AND queuety.can_run(me, l)
            ORDER BY priority DESC, turn LIMIT me.slots) first));
END $$;

-- The lines that have room and that this process could run, by priority and then from the longest neglected.
CREATE FUNCTION queuety.offers_for(me queuety.process) RETURNS SETOF queuety.lines LANGUAGE sql STABLE AS $$
    SELECT * FROM queuety.lines l
    WHERE state <> 'waiting' AND (state = 'offered' OR me.slots > 0) AND queuety.can_run(me, l)
    ORDER BY priority DESC, lapses_at
$$;
